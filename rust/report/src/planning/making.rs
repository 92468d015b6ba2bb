//! Reads the changes that `MemoryChanges` and `apply` are given. It needs no recording.

use memprof_format::Framework;
use memprof_format::tables::SettingsRow;
use memprof_plan::Change;

use super::parse;
use super::spelling::Spelling;
use crate::words;

/// Each change in its usual spelling. The error is a whole message, with what to type for a change that is a setting.
pub fn changes_to_make(texts: &[String], framework: Framework) -> Result<Vec<String>, String> {
    let spelling = Spelling { framework, settings: &SettingsRow::default(), scales_loss: false };
    let changes = Change::in_order(&parse::changes(texts)?);
    if let Some([a, b]) = changes.windows(2).find(|pair| pair[0].excludes(&pair[1])) {
        return Err(words::clean(&format!("only one of {a} and {b} can be made")));
    }
    match changes.iter().find(|change| !spelling.is_made_by_us(change)) {
        Some(change) => Err(format!(
            "{} is a setting of the job's own, so make it yourself:\n{}",
            words::clean(&change.to_string()),
            spelling.setting(change)
        )),
        None => Ok(changes.iter().map(ToString::to_string).collect()),
    }
}
