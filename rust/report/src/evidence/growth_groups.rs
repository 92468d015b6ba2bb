//! Puts the sites that grow together by what holds them, since one list can keep the blocks of many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::tables::{CollectedRow, GrowthRow, GrowthState, HolderKind, HolderRow};
use memprof_format::{Bytes, SiteId, Step};

use crate::read::SiteIndex;
use crate::words;

/// Why the blocks stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    Variable,
    Graph,
    Cycle,
}

pub struct GrowthGroup<'a> {
    pub retention: Retention,
    pub holder: Option<&'a HolderRow>,
    /// Those of the largest line come first, and its largest before them.
    pub sites: Vec<SiteId>,
    pub bytes: Bytes,
    pub blocks: i64,
    pub bytes_per_step: f64,
    pub since: Step,
    /// Of the first site that is growing.
    pub growth: Option<&'a GrowthRow>,
}

impl GrowthGroup<'_> {
    pub fn is_cleared(&self) -> bool {
        self.growth.is_some_and(|growth| growth.state == GrowthState::Cleared)
    }

    /// The datasets are reached by way of the loaders, so what the datamodule is left with is its own.
    pub fn is_in_a_dataset(&self) -> bool {
        self.holder.is_some_and(|holder| {
            holder.kind == HolderKind::Dataset && !holder.path.starts_with("datamodule")
        })
    }

    pub fn path(&self) -> Option<String> {
        self.holder.map(|holder| holder.path.clone())
    }
}

#[derive(Default)]
struct Suspect<'a> {
    growth: Option<&'a GrowthRow>,
    collected: Option<&'a CollectedRow>,
    holders: Vec<&'a HolderRow>,
}

struct Member<'a> {
    site: SiteId,
    /// How much of the site's growth is this holder's: of its bytes, and of its blocks.
    share: [f64; 2],
    bytes: Bytes,
    growth: Option<&'a GrowthRow>,
    holder: Option<&'a HolderRow>,
}

impl<'a> Suspect<'a> {
    /// With the root of its holder, which is `None` for garbage. `None` if it is no leak after all.
    fn judge(&self, site: SiteId) -> Option<(Option<&'a str>, Member<'a>)> {
        let grown = self.growth.map_or(Bytes::ZERO, |growth| growth.grown_bytes);
        let bytes = grown.max(self.collected.map_or(Bytes::ZERO, |collected| collected.pile_bytes));
        let best = |wanted: &dyn Fn(&HolderRow) -> bool| {
            self.holders.iter().copied().filter(|row| wanted(row)).max_by_key(|row| (row.bytes, row.walk))
        };
        // One small block is only the latest step's. A walk can be from when the growth was half this.
        let explains = |row: &HolderRow| row.blocks > 1 || row.bytes * 3 >= bytes;
        let cycle = best(&|row| row.kind == HolderKind::Cycle);
        let variable =
            best(&|row| !matches!(row.kind, HolderKind::Model | HolderKind::Cycle) && explains(row));
        let member = |holder| Member { site, share: [1.0; 2], bytes, growth: self.growth, holder };
        if (cycle.is_some() || self.collected.is_some()) && variable.is_none_or(|row| row.blocks < 4) {
            return Some((None, member(cycle)));
        }
        self.growth?;
        match variable {
            Some(row) => {
                (row.kind != HolderKind::Bounded).then(|| (Some(row.root.as_str()), member(variable)))
            }
            None => best(&explains).is_none().then(|| (Some(""), member(None))),
        }
    }

    /// As [`Self::judge`], but shares a site out among the variables that each keep many of its blocks.
    fn members(&self, site: SiteId) -> Vec<(Option<&'a str>, Member<'a>)> {
        let Some((root, member)) = self.judge(site) else { return Vec::new() };
        let mut roots = BTreeMap::<&str, (Bytes, i64, &HolderRow)>::new();
        let alike =
            |row: &&&HolderRow| member.holder.is_some_and(|own| (own.walk, own.kind) == (row.walk, row.kind));
        for row in self.holders.iter().filter(alike).filter(|row| row.blocks > 2) {
            let (bytes, blocks, _) = roots.entry(&row.root).or_insert((Bytes::ZERO, 0, row));
            (*bytes, *blocks) = (*bytes + row.bytes, blocks.saturating_add(row.blocks));
        }
        if root.is_none() || roots.len() < 2 {
            return vec![(root, member)];
        }
        let total: Bytes = roots.values().map(|(bytes, ..)| *bytes).sum();
        let count: f64 = roots.values().map(|(_, blocks, _)| *blocks as f64).sum();
        let parts = roots.into_iter().map(|(root, (bytes, blocks, row))| {
            let share = [bytes.0 as f64 / total.0 as f64, blocks as f64 / count];
            (
                Some(root),
                Member {
                    share,
                    bytes: words::bytes(member.bytes.0 as f64 * share[0]),
                    holder: Some(row),
                    ..member
                },
            )
        });
        parts.collect()
    }
}

/// Whether the holder's total stood still while the pile's sites grew. A full buffer does that when
/// one line has filled it and another overwrites it.
fn only_replaces(pile: &GrowthGroup<'_>, holders: &[&HolderRow]) -> bool {
    let mut walks = BTreeMap::<i32, [Bytes; 2]>::new();
    for row in holders.iter().filter(|row| pile.holder.is_some_and(|holder| holder.root == row.root)) {
        let [own, total] = walks.entry(row.walk).or_default();
        *own += row.bytes * i64::from(row.site.is_some_and(|site| pile.sites.contains(&site)));
        *total += row.bytes;
    }
    let mut walks = walks.into_values().filter(|[own, _]| *own > Bytes::ZERO);
    let (Some(first), Some(last)) = (walks.next(), walks.next_back()) else { return false };
    last[0] > first[0] && (last[1] - first[1]) * 4 < last[0] - first[0]
}

/// Takes one device's rows.
pub fn gather<'a>(
    growth: &[&'a GrowthRow],
    collected: &[&'a CollectedRow],
    holders: &[&'a HolderRow],
    sites: &SiteIndex,
) -> Vec<GrowthGroup<'a>> {
    let mut suspects = BTreeMap::<SiteId, Suspect<'a>>::new();
    for row in growth.iter().filter(|row| row.state != GrowthState::Ended) {
        suspects.entry(row.site).or_default().growth = Some(row);
    }
    // The first steps leave garbage once, when they import or compile.
    for row in
        collected.iter().filter(|row| row.steps > 2 && row.collected_bytes * 10 >= row.released_bytes * 8)
    {
        suspects.entry(row.site).or_default().collected = Some(row);
    }
    for row in holders {
        if let Some(suspect) = row.site.and_then(|site| suspects.get_mut(&site)) {
            suspect.holders.push(row);
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (root, member) in suspects.iter().flat_map(|(site, suspect)| suspect.members(*site)) {
        groups.entry(root).or_default().push(member);
    }
    let mut piles: Vec<_> =
        groups.into_iter().map(|(root, members)| pile(root.is_none(), members, sites)).collect();
    piles.retain(|pile| !only_replaces(pile, holders));
    piles
}

fn pile<'a>(garbage: bool, mut members: Vec<Member<'a>>, sites: &SiteIndex) -> GrowthGroup<'a> {
    let in_graph = |member: &Member<'_>| member.holder.is_some_and(|holder| holder.kind == HolderKind::Graph);
    let bytes: Bytes = members.iter().map(|member| member.bytes).sum();
    let graph: Bytes = members.iter().filter(|member| in_graph(member)).map(|member| member.bytes).sum();
    let keeper = match garbage {
        true => Retention::Cycle,
        false if graph * 4 >= bytes => Retention::Graph,
        false => Retention::Variable,
    };
    let mut lines = BTreeMap::<_, Bytes>::new();
    for member in &members {
        *lines.entry(&sites.site(member.site).place).or_default() += member.bytes;
    }
    members.sort_by_key(|member| Reverse((lines[&sites.site(member.site).place], member.bytes)));
    let sum = |share: usize, figure: fn(&GrowthRow) -> f64| -> f64 {
        members.iter().filter_map(|member| Some(figure(member.growth?) * member.share[share])).sum()
    };
    GrowthGroup {
        retention: keeper,
        holder: members.iter().find_map(|member| member.holder),
        sites: members.iter().map(|member| member.site).collect(),
        bytes,
        blocks: words::bytes(sum(1, |growth| growth.grown_blocks as f64)).0,
        bytes_per_step: sum(0, |growth| growth.recent_bytes.0 as f64 / growth.recent_steps.max(1) as f64),
        since: members.iter().filter_map(|member| Some(member.growth?.first_step)).min().unwrap_or_default(),
        growth: members.iter().find_map(|member| member.growth),
    }
}
