//! Groups the stacks that grow by what holds their blocks, since one list can keep the blocks of many lines.
//!
//! A stack is named by the id under which the `growth` and `collected` tables follow it. Growth that has a
//! bound, or that the model's own state explains, is in no group.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::tables::{
    BlockGroup, ClearedBy, CollectedRow, GrowthRow, GrowthState, HolderKind, HolderRow, RootKind,
};
use memprof_format::{Bytes, SiteId, Step};
use rustc_hash::FxHashSet;

use super::blame::{GroupKey, GroupMember, GrowingStack};
use super::blocks::line_sums;
use super::holdings::{self, Holding};
use super::kept_growth::KeptGrowth;
use crate::model::{Ratio, rounded, rounded_bytes};
use crate::read::SiteIndex;

/// The first steps leave garbage once, when they import or compile. Only garbage from more steps counts.
const WARM_UP_STEPS: i64 = 2;
/// A collection can run in the middle of any code, so it happens to see some ordinary releases. A stack's
/// blocks are garbage only if collections account for this much of all that the stack released.
const MOSTLY_COLLECTED: Ratio = Ratio::new(4, 5);
/// A group is a retained graph if graphs have saved this much of it. The rest is the tensors that own them.
const SAVED_BY_GRAPHS: Ratio = Ratio::new(1, 4);
/// A holder only replaces its blocks if its total rose by less than this, relative to the growing stacks'
/// part.
const ONLY_REPLACES: Ratio = Ratio::new(1, 4);

/// Why a group's blocks stay alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// A variable refers to them, or something that no walk found.
    Variable,
    /// A variable refers to autograd graphs that have saved them.
    Graph,
    /// They are garbage in a reference cycle.
    Cycle,
}

/// All the growth that has one root. Its figures leave out the stacks' working sets.
pub struct GrowthGroup<'a> {
    pub retention: Retention,
    pub holder: Option<&'a HolderRow>,
    /// Those of the line with the most bytes come first, the largest of them at the head. Never empty.
    pub sites: Vec<SiteId>,
    pub bytes: Bytes,
    pub blocks: i64,
    pub bytes_per_step: f64,
    pub since: Step,
    /// The row of the first site that has one. Garbage that is collected now and then may have none.
    pub growth: Option<&'a GrowthRow>,
    index: &'a SiteIndex,
}

impl GrowthGroup<'_> {
    /// Whether it is released once its loop has run.
    pub fn is_cleared(&self) -> bool {
        self.cleared_by().is_some()
    }

    pub fn cleared_by(&self) -> Option<ClearedBy> {
        let cleared = self.growth.filter(|growth| growth.state == GrowthState::Cleared)?;
        Some(cleared.cleared_by.unwrap_or(ClearedBy::Epoch))
    }

    /// A walk reaches the datasets through the loaders first, so what it finds under the datamodule is the
    /// datamodule's own, though its kind is `Dataset` too.
    pub fn is_in_a_dataset(&self) -> bool {
        self.holder.is_some_and(|holder| {
            holder.kind == HolderKind::Dataset && holder.root_kind != Some(RootKind::DataModule)
        })
    }

    pub fn path(&self) -> Option<String> {
        self.holder.map(|holder| holder.path.clone())
    }

    /// Whether `site` has one of the group's stacks, in whatever phase.
    pub fn includes(&self, site: SiteId) -> bool {
        self.sites.contains(&self.index.growth_site(site))
    }

    /// The bytes among `blocks` that belong to the group.
    pub fn bytes_among(&self, blocks: &[BlockGroup]) -> Bytes {
        let sites: FxHashSet<_> = self.sites.iter().collect();
        let live = blocks.iter().filter(|group| sites.contains(&self.index.growth_site(group.site)));
        // The stacks also make blocks that do not stay. No more than the growth and one step's gain are kept.
        live.map(BlockGroup::bytes).sum::<Bytes>().min(self.bytes + rounded_bytes(self.bytes_per_step))
    }
}

/// Takes one device's rows, and returns the groups with the largest first.
pub fn find<'a>(
    growth: &[&'a GrowthRow],
    collected: &[&'a CollectedRow],
    holders: &[&'a HolderRow],
    sites: &'a SiteIndex,
) -> Vec<GrowthGroup<'a>> {
    let mut holdings = holdings::by_stack(holders, sites);
    let mut of_site = BTreeMap::<_, Vec<_>>::new();
    for holding in &holdings {
        of_site.entry(holding.site).or_default().push(*holding);
    }
    let measure =
        |row: &GrowthRow| KeptGrowth::measure(row, of_site.get(&Some(row.site)).map_or(&[], Vec::as_slice));
    let kept: BTreeMap<_, _> = growth.iter().map(|&row| (row.site, (row, measure(row)))).collect();
    holdings.retain(|holding| {
        let kept = holding.site.and_then(|site| kept.get(&site));
        kept.is_none_or(|(_, kept)| !kept.working_set_roots.contains(&&*holding.holder.root))
    });

    let mut stacks = BTreeMap::<SiteId, GrowingStack<'a>>::new();
    for (site, (row, kept)) in kept.into_iter().filter(|(_, (row, _))| row.state != GrowthState::Ended) {
        stacks.entry(site).or_default().growth = Some((row, kept));
    }
    for row in collected.iter().filter(|row| is_garbage(row)) {
        stacks.entry(row.site).or_default().collected = Some(row);
    }
    for holding in &holdings {
        if let Some(stack) = holding.site.and_then(|site| stacks.get_mut(&site)) {
            stack.holdings.push(*holding);
        }
    }

    let mut members = BTreeMap::<_, Vec<_>>::new();
    for (key, member) in stacks.iter().flat_map(|(site, stack)| stack.members(*site)) {
        members.entry(key).or_default().push(member);
    }
    let groups = members.into_iter().map(|(key, members)| group(key, members, sites));
    let mut groups: Vec<_> = groups.filter(|group| !only_replaces(group, &holdings)).collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    groups
}

fn is_garbage(row: &CollectedRow) -> bool {
    row.steps > WARM_UP_STEPS && row.collected_bytes >= MOSTLY_COLLECTED.of(row.released_bytes)
}

fn group<'a>(key: GroupKey<'_>, mut members: Vec<GroupMember<'a>>, sites: &'a SiteIndex) -> GrowthGroup<'a> {
    let in_graph =
        |member: &&GroupMember<'_>| member.holder.is_some_and(|holder| holder.kind == HolderKind::Graph);
    let bytes: Bytes = members.iter().map(|member| member.bytes).sum();
    let saved: Bytes = members.iter().filter(in_graph).map(|member| member.bytes).sum();
    let retention = match key {
        GroupKey::Garbage => Retention::Cycle,
        _ if saved >= SAVED_BY_GRAPHS.of(bytes) => Retention::Graph,
        _ => Retention::Variable,
    };
    let lines = line_sums(sites, members.iter().map(|member| (member.site, member.bytes)));
    members.sort_by_key(|member| Reverse((lines[&sites.origin(member.site).line()].bytes, member.bytes)));
    GrowthGroup {
        retention,
        holder: members.iter().find_map(|member| member.holder),
        sites: members.iter().map(|member| member.site).collect(),
        bytes,
        blocks: rounded(members.iter().map(|member| member.blocks).sum()),
        bytes_per_step: members.iter().map(|member| member.bytes_per_step).sum(),
        since: members.iter().filter_map(|member| Some(member.growth?.first_step)).min().unwrap_or_default(),
        growth: members.iter().find_map(|member| member.growth),
        index: sites,
    }
}

/// Whether the holder's total stood still while the group's stacks grew in it. A full buffer does that
/// when one line has filled it and another overwrites it.
fn only_replaces(group: &GrowthGroup<'_>, holdings: &[Holding<'_>]) -> bool {
    let Some(holder) = group.holder else { return false };
    let mut walks = BTreeMap::<i32, (Bytes, Bytes)>::new();
    for holding in holdings.iter().filter(|holding| holding.holder.root == holder.root) {
        let (of_group, total) = walks.entry(holding.holder.walk).or_default();
        *of_group += holding.bytes * i64::from(holding.site.is_some_and(|site| group.sites.contains(&site)));
        *total += holding.bytes;
    }
    let mut walks = walks.into_values().filter(|(of_group, _)| *of_group > Bytes::ZERO);
    let (Some(first), Some(last)) = (walks.next(), walks.next_back()) else { return false };
    let (group_rise, total_rise) = (last.0 - first.0, last.1 - first.1);
    group_rise > Bytes::ZERO && total_rise < ONLY_REPLACES.of(group_rise)
}
