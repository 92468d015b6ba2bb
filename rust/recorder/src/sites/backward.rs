//! The sites of backward. Each has the autograd node that ran, and the site that made that node.

use memprof_format::tables::{NoteRow, Rows};
use memprof_format::{Phase, SiteId};
use memprof_tap::{AutogradKey, ThreadState, autograd_obstacle, autograd_thread};

use super::{Booking, Caller, Marker, MarkerKind, Purpose, Site, Sites, Under};

pub const BACKWARD: &str = "backward";

impl Booking {
    /// Whether this is autograd's own work: no line has run since backward was called.
    fn is_backwards_own(&self) -> bool {
        self.label.as_deref() == Some(BACKWARD) && self.labelled_under_line
    }

    /// Takes in what a marker's frame says of backward and of compiled code. Returns whether it gives its label.
    pub(super) fn pass(&mut self, marker: &Marker) -> bool {
        match marker.kind {
            MarkerKind::Recomputes => self.recomputed = true,
            // Reentrant checkpointing goes on to differentiate what it has recomputed.
            MarkerKind::Differentiates | MarkerKind::Compiles => {
                (self.recomputed, self.compiled) = (false, false);
            }
            MarkerKind::Compiled => self.compiled = true,
            _ => {}
        }
        match marker.kind {
            MarkerKind::Recomputes => false,
            MarkerKind::Compiled => !self.is_backwards_own(),
            _ => true,
        }
    }
}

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

    /// The site that the calling thread's operator is booked to, and whether it runs in backward. There it is
    /// that of the forward operator behind it, unless a checkpoint is running its forward again.
    pub(crate) fn of_operator(&mut self, phase: Phase) -> (Site, bool) {
        let thread = ThreadState::current();
        let stack = self.capture(Under::of(thread.kind, phase, self.backward_line));
        let mut at = (self.caller_in(stack, thread.node), phase);
        let in_backward = at.0.origin.is_some() || self.booking(at.0.stack).is_backwards_own();
        while let Some(made) = self.maker(at.0).filter(|_| !self.booking(at.0.stack).recomputed) {
            at = made;
        }
        (self.of(at.0, at.1), in_backward)
    }

    /// Where the node that `caller` runs was made.
    pub(super) fn maker(&self, caller: Caller) -> Option<(Caller, Phase)> {
        self.nodes.origin(caller.origin?).made
    }

    /// The name of the node that `caller` runs, and the site that made it.
    pub(super) fn node_columns(&mut self, caller: Caller) -> (Option<String>, Option<SiteId>) {
        let name = caller.origin.map(|origin| self.nodes.origin(origin).class.name());
        (name, self.maker(caller).map(|(maker, phase)| self.of(maker, phase).id))
    }

    /// The growth of all of backward, or of a compiled region, is followed under the first of its sites. If the
    /// next site would be that one, this adds a site before it that leads to no line in particular.
    pub(super) fn lead_growth(&mut self, caller: Caller, phase: Phase, purpose: Purpose, booking: &Booking) {
        let of_a_node = caller.origin.is_some() && booking.is_backwards_own();
        let next = SiteId(i32::try_from(self.all.len()).unwrap_or(i32::MAX));
        let leads = |sites: &mut Self| sites.growth_site(next, phase, booking) == next;
        if (of_a_node || booking.compiled) && purpose != Purpose::BeforeRecording && leads(self) {
            let plain =
                Booking { compiled: false, recomputed: booking.recomputed && !of_a_node, ..booking.clone() };
            self.add(Caller { origin: None, ..caller }, phase, purpose, &plain);
        }
    }

    pub(super) fn note_if_nodes_are_missing(&mut self, rows: &mut Rows) {
        if let Some(obstacle) = autograd_obstacle().filter(|_| !self.has_noted_nodes) {
            self.has_noted_nodes = true;
            rows.notes.push(NoteRow { topic: NoteRow::NODES.to_owned(), message: obstacle.to_string() });
        }
    }
}
