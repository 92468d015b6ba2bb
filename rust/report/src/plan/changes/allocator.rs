//! `allocator=SETTINGS`: the same requests, served under other settings.

use memprof_format::Device;
use memprof_format::tables::SettingsRow;

use super::{Outcome, Price};
use crate::plan::job::{Job, Variant};

/// The settings are added to those that the job has, and the later of two wins.
pub fn apply(job: &Job, variant: &mut Variant, added: &str) -> Outcome {
    if job.device == Device::Cpu {
        return Err("those settings are for a GPU, and this job ran on the CPU".to_owned());
    }
    let (_, text) = assignment(&job.settings, added);
    let settings = text.parse().map_err(|error| format!("{error}"))?;
    if settings == variant.allocator {
        return Err("the job has those settings already".to_owned());
    }
    (variant.allocator, variant.keeps_layout) = (settings, false);
    Ok(Price::default())
}

/// The variable that is in force for the job, and the value that turns on expandable segments and keeps the rest.
pub fn with_expandable_segments(settings: &SettingsRow) -> (&str, String) {
    assignment(settings, "expandable_segments:True")
}

pub fn assignment<'a>(settings: &'a SettingsRow, added: &str) -> (&'a str, String) {
    let key = |setting: &str| setting.split(':').next().map(str::to_owned);
    let recorded = settings.allocator.as_deref().unwrap_or_default().split(',');
    let is_kept = |old: &&str| !old.is_empty() && added.split(',').all(|new| key(new) != key(old));
    let variable = settings.allocator_variable.as_deref().unwrap_or("PYTORCH_CUDA_ALLOC_CONF");
    (variable, recorded.filter(is_kept).chain([added]).collect::<Vec<_>>().join(","))
}
