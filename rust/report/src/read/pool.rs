//! The threads that read ranks in parallel.

use super::ReportError;

/// Runs `work` in a new pool of threads, since rayon's global pool would deadlock in a forked child.
pub fn in_own_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R, ReportError> {
    Ok(rayon::ThreadPoolBuilder::new().build()?.install(work))
}
