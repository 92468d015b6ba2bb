//! `allocator=SETTINGS`: the same requests, served under other settings.

use memprof_allocator::Settings;
use memprof_format::{Bytes, Device};

use crate::job::{Job, Variant};
use crate::refusal::Refusal;

/// The settings are added to those that the job has, and the later of two wins.
pub fn apply(job: &Job, variant: &mut Variant, added: &str) -> Result<(), Refusal> {
    if job.setup.device == Device::Cpu {
        return Err(Refusal::OnTheCpu);
    }
    let settings: Settings =
        Settings::overlaid(&job.setup.allocator_text, added).parse().map_err(Refusal::BadSettings)?;
    if settings == variant.allocator {
        return Err(Refusal::AlreadyMade);
    }
    if settings.per_process_memory_fraction != variant.allocator.per_process_memory_fraction {
        let card = job.setup.card.ok_or(Refusal::UnknownCard)?;
        variant.cap = settings.cap(card.unsigned()).map(Bytes::from);
    }
    (variant.allocator, variant.keeps_layout) = (settings, false);
    Ok(())
}
