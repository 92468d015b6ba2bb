//! What the hooks report.

use std::time::Duration;

/// Which of torch's allocators acted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Cpu,
    Cuda(u8),
}

/// The CUDA allocator's own totals for the device, with the event counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TorchTotals {
    pub allocated: usize,
    pub reserved: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyDirection {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

/// One call of an allocator or of the CUDA runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocate {
        allocator: Allocator,
        address: usize,
        size: usize,
        totals: Option<TorchTotals>,
    },
    /// The address may be older than the recording.
    Free {
        allocator: Allocator,
        address: usize,
        totals: Option<TorchTotals>,
    },
    /// A request that the allocator could not meet. Its exception has not unwound anything yet.
    OutOfMemory {
        allocator: Allocator,
        size: usize,
        totals: Option<TorchTotals>,
    },
    /// A copy with its size, or else a wait for the GPU, and how long the call took.
    Transfer {
        device: u8,
        copy: Option<(CopyDirection, usize)>,
        blocked: Duration,
    },
}
