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

/// Samples at once, then about every second and on request, until the requests' sender is dropped.
/// `sample` returns the least time to leave before the next one that was not asked for.
pub fn repeat(
    requests: &Receiver<SampleRequest>,
    mut sample: impl FnMut() -> Result<Duration, Fault>,
) -> Result<(), Fault> {
    let mut request = None;
    loop {
        let pause = sample()?.max(SAMPLE_EVERY);
        drop(request);
        // Training is periodic, so a fixed interval could keep landing in the same phase.
        request = match requests.recv_timeout(pause.mul_f64(0.75 + fastrand::f64() / 2.0)) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            received => received.ok(),
        };
    }
}
