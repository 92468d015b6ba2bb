//! `check`: a line for each verdict, and the conclusion.

use super::text::holders;
use super::text::page::{Page, WIDTH};
use crate::check::Verdict;
use crate::{Report, words};

const MAX_LINES: usize = 3;
const INDENT: &str = "      ";

pub fn check(report: &Report, verdicts: &[Verdict]) -> String {
    let mut page = Page::default();
    for verdict in verdicts {
        let options = textwrap::Options::new(WIDTH)
            .initial_indent(if verdict.passed { "pass  " } else { "FAIL  " })
            .subsequent_indent(INDENT)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(&words::clean(&verdict.text), options).iter().for_each(|line| page.verbatim(line));
        if !verdict.lines.is_empty() {
            let mut lines = Page::default();
            holders::lines(&mut lines, verdict.lines, &report.source, MAX_LINES, false);
            lines.finish().lines().for_each(|line| page.verbatim(&format!("{INDENT}{line}")));
        }
    }
    let outcome = if verdicts.iter().all(|verdict| verdict.passed) { "passed" } else { "failed" };
    page.heading(&format!("Run {} {outcome}.", report.run.id));
    page.finish()
}
