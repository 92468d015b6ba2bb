//! Leads a site in code that torch.compile generated back to the source that it was compiled from.
//!
//! Only Python can read the compiler's records, and not from inside a hook. So such sites wait here until the
//! step's end, and the answer is a row of its own.

use memprof_format::tables::CompiledRow;
use memprof_format::{Phase, SiteId};
use memprof_tap::NodeId;

use super::{Booking, Caller, Purpose, Sites};

/// A file, a line and a function.
pub type SourceFrame = (String, i32, String);

/// The generated frame is among this many innermost ones. Inside it are only a kernel's launcher or an operator.
const INNERMOST_FRAMES: usize = 12;

#[derive(Default)]
pub struct Compiled {
    pub waiting: Vec<SiteId>,
    pub rows: Vec<CompiledRow>,
}

impl Sites {
    /// The sites in compiled code that are new since the last call, each with the files and lines of its
    /// innermost frames.
    pub fn take_compiled(&mut self) -> Vec<(SiteId, Vec<(String, i32)>)> {
        let waiting = std::mem::take(&mut self.compiled.waiting);
        let frames = |site| {
            let callers = std::iter::successors(self.caller(site).stack, |id| self.stacks.node(*id).parent);
            let frames = callers.take(INNERMOST_FRAMES).map(|id| self.stacks.node(id));
            frames.map(|frame| (self.stacks.code(frame.code).file.clone(), frame.line)).collect()
        };
        waiting.into_iter().map(|site| (site, frames(site))).collect()
    }

    /// `source` is the stack that the site's code was compiled from, outermost first. It starts inside the
    /// compiled function, and is hung under the frames that called that.
    pub fn set_source(&mut self, site: SiteId, source: &[SourceFrame]) {
        let (caller, phase) = self.region(site);
        let region = self.booking(caller.stack);
        let mut stack = self.callers_of(region.line_frame(), source);
        let outside = self.booking(stack).line_frame();
        for (file, line, function) in source {
            let Some(frame) = self.stacks.described(stack, file, function, *line) else { return };
            stack = Some(frame);
        }
        let booking = Booking { module: region.module, ..self.booking(stack) };
        if booking.line_frame().is_some() && booking.line_frame() != outside {
            self.request_source(booking.line_frame());
            let source_site = self.add(Caller { stack, origin: None }, phase, Purpose::Other, &booking).id;
            self.compiled.rows.push(CompiledRow { site, source_site });
        }
    }

    /// The call of the compiled function. For its backward, that is where the node was made.
    fn region(&mut self, site: SiteId) -> (Caller, Phase) {
        let (caller, phase) = (self.caller(site), self.all[site.0.unsigned_abs() as usize].0.phase);
        let in_forward = self.booking(caller.stack).recomputed;
        self.maker(caller).filter(|_| !in_forward).unwrap_or((caller, phase))
    }

    /// The region's line is either the compiled function's own frame, which `source` replaces, or its caller.
    fn callers_of(&self, line: Option<NodeId>, source: &[SourceFrame]) -> Option<NodeId> {
        let frame = self.stacks.node(line?);
        let code = self.stacks.code(frame.code);
        // After a graph break, the function's name is wrapped in one of the compiler's.
        let replaced =
            source.iter().any(|(file, _, name)| *file == code.file && code.function.contains(name));
        if replaced { frame.parent } else { line }
    }

    fn caller(&self, site: SiteId) -> Caller {
        self.all[site.0.unsigned_abs() as usize].1
    }
}
