//! No code and no kind goes without its snapshot and its page.

use std::fs;
use std::path::Path;

use memprof_report::diagnoses;
use memprof_report::model::FindingCode;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap_or_default()
}

#[test]
fn every_code_and_kind_is_in_the_snapshot_of_its_name() {
    for &code in FindingCode::ALL {
        let snapshot = read(&format!("tests/diagnoses/snapshots/{code}.snap"));
        assert!(snapshot.contains(&format!(" {code}")), "{code} has no snapshot");
        for kind in code.kinds() {
            assert!(snapshot.contains(&format!(" {code}/{kind} on ")), "{code}/{kind} has no snapshot");
        }
    }
}

#[test]
fn every_code_has_a_page_that_the_index_links_to() {
    let index = read("../../docs/reference/findings.md");
    for &code in FindingCode::ALL {
        assert!(diagnoses::page(code).starts_with(&format!("# {code}\n")), "{code} has no page");
        for kind in code.kinds() {
            assert!(diagnoses::page(code).contains(&format!("`{kind}`")), "the page of {code} lacks {kind}");
        }
        assert!(index.contains(&format!("(diagnoses/{code}.md)")), "docs/reference/findings.md lacks {code}");
    }
}
