//! Fetches from the Hugging Face hub just the files that a build reads.

mod client;
mod id;

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_llm::{Adapter, Description, gguf_shards, shard_names};

use self::client::{Failure, Message};
pub(crate) use self::id::HubId;
use crate::toolchain::Toolchain;

const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

/// A model on the hub.
pub(crate) struct Repository<'a> {
    pub toolchain: &'a Toolchain,
    pub id: HubId,
}

impl Failure {
    /// Offline, a file that is not in the cache has to be taken for one that the model lacks.
    fn is_absent_file(&self) -> bool {
        self.is_uncached || (self.status == Some(404) && matches!(self.code.as_deref(), None | Some("EntryNotFound")))
    }
}

impl Repository<'_> {
    /// Returns the model's folder in the cache, or its GGUF file. What the small files rule out is refused before the
    /// weights are fetched.
    pub fn fetch_model(&self, adapter: Option<&Adapter>) -> Result<PathBuf> {
        if let Some(file) = &self.id.gguf {
            let shards = gguf_shards(file);
            let folder = self.fetch(&Vec::from_iter(shards.iter().map(String::as_str)), &[])?;
            return Ok(folder.join(&shards[0]));
        }
        let folder = self.fetch(&["config.json"], &[])?;
        hexlift_llm::Config::load(&folder)?;
        let [tokenizer, settings, template] = TOKENIZER_FILES;
        let others = [
            settings,
            template,
            "generation_config.json",
            "model.safetensors.index.json",
        ];
        let folder = self.fetch(&[tokenizer], &others)?;
        Description::load(&folder, adapter)?;
        let shards = shard_names(&folder)?;
        self.fetch(&Vec::from_iter(shards.iter().map(String::as_str)), &[])
    }

    /// Returns a LoRA adapter's folder in the cache.
    pub fn fetch_adapter(&self) -> Result<PathBuf> {
        self.fetch(&["adapter_config.json"], &[])?;
        self.fetch(&["adapter_model.safetensors"], &TOKENIZER_FILES)
    }

    /// Returns the folder of the revision that the first file belongs to.
    fn fetch(&self, required: &[&str], optional: &[&str]) -> Result<PathBuf> {
        let files = [required, optional].concat();
        let mut folder = None;
        for (file, message) in files.iter().zip(client::run(self.toolchain, &self.id, &files)?) {
            match message {
                Message::Fetched { path } => {
                    let depth = Path::new(file).iter().count();
                    folder = folder.or(path.ancestors().nth(depth).map(Path::to_owned));
                }
                Message::Failed(failure) if optional.contains(file) && failure.is_absent_file() => {}
                Message::Failed(failure) => return Err(self.explain(file, failure)),
                _ => break,
            }
        }
        folder.ok_or_else(|| Error::internal("the hub's client answered out of turn"))
    }

    fn explain(&self, file: &str, failure: Failure) -> Error {
        const LOG_IN: &str = "set HF_TOKEN to a token of your account, or run `hf auth login`";
        let id = &self.id;
        let (message, fix) = match (failure.status, failure.code.as_deref()) {
            _ if failure.is_uncached => (
                format!("`{file}` of {id} is not in the hub's cache, and downloads are turned off"),
                "Run the command once without --offline and HF_HUB_OFFLINE, or pass a folder.".to_owned(),
            ),
            (_, Some("GatedRepo")) => (
                format!("{id} is gated"),
                format!("Accept its terms at https://huggingface.co/{}, and {LOG_IN}.", id.repository),
            ),
            (_, Some("RevisionNotFound")) => (
                format!("{} has no revision `{}`", id.repository, id.revision),
                "Name a branch, a tag or a commit of it after the @.".to_owned(),
            ),
            (Some(404), Some("EntryNotFound")) => (format!("{id} has no `{file}`"), self.advice_on_files()),
            (Some(404), None) => (
                format!("`{id}` is no folder or file here, and the hub has no such model with `{file}`"),
                format!("Check the spelling. {}", self.advice_on_files()),
            ),
            (Some(403), _) => (
                format!("the hub forbids access to {id}"),
                format!("If it is gated, accept its terms on its page, and {LOG_IN}."),
            ),
            (Some(401 | 404), _) => (
                format!("`{id}` is no folder or file here, and the hub has no such model, or keeps it private"),
                format!("Check the spelling. For a private model, {LOG_IN}."),
            ),
            (Some(status), _) => (
                format!("the hub answers the request for `{file}` of {id} with the status {status}"),
                "Try again later, and check HF_ENDPOINT if it is set.".to_owned(),
            ),
            (None, _) => (
                format!("cannot fetch `{file}` of {id} from the hub"),
                "Check the network, the proxy, HF_ENDPOINT and the room in the hub's cache. With --offline only that cache is used."
                    .to_owned(),
            ),
        };
        let evidence = Vec::from_iter(failure.text.lines().take(1).map(str::to_owned));
        let finding = Finding::error(Code::ModelDownloadFailed, message, fix).with_evidence(evidence);
        Error::new(ErrorKind::BadInput, [finding])
    }

    /// What to pass instead, by the files that the repository does have.
    fn advice_on_files(&self) -> String {
        let mut files = match client::run(self.toolchain, &self.id, &[]).map(|mut messages| messages.pop()) {
            Ok(Some(Message::Listed { files })) => files,
            _ => Vec::new(),
        };
        if files.iter().any(|file| file == "adapter_config.json") {
            return "It is a LoRA adapter: pass it to --adapter, with the model that it was trained on.".to_owned();
        }
        files.retain(|file| file.ends_with(".gguf") && gguf_shards(file)[0] == *file);
        match files.first() {
            Some(first) => format!("Name one of its GGUF files, as in {}/{first}. It has {}.", self.id, files.join(", ")),
            None => "A model needs config.json, tokenizer.json and safetensors, or a GGUF file. An adapter needs PEFT's files."
                .to_owned(),
        }
    }
}
