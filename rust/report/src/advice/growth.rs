//! What the findings on growth have in common: how fast it is, and where it is heading.

use memprof_format::tables::GrowthRow;
use memprof_format::{Bytes, Device, Status};

use crate::diagnoses::{by_size, held_by};
use crate::evidence::{DeviceEvidence, GrowthGroup};
use crate::model::{Finding, Severity};
use crate::words;

/// A job with no set end is taken to run this long.
const ENDLESS: i64 = 10_000_000;
/// What a tensor's Python and C++ objects take of RSS, going by a list of a million scalars.
const OBJECT_BYTES: f64 = 530.0;

/// What a step is called on the growth's own clock.
pub fn unit(growth: &GrowthRow) -> &'static str {
    if growth.in_validation { "validation batch" } else { "step" }
}

/// "train.py:41", and how many other lines there are.
pub fn lines(evidence: &DeviceEvidence<'_>, group: &GrowthGroup<'_>) -> String {
    let places: std::collections::BTreeSet<_> =
        group.sites.iter().map(|site| evidence.place(*site)).collect();
    match places.len() - 1 {
        0 => evidence.spell(group.sites[0]),
        more => format!("{} and {}", evidence.spell(group.sites[0]), words::count(more, "more line")),
    }
}

/// "12.0 MiB a step".
pub fn rate(group: &GrowthGroup<'_>, growth: &GrowthRow) -> String {
    if group.bytes_per_step < 1.0 {
        return format!("less than a byte a {}", unit(growth));
    }
    format!("{} a {}", words::bytes(group.bytes_per_step), unit(growth))
}

/// The steps that the stage still had to run, and those of them that are in the open epoch.
pub fn steps_to_go(evidence: &DeviceEvidence<'_>, in_validation: bool) -> (i64, i64) {
    let (settings, done) = (evidence.settings, evidence.stage.steps);
    let all = settings.total_steps.map_or(ENDLESS, |total| total.saturating_sub(done).max(0));
    let epoch = settings.epoch_steps.filter(|steps| *steps > 0);
    if in_validation {
        let validation = settings.validation_steps.unwrap_or(ENDLESS);
        return (epoch.map_or(validation, |epoch| (all / epoch + 1).saturating_mul(validation)), validation);
    }
    (all, epoch.map_or(all, |epoch| all.min(epoch - done % epoch)))
}

/// A finding on a pile, whose message begins with `opening` and goes on to say where the growth leads.
pub fn finding(
    evidence: &DeviceEvidence<'_>,
    group: &GrowthGroup<'_>,
    opening: &str,
    fix: String,
) -> Finding {
    let mut finding = Finding {
        severity: by_size(group.bytes),
        bytes: Some(group.bytes),
        holder: group.path(),
        message: opening.to_owned(),
        fix,
        subject: held_by(evidence, group.holder.map_or("", |holder| &holder.root)),
        ..evidence.finding(Some(group.sites[0]))
    };
    let Some(growth) = group.growth else { return finding };
    let per_step = words::bytes(group.bytes_per_step).0;
    finding.figures.extend([
        ("bytes_per_step", per_step),
        ("blocks", group.blocks),
        ("since_step", group.since.0),
    ]);
    let held = format!("{} in {}", group.bytes, words::count(group.blocks.max(1), "tensor"));
    if group.is_cleared() {
        finding.message = format!("{opening} It reaches {held} before the epoch's end clears it.");
        return finding;
    }
    finding.message = format!("{opening} It has grown by {held} since step {}.", group.since);
    // A dataset's cache stops growing once an epoch has touched all of it.
    if group.is_in_a_dataset() && !growth.outlived_an_epoch {
        finding.severity = Severity::Info;
    }
    if evidence.stage.status != Status::Oom {
        project(evidence, growth, group.bytes, &mut finding);
    }
    finding
}

/// On the host, a small tensor costs less for its data than for the objects that describe it.
fn cost_per_step(evidence: &DeviceEvidence<'_>, group: &GrowthGroup<'_>) -> f64 {
    let objects = if evidence.device == Device::Cpu { group.blocks as f64 * OBJECT_BYTES } else { 0.0 };
    group.bytes_per_step * (1.0 + objects / group.bytes.0.max(1) as f64)
}

fn project(evidence: &DeviceEvidence<'_>, growth: &GrowthRow, grown: Bytes, finding: &mut Finding) {
    let Some(((limit, _), peak)) = evidence.limit.zip(evidence.highest(|_| true)) else { return };
    let alike = |group: &&GrowthGroup<'_>| {
        !group.is_cleared() && group.growth.is_some_and(|other| other.in_validation == growth.in_validation)
    };
    let rate: f64 = evidence.growth.iter().filter(alike).map(|group| cost_per_step(evidence, group)).sum();
    let room = (limit - peak.bytes).max(Bytes::ZERO);
    let left = words::bytes(room.0 as f64 / rate).0;
    let (in_job, in_epoch) = steps_to_go(evidence, growth.in_validation);
    finding.figures.insert("steps_left", left);
    let memory =
        if evidence.device == Device::Cpu { "memory".to_owned() } else { evidence.device.to_string() };
    let full =
        format!("At that rate {memory} is full in {}", words::about(left, &format!("more {}", unit(growth))));
    let sure = left < in_epoch || (growth.outlived_an_epoch && left < in_job);
    let ending = match left {
        _ if sure => format!("{full}."),
        _ if left < in_job => format!("{full}, unless an epoch's end clears it."),
        ..ENDLESS => format!("{full}, which is past the stage's end."),
        _ => return,
    };
    finding.message = format!("{} {ending}", finding.message);
    if sure {
        finding.severity = Severity::Warning;
        // A queue that is filling looks the same at first, so the job is told only once it matters.
        let one_in = |parts| grown * parts >= grown + room;
        finding.urgent = one_in(5) || (growth.rises >= 16 && one_in(50)) || growth.rises >= 256;
    }
}
