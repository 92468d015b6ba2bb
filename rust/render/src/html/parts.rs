//! The bulky parts of ranks: each compressed, stored once, and all within a budget. The page unpacks
//! a rank's parts when it is chosen.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustc_hash::FxHashMap;
use serde_json::Value;

/// With the heat map, the source and a thousand ranks' summaries, this keeps a page under 10 MB.
const BUDGET: usize = 6_000_000;
const COMPRESSION_LEVEL: u8 = 6;

/// JSON, in zlib's format, in Base64.
#[derive(PartialEq, Eq, Hash)]
pub struct PackedPart(String);

impl PackedPart {
    pub fn new(value: Value) -> Self {
        let json = super::markup::encode(value);
        Self(STANDARD.encode(miniz_oxide::deflate::compress_to_vec_zlib(json.as_bytes(), COMPRESSION_LEVEL)))
    }
}

#[derive(Default)]
pub struct PackedParts {
    numbers: FxHashMap<PackedPart, usize>,
    size: usize,
}

impl PackedParts {
    /// The part's number, or `None` if it is new and there is no room for it.
    pub fn add(&mut self, part: PackedPart) -> Option<usize> {
        if !self.numbers.contains_key(&part) {
            self.size = Some(self.size + part.0.len()).filter(|size| *size <= BUDGET)?;
        }
        let next = self.numbers.len();
        Some(*self.numbers.entry(part).or_insert(next))
    }

    /// A JSON array of strings.
    pub fn finish(self) -> String {
        let mut parts: Vec<_> = self.numbers.into_iter().map(|(part, number)| (number, part.0)).collect();
        parts.sort_unstable();
        parts.into_iter().map(|(_, text)| text).collect::<Value>().to_string()
    }
}
