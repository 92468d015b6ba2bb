//! Why there is no report.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    /// The folder is absent, is a file, or may not be read.
    #[error("cannot search {0}. Give the Trainer's log folder, which holds memprof/<run id>/rank=<n>/.")]
    Folder(#[from] memprof_format::Error),

    /// The folder holds no rank of any run.
    #[error(
        "no recording under {0}. Looked at every depth for a folder named rank=<n> that holds \
         phases-*.parquet or journal-*.log. Record one with Trainer(callbacks=[MemProfCallback()]); it is \
         written to <log folder>/memprof/<run id>/."
    )]
    NoRuns(PathBuf),

    /// `--run` matches no run.
    #[error("no run's id starts with {wanted:?}. The runs there are: {}", .known.join(", "))]
    UnknownRun { wanted: String, known: Vec<String> },

    /// `--run` matches several.
    #[error("{wanted:?} is the start of several runs' ids: {}", .matches.join(", "))]
    AmbiguousRun { wanted: String, matches: Vec<String> },

    /// Every file of the run is bad.
    #[error("nothing of run {id} could be read:\n{}", .problems.join("\n"))]
    Unreadable { id: String, problems: Vec<String> },

    /// The system refused to start threads.
    #[error("could not start threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
}
