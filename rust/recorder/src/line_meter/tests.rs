//! Holds a gauge against a model of the CUDA allocator that knows every run's true figures.

use std::time::Duration;

use memprof_tap::{Allocator, Event, Sink, TorchTotals};
use proptest::prelude::*;

use super::{Bounds, Figures, Gauge, Line, RunId, Stat};

const NAMES: [&str; 3] = ["allocated_bytes.all", "reserved_bytes.all", "allocation.all"];
const GPU: Allocator = Allocator::Cuda(0);

#[derive(Clone, Copy, Debug)]
enum Action {
    Allocate(i64),
    Free,
    EmptyCache,
    Begin,
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Tapped,
    /// The tap is installed and no event arrives.
    TimedOut,
    /// No events, and no sums of increases and decreases.
    Async,
}

struct Model {
    gauge: Gauge,
    backend: Backend,
    resets: bool,
    stats: [Stat; 3],
    blocks: Vec<i64>,
    /// Each with statistics of its own, reset at its start, and the allocated bytes then.
    open: Vec<(RunId, Line, [Stat; 3], i64)>,
}

impl Model {
    fn new(backend: Backend, resets: bool) -> Self {
        let gauge = Gauge::new((backend != Backend::Async).then_some(GPU));
        Self { gauge, backend, resets, stats: Default::default(), blocks: Vec::new(), open: Vec::new() }
    }

    fn change(&mut self, by: [i64; 3]) {
        for stats in self.open.iter_mut().map(|run| &mut run.2).chain([&mut self.stats]) {
            stats.iter_mut().zip(by).for_each(|(stat, by)| stat.change(by));
        }
    }

    fn read(&mut self) {
        let shown = |stat: Stat| match self.backend {
            Backend::Async => Stat { allocated: 0, freed: 0, ..stat },
            _ => stat,
        };
        let stats: Vec<_> = NAMES.map(str::to_owned).into_iter().zip(self.stats.map(shown)).collect();
        self.gauge.read(&stats);
    }

    fn act(&mut self, action: Action) {
        let [allocated, reserved, _] = self.stats.map(|stat| stat.current);
        match action {
            Action::Allocate(size) => {
                self.blocks.push(size);
                self.change([size, (allocated + size - reserved).max(0), 1]);
                if self.backend == Backend::Tapped {
                    tell(&self.gauge, self.stats[0].current, self.stats[1].current);
                }
            }
            Action::Free => {
                if let Some(size) = self.blocks.pop() {
                    self.change([-size, 0, -1]);
                }
            }
            Action::EmptyCache => self.change([0, allocated - reserved, 0]),
            Action::Begin => {
                self.read();
                if self.resets {
                    self.stats.iter_mut().for_each(|stat| stat.peak = stat.current);
                    self.gauge.reset_peaks();
                }
                let line = Line::default();
                let fresh = self.stats.map(|stat| level(stat.current));
                self.open.push((self.gauge.begin(&line), line, fresh, allocated));
            }
            Action::End => self.end(),
        }
    }

    fn end(&mut self) {
        let Some((id, line, truths, start)) = self.open.pop() else { return };
        self.read();
        self.gauge.end(id);
        assert_eq!(line.net(), truths[0].current - start);
        for (name, truth) in NAMES.into_iter().zip(truths) {
            let Figures { current, peak, allocated, freed } = line.worst(name);
            assert_eq!(current, truth.current);
            assert!(peak.low <= truth.peak && truth.peak <= peak.high, "{name}: {peak:?}, {truth:?}");
            let from_the_tap = self.backend == Backend::Tapped && name != "allocation.all";
            assert!(peak.is_exact() || !(self.resets || from_the_tap), "{name}: {peak:?}");
            if self.backend != Backend::Async {
                assert_eq!([allocated, freed], [truth.allocated, truth.freed].map(Bounds::exactly));
            }
        }
    }
}

fn level(current: i64) -> Stat {
    Stat { current, peak: current, ..Stat::default() }
}

fn tell(gauge: &Gauge, allocated: i64, reserved: i64) {
    let [allocated, reserved] = [allocated, reserved].map(|size| usize::try_from(size).unwrap());
    let totals = Some(TorchTotals { allocated, reserved });
    let listener = &gauge.tap.as_ref().unwrap().0;
    listener.event(Event::Allocate { allocator: GPU, address: 1, size: 1, totals });
    let elsewhere = Some(TorchTotals { allocated: 1 << 40, reserved: 1 << 40 });
    listener.event(Event::Allocate { allocator: Allocator::Cuda(1), address: 2, size: 1, totals: elsewhere });
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        3 => (1..100_i64).prop_map(Action::Allocate),
        3 => Just(Action::Free),
        1 => Just(Action::EmptyCache),
        2 => Just(Action::Begin),
        2 => Just(Action::End),
    ]
}

proptest! {
    #[test]
    fn a_peak_is_exact_or_says_that_it_is_not(actions in prop::collection::vec(action(), 0..80), resets: bool) {
        for backend in [Backend::Tapped, Backend::TimedOut, Backend::Async] {
            let mut model = Model::new(backend, resets);
            for action in &actions {
                model.act(*action);
            }
        }
    }
}

#[test]
fn a_block_that_waits_for_another_stream_makes_the_active_peak_a_bound() {
    let stats = |allocated: i64, active: i64, ever: i64| {
        let stat = |current| Stat { current, peak: 900, allocated: ever, freed: ever - current };
        [("allocated_bytes.all".to_owned(), stat(allocated)), ("active_bytes.all".to_owned(), stat(active))]
    };
    let (mut gauge, line) = (Gauge::new(Some(GPU)), Line::default());
    gauge.read(&stats(100, 130, 1000));
    let run = gauge.begin(&line);
    tell(&gauge, 150, 2000);
    gauge.read(&stats(100, 100, 1050));
    gauge.end(run);
    assert_eq!(line.worst("allocated_bytes.all").peak, Bounds::exactly(150));
    assert_eq!(line.worst("active_bytes.all").peak, Bounds { low: 150, high: 180 });

    // None waits at either end of this run, and one may have in the middle.
    let later = Line::default();
    let run = gauge.begin(&later);
    tell(&gauge, 140, 2000);
    tell(&gauge, 140, 2000);
    gauge.read(&stats(100, 100, 1130));
    gauge.end(run);
    assert_eq!(later.worst("active_bytes.all").peak, Bounds { low: 140, high: 180 });
}

#[test]
fn a_block_that_was_freed_while_the_list_was_made_is_not_adopted() {
    let (mut gauge, line) = (Gauge::new(Some(Allocator::Cpu)), Line::default());
    gauge.tap.as_ref().unwrap().0.event(Event::Free { allocator: Allocator::Cpu, address: 1, totals: None });
    gauge.adopt(&[(1, 100), (2, 30), (2, 30)]);
    gauge.read(&[]);
    let run = gauge.begin(&line);
    gauge.end(run);
    assert_eq!(line.worst("allocated_bytes.all").current, 30);
}

#[test]
fn a_reading_is_spared_only_after_a_brief_silence_of_a_tap_that_works() {
    let mut gauge = Gauge::new(Some(GPU));
    let mut needs_after = |event: Option<Event>, microseconds| {
        gauge.read(&[]);
        if let Some(event) = event {
            gauge.tap.as_ref().unwrap().0.event(event);
        }
        gauge.needs_reading(gauge.confirmed.unwrap() + Duration::from_micros(microseconds))
    };
    let totals = Some(TorchTotals { allocated: 0, reserved: 0 });
    assert!(needs_after(None, 1));
    assert!(needs_after(Some(Event::Allocate { allocator: GPU, address: 1, size: 1, totals }), 1));
    assert!(!needs_after(None, 1));
    assert!(needs_after(None, 1000));
    assert!(needs_after(Some(Event::Free { allocator: GPU, address: 1, totals }), 1));
    assert!(needs_after(Some(Event::OutOfMemory { allocator: GPU, size: 1, totals }), 1));
    assert!(!needs_after(Some(Event::Free { allocator: Allocator::Cuda(1), address: 1, totals }), 1));
}

#[test]
fn sums_that_the_job_reset_are_bounds() {
    let before = Stat { current: 10, peak: 50, allocated: 500, freed: 490 };
    let figures = Figures::between(before, Stat { current: 30, peak: 30, allocated: 5, freed: 0 });
    assert_eq!([figures.allocated.low, figures.freed.low, figures.peak.low], [20, 0, 30]);
    assert!(![figures.allocated, figures.freed, figures.peak].into_iter().any(Bounds::is_exact));
}

#[test]
fn overlapping_runs_of_a_line_count_each_change_once() {
    let (mut gauge, line) = (Gauge::new(None), Line::default());
    let read = |gauge: &mut Gauge, bytes| gauge.read(&[(NAMES[0].to_owned(), level(bytes))]);
    read(&mut gauge, 1);
    let first = gauge.begin(&line);
    read(&mut gauge, 10);
    let second = gauge.begin(&line);
    read(&mut gauge, 100);
    gauge.end(first);
    read(&mut gauge, 1000);
    gauge.end(second);
    assert_eq!((line.net(), line.runs()), (999, 2));
}
