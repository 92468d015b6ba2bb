//! Plays a recorded step through the model of the allocator, to see whether the model can be trusted on this job.

use memprof_allocator::{Allocator, Block, Segment, Settings, Ties};
use memprof_format::Bytes;
use memprof_format::tables::{TraceAction, TraceBlock, TraceSegment};

use crate::read::Trace;

pub fn unsigned(bytes: Bytes) -> u64 {
    bytes.0.max(0).unsigned_abs()
}

fn placed(block: &TraceBlock) -> Option<Block> {
    Some(Block { address: block.address?.cast_unsigned(), bytes: unsigned(block.bytes) })
}

fn segment(recorded: &TraceSegment) -> Segment {
    Segment {
        address: recorded.address.cast_unsigned(),
        bytes: unsigned(recorded.bytes),
        stream: recorded.stream.cast_unsigned(),
        small: recorded.small,
        expandable: recorded.expandable,
        private_pool: match recorded.pool[..] {
            [a, b] if (a, b) != (0, 0) => Some((a.cast_unsigned(), b.cast_unsigned())),
            _ => None,
        },
    }
}

/// The allocator as it was when the step began. `None` if its segments or its blocks' addresses are unknown.
pub fn restore(trace: &Trace, settings: &Settings, ties: Ties, cap: Option<Bytes>) -> Option<Allocator> {
    let segments: Vec<_> = trace.row.segments.as_ref()?.iter().map(segment).collect();
    let old = trace.blocks().filter(|(_, life)| life.born.is_none());
    let live: Option<Vec<_>> = old.map(|(block, _)| placed(block)).collect();
    let mut allocator = Allocator::new(settings.clone(), ties, cap.map(unsigned));
    allocator.restore(&segments, &live?).ok()?;
    Some(allocator)
}

/// Whether the model has the recorded total and reserve after every event. `None` if the step cannot be played.
pub fn is_exact(trace: &Trace, settings: &Settings, ties: Ties) -> Option<bool> {
    // Where torch met a limit and emptied its cache, the model meets this one.
    let highest = trace.row.events.iter().filter_map(|event| event.reserved_bytes).max();
    let mut allocator = restore(trace, settings, ties, highest)?;
    let mut addresses: Vec<_> =
        trace.row.blocks.iter().map(|block| placed(block).map(|block| block.address)).collect();
    for event in &trace.row.events {
        let Some((index, block, _)) = trace.block_of(event) else { continue };
        let reserved = event.reserved_bytes.map(unsigned);
        // `empty_cache()` sends no event.
        if reserved.is_some_and(|reserved| reserved < allocator.reserved()) {
            allocator.empty_cache();
        }
        let address = addresses[index]?;
        if event.action == TraceAction::Free {
            allocator.free(address);
        } else {
            let (size, stream) = (event.requested_bytes.unwrap_or(block.bytes), event.stream.unwrap_or(0));
            let Ok(made) = allocator.allocate_at(unsigned(size), stream.cast_unsigned(), address) else {
                return Some(false);
            };
            addresses[index] = Some(made.address);
        }
        if allocator.allocated() != unsigned(event.total_bytes)
            || reserved.is_some_and(|bytes| bytes != allocator.reserved())
        {
            return Some(false);
        }
    }
    Some(true)
}
