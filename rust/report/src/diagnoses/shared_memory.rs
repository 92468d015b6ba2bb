//! Shared memory or open descriptors grow toward their limit.

use std::collections::BTreeMap;

use memprof_format::tables::{HolderKind, HolderRow};
use memprof_format::{Bytes, Device};

use super::{WARNS_FROM, by_size};
use crate::advice::growth;
use crate::evidence::{DeviceEvidence, Rise};
use crate::model::{Finding, Severity};
use crate::words;

/// A quarter of the limit that most systems set.
const MANY_DESCRIPTORS: i64 = 256;
const FEW_DESCRIPTORS: i64 = 32;

/// Tensors from a worker that one variable keeps.
struct WorkerTensors<'a> {
    holder: &'a HolderRow,
    bytes: Bytes,
    tensors: i64,
    tensors_per_step: f64,
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    if evidence.device != Device::Cpu {
        return Vec::new();
    }
    let descriptors = evidence.host.descriptors.rise().filter(|rise| rise.steady >= FEW_DESCRIPTORS);
    // The node's figure may be another job's doing, and the process's only a dataset being read.
    let [mapped, used] =
        evidence.host.shared.each_ref().map(|trend| trend.rise().filter(|rise| rise.steady >= WARNS_FROM.0));
    let shared = mapped.and(used);
    let mut finding = evidence.finding(None);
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
        (descriptors.map_or(0.0, Rise::per_step), shared.map_or(0.0, Rise::per_step))
    } else {
        return Vec::new();
    };
    project(evidence, descriptors_per_step, bytes_per_step, &mut finding);
    vec![finding]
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
        // Of a long container only the ends are walked, so there the count stands still.
        let is_growing = gained * 4.0 >= overall * 3.0 || tensors(last) >= 2048;
        (is_growing && tensors(last) >= 8).then(|| WorkerTensors {
            holder: last.iter().max_by_key(|row| row.blocks).unwrap_or(&last[0]),
            bytes: last.iter().map(|row| row.bytes).sum(),
            tensors: tensors(last),
            tensors_per_step: gained.max(overall),
        })
    });
    roots.max_by_key(|kept| kept.tensors)
}

fn project(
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
        limits.map(|(room, rate, limit)| (words::bytes(room.max(0) as f64 / rate).0, limit)).min()
    else {
        return;
    };
    finding.figures.insert("steps_left", left);
    finding.message =
        format!("{} The limit of {limit} is {} away.", finding.message, words::about(left, "step"));
    if left < growth::steps_to_go(evidence, false).0 {
        finding.severity = Severity::Warning;
    }
}
