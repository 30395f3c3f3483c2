//! The layering that docs/architecture.md describes, read off the sources.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

/// Each Rust file under a folder of the repository, by its path within that folder, without its comments.
fn sources(folder: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let mut all = Vec::new();
    for entry in walkdir::WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs_err::read_to_string(&path).unwrap();
            let code: Vec<_> = text
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"))
                .collect();
            all.push((path.strip_prefix(&root).unwrap().to_owned(), code.join("\n")));
        }
    }
    assert!(all.len() > 3, "{folder}");
    all
}

/// The first segment of each path that `text` begins with: one path, or several in braces.
fn first_segments(text: &str) -> Vec<String> {
    let word = |text: &str| {
        text.trim_start()
            .chars()
            .take_while(|c| c.is_alphanumeric() || *c == '_')
            .collect()
    };
    if !text.starts_with('{') {
        return vec![word(text)];
    }
    let mut segments = Vec::new();
    let mut depth = 0;
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        if depth == 0 {
            break;
        }
        if depth == 1 && (c == '{' || c == ',') {
            segments.push(word(&text[at + 1..]));
        }
    }
    segments
}

/// For each top-level module of a crate, the others that it uses.
fn dependencies(folder: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut all = BTreeMap::<String, BTreeSet<String>>::new();
    for (path, code) in sources(folder) {
        let module = path
            .with_extension("")
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned();
        // An exported macro has to go through the crate's root.
        let product = code.split("#[cfg(test)]").next().unwrap().replace("$crate::", "");
        let used = product
            .split("crate::")
            .skip(1)
            .flat_map(first_segments)
            .filter(|other| *other != module);
        all.entry(module.clone()).or_default().extend(used);
    }
    all.remove("lib");
    all.remove("bin");
    all
}

#[test]
fn no_crate_has_a_cycle_among_its_modules() {
    for folder in ["src", "crates/compiler/src", "crates/ir/src", "crates/runtime/src"] {
        let mut left = dependencies(folder);
        // A type that is taken from the crate's root hides which module it comes from.
        let hidden: Vec<_> = left
            .iter()
            .filter(|(_, used)| used.iter().any(|name| name.starts_with(char::is_uppercase)))
            .collect();
        assert!(hidden.is_empty(), "{folder}: {hidden:?}");
        while let Some(lowest) = left
            .keys()
            .find(|module| left[*module].iter().all(|used| !left.contains_key(used)))
        {
            left.remove(&lowest.clone());
        }
        assert!(left.is_empty(), "{folder}: {left:#?}");
    }
}

#[test]
fn the_compiler_names_no_flag_of_the_command_line() {
    for folder in [
        "crates/ir/src",
        "crates/frontend/src",
        "crates/compiler/src",
        "crates/llm/src",
    ] {
        for (path, code) in sources(folder) {
            let flag = code
                .split("--")
                .skip(1)
                .find(|rest| rest.starts_with(|c: char| c.is_ascii_lowercase()));
            assert_eq!(
                flag.and_then(|rest| rest.lines().next()),
                None,
                "{folder}/{}",
                path.display()
            );
        }
    }
}
