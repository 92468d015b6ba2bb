//! `check`: a line for each verdict, and the conclusion.

use std::collections::BTreeSet;

use super::text::holders;
use super::text::page::{Page, WIDTH};
use crate::check::{Grounds, Verdict};
use crate::model::{Report, Severity};
use crate::words;

const MAX_LINES: usize = 3;
const INDENT: &str = "      ";

pub fn check(report: &Report, verdicts: &[Verdict]) -> String {
    let mut page = Page::default();
    for verdict in verdicts {
        paragraph(&mut page, if verdict.passed { "pass  " } else { "FAIL  " }, &verdict.text);
        let lines = |rows, signed| {
            move |table: &mut Page| holders::lines(table, rows, &report.source, MAX_LINES, signed)
        };
        match &verdict.grounds {
            Grounds::None => {}
            Grounds::Peak(rows) => indented(&mut page, lines(rows, false)),
            Grounds::Gap(rows) => indented(&mut page, lines(rows, true)),
            Grounds::Finding(related, finding) => {
                for text in related {
                    paragraph(&mut page, INDENT, text);
                }
                let frames = words::stack(finding, MAX_LINES, &report.source).into_iter().map(Vec::from);
                indented(&mut page, |table| table.table("<", frames));
                paragraph(&mut page, INDENT, &format!("Fix: {}", finding.fix));
            }
        }
    }
    let passed = verdicts.iter().all(|verdict| verdict.passed);
    page.heading(&format!("Run {} {}.", report.run.id, if passed { "passed" } else { "failed" }));
    let serious = report.findings.iter().filter(|finding| finding.severity > Severity::Info);
    let codes: BTreeSet<_> = serious.map(|finding| finding.code).collect();
    if passed && !codes.is_empty() {
        let codes = words::list(codes);
        page.paragraph(&format!("It has warnings, which fail it only with --fail-on: {codes}."));
    }
    page.finish()
}

fn paragraph(page: &mut Page, label: &str, text: &str) {
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(label)
        .subsequent_indent(INDENT)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    for line in textwrap::wrap(&words::clean(text), options) {
        page.verbatim(&line);
    }
}

fn indented(page: &mut Page, write: impl FnOnce(&mut Page)) {
    let mut table = Page::default();
    write(&mut table);
    table.finish().lines().for_each(|line| page.verbatim(&format!("{INDENT}{line}")));
}
