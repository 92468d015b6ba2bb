//! What can stop a recording.

use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use crate::warnings::STALL_TIMEOUT;

/// Why a recording stopped. What had been written until then stays readable.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("could not write {0}")]
    Write(Arc<memprof_format::Error>),
    #[error("could not start a thread: {0}")]
    Thread(Arc<std::io::Error>),
    #[error("the process is so near its limit on memory that there is none left to record with")]
    OutOfMemory,
    #[error("{} did not answer for {} s", .0.display(), STALL_TIMEOUT.as_secs())]
    TimedOut(PathBuf),
    #[error(
        "{} is not answering. Rows wait in memory, and past a limit are dropped and counted. \
         Those that are still waiting when the process ends are lost",
        .0.display()
    )]
    Stalled(PathBuf),
    #[error("the recorder {0}. This is a bug in lightning-memprof")]
    Panicked(String),
    /// Not a fault of the recording, which goes on in the parent.
    #[error("this process is a fork of the one that is recording")]
    Forked,
}

impl<T> From<PoisonError<T>> for Fault {
    fn from(_: PoisonError<T>) -> Self {
        Self::Panicked("panicked".to_owned())
    }
}

impl From<memprof_format::Error> for Fault {
    fn from(error: memprof_format::Error) -> Self {
        Self::Write(Arc::new(error))
    }
}
