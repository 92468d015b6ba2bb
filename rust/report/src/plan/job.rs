//! One stage of one rank on its training device, read for planning.

use memprof_allocator::{Settings, Ties};
use memprof_format::tables::{GrowthRow, PeakRow, SegmentRow, SettingsRow, TraceAction, TraceRole};
use memprof_format::{Bytes, Category, Device, Framework, Phase, SegmentReader};

use super::code::Code;
use super::scaling::Scaling;
use super::step::{Block, Step, StepKind};
use super::{leftovers, replay, unfinished};
use crate::model::StageReport;
use crate::read::{SiteIndex, Trace};

/// A step was given up at a failed request if fewer allocations than this follow. cuDNN catches its own
/// failures, and the step goes on.
const ALLOCATIONS_AFTER_GIVING_UP: usize = 8;
/// Where batches differ in length, these thousandths of the longest are played before each turn of it. What they
/// leave behind, in segments of their own sizes, is what fragments such a job's memory.
const SHORTER_BATCHES: [[i64; 2]; 2] = [[750, 875], [580, 930]];

pub struct Job {
    pub device: Device,
    pub stage: StageReport,
    pub identity: SegmentRow,
    pub settings: SettingsRow,
    pub sites: SiteIndex,
    pub code: Code,
    pub autocast: bool,
    /// The model has a convolution, whether or not that is trained.
    pub convolves: bool,
    pub ties: Ties,
    /// In the order of time.
    pub traces: Vec<Trace>,
    pub recorded: Variant,
    /// The allocator's segments at the start of the earliest trace are known.
    pub has_layout: bool,
    pub measured_peak: Bytes,
    pub failure: Option<unfinished::Failure>,
}

/// The job with some changes made.
#[derive(Clone)]
pub struct Variant {
    pub steps: Vec<Step>,
    pub order: Vec<Turn>,
    pub allocator: Settings,
    /// What was allocated before the first step lies where it did in the recording.
    pub keeps_layout: bool,
}

/// One step as it is played.
#[derive(Clone, Copy)]
pub struct Turn {
    pub step: usize,
    /// How many thousandths of the step's size it has, where it stands for a shorter batch that has no trace.
    pub thousandths: Option<i64>,
}

impl Variant {
    pub fn of_kind(&mut self, kind: StepKind) -> impl Iterator<Item = &mut Step> {
        self.steps.iter_mut().filter(move |step| step.kind == kind)
    }

    /// The last training step that starts with the gradients of the one before, or else the last of all. The
    /// first step finds none, and neither does one that follows Lightning's validation.
    pub fn typical(&self) -> Option<&Step> {
        let finds_gradients =
            |step: &&Step| step.blocks.iter().any(|block| block.old && block.category == Category::Gradients);
        self.steps.iter().filter(|step| step.kind == StepKind::Training).max_by_key(finds_gradients)
    }
}

fn kind_of(trace: &Trace, stage: &StageReport) -> StepKind {
    let has = |phases: &[Phase]| trace.row.events.iter().any(|event| phases.contains(&event.phase));
    match trace.row.role {
        TraceRole::Outside => StepKind::Other,
        _ if trace.row.validation_batch.is_some() => StepKind::Evaluation,
        _ if has(&[Phase::Forward, Phase::Backward, Phase::Optimizer]) => StepKind::Training,
        _ if stage.trains() || has(&[Phase::Setup]) => StepKind::Other,
        _ if has(&[Phase::Validation, Phase::Test, Phase::Predict]) => StepKind::Evaluation,
        _ => StepKind::Other,
    }
}

fn was_given_up(trace: &Trace) -> bool {
    trace.last_failure().is_some_and(|at| {
        let later = trace.row.events[at..].iter().filter(|event| event.action == TraceAction::Allocate);
        later.count() < ALLOCATIONS_AFTER_GIVING_UP
    })
}

fn read_traces(segment: &SegmentReader, device: Device) -> Result<Vec<Trace>, String> {
    let mut heads = segment.trace_heads();
    heads.retain(|head| head.device == device);
    let mut traces = Vec::<Trace>::new();
    for head in heads {
        // One step can have several roles. Setup and what follows a validation share their step's number.
        let is_known = |known: &Trace| {
            (known.row.step, known.row.validation_batch, known.row.peak_bytes)
                == (head.step, head.validation_batch, head.peak_bytes)
        };
        if !traces.iter().any(is_known) {
            let trace = Trace::read(segment, device, head.role)
                .map_err(|fault| format!("a trace is damaged: {fault}"))?;
            if trace.row.cut_events > 0 {
                return Err("its steps have more events than a trace holds".to_owned());
            }
            traces.push(trace);
        }
    }
    traces.sort_by_key(|trace| trace.row.time_us);
    if traces.is_empty() {
        return Err(
            "it has no trace of a step. Record the job again with this version, and with the tap on".into()
        );
    }
    Ok(traces)
}

/// The first two numbers of torch's version, in text such as "Python 3.12.1, torch 2.11.0+cu130".
fn ties(versions: &str) -> Ties {
    let version = versions.split(", ").find_map(|part| part.strip_prefix("torch ")).unwrap_or_default();
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    Ties::of_torch(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

impl Job {
    /// The error says why the stage cannot be planned.
    pub fn read(segment: &SegmentReader, stage: &StageReport, device: Device) -> Result<Self, String> {
        let traces = read_traces(segment, device)?;
        let (settings, identity): (SettingsRow, SegmentRow) =
            (segment.last().unwrap_or_default(), segment.last().unwrap_or_default());
        let sites = SiteIndex::read(segment);
        let code = Code::new(&sites);
        let told = settings.allocator.as_deref().filter(|_| device != Device::Cpu).unwrap_or_default();
        let allocator: Settings =
            told.parse().map_err(|error| format!("its allocator cannot be modelled: {error}"))?;
        let steps = traces.iter().enumerate().map(|(index, trace)| {
            let kind = kind_of(trace, stage);
            let is_first = kind == StepKind::Training && trace.row.step.0 == 0;
            Step { is_first, ..Step::new(trace, index, kind, was_given_up(trace)) }
        });
        let mut steps: Vec<_> = steps.collect();
        let scaling = Scaling::new(&traces, &steps, &code, &settings);
        let growth = segment.last_of_each(|row: &GrowthRow| (row.device, row.site));
        let grows =
            |site| growth.iter().any(|row| row.device == device && row.site == sites.growth_site(site));
        for step in &mut steps {
            scaling.classify(step, &traces[step.trace]);
            leftovers::fix_what_gathers(step, grows);
        }
        if stage.framework.is_a_plain_loop() {
            leftovers::follow_their_own_kind(&mut steps, &sites);
        }
        scaling.find_pairs(&mut steps, identity.world_size.into());
        let (autocast, convolves, ties) = (scaling.autocast, scaling.convolves(), ties(&identity.versions));
        let peaks = segment.last_of_each(|row: &PeakRow| (row.device, row.phase, row.first_step));
        let peaks = peaks.iter().filter(|row| row.device == device).map(|row| row.bytes);
        let mut job = Self {
            device,
            stage: stage.clone(),
            has_layout: replay::restore(&traces[0], &allocator, ties, None).is_some(),
            measured_peak: peaks
                .chain(traces.iter().map(|trace| trace.row.peak_bytes))
                .max()
                .unwrap_or_default(),
            recorded: Variant { steps, order: Vec::new(), allocator, keeps_layout: true },
            identity,
            settings,
            sites,
            code,
            autocast,
            convolves,
            ties,
            traces,
            failure: None,
        };
        let given_up = job.traces.iter().rposition(was_given_up);
        job.failure = given_up.and_then(|index| unfinished::complete(&mut job, index));
        job.recorded.order = job.order();
        Ok(job)
    }

    /// The steps in the order of time, and then again, since fragmentation takes a few steps to settle. The
    /// last training step also follows the first, where the job's untraced second step was.
    fn order(&self) -> Vec<Turn> {
        let steps = &self.recorded.steps;
        let first = steps.iter().position(|step| step.is_first);
        let repeats =
            |index: &usize| steps[*index].kind != StepKind::Other && first.is_none_or(|first| *index > first);
        let again: Vec<_> = (0..steps.len()).filter(repeats).collect();
        let mut order: Vec<_> = (0..steps.len()).chain(again.iter().copied()).collect();
        let second = again.iter().find(|index| steps[**index].kind == StepKind::Training);
        if let Some((first, second)) =
            first.zip(second).filter(|(_, second)| self.traces[steps[**second].trace].row.step.0 > 1)
        {
            order.insert(first + 1, *second);
        }
        let longest = self.lengths().into_iter().max().filter(|_| self.varies()).map(|(_, step)| step);
        let mut between = SHORTER_BATCHES.iter();
        let turns = order.into_iter().flat_map(|step| {
            let shorter = (longest == Some(step) && Some(step) != first).then(|| between.next()).flatten();
            shorter
                .into_iter()
                .flatten()
                .copied()
                .map(Some)
                .chain([None])
                .map(move |thousandths| Turn { step, thousandths })
        });
        turns.collect()
    }

    /// For each training step, its largest activation, and its index.
    fn lengths(&self) -> Vec<(Bytes, usize)> {
        let training =
            self.recorded.steps.iter().enumerate().filter(|(_, step)| step.kind == StepKind::Training);
        let largest =
            |step: &Step| step.made(Category::Activations).map(|(block, _)| step.blocks[block].scaling).max();
        training.filter_map(|(index, step)| Some((largest(step)?, index))).collect()
    }

    /// Whether the model of the allocator reproduces every trace that can be played. `None` if none can.
    pub fn replay_is_exact(&self) -> Option<bool> {
        if self.device == Device::Cpu {
            return None;
        }
        let played = self
            .traces
            .iter()
            .filter_map(|trace| replay::is_exact(trace, &self.recorded.allocator, self.ties));
        played.reduce(|all, exact| all && exact)
    }

    pub fn is_lightning(&self) -> bool {
        self.stage.framework == Framework::Lightning
    }

    pub fn is_compiled(&self) -> bool {
        self.recorded
            .steps
            .iter()
            .flat_map(|step| &step.events)
            .any(|event| self.code.at(event.site).compiled)
    }

    /// Whether the traced training steps differ in size, as with sequences of several lengths.
    pub fn varies(&self) -> bool {
        self.lengths().windows(2).any(|pair| pair[0].0 != pair[1].0)
    }

    /// Whether the loss compares the samples of a batch with each other.
    pub fn pairs_samples(&self) -> bool {
        self.recorded.steps.iter().flat_map(|step| &step.blocks).any(|block| block.holds_pairs)
    }

    /// Whether cuDNN tries its algorithms on this job.
    pub fn benchmarks(&self) -> bool {
        self.recorded.steps.iter().flat_map(|step| &step.blocks).any(|block| block.optional)
    }

    /// Whether backward runs a node whose name has this in it.
    pub fn runs(&self, node: &str) -> bool {
        self.recorded
            .typical()
            .is_some_and(|step| step.events.iter().any(|event| self.code.at(event.site).runs(node)))
    }

    /// Whether autocast keeps its copy of a trainable weight until forward ends. It does unless told otherwise.
    pub fn caches_casts(&self) -> bool {
        self.settings.autocast_cache.unwrap_or(true)
    }

    /// The highest reserve in the traces of a job that ran its steps to their ends.
    pub fn measured_reserve(&self) -> Option<Bytes> {
        let events = self.traces.iter().flat_map(|trace| &trace.row.events);
        events.filter_map(|event| event.reserved_bytes).max().filter(|_| self.failure.is_none())
    }

    /// The module of the tensor that owns one of a step's blocks. It is empty if there is none.
    pub fn module_of(&self, step: &Step, block: &Block) -> &str {
        let trace = &self.traces[step.trace];
        trace
            .row
            .blocks
            .get(block.recorded)
            .and_then(|block| trace.owner(block)?.module.as_deref())
            .unwrap_or_default()
    }

    /// In a script with several models, the class that a module's path begins with.
    pub fn model_of<'a>(&self, module: &'a str) -> Option<&'a str> {
        module
            .split('.')
            .next()
            .filter(|_| self.stage.framework.is_a_plain_loop() && !self.code.has_one_model)
    }

    /// A module's path as its model's `get_submodule` takes it.
    pub fn path_in_its_model<'a>(&self, module: &'a str) -> &'a str {
        module[self.model_of(module).map_or(0, str::len)..].trim_start_matches('.')
    }

    /// The training step that changes are judged by. The error is the reason to refuse one that needs it.
    pub fn training_step(&self) -> Result<&Step, String> {
        self.recorded.typical().ok_or_else(|| "this stage does not train".to_owned())
    }
}
