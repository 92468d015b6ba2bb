//! Finds who held the most of a GPU outside torch's allocator, at NVML's last sample.

use memprof_format::Bytes;
use memprof_format::tables::GpuProcess;

use super::DeviceEvidence;

/// What a CUDA context with its libraries may take. Only what a process holds beyond it can be a cause.
const CONTEXT: Bytes = Bytes(3 << 29);
/// What no listed process holds is taken for an unlisted one's from this size. Less can be the driver's own, which
/// older drivers count as used.
pub const UNLISTED: Bytes = Bytes(1 << 30);

pub enum NonTorchMemory<'a> {
    /// All other processes together, and the largest of them, unless NVML's lists lack the most of that.
    Processes { bytes: Bytes, largest: Option<&'a GpuProcess> },
    /// This process, with its context.
    Library(Bytes),
    /// NVML does not say which process this is. The size includes its context.
    Unknown(Bytes),
}

impl<'a> NonTorchMemory<'a> {
    /// `reserved` is torch's. `None` without a sample.
    pub fn of(evidence: &DeviceEvidence<'a>, reserved: Bytes) -> Option<Self> {
        let gpu = evidence.gpu?;
        let is_own = |process: &&GpuProcess| Some(process.pid) == evidence.stage.pid;
        // With less than torch has reserved, it is another process that has this process's id outside its container.
        let own = gpu
            .processes
            .iter()
            .find(is_own)
            .and_then(|process| process.used_bytes)
            .filter(|own| *own >= reserved);
        let Some(own) = own else { return Some(Self::Unknown(gpu.used_bytes? - reserved)) };
        let others = || gpu.processes.iter().filter(|process| !is_own(process));
        let listed: Bytes = others().filter_map(|process| process.used_bytes).sum();
        let unlisted = gpu
            .used_bytes
            .map(|used| used - own - listed)
            .filter(|bytes| *bytes >= UNLISTED)
            .unwrap_or_default();
        let largest = others().max_by_key(|process| process.used_bytes).filter(|_| listed >= unlisted);
        let both = [Self::Library(own - reserved), Self::Processes { bytes: listed + unlisted, largest }];
        both.into_iter().max_by_key(Self::avoidable_bytes)
    }

    /// What the job could have had without it.
    pub fn avoidable_bytes(&self) -> Bytes {
        match *self {
            Self::Processes { bytes, .. } => bytes,
            Self::Library(bytes) | Self::Unknown(bytes) => bytes - CONTEXT,
        }
    }
}
