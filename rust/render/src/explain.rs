//! `explain` with no code: each diagnosis, with the first sentence of its page.

use memprof_report::diagnoses;
use memprof_report::model::FindingCode;

use crate::text::page::{Page, WIDTH};

pub fn codes() -> String {
    let mut page = Page::default();
    let column = FindingCode::ALL.iter().map(|code| code.name().len()).max().unwrap_or(0) + 2;
    for &code in FindingCode::ALL {
        let gist = gist(diagnoses::page(code));
        for (index, line) in textwrap::wrap(&gist, WIDTH - column).iter().enumerate() {
            page.verbatim(&format!("{:column$}{line}", if index == 0 { code.name() } else { "" }));
        }
    }
    page.heading("For one of them: lightning-memprof explain CODE");
    page.finish()
}

fn gist(markdown: &str) -> String {
    let lines = markdown.lines().skip_while(|line| line.is_empty() || line.starts_with('#'));
    let paragraph = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
    paragraph.split_inclusive(". ").next().unwrap_or_default().trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_gist_is_the_first_sentence_under_the_title() {
        let page = "# leak\n\n`self.kept` grows\nin every step. It ends badly.\n\n## Fix\n";
        assert_eq!(super::gist(page), "`self.kept` grows in every step.");
    }
}
