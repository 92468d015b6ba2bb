//! What the hooks report.

/// Which of torch's allocators acted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Cpu,
    Cuda(u8),
}

/// The CUDA allocator's own totals for the device, with the event counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    pub allocated: usize,
    pub reserved: usize,
}

/// One call of an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocate {
        allocator: Allocator,
        address: usize,
        size: usize,
        totals: Option<Totals>,
    },
    /// The address may be older than the recording.
    Free {
        allocator: Allocator,
        address: usize,
        totals: Option<Totals>,
    },
}
