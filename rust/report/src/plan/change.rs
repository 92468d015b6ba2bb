//! The changes that can be planned, as people type them.

use std::fmt;
use std::str::FromStr;

use crate::model::SameTraining;

const KNOWN: &str = "batch=N, eval-batch=N, accumulate=N, checkpoint=PATTERN, chunk=N, zero-grad-first, \
                     optimizer=fused, optimizer=single, bucket-view, allocator=SETTINGS, precision=P and shard=N";
/// No job has more samples in a batch, batches in a step, or ranks.
pub const MAX_COUNT: i64 = 1 << 24;
/// Each piece is played, so this bounds the work.
const MAX_CHUNKS: i64 = 256;
/// Lightning's spellings, each with the shorter ones that it accepts.
const PRECISIONS: [&[&str]; 6] = [
    &["bf16-mixed", "bf16"],
    &["16-mixed", "16"],
    &["bf16-true"],
    &["16-true"],
    &["32-true", "32"],
    &["64-true", "64"],
];

/// They are applied in this order: first those that resize blocks, and then those that move events.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Batch(i64),
    EvalBatch(i64),
    Precision(&'static str),
    Chunk(i64),
    Checkpoint(String),
    Optimizer(OptimizerKernel),
    ZeroGradFirst,
    BucketView,
    Accumulate(i64),
    Shard(i64),
    Allocator(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OptimizerKernel {
    Fused,
    Single,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(size) => write!(f, "batch={size}"),
            Self::EvalBatch(size) => write!(f, "eval-batch={size}"),
            Self::Precision(name) => write!(f, "precision={name}"),
            Self::Chunk(pieces) => write!(f, "chunk={pieces}"),
            Self::Checkpoint(pattern) => write!(f, "checkpoint={pattern}"),
            Self::Optimizer(OptimizerKernel::Fused) => f.write_str("optimizer=fused"),
            Self::Optimizer(OptimizerKernel::Single) => f.write_str("optimizer=single"),
            Self::ZeroGradFirst => f.write_str("zero-grad-first"),
            Self::BucketView => f.write_str("bucket-view"),
            Self::Accumulate(batches) => write!(f, "accumulate={batches}"),
            Self::Shard(ranks) => write!(f, "shard={ranks}"),
            Self::Allocator(settings) => write!(f, "allocator={settings}"),
        }
    }
}

impl FromStr for Change {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        let name = name.trim().to_lowercase().replace('_', "-");
        let value = value.trim();
        if value.contains('=') {
            return Err("a change has one =, such as batch=8".to_owned());
        }
        let count = |least: i64, most: i64| {
            let number = value.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or(format!("{name} takes a whole number from {least} to {most}, such as {name}=8"))
        };
        Ok(match (name.as_str(), value.to_lowercase().as_str()) {
            ("batch" | "batch-size", _) => Self::Batch(count(1, MAX_COUNT)?),
            ("eval-batch" | "eval-batch-size", _) => Self::EvalBatch(count(1, MAX_COUNT)?),
            ("accumulate" | "accumulate-grad-batches", _) => Self::Accumulate(count(1, MAX_COUNT)?),
            ("chunk", _) => Self::Chunk(count(2, MAX_CHUNKS)?),
            ("shard", _) => Self::Shard(count(2, MAX_COUNT)?),
            ("checkpoint", "") => return Err("name the modules, such as checkpoint=net.layers.*".to_owned()),
            // People copy a module's path from their code.
            ("checkpoint", _) => {
                Self::Checkpoint(value.trim_start_matches("self.").replace('[', ".").replace(']', ""))
            }
            ("optimizer", "fused") => Self::Optimizer(OptimizerKernel::Fused),
            ("optimizer", "single") => Self::Optimizer(OptimizerKernel::Single),
            ("optimizer", _) => return Err("optimizer is fused, or single for foreach=False".to_owned()),
            ("zero-grad-first", "" | "true") => Self::ZeroGradFirst,
            ("bucket-view", "" | "true") => Self::BucketView,
            ("zero-grad-first" | "bucket-view", _) => return Err(format!("{name} takes no value")),
            ("allocator", "") => {
                return Err("give settings, such as allocator=expandable_segments:True".into());
            }
            ("allocator", _) => {
                value.parse::<memprof_allocator::Settings>().map_err(|error| error.to_string())?;
                Self::Allocator(value.split_whitespace().collect())
            }
            ("precision", given) => match PRECISIONS.iter().find(|names| names.contains(&given)) {
                Some(names) => Self::Precision(names[0]),
                None => {
                    return Err(format!(
                        "precision is one of {}",
                        PRECISIONS.map(|names| names[0]).join(", ")
                    ));
                }
            },
            _ => return Err(format!("that is not a change. The changes are {KNOWN}")),
        })
    }
}

/// Cuts a text into its changes, which are set apart by spaces, commas, semicolons or "and", and may be quoted.
///
/// Spaces and commas also occur inside a change, as in `batch = 8`, `layers.{0,2}` and the allocator's settings.
fn split(text: &str) -> Vec<String> {
    let mut depth = 0;
    let is_gap = |character: char| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth <= 0 && (character.is_whitespace() || matches!(character, ',' | ';'))
    };
    let unquoted = text.replace(['"', '\'', '`', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'], "");
    let mut changes = Vec::<String>::new();
    let mut words = unquoted.split(is_gap).filter(|word| !["", "and", "--with"].contains(word)).peekable();
    while let Some(word) = words.next() {
        let word: String = word.split_whitespace().collect();
        let starts = word.contains('=')
            || word.parse::<Change>().is_ok()
            || words.peek().is_some_and(|next| next.starts_with('='));
        match changes.last_mut() {
            Some(last) if last.ends_with(['=', ':']) || word.starts_with(['=', ':']) => last.push_str(&word),
            Some(last) if !starts && last.starts_with("allocator") => *last = format!("{last},{word}"),
            Some(last) if !starts && last.starts_with("checkpoint=") => {
                changes.push(format!("checkpoint={word}"));
            }
            _ => changes.push(word),
        }
    }
    changes
}

impl Change {
    /// Each text may have several. The error is a whole message.
    pub fn parse_all(texts: &[String]) -> Result<Vec<Self>, String> {
        let parse = |text: String| text.parse().map_err(|cause| format!("invalid change {text:?}: {cause}"));
        let mut changes = Vec::new();
        for text in texts {
            let found = split(text);
            if found.is_empty() {
                return Err(format!("a change is empty. The changes are {KNOWN}"));
            }
            changes.extend(found);
        }
        changes.into_iter().map(parse).collect()
    }

    pub fn same_training(&self) -> SameTraining {
        match self {
            Self::Checkpoint(_) | Self::ZeroGradFirst => SameTraining::Exact,
            Self::Chunk(_)
            | Self::Optimizer(_)
            | Self::BucketView
            | Self::Allocator(_)
            | Self::EvalBatch(_) => SameTraining::Rounding,
            Self::Batch(_) | Self::Accumulate(_) | Self::Precision(_) | Self::Shard(_) => SameTraining::No,
        }
    }

    /// Whether a job cannot have both. Only `checkpoint` may be repeated.
    pub fn excludes(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other) && !matches!(self, Self::Checkpoint(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_read_as_people_type_it() {
        for (typed, meant) in [
            (" Batch_Size = 8 ", "batch=8"),
            ("zero_grad_first", "zero-grad-first"),
            ("checkpoint=self.net.Layers[*].mlp", "checkpoint=net.Layers.*.mlp"),
            ("precision='bf16'", "precision=bf16-mixed"),
            ("optimizer=Fused", "optimizer=fused"),
            ("allocator=expandable_segments: True", "allocator=expandable_segments:True"),
            ("batch=8,accumulate = 4", "batch=8 accumulate=4"),
            (
                "`chunk=8`, `checkpoint=h.{0..5}` and `zero-grad-first`",
                "chunk=8 checkpoint=h.{0..5} zero-grad-first",
            ),
            ("checkpoint=down.*, up.{0, 2} bucket-view", "checkpoint=down.* checkpoint=up.{0,2} bucket-view"),
            (
                "allocator=max_split_size_mb:64, expandable_segments:True chunk=2",
                "allocator=max_split_size_mb:64,expandable_segments:True chunk=2",
            ),
        ] {
            let changes = Change::parse_all(&[typed.to_owned()]).unwrap();
            assert_eq!(changes.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "), meant);
        }
    }

    #[test]
    fn a_malformed_change_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("batch=0", "from 1"),
            ("batch=1.5", "whole number"),
            ("batch", "whole number"),
            ("batch=1,024", "not a change"),
            ("batch=8=4", "one ="),
            (" ", "empty"),
            ("bucket-view=false", "no value"),
            ("precision=fp8", "bf16-mixed"),
            ("offload", "not a change"),
        ] {
            assert!(Change::parse_all(&[typed.to_owned()]).unwrap_err().contains(cause), "{typed}");
        }
    }
}
