//! Hub ids, through the real client and a hub of the test's own.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
};

use hexlift_artifact::FileDigest;
use serde_json::json;

use super::edit;
use crate::{
    seeded_llm::with_model,
    support::{Folder, Outcome},
};

const TOKEN: &str = "hf_test";

/// Serves each folder NAME in `root` as the model `open/NAME`, and with the token also as `gated/NAME`.
struct Hub {
    address: String,
    downloads: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn serve(root: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let downloads = Arc::new(Mutex::new(Vec::new()));
        let log = downloads.clone();
        thread::spawn(move || listener.incoming().for_each(|link| answer(link.unwrap(), &root, &log)));
        Self { address, downloads }
    }

    fn build(&self, folder: &Folder, arguments: &str, token: &str) -> Outcome {
        let flags = "--soc SM8650 --context 64 --calibration-tokens 64 --no-verify -o bundle --json";
        let mut command = folder.command(&format!("llm build {arguments} {flags}"));
        command
            .env("HF_ENDPOINT", &self.address)
            .env("HF_HOME", folder.path("hf"));
        command
            .env("HF_TOKEN", token)
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_HUB_OFFLINE");
        folder.execute(&mut command)
    }

    fn take_downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.downloads.lock().unwrap())
    }
}

fn answer(mut link: TcpStream, root: &Path, downloads: &Mutex<Vec<String>>) {
    let lines = BufReader::new(&link).lines().map_while(Result::ok);
    let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let words = Vec::from_iter(request[0].split(' '));
    let (is_get, parts) = (words[0] == "GET", Vec::from_iter(words[1].split('/').skip(1)));
    let has_token = request.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let commit = "0123456789".repeat(4);
    let error = |status, code| (status, format!("X-Error-Code: {code}\r\n"), Vec::new());
    let (status, headers, body) = match parts[..] {
        ["cut", ..] => return,
        ["api", "models", _, name, ..] => {
            let files = fs_err::read_dir(root.join(name)).unwrap();
            let siblings = Vec::from_iter(files.map(|file| json!({"rfilename": file.unwrap().file_name().to_str()})));
            (
                200,
                String::new(),
                json!({"id": name, "siblings": siblings}).to_string().into(),
            )
        }
        ["gated", ..] if !has_token => error(401, "GatedRepo"),
        [_, name, "resolve", "main", file] if root.join(name).is_dir() => {
            match fs_err::read(root.join(name).join(file)) {
                Ok(body) => {
                    downloads.lock().unwrap().extend(is_get.then(|| file.to_owned()));
                    (
                        200,
                        format!("ETag: \"{}\"\r\n", FileDigest::of_bytes(&body).sha256),
                        body,
                    )
                }
                Err(_) => error(404, "EntryNotFound"),
            }
        }
        _ => error(401, "RepoNotFound"),
    };
    let head = format!(
        "HTTP/1.1 {status} \r\nX-Repo-Commit: {commit}\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let _ = link.write_all(&[head.as_bytes(), if is_get { &body } else { &[] }].concat());
}

#[test]
fn only_what_is_needed_is_fetched_and_the_cache_serves_offline() {
    let folder = with_model("llama2");
    let hub = Hub::serve(folder.path("."));
    folder.write("model/pytorch_model.bin", "large");
    let supported = edit(&folder, "model/config.json", |config| {
        config["model_type"] = "mamba".into()
    });
    hub.build(&folder, "open/model", "").fails(1, "llm-unsupported");
    assert_eq!(hub.take_downloads(), ["config.json"]);

    folder.write("model/config.json", supported);
    let built = hub.build(&folder, "gated/model", TOKEN).ok().json();
    let mut downloads = hub.take_downloads();
    downloads.push("pytorch_model.bin".into());
    downloads.sort();
    assert_eq!(downloads, folder.list("model"));
    assert!(folder.path("hf/hub/models--gated--model/refs/main").exists());

    fs_err::remove_dir_all(folder.path("model")).unwrap();
    let offline = hub.build(&folder, "gated/model --offline", "").ok().json();
    assert_eq!(offline["manifest"], built["manifest"]);
    let finding = hub
        .build(&folder, "open/other --offline", "")
        .fails(2, "model-download-failed");
    assert!(
        finding["message"].to_string().contains("not in the hub's cache"),
        "{finding}"
    );
}

#[test]
fn a_gguf_file_is_fetched_by_name_and_each_failure_is_told_apart() {
    let folder = Folder::new();
    let hub = Hub::serve(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llm"));
    for (id, words) in [
        ("gated/gguf", "is gated"),
        ("open/nothing", "no such model"),
        ("cut/gguf", "Check the network"),
        ("open/gguf", "Name one of its GGUF files"),
    ] {
        let finding = hub.build(&folder, id, "").fails(2, "model-download-failed");
        assert!(finding.to_string().contains(words), "{finding}");
    }
    hub.build(&folder, "open/gguf/split-00001-of-00002.gguf", "").ok();
    assert_eq!(
        hub.take_downloads(),
        ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"]
    );
}
