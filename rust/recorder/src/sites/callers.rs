//! Reads the calling thread's stack, and hangs it under the made-up frame of a thread that torch runs.

use memprof_format::Phase;
use memprof_tap::{NodeId, RunningNode, ThreadKind};

use super::{AUTOGRAD_THREAD, COLLECTIVE_THREAD, Caller, Sites};

/// What a thread's own frames are taken to be called from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Under {
    Nothing,
    /// With the line that began backward, in that phase.
    Autograd(Option<NodeId>),
    Collective,
}

impl Under {
    #[inline]
    pub fn of(thread: ThreadKind, phase: Phase, backward_line: Option<NodeId>) -> Self {
        match thread {
            ThreadKind::Autograd => Self::Autograd(backward_line.filter(|_| phase == Phase::Backward)),
            ThreadKind::Collective => Self::Collective,
            ThreadKind::Other => Self::Nothing,
        }
    }
}

/// A stack, with all that the job needs to know of it before it is booked.
#[derive(Clone, Copy)]
pub struct Seen {
    pub stack: Option<NodeId>,
    /// The innermost frame that is a line.
    pub line: Option<NodeId>,
    /// It is inside a module's call, and not for a data loader.
    pub in_a_model: bool,
}

impl Sites {
    /// The calling thread's stack, and whether it has a frame that no stack has had.
    pub(crate) fn see(&mut self, under: Under) -> (Seen, bool) {
        let frames = self.stacks.nodes().len();
        let stack = self.capture(under);
        let booking = self.booking(stack);
        let in_a_model = self.stacks.is_in_watched_code() && booking.label.as_deref() != Some("dataloader");
        (Seen { stack, line: booking.line_frame(), in_a_model }, self.stacks.nodes().len() > frames)
    }

    /// How many frames whole stacks may take.
    pub(crate) fn frame_limit(&self) -> usize {
        self.stacks.limit()
    }

    #[inline]
    pub(crate) fn caller_in(&mut self, stack: Option<NodeId>, node: Option<RunningNode>) -> Caller {
        Caller { stack, origin: node.map(|node| self.nodes.origin_of(node, self.stacks.limit())) }
    }

    pub(super) fn capture(&mut self, under: Under) -> Option<NodeId> {
        let root = match under {
            Under::Nothing => None,
            Under::Autograd(line) => Some(self.stacks.made_up(line, AUTOGRAD_THREAD.0)),
            Under::Collective => Some(self.stacks.made_up(None, COLLECTIVE_THREAD.0)),
        };
        self.stacks.capture(root, |code, function: &_| self.roles.part_in_booking(code, function))
    }
}
