//! The threads that sample NVML and the host, and the loop that both run.

pub mod host;
pub mod nvml;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

pub use host::HostFacts;
pub use nvml::NvmlConfig;

use crate::Fault;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// A request for a sample now, answered by dropping the sender.
pub type SampleRequest = Sender<()>;

/// When a sampler's thread samples.
pub struct Schedule<'a> {
    requests: &'a Receiver<SampleRequest>,
    /// The request that the next sample answers.
    waiting: Option<SampleRequest>,
}

impl<'a> Schedule<'a> {
    /// Waits until `delay` has passed or a request comes. `None` if the recording has ended first.
    pub fn after(delay: Duration, requests: &'a Receiver<SampleRequest>) -> Option<Self> {
        match requests.recv_timeout(delay) {
            Err(RecvTimeoutError::Disconnected) => None,
            received => Some(Self { requests, waiting: received.ok() }),
        }
    }

    /// Samples at once, then about every second and on request, until the requests' sender is dropped.
    /// `sample` returns the least time to leave before the next one that was not asked for.
    pub fn repeat(mut self, mut sample: impl FnMut() -> Result<Duration, Fault>) -> Result<(), Fault> {
        loop {
            let pause = sample()?.max(SAMPLE_EVERY);
            drop(self.waiting);
            // Training is periodic, so a fixed interval could keep landing in the same phase.
            match Self::after(pause.mul_f64(0.75 + fastrand::f64() / 2.0), self.requests) {
                Some(next) => self = next,
                None => return Ok(()),
            }
        }
    }
}
