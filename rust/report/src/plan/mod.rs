//! Says what a job would need after a change, from the traces of one real run.
//!
//! A [`Job`] has the traced steps, with each block's size split into a fixed part and one that follows the
//! batch. A change rewrites those steps. A [`Program`] chains them, and plays them through the model of torch's
//! allocator. A figure that cannot be worked out is refused with its reason, and never guessed.

mod candidates;
mod caps;
mod change;
mod changes;
mod code;
mod fit;
mod job;
mod leftovers;
mod making;
mod notes;
mod pairs;
mod pattern;
mod program;
mod replay;
mod scaling;
mod step;
mod unfinished;

use std::cmp::Reverse;
use std::sync::OnceLock;

pub use candidates::expandable_segments;
pub use change::Change;
pub use changes::allocator::with_expandable_segments;
use fit::Search;
use job::Job;
pub use making::changes_to_make;
use memprof_format::{Bytes, Device, Phase, SegmentReader};
pub use pattern::in_a_model as matching_modules;
use program::{Outcome, Program};
use rayon::prelude::*;

use crate::model::{Demand, Plan, PlanOption, Ratio, RefusedChange, SameTraining, StageReport};

/// A change helps if it saves this much of the peak, or of the cap that the job needs. Less is within what
/// the allocator's layout changes by itself.
const MIN_SAVING: Ratio = Ratio::new(1, 100);
/// The traces stand for the job if they come this close to its measured peak.
const MAX_UNTRACED: Ratio = Ratio::new(1, 50);

/// Whether to search for the smallest cap of each option, which takes most of the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    PeaksOnly,
    WithNeeds,
}

pub struct Planner {
    job: Job,
    /// The job's steps, played with no change.
    unchanged: Outcome,
    replay_is_exact: Option<bool>,
    overview: OnceLock<Plan>,
}

impl Planner {
    /// The error says why the stage cannot be planned.
    pub fn read(segment: &SegmentReader, stage: &StageReport, device: Device) -> Result<Self, String> {
        let job = Job::read(segment, stage, device)?;
        let unchanged =
            Program::new(&job, &job.recorded).play(None).ok_or("its trace has a size that cannot be")?;
        Ok(Self { replay_is_exact: job.replay_is_exact(), job, unchanged, overview: OnceLock::new() })
    }

    pub fn batch_size(&self) -> Option<i64> {
        self.job.settings.batch_size
    }

    /// False if the job ran out of memory before it showed what a whole step needs.
    pub fn knows_a_whole_step(&self) -> bool {
        self.job.failure.is_none_or(|failure| failure.completed)
    }

    /// The job has whole steps, but the one that ran out of memory ran other code.
    pub fn took_another_path(&self) -> bool {
        self.job.failure.is_some_and(|failure| !failure.completed && failure.has_whole_steps)
    }

    /// What the job's peak had beyond its traces, where that is more than the allocator's rounding: a killed
    /// job's last steps, say. No change is taken to lower it.
    fn untraced(&self) -> Bytes {
        let missing = self.job.measured_peak - self.unchanged.peak;
        if missing > MAX_UNTRACED.of(self.job.measured_peak) { missing } else { Bytes::ZERO }
    }

    /// The peak of the job as it is. If it ran out of memory, that is the one that it would have reached.
    pub fn peak(&self) -> Bytes {
        self.predict(self.unchanged.peak)
    }

    /// Steps without a trace shift the allocator's rounding a little. So a played peak is taken relative to that
    /// of the unchanged job, and a change that leaves the peak alone gives the measured one to the byte.
    fn predict(&self, played: Bytes) -> Bytes {
        if self.job.failure.is_some() || self.untraced() > Bytes::ZERO {
            return played + self.untraced();
        }
        let scaled = i128::from(played.0) * i128::from(self.job.measured_peak.0)
            / i128::from(self.unchanged.peak.0.max(1));
        Bytes(scaled.try_into().unwrap_or(i64::MAX))
    }

    pub fn option(&self, changes: &[Change], detail: Detail) -> Result<PlanOption, RefusedChange> {
        let refused = |reason| RefusedChange {
            change: changes.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
            reason,
        };
        if !self.knows_a_whole_step() {
            return Err(refused(notes::without_a_whole_step(self, None)));
        }
        let (variant, price) = changes::apply(&self.job, changes)?;
        let program = Program::new(&self.job, &variant);
        let outcome = program.play(None).ok_or_else(|| refused("no device is that large".to_owned()))?;
        let peak_bytes = self.predict(outcome.peak);
        let needs = outcome.reserved.filter(|_| detail == Detail::WithNeeds).and_then(|_| program.needs());
        Ok(PlanOption {
            changes: changes.iter().map(ToString::to_string).collect(),
            peak_bytes,
            needs_bytes: needs.map(|needs| (needs + self.untraced()).max(peak_bytes)),
            // Where sizes vary, each step that has no trace may have left a segment of its own in the cache.
            reserved_bytes: outcome
                .reserved
                .filter(|_| variant.allocator.expandable_segments || !self.job.varies())
                .map(|reserved| reserved + self.untraced()),
            saves_bytes: self.peak() - peak_bytes,
            phase: outcome.phase,
            estimate: price.estimate || !changes.is_empty() && notes::is_rough(self),
            cost: if price.cost.is_empty() { "none".to_owned() } else { price.cost },
            same_training: changes.iter().map(Change::same_training).max().unwrap_or(SameTraining::Exact),
            code: changes::code(&self.job, changes),
        })
    }

    /// A plan that has no option yet.
    pub fn outline(&self, detail: Detail) -> Plan {
        let recorded = self.option(&[], detail).ok();
        Plan {
            schema: 1,
            rank: self.job.identity.global_rank,
            device: self.job.device,
            stage: self.job.stage.kind,
            recorded: Demand {
                peak_bytes: recorded.as_ref().map(|option| option.peak_bytes),
                needs_bytes: recorded.as_ref().and_then(|option| option.needs_bytes),
                reserved_bytes: self.job.measured_reserve(),
                at_least_bytes: notes::at_least(&self.job),
            },
            options: Vec::new(),
            chosen: None,
            refused: Vec::new(),
            fit_bytes: None,
            largest_batch: None,
            outside_bytes: None,
            replay_is_exact: self.replay_is_exact,
            notes: notes::all(self),
        }
    }

    /// A [survey](Self::survey) of the peaks alone, which several findings and the overview share.
    pub fn overview(&self) -> &Plan {
        self.overview.get_or_init(|| self.survey(Detail::PeaksOnly))
    }

    /// Every change that helps, and the reason against each that cannot be made.
    pub fn survey(&self, detail: Detail) -> Plan {
        let judge = |candidate: Result<Vec<Change>, (&str, &str)>| match candidate {
            Ok(changes) => self.option(&changes, detail),
            Err((change, reason)) => {
                Err(RefusedChange { change: change.to_owned(), reason: reason.to_owned() })
            }
        };
        let candidates = if self.knows_a_whole_step() { candidates::all(&self.job) } else { Vec::new() };
        let (mut plan, judged): (_, Vec<_>) =
            rayon::join(|| self.outline(detail), || candidates.into_par_iter().map(judge).collect());
        let needs = plan.recorded.needs_bytes;
        for outcome in judged {
            match outcome {
                Ok(option) => {
                    let is_a_setting = option.changes.iter().all(|change| change.starts_with("allocator"));
                    let needs_less = needs
                        .zip(option.needs_bytes)
                        .is_some_and(|(before, after)| before - after >= MIN_SAVING.of(before));
                    let helps = if is_a_setting {
                        needs_less
                    } else {
                        option.saves_bytes >= MIN_SAVING.of(self.peak())
                    };
                    plan.options.extend(helps.then_some(option));
                }
                Err(refusal) => plan.refused.push(refusal),
            }
        }
        plan.options.sort_by_key(|option| Reverse(option.saves_bytes));
        plan
    }

    /// The cheapest changes that fit under `cap` on torch's reserve, with those that are `given`.
    pub fn cheapest(&self, given: &[Change], cap: Bytes) -> Option<PlanOption> {
        let changes = self.knows_a_whole_step().then(|| Search::new(self, given, cap).cheapest())??;
        self.option(&changes, Detail::WithNeeds).ok()
    }

    /// The largest smaller batch that fits under `cap` and needs no other change than accumulation.
    pub fn smaller_batch(&self, cap: Bytes) -> Option<PlanOption> {
        let changes = self.knows_a_whole_step().then(|| Search::new(self, &[], cap).batch_alone())??;
        self.option(&changes, Detail::PeaksOnly).ok()
    }

    pub fn largest_batch(&self, given: &[Change], cap: Bytes) -> Option<i64> {
        self.knows_a_whole_step().then(|| Search::new(self, given, cap).largest_batch())?
    }

    /// At the peak with that batch: what each sample adds, the phase, and what does not follow the batch.
    pub fn split_at(&self, batch: i64) -> Option<(Bytes, Phase, Bytes)> {
        let (variant, _) = changes::apply(&self.job, &[Change::Batch(batch)]).ok()?;
        let (sum, scaling) = Program::new(&self.job, &variant).add_up_with_scaling();
        Some((Bytes(scaling.0 / batch.max(1)), sum.phase, sum.peak - scaling + self.untraced()))
    }

    /// What to do about a job that [showed no whole step](Self::knows_a_whole_step) under `cap`.
    pub fn advice_without_a_whole_step(&self, cap: Option<Bytes>) -> String {
        notes::without_a_whole_step(self, cap)
    }
}
