//! Puts the sites that grow together by what holds them, since one list can keep the blocks of many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::tables::{CollectedRow, GrowthRow, GrowthState, HolderKind, HolderRow};
use memprof_format::{Bytes, SiteId};

/// Why the blocks stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    Variable,
    Graph,
    Cycle,
}

pub struct Pile<'a> {
    pub keeper: Keeper,
    pub holder: Option<&'a HolderRow>,
    /// Largest first.
    pub sites: Vec<SiteId>,
    pub bytes: Bytes,
    pub blocks: i64,
    pub bytes_per_step: f64,
    /// Of the largest site that is growing.
    pub growth: Option<&'a GrowthRow>,
}

impl Pile<'_> {
    pub fn is_cleared(&self) -> bool {
        self.growth.is_some_and(|growth| growth.state == GrowthState::Cleared)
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
        let member = |holder| Member { site, bytes, growth: self.growth, holder };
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
}

/// Takes one device's rows. The largest pile comes first.
pub fn gather<'a>(
    growth: &[&'a GrowthRow],
    collected: &[&'a CollectedRow],
    holders: &[&'a HolderRow],
) -> Vec<Pile<'a>> {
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
    for (root, member) in suspects.iter().filter_map(|(site, suspect)| suspect.judge(*site)) {
        groups.entry(root).or_default().push(member);
    }
    let mut piles: Vec<_> = groups.into_iter().map(|(root, members)| pile(root.is_none(), members)).collect();
    piles.sort_by_key(|pile| Reverse(pile.bytes));
    piles
}

fn pile(garbage: bool, mut members: Vec<Member<'_>>) -> Pile<'_> {
    let in_graph = |member: &Member<'_>| member.holder.is_some_and(|holder| holder.kind == HolderKind::Graph);
    let bytes: Bytes = members.iter().map(|member| member.bytes).sum();
    let graph: Bytes = members.iter().filter(|member| in_graph(member)).map(|member| member.bytes).sum();
    let keeper = match garbage {
        true => Keeper::Cycle,
        false if graph * 4 >= bytes => Keeper::Graph,
        false => Keeper::Variable,
    };
    members.sort_by_key(|member| Reverse(member.bytes));
    let growth = || members.iter().filter_map(|member| member.growth);
    Pile {
        keeper,
        holder: members.iter().find_map(|member| member.holder),
        sites: members.iter().map(|member| member.site).collect(),
        bytes,
        blocks: growth().fold(0, |sum, growth| sum.saturating_add(growth.grown_blocks)),
        bytes_per_step: growth()
            .map(|growth| growth.recent_bytes.0 as f64 / growth.recent_steps.max(1) as f64)
            .sum(),
        growth: growth().next(),
    }
}
