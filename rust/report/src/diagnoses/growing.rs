//! What the findings on growth have in common: how fast it is, and where it is heading.

use memprof_format::tables::GrowthRow;
use memprof_format::{Bytes, Device, Status};

use super::{by_size, held_by};
use crate::evidence::{Case, Pile};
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
pub fn lines(case: &Case<'_>, pile: &Pile<'_>) -> String {
    let places: std::collections::BTreeSet<_> = pile.sites.iter().map(|site| case.place(*site)).collect();
    match places.len() - 1 {
        0 => case.spell(pile.sites[0]),
        more => format!("{} and {}", case.spell(pile.sites[0]), words::count(more, "more line")),
    }
}

/// "12.0 MiB a step".
pub fn rate(pile: &Pile<'_>, growth: &GrowthRow) -> String {
    if pile.bytes_per_step < 1.0 {
        return format!("less than a byte a {}", unit(growth));
    }
    format!("{} a {}", words::bytes(pile.bytes_per_step), unit(growth))
}

/// The steps that the stage still had to run, and those of them that are in the open epoch.
pub fn steps_to_go(case: &Case<'_>, in_validation: bool) -> (i64, i64) {
    let (settings, done) = (case.settings, case.stage.steps);
    let all = settings.total_steps.map_or(ENDLESS, |total| total.saturating_sub(done).max(0));
    let epoch = settings.epoch_steps.filter(|steps| *steps > 0);
    if in_validation {
        let validation = settings.validation_steps.unwrap_or(ENDLESS);
        return (epoch.map_or(validation, |epoch| (all / epoch + 1).saturating_mul(validation)), validation);
    }
    (all, epoch.map_or(all, |epoch| all.min(epoch - done % epoch)))
}

/// A finding on a pile, whose message begins with `opening` and goes on to say where the growth leads.
pub fn finding(case: &Case<'_>, pile: &Pile<'_>, opening: &str, fix: String) -> Finding {
    let mut finding = Finding {
        severity: by_size(pile.bytes),
        bytes: Some(pile.bytes),
        holder: pile.path(),
        message: opening.to_owned(),
        fix,
        subject: held_by(case, pile.holder.map_or("", |holder| &holder.root)),
        ..case.finding(Some(pile.sites[0]))
    };
    let Some(growth) = pile.growth else { return finding };
    let per_step = words::bytes(pile.bytes_per_step).0;
    finding.figures.extend([
        ("bytes_per_step", per_step),
        ("blocks", pile.blocks),
        ("since_step", pile.since.0),
    ]);
    let held = format!("{} in {}", pile.bytes, words::count(pile.blocks.max(1), "tensor"));
    if pile.is_cleared() {
        finding.message = format!("{opening} It reaches {held} before the epoch's end clears it.");
        return finding;
    }
    finding.message = format!("{opening} It has grown by {held} since step {}.", pile.since);
    // A dataset's cache stops growing once an epoch has touched all of it.
    if pile.is_in_a_dataset() && !growth.outlived_an_epoch {
        finding.severity = Severity::Info;
    }
    if case.stage.status != Status::Oom {
        project(case, growth, pile.bytes, &mut finding);
    }
    finding
}

/// On the host, a small tensor costs less for its data than for the objects that describe it.
fn cost_per_step(case: &Case<'_>, pile: &Pile<'_>) -> f64 {
    let objects = if case.device == Device::Cpu { pile.blocks as f64 * OBJECT_BYTES } else { 0.0 };
    pile.bytes_per_step * (1.0 + objects / pile.bytes.0.max(1) as f64)
}

fn project(case: &Case<'_>, growth: &GrowthRow, grown: Bytes, finding: &mut Finding) {
    let Some(((limit, _), peak)) = case.limit.zip(case.highest(|_| true)) else { return };
    let alike = |pile: &&Pile<'_>| {
        !pile.is_cleared() && pile.growth.is_some_and(|other| other.in_validation == growth.in_validation)
    };
    let rate: f64 = case.piles.iter().filter(alike).map(|pile| cost_per_step(case, pile)).sum();
    let room = (limit - peak.bytes).max(Bytes::ZERO);
    let left = words::bytes(room.0 as f64 / rate).0;
    let (in_job, in_epoch) = steps_to_go(case, growth.in_validation);
    finding.figures.insert("steps_left", left);
    let memory = if case.device == Device::Cpu { "memory".to_owned() } else { case.device.to_string() };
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
