//! Splits a training step's memory into what grows with the batch and what does not.
//!
//! The peak moves as the batch grows: from the optimizer's step, or the end of backward, to where
//! the activations are highest. So the split is made at every moment of the steady step's trace, and each
//! moment that is the peak at some batch size is kept.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use memprof_format::tables::{ScalingRow, SettingsRow, TraceAction, TraceBlock};
use memprof_format::{Bytes, Category, Device, Phase};

use crate::read::{Life, SegmentFacts, Trace};

/// Above this share of the peak, a large request may find no free segment to itself.
const CROWDED: f64 = 0.8;
/// A workspace is released within this many events of being made.
const EVENTS_OF_ONE_CALL: usize = 3;

/// Recordings from before there were traces hold the moments themselves.
pub fn moments(facts: &SegmentFacts, device: Device) -> Vec<ScalingRow> {
    match facts.steady.as_ref().filter(|trace| trace.row.device == device) {
        Some(trace) => split(trace, &facts.settings),
        None => facts.scaling.iter().filter(|row| row.device == device).cloned().collect(),
    }
}

fn lasts_one_call(life: Life) -> bool {
    life.born.zip(life.freed).is_some_and(|(born, freed)| freed - born <= EVENTS_OF_ONE_CALL)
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

/// Sizes that are as large as a parameter, each with how many blocks it may still explain.
#[derive(Clone, Default)]
struct Allowance(BTreeMap<Bytes, i64>);

impl Allowance {
    fn add(&mut self, size: Bytes, blocks: i64) {
        let left = self.0.entry(size).or_default();
        *left = left.saturating_add(blocks);
    }

    fn take(&mut self, size: Bytes, device: Device) -> bool {
        let Some((&size, left)) = self.0.range_mut(requests(size, device)).next_back() else { return false };
        *left -= 1;
        if *left <= 0 {
            self.0.remove(&size);
        }
        true
    }
}

/// A step makes, for each parameter, one gradient, and under autocast one cast and its gradient.
struct WeightSized {
    device: Device,
    gradients: Allowance,
    casts: [Allowance; 2],
}

impl WeightSized {
    fn new(trace: &Trace, autocast: bool) -> Self {
        let (device, mut whole, mut half) = (trace.row.device, Allowance::default(), Allowance::default());
        // A parameter that the step replaces is there twice, and the old one is counted.
        let old = trace
            .blocks()
            .filter(|(block, life)| block.category == Category::Parameters && life.born.is_none());
        for (block, _) in old {
            let shape = trace.owner(block).and_then(|owner| owner.shape.as_ref());
            let elements =
                shape.and_then(|shape| shape.iter().try_fold(1_i64, |all, side| all.checked_mul(*side)));
            let elements = elements.filter(|elements| *elements > 0);
            let size = elements.map_or(block.bytes.0, |elements| block.bytes.0 / elements * elements);
            whole.add(Bytes(size), block.count);
            if autocast {
                half.add(elements.map_or(Bytes(size / 2), |elements| Bytes(elements) * 2), block.count);
            }
        }
        // An embedding that is tied to the output layer gets a gradient from each, and then their sum.
        if let Some(left) = whole.0.values_mut().next_back().filter(|left| **left == 1) {
            *left += 2;
        }
        for (block, life) in trace.blocks() {
            if block.category == Category::Gradients && life.born.is_some() {
                whole.take(block.bytes, device);
            }
        }
        Self { device, gradients: whole, casts: [half.clone(), half] }
    }

    /// `made_in` is `None` for a block that the step did not allocate.
    fn scales(&mut self, block: &TraceBlock, made_in: Option<Phase>) -> bool {
        let (size, device) = (block.bytes, self.device);
        match (block.category, made_in) {
            (Category::Inputs, _) => true,
            (Category::Activations | Category::Temporaries, Some(phase)) => match phase {
                Phase::Data | Phase::Transfer => true,
                Phase::Forward => !self.casts[0].take(size, device),
                Phase::Backward => !self.casts[1].take(size, device) && !self.gradients.take(size, device),
                _ => false,
            },
            _ => false,
        }
    }
}

fn split(trace: &Trace, settings: &SettingsRow) -> Vec<ScalingRow> {
    let (device, events) = (trace.row.device, &trace.row.events);
    let trains =
        events.iter().any(|event| (event.action, event.phase) == (TraceAction::Allocate, Phase::Forward));
    if trace.row.cut_events > 0 || !trains {
        return Vec::new();
    }
    let workspaces =
        settings.workspace_bytes.as_deref().filter(|_| device != Device::Cpu).unwrap_or_default();
    let is_workspace = |block: &TraceBlock, life| {
        lasts_one_call(life) && workspaces.iter().any(|size| requests(block.bytes, device).contains(size))
    };
    let mut weights = WeightSized::new(trace, settings.mixed_precision);
    // The fixed bytes, and the scaling ones.
    let mut level = [Bytes::ZERO; 2];
    let mut scales = vec![false; trace.row.blocks.len()];
    for (index, (block, _)) in trace.blocks().enumerate().filter(|(_, (_, life))| life.born.is_none()) {
        scales[index] = weights.scales(block, None);
        level[usize::from(scales[index])] += block.bytes * block.count;
    }
    let mut moments = Vec::new();
    for event in events {
        let Some((index, block, life)) = trace.block_of(event) else { continue };
        if event.action == TraceAction::Free {
            level[usize::from(scales[index])] -= block.bytes;
            continue;
        }
        let made_in = (event.action == TraceAction::Allocate).then_some(event.phase);
        scales[index] = !is_workspace(block, life) && weights.scales(block, made_in);
        level[usize::from(scales[index])] += block.bytes;
        // cuDNN makes do with less when a workspace is refused.
        let strands = scales[index] && !lasts_one_call(life);
        moments.extend(made_in.filter(|phase| *phase < Phase::Validation).map(|phase| ScalingRow {
            device,
            step: trace.row.step,
            phase,
            fixed_bytes: level[0],
            scaling_bytes: level[1],
            largest_bytes: block.bytes * i64::from(strands),
        }));
    }
    let factors = (-12..=24).map(|half_octaves| 2_f64.powf(f64::from(half_octaves) / 2.0));
    let mut peaks: Vec<_> = factors.filter_map(|factor| peak_at(&moments, factor)).collect();
    peaks.dedup();
    peaks
}

/// The highest moment with `factor` times the batch, and the largest block that is made near that height.
fn peak_at(moments: &[ScalingRow], factor: f64) -> Option<ScalingRow> {
    let total = |moment: &ScalingRow| moment.fixed_bytes.0 as f64 + moment.scaling_bytes.0 as f64 * factor;
    let (height, peak) =
        moments.iter().rev().map(|moment| (total(moment), moment)).max_by(|a, b| a.0.total_cmp(&b.0))?;
    let crowded = moments.iter().filter(|moment| total(moment) >= height * CROWDED);
    Some(ScalingRow { largest_bytes: crowded.map(|moment| moment.largest_bytes).max()?, ..peak.clone() })
}
