//! Checks the peak logic against a naive model that copies the whole live set at every event.

use std::collections::BTreeMap;

use memprof_format::{Bytes, Category, Device, Micros, Phase, SiteId, Step};
use proptest::prelude::*;

use super::{Owner, Tag, Tapped};
use crate::Position;
use crate::devices::Meter;
use crate::growth::GrowthClock;
use crate::sites::{Purpose, Site};
use memprof_format::tables::Rows;

#[derive(Clone, Debug)]
enum Action {
    /// Allocates at an address that is free, and frees one that is not.
    Toggle {
        address: usize,
        size: i64,
        line: usize,
    },
    Adopt {
        address: usize,
        size: i64,
    },
    Tag {
        address: usize,
        category: Category,
    },
    Enter(Phase),
    NextStep,
    Flush,
}

fn action() -> impl Strategy<Value = Action> {
    let phase = prop::sample::select(vec![Phase::Forward, Phase::Backward, Phase::Optimizer]);
    let category = prop::sample::select(vec![Category::Parameters, Category::Gradients, Category::Inputs]);
    prop_oneof![
        24 => (0..12_usize, 1..6_i64, 0..3_usize).prop_map(|(address, size, line)| Action::Toggle { address, size, line }),
        1 => (0..12_usize, 1..6_i64).prop_map(|(address, size)| Action::Adopt { address, size }),
        3 => (0..12_usize, category).prop_map(|(address, category)| Action::Tag { address, category }),
        4 => phase.prop_map(Action::Enter),
        2 => Just(Action::NextStep),
        1 => Just(Action::Flush),
    ]
}

fn site(line: usize, phase: Phase) -> Site {
    let purpose = match (line, phase) {
        (0, _) => Purpose::Communication,
        (_, Phase::Forward) => Purpose::Forward,
        _ => Purpose::Other,
    };
    let id = (2 + line * 11 + phase as usize).try_into().unwrap();
    Site { location: (2 + line).try_into().unwrap(), ..Site::by_itself(id, purpose, phase) }
}

struct NaiveBlock {
    size: i64,
    site: Site,
    step: i64,
    /// Which opening of a phase it was made in, and which it was freed in.
    spans: (usize, Option<usize>),
    /// Each tag, with the step in which it was set.
    tags: Vec<(i64, Category)>,
}

struct Moment {
    step: i64,
    phase: Phase,
    total: i64,
    live: Vec<usize>,
}

#[derive(Default)]
struct Naive {
    blocks: Vec<NaiveBlock>,
    live: BTreeMap<usize, usize>,
    moments: Vec<Moment>,
    net: BTreeMap<(i64, Phase), i64>,
    freed: BTreeMap<SiteId, i64>,
}

type LiveSet = BTreeMap<(SiteId, Category, i64), i64>;

impl Naive {
    fn note(&mut self, step: i64, phase: Phase) {
        let live: Vec<_> = self.live.values().copied().collect();
        let total = live.iter().map(|block| self.blocks[*block].size).sum();
        self.moments.push(Moment { step, phase, total, live });
    }

    fn add(&mut self, address: usize, size: i64, site: Site, step: i64, span: usize) {
        self.live.insert(address, self.blocks.len());
        self.blocks.push(NaiveBlock { size, site, step, spans: (span, None), tags: Vec::new() });
    }

    fn live_set(&self, moment: &Moment) -> LiveSet {
        let mut set = LiveSet::new();
        for block in moment.live.iter().map(|block| &self.blocks[*block]) {
            let tag = block.tags.iter().filter(|(step, _)| *step <= moment.step).map(|(_, tag)| *tag).min();
            let category = tag.unwrap_or(if block.site.purpose == Purpose::Communication {
                Category::Communication
            } else if block.site == Site::BEFORE_RECORDING {
                Category::BeforeRecording
            } else if block.step < moment.step {
                Category::Retained
            } else if block.site.purpose == Purpose::Forward && block.spans.1 != Some(block.spans.0) {
                Category::Activations
            } else {
                Category::Temporaries
            });
            *set.entry((block.site.id, category, block.size)).or_default() += 1;
        }
        set
    }

    /// The first moment of the highest total, for each key.
    fn highest<K: Ord>(&self, key: impl Fn(&Moment) -> K) -> BTreeMap<K, &Moment> {
        let mut highest = BTreeMap::<K, &Moment>::new();
        for moment in &self.moments {
            let best = highest.entry(key(moment)).or_insert(moment);
            if moment.total > best.total {
                *best = moment;
            }
        }
        highest
    }
}

fn play(actions: &[Action]) -> (Naive, Rows) {
    let (mut naive, mut written) = (Naive::default(), Rows::default());
    let (mut step, mut phase, mut span) = (0, Phase::Forward, 0);
    let at = |step| Position { step: Step(step), validation_batch: None };
    let mut meter = Meter::tapped(Device::Cpu, at(0), phase, Micros(0));
    naive.note(step, phase);
    for action in actions {
        match *action {
            Action::Toggle { address, size, line } => {
                let site = site(line, phase);
                let change = if let Some(block) = naive.live.remove(&address) {
                    meter.free(phase, address, || site, None, None);
                    naive.blocks[block].spans.1 = Some(span);
                    *naive.freed.entry(site.id).or_default() += naive.blocks[block].size;
                    -naive.blocks[block].size
                } else {
                    meter.allocate(at(step), address, Bytes(size), site, None);
                    naive.add(address, size, site, step, span);
                    size
                };
                *naive.net.entry((step, phase)).or_default() += change;
            }
            Action::Adopt { address, size } => {
                meter.adopt(phase, address, Bytes(size), Site::BEFORE_RECORDING);
                if !naive.live.contains_key(&address) {
                    naive.add(address, size, Site::BEFORE_RECORDING, step, span);
                }
            }
            Action::Tag { address, category } => {
                let owner = Owner { category, name: String::new(), module: None, shape: None, dtype: None };
                meter.blocks().unwrap().tag(address, &Tag::new(owner));
                if let Some(block) = naive.live.get(&address) {
                    naive.blocks[*block].tags.push((step, category));
                }
            }
            Action::Enter(next) => {
                (phase, span) = (next, span + 1);
                meter.open_phase(phase, Micros(0));
            }
            Action::NextStep => {
                meter.end_step(at(step), &mut written);
                (step, span) = (step + 1, span + 1);
                meter.open_step(at(step), phase, Micros(0));
            }
            Action::Flush => {
                meter.blocks().unwrap().list_peaks_early();
                meter.take_rows(false, &GrowthClock::default(), &mut written);
            }
        }
        naive.note(step, phase);
    }
    meter.end_step(at(step), &mut written);
    meter.take_rows(true, &GrowthClock::default(), &mut written);
    (naive, written)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn every_phase_of_every_step_has_the_naive_peak_and_net(actions in prop::collection::vec(action(), 0..200)) {
        let (naive, written) = play(&actions);
        let expected: BTreeMap<_, _> = (naive.highest(|moment| (moment.step, moment.phase)).into_iter())
            .map(|(key, moment)| (key, (moment.total, naive.net.get(&key).copied().unwrap_or(0))))
            .collect();
        let recorded = written.phases.iter().map(|row| ((row.step.0, row.phase), (row.peak_bytes.0, row.net_bytes.0)));
        prop_assert_eq!(written.phases.len(), expected.len());
        prop_assert_eq!(recorded.collect::<BTreeMap<_, _>>(), expected);
    }

    #[test]
    fn each_worst_peak_holds_the_naive_live_set(actions in prop::collection::vec(action(), 0..200)) {
        let (naive, written) = play(&actions);
        let expected: BTreeMap<_, _> = (naive.highest(|moment| (moment.phase, moment.step == 0)).into_iter())
            .map(|(key, moment)| (key, (moment.step, moment.total, naive.live_set(moment))))
            .collect();
        let recorded = written.peaks.iter().map(|row| {
            let mut set = LiveSet::new();
            for group in &row.blocks {
                *set.entry((group.site, group.category, group.block_bytes.0)).or_default() += group.count;
            }
            ((row.phase, row.first_step), (row.step.0, row.bytes.0, set))
        });
        prop_assert_eq!(recorded.collect::<BTreeMap<_, _>>(), expected);
    }

    #[test]
    fn each_sites_totals_are_the_naive_ones(actions in prop::collection::vec(action(), 0..200)) {
        let (naive, written) = play(&actions);
        let totals: BTreeMap<_, _> = written.site_totals.iter().map(|row| (row.site, row)).collect();
        let live: BTreeMap<_, _> = written.site_live.iter().map(|row| (row.site, row.live_bytes.0)).collect();
        let bytes = |blocks: &[usize], keep: &dyn Fn(Site) -> bool| -> i64 {
            blocks.iter().map(|block| &naive.blocks[*block]).filter(|block| keep(block.site)).map(|block| block.size).sum()
        };
        let (all, at_end): (Vec<_>, _) = ((0..naive.blocks.len()).collect(), &naive.moments.last().unwrap().live);
        for line in 0..3 {
            let sites = [Phase::Forward, Phase::Backward, Phase::Optimizer].map(|phase| site(line, phase));
            for site in sites {
                let row = totals.get(&site.id).map_or((0, 0), |row| (row.allocated_bytes.0, row.freed_bytes.0));
                prop_assert_eq!(row, (bytes(&all, &|other| other == site), naive.freed.get(&site.id).copied().unwrap_or(0)));
                prop_assert_eq!(live.get(&site.id).copied().unwrap_or(0), bytes(at_end, &|other| other == site));
            }
            let held = naive.moments.iter().map(|moment| bytes(&moment.live, &|other| sites.contains(&other))).max();
            let recorded = sites.iter().filter_map(|site| totals.get(&site.id)).map(|row| row.line_held_peak_bytes.0).max();
            prop_assert_eq!(recorded.unwrap_or(0), held.unwrap());
        }
    }
}

#[test]
fn a_phase_that_climbs_for_ever_keeps_a_short_log() {
    let mut tapped = Tapped::default();
    let site = site(1, Phase::Predict);
    for length in 1..10_000_usize {
        tapped.allocate(Phase::Predict, length, Bytes::from(length), site, None);
        tapped.free(Phase::Predict, length - 1, || site, None, None);
    }
    assert!(tapped.peaks.log_length() < 10);
}

#[test]
fn bytes_that_only_torch_knows_of_are_unexplained() {
    let groups = |torch_total| {
        let mut tapped = Tapped::default();
        tapped.allocate(Phase::Forward, 1, Bytes(100), site(1, Phase::Forward), Some(Bytes(torch_total)));
        tapped.end_step();
        let rows = tapped.peaks.take_rows(Device::Cuda(0), true);
        let mut groups: Vec<_> =
            rows[0].blocks.iter().map(|group| (group.category, group.bytes().0)).collect();
        groups.sort();
        groups
    };
    assert_eq!(groups(130), [(Category::Activations, 100), (Category::Unexplained, 30)]);
    assert_eq!(groups(70), [(Category::Unexplained, 70)]);
}

#[test]
fn a_peak_that_only_padding_raises_is_no_rise_in_demand() {
    let mut tapped = Tapped::default();
    let rose = [(1000, 1000), (1000, 1500), (1100, 1100), (1100, 2000)].map(|(requested, size)| {
        tapped.traces.stamp.request.size = std::num::NonZeroUsize::new(requested);
        tapped.allocate(Phase::Forward, 1, Bytes(size), site(1, Phase::Forward), Some(Bytes(size)));
        tapped.free(Phase::Forward, 1, || site(1, Phase::Forward), None, Some(Bytes::ZERO));
        std::mem::take(&mut tapped.demand_rose)
    });
    assert_eq!(rose, [true, false, true, false]);
}
