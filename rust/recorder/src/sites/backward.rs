//! The sites of backward. Each has the autograd node that ran, and the site that made that node.

use memprof_format::{Phase, SiteId};
use memprof_tap::{AutogradKey, NodeId, RunningNode, ThreadState, autograd_thread};

use super::{Caller, Site, Sites, StackRoot};

impl Sites {
    pub(crate) fn node_made(&mut self, key: AutogradKey, caller: Caller, phase: Phase, records_graphs: bool) {
        self.nodes.made(key, caller, phase);
        // What a checkpoint recomputes inside a node has a graph that is never meant to run.
        if caller.origin.is_none() && records_graphs {
            self.graphs.made(caller.stack, phase);
        }
    }

    /// Where the calling thread made its node with this number, if that is remembered.
    pub fn of_node(&mut self, number: u64) -> Option<SiteId> {
        let (caller, phase) = self.nodes.maker_of(AutogradKey { thread: autograd_thread()?, number })?;
        Some(self.of(caller, phase).id)
    }

    /// The site of the calling thread's operator, and whether it runs in backward. There it is
    /// that of the forward operator behind it, unless a checkpoint is running its forward again.
    pub(crate) fn of_operator(&mut self, phase: Phase) -> (Site, bool) {
        let thread = ThreadState::current();
        let stack = self.frames.capture(StackRoot::of(thread.kind, phase, self.backward_line));
        let mut at = (self.caller_in(stack, thread.node), phase);
        let in_backward = at.0.origin.is_some() || self.frames.attribution(at.0.stack).is_backwards_own();
        while let Some(made) = self.maker(at.0).filter(|_| !self.frames.attribution(at.0.stack).recomputed) {
            at = made;
        }
        (self.of(at.0, at.1), in_backward)
    }

    /// Notes the line that is about to begin backward, which on a GPU runs on another thread.
    pub(crate) fn begin_backward(&mut self, line: Option<NodeId>) {
        self.loop_callers.extend(self.frames.outwards(line).skip(1));
        self.backward_line = line;
    }

    /// Whether the site is in a caller of a function that has begun backward. A function's variables are
    /// released there when it returns.
    pub(crate) fn calls_a_loop(&self, site: SiteId) -> bool {
        self.caller(site).stack.is_some_and(|frame| self.loop_callers.contains(&frame))
    }

    #[inline]
    pub(crate) fn caller_in(&mut self, stack: Option<NodeId>, node: Option<RunningNode>) -> Caller {
        Caller { stack, origin: node.map(|node| self.nodes.origin_of(node, self.frames.stacks.limit())) }
    }
}
