//! `explain`: a diagnosis's page, or the list of them.

use super::text::page::Page;
use crate::diagnoses;

pub fn explain(code: &str) -> Option<String> {
    diagnoses::page(code).map(str::to_owned)
}

pub fn codes() -> String {
    let mut page = Page::default();
    page.table("<", diagnoses::codes().map(|code| vec![code.to_owned(), gist(code)]));
    page.heading("For one of them: lightning-memprof explain CODE");
    page.finish()
}

/// The first sentence of the page.
fn gist(code: &str) -> String {
    let paragraphs = diagnoses::page(code).unwrap_or_default().split("\n\n");
    let first = paragraphs.map(str::trim).find(|text| !text.starts_with('#')).unwrap_or_default();
    let text = first.replace('\n', " ");
    text.split(". ").next().unwrap_or_default().trim_end_matches('.').to_owned()
}
