//! Checks traces against a naive model that keeps every step's events and a copy of its first live set. The
//! limits on events and on old blocks are low in tests, so that many traces reach them.

use std::collections::BTreeMap;

use memprof_format::tables::{Rows, TraceAction, TraceRole, TraceRow};
use memprof_format::{Bytes, Device, Micros, Phase, Step};
use proptest::prelude::*;

use super::kept::MAX_LISTED_OLD;
use super::log::MAX_EVENTS;
use crate::Position;
use crate::devices::Meter;
use crate::growth::GrowthClock;
use crate::sites::{Purpose, Site};

/// What happened, to the block of which address and size, and the total after it.
type NaiveEvent = (TraceAction, Option<(i64, i64)>, i64);

#[derive(Default)]
struct NaiveStep {
    at_start: BTreeMap<i64, i64>,
    events: Vec<NaiveEvent>,
}

impl NaiveStep {
    fn peak(&self) -> i64 {
        self.events.iter().map(|event| event.2).max().unwrap()
    }
}

/// A meter, and the naive model beside it.
struct Job {
    meter: Meter,
    written: Rows,
    phase: Phase,
    live: BTreeMap<i64, i64>,
    steps: Vec<NaiveStep>,
}

fn at(step: usize) -> Position {
    Position { step: Step(step.try_into().unwrap()), validation_batch: None }
}

impl Job {
    fn new(phase: Phase) -> Self {
        let (meter, steps) =
            (Meter::tapped(Device::Cpu, at(0), phase, Micros(0)), vec![NaiveStep::default()]);
        let mut job = Self { meter, written: Rows::default(), phase, live: BTreeMap::new(), steps };
        job.note(TraceAction::Phase, None);
        job
    }

    fn note(&mut self, action: TraceAction, block: Option<(i64, i64)>) {
        self.steps.last_mut().unwrap().events.push((action, block, self.live.values().sum()));
    }

    fn site(&self) -> Site {
        Site::by_itself(2 + self.phase as i32, Purpose::Other, self.phase)
    }

    /// Allocates at an address that is free, and frees one that is not.
    fn toggle(&mut self, address: i64, size: i64) {
        let (site, place) = (self.site(), address.try_into().unwrap());
        if let Some(size) = self.live.remove(&address) {
            self.meter.free(self.phase, place, || site, None, None);
            self.note(TraceAction::Free, Some((address, size)));
        } else {
            self.meter.allocate(Position::default(), place, Bytes(size), site, None);
            self.live.insert(address, size);
            self.note(TraceAction::Allocate, Some((address, size)));
        }
    }

    fn fail(&mut self) {
        self.meter.fail(Position::default(), Bytes(99), self.site(), None);
        self.note(TraceAction::Fail, None);
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.meter.open_phase(phase, Micros(0));
        self.note(TraceAction::Phase, None);
    }

    fn next_step(&mut self) {
        self.meter.end_step(at(self.steps.len() - 1), &mut self.written);
        self.phase = Phase::Forward;
        self.meter.open_step(at(self.steps.len()), self.phase, Micros(0));
        self.steps.push(NaiveStep { at_start: self.live.clone(), events: Vec::new() });
        self.note(TraceAction::Phase, None);
    }

    fn flush(&mut self, urgent: bool) {
        if urgent {
            self.meter.blocks().unwrap().traces.mark_urgent();
        }
        self.meter.take_rows(true, &GrowthClock::default(), &mut self.written);
    }

    /// The step of each role's last trace.
    fn end(&mut self) -> BTreeMap<TraceRole, usize> {
        self.meter.end_step(at(self.steps.len() - 1), &mut self.written);
        self.flush(true);
        self.written.traces.iter().map(|row| (row.role, row.step.0.try_into().unwrap())).collect()
    }
}

/// `step` may have gone on since `row` was written only if `is_whole` is false.
fn assert_agrees(row: &TraceRow, step: &NaiveStep, is_whole: bool) {
    let block = |index: i32| &row.blocks[usize::try_from(index).unwrap()];
    let events = row.events.iter().map(|event| {
        (
            event.action,
            event.block.map(|index| (block(index).address.unwrap(), block(index).bytes.0)),
            event.total_bytes.0,
        )
    });
    assert_eq!(events.collect::<Vec<_>>(), step.events[..row.events.len()]);
    if is_whole {
        assert_eq!(row.events.len(), step.events.len().min(MAX_EVENTS));
        assert_eq!(row.events.len() + usize::try_from(row.cut_events).unwrap(), step.events.len());
        assert_eq!(row.peak_bytes.0, step.peak());
    }
    let made: Vec<_> = row
        .events
        .iter()
        .filter(|event| event.action == TraceAction::Allocate)
        .map(|event| event.block)
        .collect();
    let old: Vec<_> = (0..)
        .zip(&row.blocks)
        .filter(|(index, _)| !made.contains(&Some(*index)))
        .map(|(_, block)| block)
        .collect();
    assert_eq!(old.iter().map(|block| block.count).sum::<i64>(), i64::try_from(step.at_start.len()).unwrap());
    assert_eq!(
        old.iter().map(|block| block.bytes.0 * block.count).sum::<i64>(),
        step.at_start.values().sum::<i64>()
    );
    for block in old {
        match block.address {
            Some(address) => assert_eq!(step.at_start[&address], block.bytes.0),
            None => assert!(step.at_start.len() > MAX_LISTED_OLD || row.cut_events > 0),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(500))]

    #[test]
    fn every_trace_is_the_naive_one(actions in prop::collection::vec((0..100, 0..24_i64, 1..6_i64), 0..400)) {
        let mut job = Job::new(Phase::Forward);
        job.toggle(100, 1);
        for (kind, address, size) in actions {
            match kind {
                0..3 => job.next_step(),
                3..6 => job.enter(Phase::Backward),
                6..8 => job.flush(kind == 6),
                8 => job.fail(),
                _ => job.toggle(address, size),
            }
        }
        let kept = job.end();
        let steps = || job.steps.iter().enumerate();
        let failed = steps().rfind(|(_, step)| step.events.iter().any(|event| event.0 == TraceAction::Fail));
        let worst = steps().skip(1).rev().max_by_key(|(_, step)| step.peak());
        let expected = [
            (TraceRole::First, steps().next()),
            (TraceRole::Steady, steps().skip(1).next_back()),
            (TraceRole::Worst, worst),
            (TraceRole::Oom, failed),
        ];
        prop_assert_eq!(kept, expected.into_iter().filter_map(|(role, step)| Some((role, step?.0))).collect());
        let rows = &job.written.traces;
        for (index, row) in rows.iter().enumerate() {
            let is_replaced = rows[index + 1..].iter().any(|later| later.role == row.role);
            assert_agrees(row, &job.steps[usize::try_from(row.step.0).unwrap()], row.role != TraceRole::Oom || !is_replaced);
        }
    }
}

#[test]
fn the_steady_step_has_the_third_update_or_else_the_last() {
    let steady = |steps, accumulated| {
        let mut job = Job::new(Phase::Forward);
        job.toggle(1, 1);
        for step in 1..=steps {
            if step % accumulated == 0 {
                job.enter(Phase::Optimizer);
            }
            job.next_step();
        }
        job.end()[&TraceRole::Steady]
    };
    assert_eq!([steady(20, 1), steady(20, 4), steady(10, 4), steady(300, 1000)], [2, 11, 7, 128]);
}

#[test]
fn a_leak_rewrites_its_worst_step_ever_more_rarely() {
    let mut job = Job::new(Phase::Forward);
    job.toggle(0, 1_000_000);
    for step in 1..=2000 {
        job.toggle(step, 1);
        job.next_step();
        job.flush(false);
    }
    let worst = job.written.traces.iter().filter(|row| row.role == TraceRole::Worst);
    assert_eq!(worst.map(|row| row.step.0).collect::<Vec<_>>(), [1, 3, 7, 15, 31, 63, 127, 255, 511, 1023]);
    assert_eq!(job.end()[&TraceRole::Worst], 1999);
    assert_eq!(job.written.traces.last().unwrap().blocks.len(), 3);
}

#[test]
fn a_much_higher_step_is_written_at_once_unless_old_blocks_pile_up() {
    let written = |kept_blocks| {
        let mut job = Job::new(Phase::Forward);
        for step in 0..12 {
            (0..2).for_each(|_| job.toggle(0, if step == 11 { 2000 } else { 1000 + step }));
            (0..kept_blocks).for_each(|block| job.toggle(1 + step * kept_blocks + block, 1 + step));
            job.next_step();
            job.flush(false);
        }
        job.written.traces.iter().rfind(|row| row.role == TraceRole::Worst).unwrap().step.0
    };
    assert_eq!([written(0), written(1)], [11, 7]);
}

#[test]
fn releasing_very_many_old_blocks_keeps_a_trace_bounded() {
    let mut job = Job::new(Phase::Forward);
    (0..1000).for_each(|address| job.toggle(address, 1));
    job.next_step();
    (0..1000).for_each(|address| job.toggle(address, 1));
    job.end();
    let row = job.written.traces.last().unwrap();
    assert_agrees(row, &job.steps[1], true);
    assert_eq!(row.blocks.len(), MAX_EVENTS + 1);
}

#[test]
fn setup_is_kept_only_if_it_peaks_above_every_batch() {
    let has_setup = |in_batch| {
        let mut job = Job::new(Phase::Setup);
        (0..2).for_each(|_| job.toggle(1, 10));
        job.next_step();
        job.flush(false);
        job.toggle(1, in_batch);
        job.end().contains_key(&TraceRole::Outside)
    };
    assert_eq!([has_setup(9), has_setup(10)], [true, false]);
}
