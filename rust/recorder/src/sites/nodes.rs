//! Remembers where each autograd node was made, so that its work in backward can be attributed there.
//!
//! A node's number is new in every step. It only leads to the node's origin, which repeats: its class, and
//! the stack that made it.

use std::collections::VecDeque;

use memprof_format::Phase;
use memprof_tap::{AutogradClass, AutogradKey, NodeId, RunningNode};
use rustc_hash::{FxHashMap, FxHashSet};

/// A thread's latest nodes are kept, in 2.5 MiB at most. A step of a large language model makes about 10,000.
const NODES_OF_A_THREAD: usize = 1 << 17;
/// Enough for a thread and an autograd thread for each GPU. `DataParallel` starts new threads in every step.
const THREADS: usize = 40;
/// A node that is made while another runs, as for a second derivative, leads back through this many at most.
const MAX_DEPTH: u8 = 4;

/// What a thread is doing: its Python stack, and the autograd node that it is running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Caller {
    pub stack: Option<NodeId>,
    pub origin: Option<OriginId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OriginId(u32);

/// What all the nodes of one class from one place have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub class: AutogradClass,
    /// `None` for a node that has no number, is older than the recording, or has been forgotten.
    pub made: Option<(Caller, Phase)>,
}

/// One thread's nodes, by their numbers.
struct Ring<T> {
    thread: u64,
    first: u64,
    items: VecDeque<Option<T>>,
}

/// The latest nodes of the threads that made any most recently. The last ring is the most recent.
struct Rings<T>(Vec<Ring<T>>);

impl<T> Default for Rings<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> Rings<T> {
    fn insert(&mut self, key: AutogradKey, item: T) {
        if self.0.last().is_none_or(|ring| ring.thread != key.thread) {
            let known = self.0.iter().position(|ring| ring.thread == key.thread).map(|at| self.0.remove(at));
            if self.0.len() == THREADS {
                self.0.remove(0);
            }
            self.0.push(known.unwrap_or(Ring {
                thread: key.thread,
                first: key.number,
                items: VecDeque::new(),
            }));
        }
        let Some(ring) = self.0.last_mut() else { return };
        // A library that was loaded after the hooks takes numbers unheard, and leaves a gap.
        let gap = key.number.checked_sub(ring.first + ring.items.len() as u64);
        let gap = gap.and_then(|gap| usize::try_from(gap).ok()).filter(|gap| *gap < NODES_OF_A_THREAD);
        if gap.is_none() {
            ring.items.clear();
            ring.first = key.number;
        }
        for item in std::iter::repeat_n(None, gap.unwrap_or(0)).chain([Some(item)]) {
            if ring.items.len() == NODES_OF_A_THREAD {
                ring.items.pop_front();
                ring.first += 1;
            }
            ring.items.push_back(item);
        }
    }

    fn get(&self, key: AutogradKey) -> Option<T> {
        let ring = self.0.iter().rfind(|ring| ring.thread == key.thread)?;
        *ring.items.get(usize::try_from(key.number.checked_sub(ring.first)?).ok()?)?
    }
}

#[derive(Default)]
pub struct Nodes {
    made: Rings<(Caller, Phase)>,
    /// Each with the number of origins that it leads back through.
    origins: Vec<(Origin, u8)>,
    ids: FxHashMap<Origin, OriginId>,
    /// A node causes several events in a row.
    latest: Option<(RunningNode, OriginId)>,
    /// The stacks that made the nodes which have run, whether or not there was room for their origins.
    pub ran: FxHashSet<(NodeId, Phase)>,
}

impl Nodes {
    pub fn made(&mut self, key: AutogradKey, caller: Caller, phase: Phase) {
        let too_deep = caller.origin.filter(|outer| self.depth(*outer) >= MAX_DEPTH);
        self.made.insert(key, too_deep.and_then(|outer| self.origin(outer).made).unwrap_or((caller, phase)));
    }

    pub fn maker_of(&self, key: AutogradKey) -> Option<(Caller, Phase)> {
        self.made.get(key)
    }

    /// Once there are `limit` origins, a new one only has its class.
    #[inline]
    pub fn origin_of(&mut self, node: RunningNode, limit: usize) -> OriginId {
        if let Some((_, id)) = self.latest.filter(|(latest, _)| *latest == node) {
            return id;
        }
        let origin = Origin { class: node.class, made: node.key.and_then(|key| self.made.get(key)) };
        let id = self.ids.get(&origin).copied().unwrap_or_else(|| {
            self.ran.extend(origin.made.and_then(|(caller, phase)| Some((caller.stack?, phase))));
            self.intern(Origin { made: origin.made.filter(|_| self.origins.len() < limit), ..origin })
        });
        self.latest = Some((node, id));
        id
    }

    pub fn origin(&self, id: OriginId) -> Origin {
        self.origins[id.0 as usize].0
    }

    fn depth(&self, id: OriginId) -> u8 {
        self.origins[id.0 as usize].1
    }

    #[cold]
    fn intern(&mut self, origin: Origin) -> OriginId {
        let depth =
            origin.made.and_then(|(caller, _)| caller.origin).map_or(0, |outer| self.depth(outer) + 1);
        *self.ids.entry(origin).or_insert_with(|| {
            self.origins.push((origin, depth));
            OriginId(u32::try_from(self.origins.len() - 1).unwrap_or(u32::MAX))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(thread: u64, number: u64) -> AutogradKey {
        AutogradKey { thread, number }
    }

    #[test]
    fn a_node_that_has_left_the_ring_is_unknown_and_never_another() {
        let (mut rings, size) = (Rings::default(), NODES_OF_A_THREAD as u64);
        (5..size + 15).for_each(|number| rings.insert(key(1, number), number));
        let found = [4, 14, 15, size + 14, size + 15].map(|number| rings.get(key(1, number)));
        assert_eq!(found, [None, None, Some(15), Some(size + 14), None]);
        assert_eq!(rings.0[0].items.len(), NODES_OF_A_THREAD);
    }

    #[test]
    fn numbers_that_were_not_heard_are_unknown() {
        let mut rings = Rings::default();
        rings.insert(key(1, 0), 0);
        rings.insert(key(1, 3), 3);
        assert_eq!([0, 1, 2, 3].map(|number| rings.get(key(1, number))), [Some(0), None, None, Some(3)]);
        rings.insert(key(1, 1 << 40), 7);
        assert_eq!([3, 1 << 40].map(|number| rings.get(key(1, number))), [None, Some(7)]);
    }

    #[test]
    fn threads_that_come_and_go_do_not_displace_one_that_stays() {
        let mut rings = Rings::default();
        for turn in 0..1000 {
            rings.insert(key(1, turn), 1);
            rings.insert(key(turn + 2, 0), turn + 2);
        }
        assert_eq!([1, 2, 1001].map(|thread| rings.get(key(thread, 0))), [Some(1), None, Some(1001)]);
        assert_eq!(rings.0.len(), THREADS);
    }
}
