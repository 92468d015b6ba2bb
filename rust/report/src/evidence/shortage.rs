//! Measures the fragmentation at a request that torch's allocator could not meet at once.

use memprof_format::Bytes;
use memprof_format::tables::ShortageRow;

use super::DeviceEvidence;

/// Free memory that is less than the request counts from this size. Below it, the device was simply full.
const NOTABLE: Bytes = Bytes(32 << 20);

/// The memory that was free but of no use, if it mattered: it exceeds the request, or with it a request that
/// failed would have fitted. By then torch has released every segment that was wholly free, so all that is
/// reserved and not allocated is in segments that other tensors are partly using.
pub fn stranded_bytes(evidence: &DeviceEvidence<'_>, shortage: &ShortageRow) -> Option<Bytes> {
    let needed = shortage.allocated_bytes + shortage.requested_bytes;
    let would_fit = shortage.failed && evidence.limit.is_some_and(|limit| needed <= limit.bytes);
    let free = shortage.reserved_bytes? - shortage.allocated_bytes;
    (free >= shortage.requested_bytes || (would_fit && free >= NOTABLE)).then_some(free)
}
