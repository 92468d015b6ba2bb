//! The allocator's settings, and their syntax in `PYTORCH_CUDA_ALLOC_CONF`.
//!
//! A user will pass the same text to torch, so what torch rejects is rejected here, `true` for `True` too.

use std::str::FromStr;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const DEFAULT_LARGE_SEGMENT: u64 = 20 * MIB;
/// A request of this size or more gets a segment that is cut to fit it.
pub(crate) const OWN_SEGMENT_FROM: u64 = 10 * MIB;
/// Rounding is set apart for each power of two from 1 MiB to 32 GiB.
pub(crate) const ROUNDING_INTERVALS: usize = 16;

/// The settings that decide where blocks go. `None` stands for torch's default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub expandable_segments: bool,
    /// Blocks of this size or more are never split.
    pub max_split_size_mb: Option<u64>,
    /// A block that is never split serves only requests that waste less than this.
    pub max_non_split_rounding_mb: Option<u64>,
    /// The segment that requests of 1 to 10 MiB share, and the page of a large expandable segment.
    pub large_segment_size_mb: Option<u64>,
    /// Entry `i` is for requests from 2^`i` MiB up to twice that, and the first and last also for those
    /// beyond. They are rounded up to one of that many even steps. 0 and 1 turn this off.
    pub roundup_power2_divisions: [u64; ROUNDING_INTERVALS],
    /// The share of the cap above which idle segments are released. It has no effect without a cap.
    pub garbage_collection_threshold: Option<f64>,
    /// The share of the card that the reserve may take. [`Self::cap`] turns it into the allocator's cap.
    pub per_process_memory_fraction: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    /// The driver's own pool takes the caching allocator's place, and its rules are not published.
    #[error("backend:cudaMallocAsync leaves the layout to the CUDA driver, which cannot be modelled")]
    CudaMallocAsync,
    /// An entry is not a key, a colon and a value.
    #[error("`{0}` is not of the form key:value, as in expandable_segments:True")]
    Malformed(String),
    /// No version of torch that the model knows has this key.
    #[error("torch's allocator has no setting `{0}`")]
    UnknownKey(String),
    /// torch would refuse the value.
    #[error("{key} must be {expected}, not `{value}`")]
    BadValue { key: String, value: String, expected: String },
}

/// Keys that torch knows, and that move no block. The last two bound an expandable segment's addresses,
/// which the model takes to be plentiful.
const IGNORED_KEYS: [&str; 14] = [
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "throw_on_cudamalloc_oom",
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
];

impl FromStr for Settings {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let text: String = text.split_whitespace().collect();
        let mut entries = entries(&text)?;
        // This key goes first wherever it stands, since it is the lower bound of two others.
        entries.sort_by_key(|&(key, _)| key != "large_segment_size_mb");
        let mut settings = Self::default();
        for (key, value) in entries {
            settings.set(key, value)?;
        }
        Ok(settings)
    }
}

impl Settings {
    /// The bound that the settings put on the reserve, on a card of that size as CUDA gives it. A share of 1 is none.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "torch truncates too")]
    pub fn cap(&self, card: u64) -> Option<u64> {
        self.per_process_memory_fraction
            .filter(|share| *share < 1.0)
            .map(|share| (share * card as f64) as u64)
    }

    /// The text of `old` with `new` added. Where both have a key, only the new entry is kept.
    pub fn overlaid(old: &str, new: &str) -> String {
        let key = |setting: &str| setting.split(':').next().map(str::to_owned);
        let is_kept =
            |entry: &&str| !entry.is_empty() && new.split(',').all(|added| key(added) != key(entry));
        old.split(',').filter(is_kept).chain([new]).collect::<Vec<_>>().join(",")
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), SettingsError> {
        let bad = |expected: &str| SettingsError::BadValue {
            key: key.to_owned(),
            value: value.to_owned(),
            expected: expected.to_owned(),
        };
        let mib_from = |least: u64| {
            // torch stops reading at the end of the digits, so `128MB` works.
            let digits = value.split(|character: char| !character.is_ascii_digit()).next().unwrap_or(value);
            let mib = digits.parse().ok().filter(|&mib| mib >= least);
            mib.ok_or_else(|| bad(&format!("a whole number of MiB, {least} or more")))
        };
        let share = |is_valid: fn(&f64) -> bool, expected| {
            value.parse().ok().filter(is_valid).ok_or_else(|| bad(expected))
        };
        let large_segment_mib = self.large_segment_size_mb.unwrap_or(DEFAULT_LARGE_SEGMENT / MIB);
        match (key, value) {
            ("expandable_segments", "True" | "False") => self.expandable_segments = value == "True",
            ("expandable_segments", _) => return Err(bad("True or False, with the capital letter")),
            ("max_split_size_mb", _) => self.max_split_size_mb = Some(mib_from(large_segment_mib)?),
            ("max_non_split_rounding_mb", _) => {
                self.max_non_split_rounding_mb = Some(mib_from(large_segment_mib)?);
            }
            ("large_segment_size_mb", _) => {
                self.large_segment_size_mb = Some(mib_from(OWN_SEGMENT_FROM / MIB + 1)?);
            }
            ("roundup_power2_divisions", _) => set_divisions(&mut self.roundup_power2_divisions, value)
                .ok_or_else(|| bad("a power of two, or a list of such as in [256:2,512:4,>:8]"))?,
            ("garbage_collection_threshold", _) => {
                self.garbage_collection_threshold =
                    Some(share(|&share| share > 0.0 && share < 1.0, "above 0 and below 1")?);
            }
            ("per_process_memory_fraction", _) => {
                self.per_process_memory_fraction =
                    Some(share(|share| (0.0..=1.0).contains(share), "from 0 to 1")?);
            }
            ("backend", "native") => {}
            ("backend", "cudaMallocAsync") => return Err(SettingsError::CudaMallocAsync),
            ("backend", _) => return Err(bad("native or cudaMallocAsync")),
            _ if IGNORED_KEYS.contains(&key) => {}
            _ => return Err(SettingsError::UnknownKey(key.to_owned())),
        }
        Ok(())
    }
}

/// Splits at the commas that are outside brackets, and each part at its first colon.
fn entries(text: &str) -> Result<Vec<(&str, &str)>, SettingsError> {
    let mut in_list = false;
    let parts = text.strip_suffix(',').unwrap_or(text).split(|character| {
        in_list = character == '[' || (in_list && character != ']');
        character == ',' && !in_list
    });
    let parts = parts.filter(|_| !text.is_empty());
    parts.map(|part| part.split_once(':').ok_or_else(|| SettingsError::Malformed(part.to_owned()))).collect()
}

/// Takes one number for all sizes, or a list of `MIB:DIVISIONS`. The list's first entry also covers all
/// smaller sizes, and `>` the sizes above the entry before it. An interval that it skips is not rounded.
/// torch 2.4 differs: there, `>` also overwrites the entry before it.
fn set_divisions(divisions: &mut [u64; ROUNDING_INTERVALS], value: &str) -> Option<()> {
    let power_of_two = |text: &str| text.parse::<u64>().ok().filter(|number| number.is_power_of_two());
    let Some(list) = value.strip_prefix('[') else {
        divisions.fill(power_of_two(value)?);
        return Some(());
    };
    let mut previous = None;
    for entry in list.strip_suffix(']')?.split_terminator(',') {
        let (size, count) = entry.split_once(':')?;
        let count = if count == "0" { 0 } else { power_of_two(count)? };
        if size == ">" {
            divisions[previous.unwrap_or(0) + 1..].fill(count);
        } else {
            let interval = (power_of_two(size)?.ilog2() as usize).min(ROUNDING_INTERVALS - 1);
            divisions[previous.map_or(0, |_| interval)..=interval].fill(count);
            previous = Some(interval);
        }
    }
    Some(())
}
