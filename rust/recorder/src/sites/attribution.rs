//! What a stack's work is attributed to: a line or a label, and a module.

use std::sync::Arc;

use memprof_tap::NodeId;

use super::growth_sites::CallChain;
use super::rules::{Marker, MarkerKind};

pub const BACKWARD: &str = "backward";
/// The label of work that no line and no marker answers for.
const NO_LINE: &str = "no Python line";

/// What the frames from a stack's root down to one of them add up to.
#[derive(Clone, Default)]
#[allow(clippy::struct_excessive_bools, reason = "each is a separate fact about the frames")]
pub struct Attribution {
    /// The innermost frame that is a line.
    pub line: Option<(NodeId, CallChain)>,
    pub label: Option<Arc<str>>,
    /// The label was given after the line, by library code that the line called.
    pub labelled_under_line: bool,
    /// The number of the innermost module that has a name.
    pub module: Option<u32>,
    pub in_a_module: bool,
    /// The line that calls the outermost module.
    pub model_call: Option<NodeId>,
    pub communicates: bool,
    pub recomputed: bool,
    /// Compiled code is running, and no line under it.
    pub compiled: bool,
    /// The caller of the operator that the profiler is watching, while no line runs under it.
    pub watched_from: Option<NodeId>,
}

impl Attribution {
    pub fn line_frame(&self) -> Option<NodeId> {
        self.line.map(|(frame, _)| frame)
    }

    /// The label of the library code that did the work, where a line called it.
    pub fn via(&self) -> Option<Arc<str>> {
        self.label.clone().filter(|_| self.line.is_some() && self.labelled_under_line)
    }

    pub fn label(&self) -> Arc<str> {
        self.label.clone().unwrap_or_else(|| NO_LINE.into())
    }

    /// Whether this is autograd's own work: no line has run since backward was called.
    pub fn is_backwards_own(&self) -> bool {
        self.label.as_deref() == Some(BACKWARD) && self.labelled_under_line
    }

    /// Takes in what a marker's frame says of backward and of compiled code. Returns whether it gives its label.
    pub fn pass(&mut self, marker: &Marker) -> bool {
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
