//! The causes that a failure of torch's allocator and one of a CUDA library have in common, and how a step that
//! failed compares with those before it.

use memprof_format::Bytes;
use memprof_format::tables::ShortageRow;

use super::outsiders;
use crate::evidence::{DeviceEvidence, Outsider, UnusualInput};
use crate::model::{Asks, FindingKind};
use crate::words;

/// A message describes this many of the batch's tensors.
const MAX_INPUTS: usize = 2;
/// The name of a batch that is one tensor.
const WHOLE_BATCH: &str = "batch";

pub struct OomCause {
    pub kind: FindingKind,
    pub bytes: Bytes,
    pub holder: Option<String>,
    /// A sentence for the message.
    pub why: String,
    pub fix: String,
    /// What the planner can say in the place of `fix`.
    pub asks: Option<Asks>,
    /// The step's own tensors are what does not fit, so its batch may be to blame.
    pub is_the_steps: bool,
}

impl OomCause {
    pub fn new(kind: FindingKind, bytes: Bytes, why: String, fix: &str) -> Self {
        Self { kind, bytes, holder: None, why, fix: fix.to_owned(), asks: None, is_the_steps: false }
    }

    /// Another process, or a library of this one that allocates outside torch, which has `reserved` bytes.
    pub fn outside(evidence: &DeviceEvidence<'_>, reserved: Bytes) -> Option<Self> {
        const FIND_IT: &str = "Find it with nvidia-smi, and stop it or limit its pool.";
        let outsider = Outsider::of(evidence, reserved)?;
        let cause = |kind, why, fix| Self::new(kind, outsider.avoidable_bytes(), why, fix);
        Some(match outsider {
            Outsider::Processes { bytes, largest: Some(process) } => {
                let graphics = process.graphics == Some(true);
                let why = format!(
                    "The cause is other processes, which hold {bytes} of the card. The largest is {}.",
                    outsiders::name(process.pid, graphics)
                );
                let cause = cause(FindingKind::OtherProcess, why, outsiders::fix(Some(graphics)));
                Self { holder: Some(format!("pid {}", process.pid)), ..cause }
            }
            Outsider::Processes { bytes, largest: None } => cause(
                FindingKind::OtherProcess,
                format!(
                    "The cause is outside this process: {bytes} of the card is in use, mostly by processes that NVML does not list."
                ),
                outsiders::fix(None),
            ),
            Outsider::Library(bytes) => cause(
                FindingKind::OutsideAllocator,
                format!("The cause is outside torch's allocator: a library of this process holds {bytes}."),
                FIND_IT,
            ),
            Outsider::Unknown(bytes) => cause(
                FindingKind::OtherProcess,
                format!(
                    "The cause is outside torch's allocator: another process or a library holds {bytes}."
                ),
                FIND_IT,
            ),
        })
    }

    pub fn private_pools(free: Bytes) -> Self {
        Self::new(
            FindingKind::PrivatePool,
            free,
            format!(
                "The cause is private pools: {free} is free in those of CUDA graphs or of a MemPool, which torch \
                 keeps for them alone."
            ),
            "Delete a graph or a pool once it is no longer needed, with the tensors that were made in it. Graphs \
             that never run at the same time can share one pool.",
        )
    }
}

/// The failures that ended a rank are one finding, and those that it survived another.
pub fn subject(fatal: bool) -> String {
    if fatal { "stopped" } else { "recovered" }.to_owned()
}

/// "The 41 steps before it peaked at ...", if there were any.
pub fn earlier_steps(evidence: &DeviceEvidence<'_>, failure: &ShortageRow) -> Option<String> {
    let earlier = evidence.post_mortem.earlier_steps.get(&evidence.device)?;
    let unit = if failure.validation_batch.is_some() { "validation batch" } else { "step" };
    let (which, bound) = match earlier.count {
        1 => (unit.to_owned(), ""),
        count => (words::count(count, unit), "no more than "),
    };
    let needed = failure.allocated_bytes + failure.requested_bytes;
    Some(if earlier.highest >= needed {
        format!(
            "An earlier {unit} had room for {}, which is no less than this one had come to.",
            earlier.highest
        )
    } else {
        format!(
            "The {which} before it peaked at {bound}{}, and this one needs at least {needed}.",
            earlier.highest
        )
    })
}

/// "In this batch, batch[1] is 11 times longer than usual: ...", if there are any `inputs`.
pub fn unusual_batch(inputs: &[UnusualInput<'_>]) -> Option<String> {
    let clauses = inputs.iter().take(MAX_INPUTS).map(|input| {
        // The first dimension counts samples as a rule, and a single other one their length.
        let more =
            if matches!(input.dimensions()[..], [dimension] if dimension > 0) { "longer" } else { "larger" };
        let times = format!("{:.*}", usize::from(input.times < 10.0), input.times);
        format!(
            "{} is {} times {more} than usual, {:?} against {:?}",
            if input.row.name == WHOLE_BATCH { "the tensor" } else { &input.row.name },
            times.trim_end_matches(".0"),
            input.row.shape,
            input.row.usual_shape
        )
    });
    let clauses: Vec<_> = clauses.collect();
    (!clauses.is_empty()).then(|| format!("In this batch, {}.", clauses.join(", and ")))
}
