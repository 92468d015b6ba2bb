//! Decides which steps' traces are kept, and when each is written.

use memprof_format::tables::TraceRole;
use memprof_format::{Bytes, Phase};
use strum::EnumCount;

use super::log::StepSummary;

/// The steady step is the one in which the optimizer steps for this time. By then its state is complete,
/// and DDP has rebuilt its buckets. In a stage that does not train, it is the batch with this number.
const STEADY_UPDATE: u32 = 3;
/// No later step is waited for, in a job that accumulates gradients for long or never steps an optimizer.
const LAST_STEADY_STEP: u64 = 128;
/// A trace that replaces a written one waits until the job has run this many times as many steps, or until
/// its peak is higher by one part in [`NOTABLE_RISE`]. So a leak rewrites its worst step ever more rarely.
const REWRITE_AGE: u64 = 2;
const NOTABLE_RISE: i64 = 10;
/// A higher peak is no reason to hurry once the trace is longer by one part in this many than the role's
/// first. Old blocks are then piling up, and every rewrite would list them all.
const NOTABLE_LENGTHENING: usize = 4;

/// When a role's trace was last written.
#[derive(Clone, Copy)]
struct Written {
    steps: u64,
    peak: Bytes,
    /// The events and blocks of the first that was.
    first_entries: usize,
}

#[derive(Default)]
pub struct Selection {
    /// All that have ended, with setup and validation's batches.
    steps: u64,
    /// Those of the stage's own batches.
    batches: u64,
    trains: bool,
    updates: u32,
    steady_has_update: bool,
    worst: Option<Bytes>,
    worst_evaluation: Option<Bytes>,
    highest_in_batches: Bytes,
    highest_outside: Bytes,
    written: [Option<Written>; TraceRole::COUNT],
}

/// Returns whether `peak` is the highest so far.
fn raise(highest: &mut Option<Bytes>, peak: Bytes) -> bool {
    let rises = Some(peak) > *highest;
    *highest = (*highest).max(Some(peak));
    rises
}

fn trains(step: &StepSummary) -> bool {
    [Phase::Forward, Phase::Backward, Phase::Optimizer].into_iter().any(|phase| step.has(phase))
}

/// Setup has a `validation` phase too, where it leads into the sanity check.
fn evaluates(step: &StepSummary) -> bool {
    step.has(Phase::Test)
        || step.has(Phase::Predict)
        || step.has(Phase::Validation) && !matches!(step.first_phase, Some(Phase::Setup | Phase::Between))
}

impl Selection {
    /// The roles that a step takes over as it ends.
    pub fn roles(&mut self, step: &StepSummary) -> Vec<TraceRole> {
        self.steps += 1;
        self.trains |= trains(step);
        let mut roles = Vec::from_iter(step.has_failure.then_some(TraceRole::Oom));
        if step.position.validation_batch.is_some() {
            self.highest_in_batches = self.highest_in_batches.max(step.peak);
            roles.extend(raise(&mut self.worst_evaluation, step.sure_peak).then_some(TraceRole::Evaluation));
        } else if trains(step) || !self.trains && evaluates(step) {
            self.highest_in_batches = self.highest_in_batches.max(step.peak);
            self.add_batch(step, &mut roles);
        } else if step.peak > self.highest_outside.max(self.highest_in_batches) {
            self.highest_outside = step.peak;
            roles.push(TraceRole::Outside);
        }
        // A device that holds nothing has nothing to show.
        roles.retain(|role| step.peak > Bytes::ZERO || *role == TraceRole::Oom);
        roles
    }

    fn add_batch(&mut self, step: &StepSummary, roles: &mut Vec<TraceRole>) {
        let has_update = step.has(Phase::Optimizer) || !self.trains;
        if self.batches == 0 {
            roles.push(TraceRole::First);
        } else {
            let is_early = self.updates < STEADY_UPDATE && self.batches <= LAST_STEADY_STEP;
            // Under accumulation, only the step with the update shows all that training needs.
            if is_early && (has_update || !self.steady_has_update) {
                self.steady_has_update = has_update;
                roles.push(TraceRole::Steady);
            }
            roles.extend(raise(&mut self.worst, step.sure_peak).then_some(TraceRole::Worst));
        }
        self.batches += 1;
        self.updates = self.updates.saturating_add(has_update.into());
    }

    pub fn peaks_outside_batches(&self) -> bool {
        self.highest_outside > self.highest_in_batches
    }

    /// Whether a flush that is not urgent writes a trace that has this peak, and this many events and blocks.
    pub fn is_due(&self, role: TraceRole, peak: Bytes, entries: usize) -> bool {
        // Setup is the highest so far in every job, and is nearly always outdone by the first batch.
        let may_be_outdone = role == TraceRole::Outside && self.batches == 0;
        !may_be_outdone
            && self.written[role as usize].is_none_or(|written| {
                let has_risen = peak - written.peak > Bytes(written.peak.0 / NOTABLE_RISE);
                let is_no_longer =
                    entries <= written.first_entries + written.first_entries / NOTABLE_LENGTHENING;
                self.steps >= written.steps.saturating_mul(REWRITE_AGE) || has_risen && is_no_longer
            })
    }

    pub fn mark_written(&mut self, role: TraceRole, peak: Bytes, entries: usize) {
        let first_entries = self.written[role as usize].map_or(entries, |written| written.first_entries);
        self.written[role as usize] = Some(Written { steps: self.steps, peak, first_entries });
    }
}
