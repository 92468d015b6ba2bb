//! The bytes and the number of some live blocks.

use memprof_format::Bytes;

/// Ordered by the bytes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Live {
    pub bytes: Bytes,
    pub blocks: i64,
}

impl Live {
    /// `blocks` is negative for blocks that go.
    pub fn add(&mut self, size: Bytes, blocks: i64) {
        self.bytes += size * blocks;
        self.blocks += blocks;
    }
}
