//! Turns evidence into findings. A diagnosis is one file, one line here, and one page of the docs.

struct Diagnosis {
    code: &'static str,
    page: &'static str,
}

const ALL: &[Diagnosis] = &[];

/// Every diagnosis's code.
pub fn codes() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|diagnosis| diagnosis.code)
}

/// A diagnosis's page of the docs, as Markdown.
pub fn page(code: &str) -> Option<&'static str> {
    ALL.iter().find(|diagnosis| diagnosis.code == code).map(|diagnosis| diagnosis.page)
}
