//! A variable keeps tensors from step after step.

use memprof_format::Device;
use memprof_format::tables::{HolderKind, RootKind};

use crate::advice::growth;
use crate::evidence::{DeviceEvidence, GrowthGroup, Retention};
use crate::model::{Finding, FindingCode};

/// CUDA's smallest block, which is what a scalar takes.
const SCALAR_BYTES: i64 = 512;

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let groups = evidence.growth.iter().filter(|group| group.retention == Retention::Variable);
    let findings = groups.filter_map(|group| {
        let (rate, lines) = (growth::rate(group, group.growth?), growth::lines(evidence, group));
        let opening = match group.holder {
            Some(holder) => format!("{} gains {rate} from {lines}.", holder.path),
            None => format!("Something keeps {rate} from {lines}, and no variable was found that does."),
        };
        Some(growth::finding(FindingCode::Leak, evidence, group, &opening, fix(evidence, group)))
    });
    findings.collect()
}

fn fix(evidence: &DeviceEvidence<'_>, group: &GrowthGroup<'_>) -> String {
    let Some(holder) = group.holder else {
        return "Follow what becomes of that line's result. A hook, another thread or a C++ extension may keep it."
            .to_owned();
    };
    // If a hook's closure keeps the tensors, its variable is what can be cleared, and not the table of hooks.
    let root = holder.closure_variable.as_ref().unwrap_or(&holder.root);
    let clear =
        if group.is_cleared() { String::new() } else { format!(" Clear {root} once it has been used.") };
    match holder.kind {
        HolderKind::Metric if group.is_cleared() => {
            format!(
                "{root} keeps every prediction. A curve such as AUROC needs constant memory with thresholds=200."
            )
        }
        HolderKind::Metric => format!(
            "Call {root}.reset() when each epoch ends, or give the metric itself to self.log, which resets it. \
             A curve such as AUROC needs constant memory with thresholds=200."
        ),
        HolderKind::Dataset if group.is_in_a_dataset() => {
            format!("Give {root} a bound, unless all of the dataset is meant to fit.")
        }
        _ if holder.root_kind == Some(RootKind::Predictions) && holder.closure_variable.is_none() => {
            "Pass return_predictions=False to trainer.predict, and save batches with a BasePredictionWriter."
                .to_owned()
        }
        _ if group.blocks <= 1 => format!(
            "If {root} is appended to, reduce or reset it. If it only follows longer inputs, it stops when they do."
        ),
        _ if group.bytes.0 <= group.blocks.saturating_mul(SCALAR_BYTES) => {
            format!("Keep a running sum of detach()ed values, or use self.log(..., on_epoch=True).{clear}")
        }
        _ if evidence.device == Device::Cpu => {
            format!("Keep less: reduce it in the step and detach() it, or use a deque with a maxlen.{clear}")
        }
        _ => format!("Keep tensor.detach().cpu(), or reduce it in the step.{clear}"),
    }
}
