//! All that a recording knows, and the calls that move it on. It does no I/O.

mod events;
mod inquiry;
mod script;

use std::sync::Arc;

use events::Waiting;
use inquiry::Inquiry;
pub use inquiry::{Found, Holder, LiveBlock};
use memprof_format::tables::{DeviceRow, NoteRow, ProgressRow, TrafficRow};
use memprof_format::{Bytes, Category, Device, Micros, Phase, SiteId, Source, Status, Step};
use memprof_tap::Interpreter;

use crate::host::HostFacts;
use crate::meter::{AllocatorStats, Meter};
use crate::outbox::Outbox;
use crate::sites::{Rules, Site, Sites};
use crate::tapped::{Owner, Tapped};
use crate::transfers::Transfers;

/// The step that rows are booked to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub step: Step,
    /// Inside a fit, each validation batch is measured like a step of its own.
    pub validation_batch: Option<i64>,
}

/// The state of one segment. It begins in the `setup` phase of step 0.
pub struct Engine {
    position: Position,
    phase: Phase,
    finished_steps: i64,
    /// Set once the segment has ended, with the error that ended it.
    outcome: Option<(Status, Option<String>)>,
    sites: Sites,
    waiting: Vec<Waiting>,
    tap_cuda: bool,
    /// `None` where copies and waits are not recorded.
    transfers: Option<Transfers>,
    pub host: HostFacts,
    pub(crate) meters: Vec<Meter>,
    pub(crate) outbox: Outbox,
    dropped_rows: usize,
    steps_since_flush: u32,
    inquiry: Inquiry,
    awaits_forward: bool,
}

impl Engine {
    pub(crate) fn new(
        interpreter: Option<Interpreter>,
        rules: Rules,
        tap_cuda: bool,
        tap_transfers: bool,
    ) -> Self {
        let mut outbox = Outbox::default();
        Self {
            position: Position::default(),
            phase: Phase::Setup,
            finished_steps: 0,
            outcome: None,
            sites: Sites::new(interpreter, rules, &mut outbox),
            waiting: Vec::new(),
            tap_cuda,
            transfers: tap_transfers.then(Transfers::default),
            host: HostFacts::default(),
            meters: Vec::new(),
            outbox,
            dropped_rows: 0,
            steps_since_flush: 0,
            inquiry: Inquiry::default(),
            awaits_forward: false,
        }
    }

    /// Closes the open phase and opens `phase`.
    pub fn enter(&mut self, phase: Phase) {
        if phase == Phase::Backward {
            self.sites.begin_backward(&mut self.outbox);
        }
        self.inquiry.enter(phase);
        if phase != self.phase {
            self.phase = phase;
            let now = Micros::now();
            self.meters.iter_mut().for_each(|meter| meter.open_phase(phase, now));
        }
    }

    /// Closes the open step, and opens the one at `position` in `phase`.
    pub fn next_step(&mut self, position: Position, phase: Phase) {
        self.end_step();
        (self.position, self.phase) = (position, phase);
        let now = Micros::now();
        self.meters.iter_mut().for_each(|meter| meter.open_step(position, phase, now));
        self.trace_if_early();
    }

    pub fn finish_batch(&mut self) {
        self.finished_steps += 1;
    }

    /// Says how a device is measured. Changing its source starts its figures afresh.
    pub fn declare(&mut self, row: DeviceRow) {
        let same = |meter: &mut Meter| meter.blocks().is_some() == (row.source == Source::Tap);
        self.meters.retain_mut(|meter| meter.device != row.device || same(meter));
        let index = self.index_of(row.device).unwrap_or_else(|| {
            self.meters.push(match row.source {
                Source::Tap => Meter::tapped(row.device, self.position, self.phase),
                Source::Counters => Meter::counted(row.device),
            });
            self.meters.len() - 1
        });
        self.meters[index].uuid.clone_from(&row.uuid);
        self.outbox.devices.push(row);
    }

    pub fn note(&mut self, topic: &str, message: String) {
        self.outbox.notes.push(NoteRow { topic: topic.to_owned(), message });
    }

    /// Names modules by address. `call` is the address of the code that every module call runs.
    pub fn name_modules(&mut self, call: usize, modules: Vec<(usize, String)>) {
        self.sites.name_modules(call, modules);
    }

    /// Takes in blocks, as addresses and sizes, that are older than the recording.
    pub fn adopt(&mut self, device: Device, blocks: &[(usize, usize)]) {
        if let Some(index) = self.index_of(device) {
            for &(address, size) in blocks {
                self.meters[index].adopt(self.phase, address, size.into(), Site::BEFORE_RECORDING);
            }
        }
    }

    /// Sorts `addresses`, by index, into those whose block would take a tag of `category` and
    /// those with no block. Addresses are unique across a process's devices.
    pub fn untagged(&mut self, category: Category, addresses: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let (mut untagged, mut unknown) = (Vec::new(), Vec::new());
        for (index, &address) in addresses.iter().enumerate() {
            match self.tapped().find_map(|tapped| tapped.wants_tag(address, category)) {
                Some(true) => untagged.push(index),
                Some(false) => {}
                None => unknown.push(index),
            }
        }
        (untagged, unknown)
    }

    /// Returns whether there is a block at `address`.
    pub fn tag(&mut self, address: usize, owner: &Arc<Owner>) -> bool {
        self.tapped().any(|tapped| tapped.tag(address, owner))
    }

    /// Tags all of the blocks, or else none: if an address has no block, or two are the same.
    pub fn tag_each(&mut self, owners: &[(usize, &Arc<Owner>)]) -> bool {
        let mut addresses: Vec<_> = owners.iter().map(|(address, _)| *address).collect();
        addresses.sort_unstable();
        let mut is_block = |address| self.tapped().any(|tapped| tapped.block(address).is_some());
        addresses.is_sorted_by(|a, b| a < b)
            && addresses.into_iter().all(&mut is_block)
            && owners.iter().all(|(address, owner)| self.tag(*address, owner))
    }

    /// Whether the open step has a peak that will be listed when it ends.
    pub fn has_new_peak(&mut self) -> bool {
        self.tapped().any(|tapped| tapped.peaks.has_pending())
    }

    /// Whether a parameter, buffer or optimizer state has been freed since the last call.
    pub fn take_lost_owner(&mut self) -> bool {
        self.tapped().fold(false, |lost, tapped| std::mem::take(&mut tapped.lost_an_owner) | lost)
    }

    /// Sets the bytes of the model's and the batch's tensors on `device` that no allocator reports.
    pub fn set_untracked(&mut self, device: Device, bytes: Bytes) {
        if let Some(tapped) = self.index_of(device).and_then(|index| self.meters[index].blocks()) {
            tapped.untracked = bytes;
        }
    }

    /// Books torch's current and peak figures to the open phase of a device that has no tap.
    pub fn read_counters(&mut self, device: Device, current: Bytes, peak: Bytes) {
        if let Some(index) = self.index_of(device) {
            self.meters[index].read_counters(self.phase, current, peak);
        }
    }

    /// Records the statistics, and returns how many events the tap has had from the device.
    pub fn read_allocator(&mut self, device: Device, stats: AllocatorStats) -> u64 {
        let Some(index) = self.index_of(device) else { return 0 };
        let meter = &mut self.meters[index];
        self.outbox.allocator.push(meter.read_allocator(self.position, stats));
        meter.events
    }

    /// The figures of a device that go to a logger.
    pub fn take_series(&mut self, device: Device) -> Vec<(String, Bytes)> {
        self.index_of(device).map(|index| self.meters[index].take_series()).unwrap_or_default()
    }

    /// Whether any stack so far has run through library code with this label.
    pub fn has_seen(&self, label: &str) -> bool {
        self.sites.has_seen(label)
    }

    /// The site of the calling thread.
    pub fn site(&mut self) -> SiteId {
        let stack = self.sites.stack(self.phase);
        self.sites.of(stack, self.phase, &mut self.outbox).id
    }

    /// Brackets the part of a step whose traffic is being estimated.
    pub fn set_sampled(&mut self, sampled: bool) {
        if let Some(index) = self.index_of(Device::Cpu) {
            self.meters[index].set_sampled(self.phase, sampled);
        }
    }

    /// Books the rows to the open step.
    pub fn add_traffic(&mut self, rows: Vec<TrafficRow>) {
        self.outbox
            .traffic
            .extend(rows.into_iter().map(|row| TrafficRow { step: self.position.step, ..row }));
    }

    pub(crate) fn step(&self) -> Step {
        self.position.step
    }

    pub(crate) fn end(&mut self, status: Status, error: Option<String>) {
        self.end_step();
        self.outcome = Some((status, error));
    }

    /// Takes the rows for one flush. Without `all`, the bulky rows that a post-mortem can do
    /// without wait for a later one.
    pub(crate) fn take_rows(&mut self, all: bool) -> Outbox {
        // A step that ends within a flush of its start lists its own peaks soon enough.
        if std::mem::take(&mut self.steps_since_flush) < 2 || all {
            self.tapped().for_each(Tapped::settle_early);
        }
        for meter in &mut self.meters {
            meter.take_rows(all, &self.inquiry.time, &mut self.outbox);
        }
        if let Some(transfers) = self.transfers.as_mut().filter(|_| all) {
            self.outbox.transfers.extend(transfers.take_rows());
        }
        let (status, error) = self.outcome.clone().unwrap_or((Status::Unfinished, None));
        self.outbox.progress.push(ProgressRow {
            time_us: Micros::now(),
            status,
            finished_steps: self.finished_steps,
            step: self.position.step,
            phase: self.phase,
            error,
            dropped_rows: i64::try_from(self.dropped_rows).unwrap_or(i64::MAX),
        });
        std::mem::take(&mut self.outbox)
    }

    pub(crate) fn enforce_limit(&mut self) {
        self.dropped_rows += self.outbox.enforce_limit();
    }

    fn end_step(&mut self) {
        self.split_traced_step();
        for meter in &mut self.meters {
            meter.end_step(self.position, &mut self.outbox);
        }
        self.steps_since_flush = self.steps_since_flush.saturating_add(1);
        self.enforce_limit();
    }

    fn tapped(&mut self) -> impl Iterator<Item = &mut Tapped> {
        self.meters.iter_mut().filter_map(Meter::blocks)
    }

    fn index_of(&self, device: Device) -> Option<usize> {
        self.meters.iter().position(|meter| meter.device == device)
    }
}
