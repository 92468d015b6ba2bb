//! The crate's layers import only what they are meant to, and no diagnosis imports another.

use std::fs;
use std::path::{Path, PathBuf};

/// Each layer, and what it may import besides `model` and `words`.
const LAYERS: [(&str, &[&str]); 12] = [
    ("model", &[]),
    ("words", &[]),
    ("read", &[]),
    ("evidence", &["read"]),
    ("planning", &["read"]),
    ("advice", &["evidence", "planning"]),
    ("diagnoses", &["evidence", "advice"]),
    ("findings", &["evidence"]),
    ("merge", &["read", "evidence", "planning", "advice", "diagnoses", "findings"]),
    ("diff", &[]),
    ("check", &["findings", "diff"]),
    ("watch", &["read", "merge"]),
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The first name of `path`, or of each of its parts if it is a list in braces.
fn first_names(path: &str) -> Vec<&str> {
    fn name(text: &str) -> &str {
        text.trim_start().split(|next: char| !next.is_alphanumeric() && next != '_').next().unwrap()
    }
    if !path.starts_with('{') {
        return vec![name(path)];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (index, character) in path.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => names.push(name(&path[index + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// What the file at `path` under `src` imports and must not. Its comments and its unit tests do not count.
fn violations(path: &Path, text: &str) -> Vec<String> {
    let modules: Vec<_> =
        path.with_extension("").iter().map(|name| name.to_str().unwrap().to_owned()).collect();
    let modules: Vec<_> = modules.iter().map(String::as_str).filter(|name| *name != "mod").collect();
    let Some((layer, allowed)) = LAYERS.iter().find(|(layer, _)| *layer == modules[0]) else {
        return vec!["it is in no layer".into()];
    };
    let lines = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
    let code = lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
    let is_a_diagnosis = *layer == "diagnoses" && modules.len() > 1;
    let may_import = |name: &&str| {
        let is_own = name == layer && !is_a_diagnosis;
        is_own || allowed.contains(name) || (*layer != "model" && ["model", "words"].contains(name))
    };
    let imported = code.split("crate::").skip(1).flat_map(first_names);
    let mut found: Vec<_> =
        imported.filter(|name| !may_import(name)).map(|name| format!("crate::{name}")).collect();
    // That many `super`s lead to the crate's root, or from a diagnosis to where the others are.
    let too_far_up = "super::".repeat(modules.len() - usize::from(is_a_diagnosis));
    found.extend(code.contains(&too_far_up).then_some(too_far_up));
    found
}

#[test]
fn every_file_keeps_to_its_layer() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files(&source).iter().filter(|file| !file.ends_with("lib.rs") && !file.ends_with("tests.rs"))
    {
        let path = file.strip_prefix(&source).unwrap();
        assert_eq!(violations(path, &fs::read_to_string(file).unwrap()), [""; 0], "in {}", path.display());
    }
}

#[test]
fn a_forbidden_import_is_noticed_however_it_is_written() {
    for (path, code) in [
        ("diagnoses/leak.rs", "use super::phase_spike;"),
        ("diagnoses/leak.rs", "crate::diagnoses::phase_spike::check(evidence)"),
        ("diagnoses/leak.rs", "use crate::{\n    model::{Finding, Severity},\n    findings,\n};"),
        ("read/rank.rs", "use super::super::diagnoses;"),
        ("read/mod.rs", "use super::diagnoses;"),
        ("read/rank.rs", "use crate::Report;"),
        ("model/mod.rs", "use crate::words;"),
        ("loose.rs", ""),
    ] {
        assert_eq!(violations(Path::new(path), code).len(), 1, "{path}: {code}");
    }
}
