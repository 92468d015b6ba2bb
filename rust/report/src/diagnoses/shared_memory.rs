//! Shared memory or open descriptors grow toward their limit.
//!
//! The usual cause is a variable that keeps tensors from a data loader's worker. Without one, the host's own
//! figures are all there is to go by.

use std::collections::BTreeMap;

use memprof_format::tables::{HolderKind, HolderRow};
use memprof_format::{Bytes, Device};

use crate::advice::{WARNS_FROM, by_size, finding_at};
use crate::evidence::{DeviceEvidence, FloorRise, StepsToGo};
use crate::model::{Finding, FindingCode, Ratio, Severity, rounded};
use crate::words;

/// A rise in descriptors warns from this many: a quarter of the limit that most systems set.
const MANY_DESCRIPTORS: i64 = 256;
/// A smaller steady rise can be the files that loggers and checkpoints open.
const FEW_DESCRIPTORS: i64 = 32;
/// A variable with fewer tensors from workers may hold just a batch or two.
const MIN_TENSORS: i64 = 8;
/// A variable is still gaining tensors if its latest pace is this much of its mean pace over the stage.
const STILL_GAINING: Ratio = Ratio::new(3, 4);
/// A walk takes 1,024 items from each end of a container, so at this count it cannot see further growth.
const WALKED_ITEMS: i64 = 2048;

/// Tensors from a worker that one variable keeps.
struct WorkerTensors<'a> {
    holder: &'a HolderRow,
    bytes: Bytes,
    tensors: i64,
    tensors_per_step: f64,
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Option<Finding> {
    if evidence.device != Device::Cpu {
        return None;
    }
    let descriptors = evidence.host.descriptors.rise().filter(|rise| rise.steady >= FEW_DESCRIPTORS);
    // Both must rise. The node's use alone may be another job's doing, and what the process has mapped alone
    // may be a dataset in shared memory that is being read.
    let [mapped, used] =
        evidence.host.shared.each_ref().map(|trend| trend.rise().filter(|rise| rise.steady >= WARNS_FROM.0));
    let shared = mapped.and(used);
    let mut finding = finding_at(FindingCode::SharedMemory, evidence, None);
    let (descriptors_per_step, bytes_per_step) = if let Some(kept) = kept(evidence) {
        finding.message = format!(
            "{} keeps {} ({}) that a DataLoader worker sent. Each holds on to shared memory, and as a rule to an \
             open descriptor.",
            kept.holder.path,
            words::count(kept.tensors, "tensor"),
            kept.bytes,
        );
        finding.fix = "Keep tensor.clone() or tensor.tolist(), so that the worker's copy is released.".into();
        (finding.holder, finding.bytes) = (Some(kept.holder.path.clone()), Some(kept.bytes));
        finding.figures.insert("tensors", kept.tensors);
        finding.severity =
            if kept.tensors >= MANY_DESCRIPTORS { Severity::Warning } else { by_size(kept.bytes) };
        (kept.tensors_per_step, kept.tensors_per_step * kept.bytes.0 as f64 / kept.tensors as f64)
    } else if let Some(rise) = shared.or(descriptors) {
        let (what, amount) = match shared {
            Some(_) => ("Shared memory", Bytes(rise.total).to_string()),
            None => ("The number of open descriptors", rise.total.to_string()),
        };
        finding.message =
            format!("{what} rose steadily, by {amount} from step {} to step {}.", rise.steps.0, rise.steps.1);
        finding.fix =
            "Look for batches that are kept, and for files that are opened in each step and not closed."
                .into();
        finding.bytes = shared.map(|rise| Bytes(rise.total));
        finding.severity = if rise.total >= MANY_DESCRIPTORS { Severity::Warning } else { Severity::Info };
        (descriptors.map_or(0.0, FloorRise::per_step), shared.map_or(0.0, FloorRise::per_step))
    } else {
        return None;
    };
    add_outlook(evidence, descriptors_per_step, bytes_per_step, &mut finding);
    Some(finding)
}

/// The variable with the most tensors from workers, if it was still gaining them at the last walk.
fn kept<'a>(evidence: &DeviceEvidence<'a>) -> Option<WorkerTensors<'a>> {
    let mut walks = BTreeMap::<(&str, i32), Vec<&HolderRow>>::new();
    for row in evidence.holders.iter().filter(|row| row.kind == HolderKind::Shared) {
        walks.entry((&row.root, row.walk)).or_default().push(row);
    }
    let walks: Vec<_> = walks.into_values().collect();
    let tensors = |rows: &[&HolderRow]| rows.iter().fold(0, |sum: i64, row| sum.saturating_add(row.blocks));
    let roots = walks.chunk_by(|a, b| a[0].root == b[0].root).filter_map(|walks| {
        let last = walks.last()?;
        let before = walks.iter().rfind(|rows| rows[0].batches < last[0].batches)?;
        let gained = (tensors(last) - tensors(before)) as f64 / (last[0].batches - before[0].batches) as f64;
        let overall = tensors(last) as f64 / last[0].batches.max(1) as f64;
        let is_growing = STILL_GAINING.is_reached(gained, overall) || tensors(last) >= WALKED_ITEMS;
        (is_growing && tensors(last) >= MIN_TENSORS).then(|| WorkerTensors {
            holder: last.iter().max_by_key(|row| row.blocks).unwrap_or(&last[0]),
            bytes: last.iter().map(|row| row.bytes).sum(),
            tensors: tensors(last),
            tensors_per_step: gained.max(overall),
        })
    });
    roots.max_by_key(|kept| kept.tensors)
}

/// Says which limit is reached first, and when.
fn add_outlook(
    evidence: &DeviceEvidence<'_>,
    descriptors_per_step: f64,
    bytes_per_step: f64,
    finding: &mut Finding,
) {
    let Some(last) = &evidence.host.last else { return };
    let descriptors = last.descriptor_limit.zip(last.process.open_descriptors).map(|(limit, open)| {
        (limit.saturating_sub(open), descriptors_per_step, format!("{limit} open descriptors"))
    });
    let shared = last
        .shm_limit_bytes
        .zip(last.shm_used_bytes)
        .map(|(limit, used)| ((limit - used).0, bytes_per_step, format!("{limit} in /dev/shm")));
    let limits = descriptors.into_iter().chain(shared).filter(|(_, rate, _)| *rate > 0.0);
    let Some((left, limit)) =
        limits.map(|(room, rate, limit)| (rounded(room.max(0) as f64 / rate), limit)).min()
    else {
        return;
    };
    finding.figures.insert("steps_left", left);
    finding.message =
        format!("{} The limit of {limit} is {} away.", finding.message, words::about(left, "step"));
    if left < StepsToGo::of_training(evidence).in_stage {
        finding.severity = Severity::Warning;
    }
}
