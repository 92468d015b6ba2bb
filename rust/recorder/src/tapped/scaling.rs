//! Splits a training step's memory into what grows with the batch and what does not.
//!
//! The peak moves as the batch grows: from the optimizer's step, or the end of backward, to where
//! the activations are highest. So the split is made at every moment of a few early steps, and each
//! moment that is the peak at some batch size is kept.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use memprof_format::tables::ScalingRow;
use memprof_format::{Bytes, Category, Device, Phase, Step};

use super::blocks::{Block, BlockKind, Blocks};
use super::census::Counted;
use crate::sites::Purpose;
use crate::timeline::Timeline;

/// Steps are split until the optimizer has stepped this often, so that its state is complete.
const SPLIT_UPDATES: u32 = 3;
/// Step 0 is left out, since it benchmarks and has no optimizer state yet. The end bounds the cost in a
/// job that accumulates gradients for long, or never steps an optimizer.
const SPLIT_STEPS: RangeInclusive<Step> = Step(1)..=Step(128);
/// A step that releases more blocks than this is not split.
const MAX_FREED: usize = 200_000;
/// Above this share of the peak, a large request may find no free segment to itself.
const CROWDED: f64 = 0.8;

/// Whether the step that has just opened is one of those that are split.
pub fn is_split_by_batch(timeline: &Timeline) -> bool {
    let at = timeline.position();
    timeline.updates() < SPLIT_UPDATES && SPLIT_STEPS.contains(&at.step) && at.validation_batch.is_none()
}

/// What is known to be the same for any batch.
#[derive(Default)]
pub struct BatchIndependent {
    /// Whether each parameter is cast to half precision.
    pub autocast: bool,
    /// The sizes of cuBLAS's workspaces, which newer versions of torch take anew for each call.
    pub workspaces: Vec<Bytes>,
}

impl BatchIndependent {
    fn is_workspace(&self, block: &Block, freed: Option<i64>, device: Device) -> bool {
        let sizes = requests(block.kind.size, device);
        lasts_one_call(block, freed)
            && self.workspaces.iter().any(|size| device != Device::Cpu && sizes.contains(size))
    }
}

fn lasts_one_call(block: &Block, freed: Option<i64>) -> bool {
    const EVENTS_OF_ONE_CALL: i64 = 3;
    freed.is_some_and(|freed| freed - block.born <= EVENTS_OF_ONE_CALL)
}

/// The requests that can give a block of this size.
fn requests(size: Bytes, device: Device) -> RangeInclusive<Bytes> {
    // CUDA's allocator rounds up, and does not split less than 1 MiB off a large block.
    let slack = match device {
        Device::Cpu => 0,
        Device::Cuda(_) if size.0 > 1 << 20 => 1 << 20,
        Device::Cuda(_) => 511,
    };
    size - Bytes(slack)..=size
}

/// The blocks that the open step has released, with the events that did.
#[derive(Default)]
pub struct Trace(Vec<(Block, i64)>);

/// Sizes that are as large as a parameter, each with how many blocks it may still explain.
#[derive(Clone, Default)]
struct Allowance(BTreeMap<Bytes, i64>);

impl Allowance {
    fn take(&mut self, size: Bytes, device: Device) -> bool {
        let left = self.0.range_mut(requests(size, device)).rev().find(|(_, left)| **left > 0);
        left.map(|(_, left)| *left -= 1).is_some()
    }
}

/// A step makes, for each parameter, one gradient, and under autocast one cast and its gradient.
struct WeightSized {
    device: Device,
    gradients: Allowance,
    casts: [Allowance; 2],
}

impl WeightSized {
    fn new(device: Device, old: &[Counted], autocast: bool) -> Self {
        let (mut whole, mut half) = (Allowance::default(), Allowance::default());
        for &Counted { ref kind, count, .. } in
            old.iter().filter(|each| each.kind.owner_category() == Some(Category::Parameters))
        {
            let shape = kind.tag.as_ref().and_then(|tag| tag.shape.as_ref());
            let elements = shape.map(|shape| shape.iter().product::<i64>()).filter(|elements| *elements > 0);
            let size = elements.map_or(kind.size.0, |elements| kind.size.0 / elements * elements);
            *whole.0.entry(Bytes(size)).or_default() += count;
            *half.0.entry(Bytes(elements.map_or(size / 2, |elements| elements * 2))).or_default() +=
                count * i64::from(autocast);
        }
        // An embedding that is tied to the output layer gets a gradient from each, and then their sum.
        if let Some(left) = whole.0.values_mut().next_back().filter(|left| **left == 1) {
            *left += 2;
        }
        Self { device, gradients: whole, casts: [half.clone(), half] }
    }

    fn scales(&mut self, kind: &BlockKind, made_in_this_step: bool) -> bool {
        if let Some(category) = kind.owner_category() {
            return category == Category::Inputs;
        }
        let (size, device) = (kind.size, self.device);
        made_in_this_step
            && matches!(kind.site.purpose, Purpose::Forward | Purpose::Other)
            && match kind.site.phase {
                Phase::Data | Phase::Transfer => true,
                Phase::Forward => !self.casts[0].take(size, device),
                Phase::Backward => !self.casts[1].take(size, device) && !self.gradients.take(size, device),
                _ => false,
            }
    }
}

impl Trace {
    pub fn free(&mut self, block: &Block, event: i64) {
        if self.0.len() <= MAX_FREED {
            self.0.push((block.clone(), event));
        }
    }

    /// Called at the end of the step that has the number `now`, before its blocks grow old.
    pub fn split(
        self,
        device: Device,
        (step, now): (Step, u32),
        blocks: &Blocks,
        independent: &BatchIndependent,
    ) -> Vec<ScalingRow> {
        let freed = self.0.iter().map(|(block, event)| (block, Some(*event)));
        let mut lives: Vec<_> = freed.chain(blocks.young().map(|block| (block, None))).collect();
        lives.sort_by_key(|(block, _)| block.born);
        let trained = |(block, _): &(&Block, _)| block.step == now && block.kind.site.phase == Phase::Forward;
        if self.0.len() > MAX_FREED || !lives.iter().any(trained) {
            return Vec::new();
        }
        let old = blocks.list_old();
        let mut weights = WeightSized::new(device, &old, independent.autocast);
        for (block, _) in &lives {
            if block.step == now && block.kind.owner_category() == Some(Category::Gradients) {
                weights.gradients.take(block.kind.size, device);
            }
        }
        // The fixed bytes, and the scaling ones.
        let mut level = [Bytes::ZERO; 2];
        for &Counted { ref kind, count, .. } in &old {
            level[usize::from(weights.scales(kind, false))] += kind.size * count;
        }
        let mut changes = Vec::new();
        for (block, freed) in lives {
            let scales = !independent.is_workspace(block, freed, device)
                && weights.scales(&block.kind, block.step == now);
            let phase =
                Some(block.kind.site.phase).filter(|phase| block.step == now && *phase < Phase::Validation);
            // cuDNN makes do with less when a workspace is refused.
            let strands = scales && !lasts_one_call(block, freed);
            let made = Change { event: block.born, size: block.kind.size, scales, strands, phase };
            changes.push(made);
            changes.extend(freed.map(|event| Change {
                event,
                size: Bytes::ZERO - made.size,
                phase: None,
                ..made
            }));
        }
        changes.sort_by_key(|change| change.event);
        let moments: Vec<_> = changes
            .into_iter()
            .filter_map(|change| {
                level[usize::from(change.scales)] += change.size;
                let [fixed_bytes, scaling_bytes] = level;
                let largest_bytes = change.size * i64::from(change.strands);
                Some(ScalingRow {
                    device,
                    step,
                    phase: change.phase?,
                    fixed_bytes,
                    scaling_bytes,
                    largest_bytes,
                })
            })
            .collect();
        let factors = (-12..=24).map(|half_octaves| 2_f64.powf(f64::from(half_octaves) / 2.0));
        let mut peaks: Vec<_> = factors.filter_map(|factor| peak_at(&moments, factor)).collect();
        peaks.dedup();
        peaks
    }
}

/// A block is made, or with a negative size released.
#[derive(Clone, Copy)]
struct Change {
    event: i64,
    size: Bytes,
    scales: bool,
    strands: bool,
    /// Set where the step's own work makes it.
    phase: Option<Phase>,
}

/// The highest moment with `factor` times the batch, and the largest block that is made near that height.
fn peak_at(moments: &[ScalingRow], factor: f64) -> Option<ScalingRow> {
    let total = |moment: &ScalingRow| moment.fixed_bytes.0 as f64 + moment.scaling_bytes.0 as f64 * factor;
    let peak = moments.iter().rev().max_by(|a, b| total(a).total_cmp(&total(b)))?;
    let crowded = moments.iter().filter(|moment| total(moment) >= total(peak) * CROWDED);
    Some(ScalingRow { largest_bytes: crowded.map(|moment| moment.largest_bytes).max()?, ..peak.clone() })
}
