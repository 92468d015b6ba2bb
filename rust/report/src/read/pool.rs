//! The threads that read ranks in parallel.

use super::ReportError;

/// Runs `work` in a new pool of threads, since rayon's global pool would deadlock in a forked child.
pub fn in_own_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R, ReportError> {
    Ok(rayon::ThreadPoolBuilder::new().build()?.install(work))
}

/// Runs `work` in the calling thread's pool. If it has none, it becomes a pool of one thread for good: inside a
/// job there may be no memory for more threads, and the global pool must not be started.
pub fn on_this_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    match rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build() {
        Ok(pool) => pool.install(work),
        // It is a pool's thread already.
        Err(_) => work(),
    }
}
