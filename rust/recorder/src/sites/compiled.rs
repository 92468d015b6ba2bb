//! Leads a site in code that torch.compile generated back to the source that it was compiled from.
//!
//! Only Python can read the compiler's records, and not from inside a hook. So such sites wait here until the
//! step's end, and the answer is a row of its own.

use memprof_format::tables::CompiledRow;
use memprof_format::{Phase, SiteId};
use memprof_tap::NodeId;

use super::{Attribution, Caller, Purpose, Sites, SourceFrame, index_of};

/// The generated frame is among this many innermost ones. Inside it are only a kernel's launcher or an operator.
const INNERMOST_FRAMES: usize = 12;

impl Sites {
    /// The sites in compiled code that are new since the last call, each with the files and lines of its
    /// innermost frames.
    pub fn take_compiled(&mut self) -> Vec<(SiteId, Vec<(String, i32)>)> {
        let waiting = std::mem::take(&mut self.new_compiled);
        let frames = |site| {
            let callers = self.frames.outwards(self.caller(site).stack);
            let frames = callers.take(INNERMOST_FRAMES).map(|id| self.frames.stacks.node(id));
            frames.map(|frame| (self.frames.stacks.code(frame.code).file.clone(), frame.line)).collect()
        };
        waiting.into_iter().map(|site| (site, frames(site))).collect()
    }

    /// `source` is the stack that the site's code was compiled from, outermost first. It starts inside the
    /// compiled function, and is hung under the frames that called that.
    pub fn set_source(&mut self, site: SiteId, source: &[SourceFrame]) {
        let (caller, phase) = self.region(site);
        let region = self.frames.attribution(caller.stack);
        let callers = self.callers_of(region.line_frame(), source);
        let outside = self.frames.attribution(callers).line_frame();
        let stack = self.frames.described(callers, source);
        let attribution = Attribution { module: region.module, ..self.frames.attribution(stack) };
        if attribution.line_frame().is_some() && attribution.line_frame() != outside {
            self.frames.request_source(attribution.line_frame());
            let source_site =
                self.add(Caller { stack, origin: None }, phase, Purpose::Other, &attribution).id;
            self.compiled_rows.push(CompiledRow { site, source_site });
        }
    }

    /// The call of the compiled function. For its backward, that is where the node was made.
    fn region(&mut self, site: SiteId) -> (Caller, Phase) {
        let (caller, phase) = (self.caller(site), self.all[index_of(site)].0.phase);
        let in_forward = self.frames.attribution(caller.stack).recomputed;
        self.maker(caller).filter(|_| !in_forward).unwrap_or((caller, phase))
    }

    /// The region's line is either the compiled function's own frame, which `source` replaces, or its caller.
    fn callers_of(&self, line: Option<NodeId>, source: &[SourceFrame]) -> Option<NodeId> {
        let frame = self.frames.stacks.node(line?);
        let code = self.frames.stacks.code(frame.code);
        // After a graph break, the function's name is wrapped in one of the compiler's.
        let replaced =
            source.iter().any(|(file, _, name)| *file == code.file && code.function.contains(name));
        if replaced { frame.parent } else { line }
    }
}
