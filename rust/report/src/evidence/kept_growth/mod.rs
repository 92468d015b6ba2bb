//! Measures how much of one stack's growth is kept.
//!
//! The recorder sees only a stack's live blocks, and those include its working set: what it makes anew in
//! every step, or made once. A loader makes the inputs and the labels on one line. If the labels are kept,
//! that line's live blocks are all the labels and one batch of inputs, which may well be the larger part.
//! Likewise cuBLAS's workspace belongs to the first line that multiplies. The walks over Python's objects
//! tell the two apart: a root whose count of blocks rises from walk to walk keeps them, and any other holds
//! the working set.

use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::{GrowthRow, HolderKind, RootKind};

use super::holdings::Holding;
use crate::model::{Ratio, rounded_bytes};

/// A variable can hold this many of a stack's blocks without collecting them: the current and the previous.
pub const FEW_BLOCKS: i64 = 2;
/// A walk takes this many items from each end of a container, so a count that high can stand still while
/// the container grows.
const WALKED_END: i64 = 1024;
/// Beside a graph, a working set up to this size, relative to the graph, is taken for its latest step.
const LATEST_GRAPH: Ratio = Ratio::new(1, 2);
/// Blocks that no walk reached are a workspace if their mean size is above this, relative to the kept ones'.
const UNLIKE_THE_KEPT: Ratio = Ratio::new(2, 1);
/// The recent bytes are the later half of the climb, so steady growth totals about twice them. Growth with
/// no known holder that totals more than this began with something that was made once.
const BEYOND_ITS_PACE: Ratio = Ratio::new(8, 1);
/// A working set that varies, and is above this relative to what is kept, drowns out the recorded pace.
const DROWNS_THE_PACE: Ratio = Ratio::new(1, 4);

/// The figures of a `growth` row without the stack's working set.
#[derive(Debug, PartialEq)]
pub struct KeptGrowth<'a> {
    pub bytes: Bytes,
    pub blocks: i64,
    /// What was kept over the row's `recent_steps`.
    pub recent_bytes: Bytes,
    /// The roots that hold only the working set, and so are not to blame.
    pub working_set_roots: Vec<&'a str>,
}

/// What the walks show of who keeps a stack's blocks.
#[derive(Clone, Copy)]
enum Sighting {
    /// Nothing that separates a working set: the growth is a few blocks that get larger, or is garbage.
    Inseparable,
    /// An autograd graph keeps this. It includes the latest step's graph, which a walk finds under that
    /// step's own variable, so there is no working set.
    Graph(BlockTally),
    /// Variables that grow were seen to keep this.
    Variables(BlockTally, WorkingSet),
    /// Only the working set was seen. What keeps the rest is out of a walk's reach.
    WorkingSetOnly(WorkingSet),
}

/// Ordered by its blocks first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct BlockTally {
    blocks: i64,
    bytes: Bytes,
}

#[derive(Clone, Copy, Default)]
struct WorkingSet {
    most: BlockTally,
    /// It differs from walk to walk, so subtracting `most` does not leave what is kept.
    varies: bool,
}

type HoldingsByRoot<'a> = BTreeMap<&'a str, Vec<Holding<'a>>>;

impl<'a> KeptGrowth<'a> {
    /// `holdings` are what all walks found of the blocks of the stack that `growth` follows.
    pub fn measure(growth: &GrowthRow, holdings: &[Holding<'a>]) -> Self {
        let mut roots = HoldingsByRoot::new();
        for holding in holdings {
            roots.entry(&holding.holder.root).or_default().push(*holding);
        }
        let (growing, steady): (HoldingsByRoot<'_>, HoldingsByRoot<'_>) =
            roots.into_iter().partition(|(_, holdings)| grows(holdings));
        let recorded = BlockTally { blocks: growth.grown_blocks, bytes: growth.grown_bytes };
        let sighting = Sighting::of(recorded, &growing, &steady);
        let kept = match sighting {
            Sighting::Inseparable => recorded,
            Sighting::Graph(seen) => sized_by_holder(growth, seen, WorkingSet::default()),
            Sighting::Variables(seen, working_set) => sized_by_holder(growth, seen, working_set),
            Sighting::WorkingSetOnly(working_set) => sized_by_pace(growth, working_set),
        };
        let bytes = kept.bytes.min(recorded.bytes);
        Self {
            bytes,
            blocks: kept.blocks.min(recorded.blocks),
            recent_bytes: if sighting.hides_the_pace() {
                rounded_bytes(bytes.0 as f64 * recent_share(growth))
            } else {
                growth.recent_bytes
            },
            working_set_roots: sighting.working_set_roots(steady),
        }
    }
}

impl Sighting {
    fn of(recorded: BlockTally, growing: &HoldingsByRoot<'_>, steady: &HoldingsByRoot<'_>) -> Self {
        let has = |roots: &HoldingsByRoot<'_>, kind| {
            roots.values().flatten().any(|holding| holding.holder.kind == kind)
        };
        // Some holders are only searched for once there is growth. Before that, a walk finds their latest item
        // under the loop's own variable, where it looks like a working set.
        let first_walk = growing.values().flatten().map(|holding| holding.holder.walk).min();
        let beside_it = steady.values().flatten().filter(|holding| Some(holding.holder.walk) >= first_walk);
        let (seen, most) = (most_in_one_walk(growing.values().flatten()), most_in_one_walk(beside_it));
        let varies =
            steady.values().any(|holdings| by_walk(holdings).windows(2).any(|pair| pair[0] != pair[1]));
        let is_garbage = has(growing, HolderKind::Cycle) || has(steady, HolderKind::Cycle);
        if is_garbage || recorded.blocks.saturating_sub(most.blocks) <= FEW_BLOCKS {
            Self::Inseparable
        } else if seen.blocks <= 0 {
            Self::WorkingSetOnly(WorkingSet { most, varies })
        } else if has(growing, HolderKind::Graph) && most.bytes <= LATEST_GRAPH.of(seen.bytes) {
            Self::Graph(seen.plus(most))
        } else {
            Self::Variables(seen, WorkingSet { most, varies })
        }
    }

    /// Whether the recorded pace is mostly that of a working set whose size varies.
    fn hides_the_pace(self) -> bool {
        let drowns = |set: WorkingSet, kept| set.varies && set.most.bytes > DROWNS_THE_PACE.of(kept);
        match self {
            Self::Inseparable | Self::Graph(_) => false,
            Self::Variables(seen, working_set) => drowns(working_set, seen.bytes),
            Self::WorkingSetOnly(working_set) => drowns(working_set, Bytes::ZERO),
        }
    }

    fn working_set_roots(self, mut steady: HoldingsByRoot<'_>) -> Vec<&str> {
        match self {
            Self::Inseparable => steady.clear(),
            // A walk looks for no garbage among the blocks of a stack whose gradients the model holds. With
            // no other holder in sight, nothing is known of that stack, and so the model is not ruled out.
            Self::WorkingSetOnly(_) => steady.retain(|_, holdings| {
                let holder = holdings[0].holder;
                holder.kind != HolderKind::Model || holder.root_kind == Some(RootKind::Batch)
            }),
            Self::Graph(_) | Self::Variables(..) => {}
        }
        steady.into_keys().collect()
    }
}

/// `seen` is the most that any walk found kept. The growth may have gone on since that walk, or beyond the
/// ends of a container that a walk takes, so blocks that it did not see count as kept too.
fn sized_by_holder(growth: &GrowthRow, seen: BlockTally, working_set: WorkingSet) -> BlockTally {
    let rest = without(growth, working_set);
    let (blocks, bytes) = (rest.blocks.max(seen.blocks), rest.bytes.max(seen.bytes));
    let size_of = |blocks: i64| rounded_bytes(seen.bytes.0 as f64 / seen.blocks as f64 * blocks as f64);
    let unseen = blocks - seen.blocks;
    // No walk reaches a library's workspace. It shows as unseen bytes that the recent pace does not explain.
    let has_workspace =
        bytes - seen.bytes > UNLIKE_THE_KEPT.of(size_of(unseen)) && growth.recent_bytes <= size_of(blocks);
    // A workspace as large as the kept blocks shows by the count: the walk saw the same number for every rise.
    let saw_every_rise = seen.blocks % growth.rises.max(1) == 0 && growth.recent_bytes <= seen.bytes;
    if unseen == 0 || ((has_workspace || saw_every_rise) && unseen <= FEW_BLOCKS) {
        BlockTally { blocks: seen.blocks, bytes: size_of(seen.blocks) }
    } else if has_workspace || working_set.varies {
        BlockTally { blocks, bytes: size_of(blocks) }
    } else {
        BlockTally { blocks, bytes }
    }
}

/// With no kept block to take a size from, only the pace can show that a workspace is among the bytes.
fn sized_by_pace(growth: &GrowthRow, working_set: WorkingSet) -> BlockTally {
    let rest = without(growth, working_set);
    if !working_set.varies && rest.bytes > BEYOND_ITS_PACE.of(growth.recent_bytes) {
        return BlockTally {
            bytes: rounded_bytes(growth.recent_bytes.0 as f64 / recent_share(growth)),
            ..rest
        };
    }
    rest
}

fn without(growth: &GrowthRow, working_set: WorkingSet) -> BlockTally {
    BlockTally {
        blocks: growth.grown_blocks.saturating_sub(working_set.most.blocks).max(0),
        bytes: (growth.grown_bytes - working_set.most.bytes).max(Bytes::ZERO),
    }
}

/// The share of the rises that a row's `recent_bytes` covers: their later half.
fn recent_share(growth: &GrowthRow) -> f64 {
    (growth.rises / 2).max(1) as f64 / growth.rises.max(1) as f64
}

/// Whether one root's count of blocks rises, or may. After a single walk, any that has more than a few may.
fn grows(holdings: &[Holding<'_>]) -> bool {
    match &by_walk(holdings)[..] {
        [_] => holdings.iter().any(|holding| holding.blocks > FEW_BLOCKS),
        walks => walks
            .windows(2)
            .any(|pair| pair[1].blocks > pair[0].blocks.max(FEW_BLOCKS) || pair[1].blocks >= WALKED_END),
    }
}

fn most_in_one_walk<'a>(holdings: impl IntoIterator<Item = &'a Holding<'a>>) -> BlockTally {
    by_walk(holdings).into_iter().max().unwrap_or_default()
}

fn by_walk<'a>(holdings: impl IntoIterator<Item = &'a Holding<'a>>) -> Vec<BlockTally> {
    let mut walks = BTreeMap::<i32, BlockTally>::new();
    for holding in holdings {
        let tally = walks.entry(holding.holder.walk).or_default();
        *tally = tally.plus(BlockTally { blocks: holding.blocks, bytes: holding.bytes });
    }
    walks.into_values().collect()
}

impl BlockTally {
    fn plus(self, other: Self) -> Self {
        Self { blocks: self.blocks.saturating_add(other.blocks), bytes: self.bytes + other.bytes }
    }
}

#[cfg(test)]
mod tests;
