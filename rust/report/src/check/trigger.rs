//! What `--fail-on` names: a diagnosis, or a severity and all worse ones.

use std::fmt;

use crate::model::{Finding, FindingCode, Severity};
use crate::words;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Code(FindingCode),
    AtLeast(Severity),
}

/// The code that `text` spells, in any case and with `_` for `-`.
pub fn code(text: &str) -> Option<FindingCode> {
    text.trim().to_lowercase().replace('_', "-").parse().ok()
}

impl Trigger {
    /// A list with commas or spaces between its words.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        let words = text.split(|character: char| character == ',' || character.is_whitespace());
        let mut words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        // An unset variable in a CI script must not turn the gate off.
        if words.is_empty() {
            words.push("");
        }
        words.into_iter().map(Self::new).collect()
    }

    fn new(word: &str) -> Result<Self, String> {
        match word.to_lowercase().as_str() {
            "warning" | "warnings" => Ok(Self::AtLeast(Severity::Warning)),
            "error" | "errors" => Ok(Self::AtLeast(Severity::Error)),
            _ => code(word).map(Self::Code).ok_or_else(|| {
                format!(
                    "{word:?} is not warning, error or one of the codes: {}",
                    words::list(FindingCode::ALL)
                )
            }),
        }
    }

    pub fn matches(self, finding: &Finding) -> bool {
        match self {
            Self::Code(code) => finding.code == code,
            Self::AtLeast(severity) => finding.severity >= severity,
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => f.write_str(code.name()),
            Self::AtLeast(Severity::Error) => f.write_str("an error"),
            Self::AtLeast(severity) => write!(f, "a {severity} or worse"),
        }
    }
}
