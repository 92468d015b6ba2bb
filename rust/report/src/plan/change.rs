//! The changes that can be planned, as people type them.

use std::fmt;
use std::str::FromStr;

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
        let value = value.trim().trim_matches(['"', '\'']);
        if value.contains('=') {
            return Err("give each change by itself, such as --with batch=8 --with accumulate=4".to_owned());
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

impl Change {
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
        ] {
            assert_eq!(typed.parse::<Change>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_malformed_change_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("batch=0", "from 1"),
            ("batch=1.5", "whole number"),
            ("batch", "whole number"),
            ("batch=8,accumulate=4", "by itself"),
            ("bucket-view=false", "no value"),
            ("precision=fp8", "bf16-mixed"),
            ("offload", "not a change"),
        ] {
            assert!(typed.parse::<Change>().unwrap_err().contains(cause), "{typed}");
        }
    }
}
