//! Numbers torch's statistics, whose set depends on its version and on the job's memory pools.
//!
//! No hook comes here, so a fork by the thread that holds the GIL finds the lock free.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use crate::poison::lock;

pub const ALLOCATED: usize = 0;
pub const ACTIVE: usize = 1;
pub const RESERVED: usize = 2;
pub const BLOCKS: usize = 3;
pub const FIXED: usize = 4;

type Indices = FxHashMap<String, usize>;

static INDICES: LazyLock<Mutex<Indices>> = LazyLock::new(|| {
    let fixed = [
        ("allocated_bytes.all", ALLOCATED),
        ("active_bytes.all", ACTIVE),
        ("reserved_bytes.all", RESERVED),
        ("allocation.all", BLOCKS),
    ];
    Mutex::new(fixed.into_iter().map(|(name, index)| (name.to_owned(), index)).collect())
});

fn find_or_add(indices: &mut Indices, name: &str) -> usize {
    indices.get(name).copied().unwrap_or_else(|| {
        let index = indices.len();
        indices.insert(name.to_owned(), index);
        index
    })
}

pub fn index(name: &str) -> usize {
    find_or_add(&mut lock(&INDICES), name)
}

pub fn for_each<T: Copy>(named: &[(String, T)], mut action: impl FnMut(usize, T)) {
    let mut indices = lock(&INDICES);
    for (name, value) in named {
        action(find_or_add(&mut indices, name), *value);
    }
}
