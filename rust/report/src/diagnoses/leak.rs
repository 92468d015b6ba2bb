//! A variable keeps tensors from step after step.

use memprof_format::Device;
use memprof_format::tables::HolderKind;

use super::phase_spike;
use crate::advice::growth;
use crate::evidence::{DeviceEvidence, GrowthGroup, Retention};
use crate::model::{Finding, Severity};

/// CUDA's smallest block, which is what a scalar takes.
const SCALAR_BYTES: i64 = 512;

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let gathered = phase_spike::find(evidence).and_then(|spike| spike.gathered);
    let growth = evidence.growth.iter().filter(|group| group.retention == Retention::Variable);
    let findings = growth.filter_map(|group| {
        let (rate, lines) = (growth::rate(group, group.growth?), growth::lines(evidence, group));
        let opening = match group.holder {
            Some(holder) => format!("{} gains {rate} from {lines}.", holder.path),
            None => format!("Something keeps {rate} from {lines}, and no variable was found that does."),
        };
        let mut finding = growth::finding(evidence, group, &opening, fix(evidence, group));
        if gathered.is_some_and(|gathered| std::ptr::eq(gathered, group)) {
            (finding.severity, finding.cause) = (Severity::Info, Some("phase-spike"));
        }
        Some(finding)
    });
    findings.collect()
}

fn fix(evidence: &DeviceEvidence<'_>, group: &GrowthGroup<'_>) -> String {
    let Some(holder) = group.holder else {
        return "Follow what becomes of that line's result. A hook, another thread or a C++ extension may keep it."
            .to_owned();
    };
    // Of a hook's closure, it is the variable that can be cleared, and not the table of hooks.
    let enclosed = holder.path.rsplit_once("<closure>.").and_then(|(_, path)| path.split(['[', '.']).next());
    let root = enclosed.unwrap_or(&holder.root);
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
        _ if root.starts_with("trainer.predict_loop") => {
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
