//! Trouble that the job should hear of once, though the recording goes on.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::poison::lock;

/// How long the disk or NVML may be silent before that is worth a warning.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Shows other threads for how long this one has been in a call that can hang.
#[derive(Default)]
pub struct StallTimer(Mutex<Option<Instant>>);

impl StallTimer {
    pub fn time<R>(&self, call: impl FnOnce() -> R) -> R {
        *lock(&self.0) = Some(Instant::now());
        let result = call();
        *lock(&self.0) = None;
        result
    }

    pub fn is_overdue(&self) -> bool {
        lock(&self.0).is_some_and(|since| since.elapsed() >= STALL_TIMEOUT)
    }
}

/// The first warning of each topic, with its text until that has been taken.
#[derive(Default)]
pub struct Warnings(Mutex<Vec<(&'static str, Option<String>)>>);

impl Warnings {
    pub fn add(&self, topic: &'static str, message: String) {
        let mut all = lock(&self.0);
        if all.iter().all(|(known, _)| *known != topic) {
            all.push((topic, Some(message)));
        }
    }

    pub fn has(&self, topic: &str) -> bool {
        lock(&self.0).iter().any(|(known, _)| *known == topic)
    }

    pub fn take(&self) -> Vec<String> {
        lock(&self.0).iter_mut().filter_map(|(_, message)| message.take()).collect()
    }
}
