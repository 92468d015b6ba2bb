//! Knows a stack that has been seen before by a hash of its frames, without reading their code.
//!
//! The hash goes by the addresses of code objects, so all is forgotten when one of them dies.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::Interpreter;
use crate::python::{Anchor, deaths};

/// A `V` for each stack and `K`.
pub struct StackCache<K, V> {
    interpreter: Option<Interpreter>,
    watched: usize,
    anchor: Anchor,
    deaths: u64,
    known: FxHashMap<(u64, K), V>,
}

impl<K: Eq + Hash, V: Copy> Default for StackCache<K, V> {
    fn default() -> Self {
        Self::new(None)
    }
}

impl<K: Eq + Hash, V: Copy> StackCache<K, V> {
    /// Without an interpreter, every stack is empty.
    pub fn new(interpreter: Option<Interpreter>) -> Self {
        Self { interpreter, watched: 0, anchor: Anchor::default(), deaths: 0, known: FxHashMap::default() }
    }

    /// Frames of the code object at `code` also differ by their first argument. All stacks are forgotten.
    pub fn watch(&mut self, code: usize) {
        *self = Self { watched: code, ..Self::new(self.interpreter) };
    }

    /// The callers of this thread's innermost frame of the code object at `code` are hashed now, and not read again.
    /// They cannot move while that frame runs, so call this with `None` before it returns or yields.
    pub fn anchor(&mut self, code: Option<usize>) {
        self.anchor = self
            .interpreter
            .zip(code)
            .and_then(|(python, code)| python.anchor(self.watched, code))
            .unwrap_or_default();
    }

    /// What is known of the calling thread's stack.
    #[inline]
    pub fn get(&self, key: K) -> Option<V> {
        self.known.get(&(self.fingerprint(), key)).filter(|_| self.deaths == deaths::count()).copied()
    }

    /// The calling thread's stack must have been walked, so that the deaths of its code count. At `limit` entries
    /// it begins afresh.
    pub fn insert(&mut self, key: K, value: V, limit: usize) {
        if self.deaths != deaths::count() || self.known.len() >= limit {
            (self.deaths, self.known) = (deaths::count(), FxHashMap::default());
        }
        self.known.insert((self.fingerprint(), key), value);
    }

    #[inline]
    fn fingerprint(&self) -> u64 {
        let Some(python) = &self.interpreter else { return 0 };
        python.fingerprint(self.watched, &self.anchor)
    }
}
