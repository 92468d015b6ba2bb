//! The places in the program that allocate and release.

use serde::{Deserialize, Serialize};

use crate::{Phase, SiteId, StackId};

/// A stack in a phase, with the line or the label that it is booked to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteRow {
    pub site: SiteId,
    /// The innermost frame.
    pub stack: Option<StackId>,
    pub phase: Phase,
    /// The path of the innermost module being called. Empty outside all submodules.
    pub module: String,
    pub file: Option<String>,
    pub line: Option<i32>,
    /// Set exactly when `file` and `line` are not.
    pub label: Option<String>,
    /// The label of the library code that did the work, where a line called it: `logging`, say.
    pub via: Option<String>,
    /// The site under whose id this one's growth is followed: the first that had the same lines in its
    /// stack and the same module, in any phase. Null in recordings that followed each site by itself.
    pub growth_site: Option<SiteId>,
    /// The class of the autograd node that was running.
    pub node: Option<String>,
    /// The site that made that node. Its id is the lower.
    pub forward_site: Option<SiteId>,
    /// Whether a checkpoint was running its forward again. Null where nodes were not followed.
    pub recomputed: Option<bool>,
}

/// A site in code that torch.compile generated, and a site for the source that it was compiled from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompiledRow {
    pub site: SiteId,
    pub source_site: SiteId,
}

/// A frame and the stack that called it. A parent's id is lower than its child's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackRow {
    pub stack: StackId,
    pub parent: Option<StackId>,
    pub file: String,
    pub line: i32,
    pub function: String,
    /// The nearest frame that is a line and answers for this one: itself, a caller, or none.
    pub line_frame: Option<StackId>,
    /// The path of the module that this frame calls, if it is the frame of such a call.
    pub module: Option<String>,
}

/// A file that has one of the lines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileRow {
    pub file: String,
    /// It is the user's own code, and not a library's.
    pub own: bool,
    /// What people call it, if not by its path: an installed file's path from its package, or a cell's number.
    pub name: Option<String>,
}

/// One line of source text, so that a report reads the same where the source is absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceRow {
    pub file: String,
    pub line: i32,
    pub text: String,
}
