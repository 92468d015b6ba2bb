//! No code and no kind goes without its snapshot and its page.

use std::fs;
use std::path::Path;

use memprof_report::diagnoses;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap_or_default()
}

#[test]
fn every_code_and_kind_is_in_the_snapshot_of_its_name() {
    for code in diagnoses::codes() {
        let snapshot = read(&format!("tests/diagnoses/snapshots/{code}.snap"));
        assert!(snapshot.contains(&format!(" {code}")), "{code} has no snapshot");
        let rows = diagnoses::page(code).unwrap().lines().filter_map(|line| line.strip_prefix("| `"));
        for kind in rows.filter_map(|row| row.split('`').next()).filter(|kind| *kind != "kind") {
            assert!(snapshot.contains(&format!(" {code}/{kind} on ")), "{code}/{kind} has no snapshot");
        }
    }
}

#[test]
fn every_code_has_a_page_that_the_index_links_to() {
    let index = read("../../docs/findings.md");
    for code in diagnoses::codes() {
        assert!(diagnoses::page(code).unwrap().starts_with(&format!("# {code}\n")), "{code} has no page");
        assert!(index.contains(&format!("(diagnoses/{code}.md)")), "docs/findings.md lacks {code}");
    }
}
