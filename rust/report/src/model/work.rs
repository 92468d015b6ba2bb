//! Work that is done for a line while the line itself is not running.

use std::sync::Arc;

use memprof_format::Bytes;
use serde::Serialize;
use strum::Display;

use super::SourceFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Work {
    /// An autograd node that the line made is running.
    Backward,
    /// A checkpoint is running the line again.
    Recomputed,
    /// The forward code that torch.compile made of the line is running.
    Compiled,
}

/// A part of backward's own blocks. The line is the one that made the node.
#[derive(Debug, Serialize)]
pub struct BackwardBytes {
    pub file: Option<SourceFile>,
    pub line: Option<i32>,
    pub node: Option<Arc<str>>,
    pub module: String,
    /// The parameter whose gradient `AccumulateGrad` made. No line makes that node.
    pub parameter: Option<String>,
    /// A checkpoint made these again, for the node.
    pub recomputed: bool,
    pub bytes: Bytes,
}
