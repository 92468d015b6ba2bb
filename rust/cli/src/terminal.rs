//! Writes results to stdout and everything else to stderr. Only a terminal gets colour, and not
//! under `NO_COLOR`.

use std::io::{self, ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use memprof_report::words;

use crate::error::CommandError;

const MAX_WARNINGS: usize = 20;
const BAD: Style = AnsiColor::Red.on_default().bold();
const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
const GOOD: Style = AnsiColor::Green.on_default().bold();

/// For people. The text has been cleaned, so the only escapes in it are those added here.
pub fn show(text: &str) -> Result<(), CommandError> {
    emit_painted(text, paint)
}

/// A page of the docs, as it is written, with its headings in bold.
pub fn markdown(text: &str) -> Result<(), CommandError> {
    let mut in_code = false;
    emit_painted(text, |line| {
        in_code ^= line.starts_with("```");
        let style = if line.starts_with('#') && !in_code { Style::new().bold() } else { Style::new() };
        format!("{style}{line}{style:#}")
    })
}

fn emit_painted(text: &str, mut paint: impl FnMut(&str) -> String) -> Result<(), CommandError> {
    if anstream::AutoStream::choice(&io::stdout()) == anstream::ColorChoice::Never {
        return emit(text);
    }
    emit(&text.lines().map(|line| paint(line) + "\n").collect::<String>())
}

/// For programs. A reader that has gone, as `head` does, is no failure.
pub fn emit(text: &str) -> Result<(), CommandError> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(CommandError::Output("to stdout".into(), error))
        }
        _ => Ok(()),
    }
}

/// Colours the word that gives a line's verdict.
fn paint(line: &str) -> String {
    let (word, rest) = line.split_at(line.find([' ', ':', '[']).unwrap_or(0));
    let is_label = rest.starts_with([':', '[']) || rest.starts_with("  ") || rest.starts_with(" [");
    let style = match word.to_lowercase().as_str() {
        "error" | "fail" if is_label => BAD,
        "warning" if is_label => DOUBTFUL,
        "pass" if is_label => GOOD,
        _ => return line.to_owned(),
    };
    format!("{style}{word}{style:#}{rest}")
}

pub fn warn(warnings: &[String]) {
    for warning in warnings.iter().take(MAX_WARNINGS) {
        tell("warning", warning);
    }
    if warnings.len() > MAX_WARNINGS {
        tell(
            "warning",
            &format!("and {} more; merge --format json has them all", warnings.len() - MAX_WARNINGS),
        );
    }
}

pub fn tell(level: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(words::clean).collect();
    let _ = writeln!(anstream::stderr(), "{}", paint(&format!("{level}: {}", lines.join("\n  "))));
}
