//! The live blocks of one device.
//!
//! Blocks older than the open step are also kept counted in groups. So listing what is live costs
//! the same after a million leaked blocks as after one.

use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use memprof_format::{Bytes, Category};
use rustc_hash::FxHashMap;

use crate::sites::Site;

/// The tensor whose storage a block is.
#[derive(Debug)]
pub struct Owner {
    pub category: Category,
    pub name: String,
    /// `None` leaves the block with the module that allocated it.
    pub module: Option<String>,
    /// `None` for a block that several tensors share.
    pub shape: Option<Vec<i64>>,
    pub dtype: Option<String>,
}

/// An owner, compared by identity.
#[derive(Clone, Debug)]
pub struct Tag(pub Arc<Owner>);

impl PartialEq for Tag {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Tag {}

impl Hash for Tag {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// All that a report says of a block. Blocks of one kind are counted together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockKind {
    pub size: Bytes,
    pub site: Site,
    pub tag: Option<Tag>,
}

impl BlockKind {
    pub fn owner_category(&self) -> Option<Category> {
        self.tag.as_ref().map(|tag| tag.0.category)
    }
}

#[derive(Clone)]
pub struct Block {
    pub kind: BlockKind,
    /// The number of the event that made it.
    pub born: i64,
    /// The number of the step that made it, in which validation's batches count too.
    pub step: u32,
}

/// Addresses are aligned, and `FxHashMap` mixes their high bits down.
type ByAddress = FxHashMap<usize, Block>;

#[derive(Default)]
pub struct Blocks {
    young: ByAddress,
    old: ByAddress,
    old_counts: FxHashMap<BlockKind, i64>,
}

impl Blocks {
    pub fn get(&self, address: usize) -> Option<&Block> {
        self.young.get(&address).or_else(|| self.old.get(&address))
    }

    pub fn insert(&mut self, address: usize, block: Block) {
        self.young.insert(address, block);
    }

    pub fn remove(&mut self, address: usize) -> Option<Block> {
        self.young.remove(&address).or_else(|| {
            let block = self.old.remove(&address)?;
            uncount(&mut self.old_counts, block.kind.clone());
            Some(block)
        })
    }

    pub fn tag(&mut self, address: usize, tag: Tag) {
        if let Some(block) = self.young.get_mut(&address) {
            block.kind.tag = Some(tag);
        } else if let Some(block) = self.old.get_mut(&address) {
            uncount(&mut self.old_counts, block.kind.clone());
            block.kind.tag = Some(tag);
            *self.old_counts.entry(block.kind.clone()).or_default() += 1;
        }
    }

    pub fn end_step(&mut self) {
        for (address, block) in self.young.drain() {
            *self.old_counts.entry(block.kind.clone()).or_default() += 1;
            self.old.insert(address, block);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = (usize, &Block)> {
        self.young.iter().chain(&self.old).map(|(address, block)| (*address, block))
    }

    pub fn young(&self) -> impl Iterator<Item = &Block> {
        self.young.values()
    }

    pub fn old(&self) -> impl Iterator<Item = (&BlockKind, i64)> {
        self.old_counts.iter().map(|(kind, count)| (kind, *count))
    }
}

fn uncount(counts: &mut FxHashMap<BlockKind, i64>, kind: BlockKind) {
    if let Entry::Occupied(mut count) = counts.entry(kind) {
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }
}
