//! The bulky parts of ranks, each stored once, within a budget. Ranks mostly do the same, so most
//! parts of most ranks cost nothing.

use rustc_hash::FxHashMap;

/// With the heat map, the source and a thousand ranks' summaries, this keeps a page under 10 MB.
const BUDGET: usize = 4_500_000;

#[derive(Default)]
pub struct Parts {
    numbers: FxHashMap<String, usize>,
    size: usize,
}

impl Parts {
    /// The number of the part with this JSON, or `None` if it is new and there is no room for it.
    pub fn add(&mut self, json: String) -> Option<usize> {
        if !self.numbers.contains_key(&json) {
            self.size = Some(self.size + json.len()).filter(|size| *size <= BUDGET)?;
        }
        let next = self.numbers.len();
        Some(*self.numbers.entry(json).or_insert(next))
    }

    /// A JSON array.
    pub fn finish(self) -> String {
        let mut parts: Vec<_> = self.numbers.into_iter().map(|(json, number)| (number, json)).collect();
        parts.sort_unstable();
        format!("[{}]", parts.into_iter().map(|(_, json)| json).collect::<Vec<_>>().join(","))
    }
}
