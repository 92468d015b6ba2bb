//! Decides what keeps the blocks of one stack that grows: a variable, several, a reference cycle, or
//! something that no walk over Python's objects found.

use std::collections::BTreeMap;

use memprof_format::tables::{CollectedRow, GrowthRow, HolderKind, HolderRow};
use memprof_format::{Bytes, SiteId};

use super::holdings::Holding;
use super::kept_growth::{FEW_BLOCKS, KeptGrowth};
use crate::model::{Ratio, rounded_bytes};

/// A holder of one block explains the growth from this size, and is otherwise only the latest step's
/// variable. A walk is repeated when the rises have doubled, so it may have seen only half. A third leaves a
/// margin.
const ONE_BLOCK_EXPLAINS: Ratio = Ratio::new(1, 3);
/// Where a stack leaves garbage, a variable is blamed instead from this many blocks. Fewer are the latest
/// steps'.
const OUTWEIGHS_GARBAGE: i64 = 4;

/// What the stacks of one group have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKey<'a> {
    Garbage,
    NoHolderFound,
    Root(&'a str),
}

/// A stack that grows or leaves garbage, with what the walks found of its blocks.
#[derive(Default)]
pub struct GrowingStack<'a> {
    pub growth: Option<(&'a GrowthRow, KeptGrowth<'a>)>,
    pub collected: Option<&'a CollectedRow>,
    pub holdings: Vec<Holding<'a>>,
}

/// One stack's part in one group.
#[derive(Clone, Copy)]
pub struct GroupMember<'a> {
    pub site: SiteId,
    pub bytes: Bytes,
    pub blocks: f64,
    pub bytes_per_step: f64,
    pub growth: Option<&'a GrowthRow>,
    pub holder: Option<&'a HolderRow>,
}

impl<'a> GrowingStack<'a> {
    /// The stack as a member of the group that it belongs to, or of each, if several roots share its blocks.
    pub fn members(&self, site: SiteId) -> Vec<(GroupKey<'a>, GroupMember<'a>)> {
        let (growth, kept) = self.growth.as_ref().map(|(row, kept)| (*row, kept)).unzip();
        let collected = self.collected.map_or(Bytes::ZERO, |row| row.pile_bytes);
        let bytes = kept.map_or(Bytes::ZERO, |kept| kept.bytes).max(collected);
        let Some((key, holder)) = self.blame(bytes) else { return Vec::new() };
        let whole = GroupMember {
            site,
            bytes,
            blocks: kept.map_or(0.0, |kept| kept.blocks as f64),
            bytes_per_step: growth
                .zip(kept)
                .map_or(0.0, |(row, kept)| kept.recent_bytes.0 as f64 / row.recent_steps.max(1) as f64),
            growth,
            holder,
        };
        let shared = (key != GroupKey::Garbage).then(|| self.share_out(whole)).flatten();
        shared.unwrap_or_else(|| vec![(key, whole)])
    }

    /// What keeps the `bytes` that the stack has gained. `None` if that is the model, or has a bound.
    fn blame(&self, bytes: Bytes) -> Option<(GroupKey<'a>, Option<&'a HolderRow>)> {
        let largest = |wanted: &dyn Fn(&Holding<'_>) -> bool| {
            self.holdings
                .iter()
                .filter(|holding| wanted(holding))
                .max_by_key(|holding| (holding.bytes, holding.holder.walk))
        };
        let explains =
            |holding: &Holding<'_>| holding.blocks > 1 || holding.bytes >= ONE_BLOCK_EXPLAINS.of(bytes);
        let cycle = largest(&|holding| holding.holder.kind == HolderKind::Cycle);
        let variable = largest(&|holding| {
            !matches!(holding.holder.kind, HolderKind::Model | HolderKind::Cycle) && explains(holding)
        });
        let leaves_garbage = cycle.is_some() || self.collected.is_some();
        if leaves_garbage && variable.is_none_or(|holding| holding.blocks < OUTWEIGHS_GARBAGE) {
            return Some((GroupKey::Garbage, cycle.map(|holding| holding.holder)));
        }
        self.growth.as_ref()?;
        match variable.map(|holding| holding.holder) {
            Some(holder) if holder.kind == HolderKind::Bounded => None,
            Some(holder) => Some((GroupKey::Root(&holder.root), Some(holder))),
            None => largest(&explains).is_none().then_some((GroupKey::NoHolderFound, None)),
        }
    }

    /// Divides `whole` among the roots that each kept more than a few blocks in its holder's walk, in
    /// proportion to what they kept. `None` unless there are several.
    fn share_out(&self, whole: GroupMember<'a>) -> Option<Vec<(GroupKey<'a>, GroupMember<'a>)>> {
        let own = whole.holder?;
        let alike =
            |holding: &&Holding<'_>| (holding.holder.walk, holding.holder.kind) == (own.walk, own.kind);
        let mut roots = BTreeMap::<&str, Holding<'a>>::new();
        for holding in self.holdings.iter().filter(alike).filter(|holding| holding.blocks > FEW_BLOCKS) {
            let sum = roots.entry(&holding.holder.root).or_insert(Holding {
                bytes: Bytes::ZERO,
                blocks: 0,
                ..*holding
            });
            (sum.bytes, sum.blocks) = (sum.bytes + holding.bytes, sum.blocks.saturating_add(holding.blocks));
        }
        let bytes: Bytes = roots.values().map(|sum| sum.bytes).sum();
        let blocks: f64 = roots.values().map(|sum| sum.blocks as f64).sum();
        let parts = roots.iter().map(|(root, sum)| {
            let share = sum.bytes.0 as f64 / bytes.0 as f64;
            let part = GroupMember {
                bytes: rounded_bytes(whole.bytes.0 as f64 * share),
                blocks: whole.blocks * (sum.blocks as f64 / blocks),
                bytes_per_step: whole.bytes_per_step * share,
                holder: Some(sum.holder),
                ..whole
            };
            (GroupKey::Root(root), part)
        });
        (roots.len() > 1).then(|| parts.collect())
    }
}
