//! One step's trace, checked so that its events and blocks agree, with each block's life.

use std::cmp::Reverse;

use memprof_format::tables::{TraceAction, TraceBlock, TraceEvent, TraceOwner, TraceRole, TraceRow};
use memprof_format::{Bytes, Device, SegmentReader};
use memprof_plan::Life;

/// No device holds this much. Below it, sums are exact in a web page too.
const IMPOSSIBLE_BYTES: Bytes = Bytes(1 << 53);

/// It has at least one event, and a block is made at most once and then released at most once.
pub struct Trace {
    pub row: TraceRow,
    lives: Vec<Life>,
}

impl Trace {
    /// The error says what is wrong with the trace.
    pub fn read(segment: &SegmentReader, device: Device, role: TraceRole) -> Result<Self, &'static str> {
        Self::new(segment.trace(device, role).ok_or("its file cannot be read")?)
    }

    fn new(row: TraceRow) -> Result<Self, &'static str> {
        let is_size = |bytes: Bytes| (Bytes::ZERO..IMPOSSIBLE_BYTES).contains(&bytes);
        let is_sound = |block: &TraceBlock| block.count > 0 && is_size(block.bytes * block.count);
        if !row.blocks.iter().all(is_sound) || !row.events.iter().all(|event| is_size(event.total_bytes)) {
            return Err("it has a size that cannot be");
        }
        if row.events.first().is_none_or(|first| first.elapsed_us < 0)
            || !row.events.is_sorted_by_key(|event| event.elapsed_us)
        {
            return Err("its events are missing or out of order");
        }
        let mut lives = vec![Life::default(); row.blocks.len()];
        for (index, event) in row.events.iter().enumerate() {
            let Some(block) = event.block else { continue };
            let block = usize::try_from(block)
                .ok()
                .filter(|block| row.blocks.get(*block).is_some_and(|block| block.count == 1));
            match (event.action, block.map(|block| &mut lives[block])) {
                (
                    TraceAction::Allocate | TraceAction::Adopt,
                    Some(Life { born: born @ None, freed: None }),
                ) => {
                    *born = Some(index);
                }
                (TraceAction::Free, Some(Life { freed: freed @ None, .. })) => *freed = Some(index),
                _ => return Err("its events and its blocks do not agree"),
            }
        }
        Ok(Self { row, lives })
    }

    pub fn blocks(&self) -> impl Iterator<Item = (&TraceBlock, Life)> {
        self.row.blocks.iter().zip(self.lives.iter().copied())
    }

    /// The block that an event of this trace makes or releases, with its index.
    pub fn block_of(&self, event: &TraceEvent) -> Option<(usize, &TraceBlock, Life)> {
        let index = usize::try_from(event.block?).ok()?;
        Some((index, self.row.blocks.get(index)?, self.lives[index]))
    }

    pub fn owner(&self, block: &TraceBlock) -> Option<&TraceOwner> {
        self.row.owners.get(usize::try_from(block.owner?).ok()?)
    }

    /// After each event, the part of the total that the live blocks do not account for.
    pub fn unexplained(&self) -> impl Iterator<Item = Bytes> {
        let old = self.blocks().filter(|(_, life)| life.born.is_none());
        let mut known: Bytes = old.map(|(block, _)| block.bytes * block.count).sum();
        self.row.events.iter().map(move |event| {
            if let Some((_, block, _)) = self.block_of(event) {
                known += block.bytes * if event.action == TraceAction::Free { -1 } else { 1 };
            }
            event.total_bytes - known
        })
    }

    /// The index of the last event that is a failed request.
    pub fn last_failure(&self) -> Option<usize> {
        self.row.events.iter().rposition(|event| event.action == TraceAction::Fail)
    }

    /// The index of the first event with the highest total.
    pub fn highest(&self) -> usize {
        let events = self.row.events.iter().enumerate();
        events.max_by_key(|(index, event)| (event.total_bytes, Reverse(*index))).map_or(0, |(index, _)| index)
    }
}
