//! Tensors that nothing can reach wait for Python's collector, which does not know their size.

use super::growing;
use crate::evidence::{Case, Keeper};
use crate::model::Finding;

pub fn check(case: &Case<'_>) -> Vec<Finding> {
    let piles = case.piles.iter().filter(|pile| pile.keeper == Keeper::Cycle);
    let findings = piles.map(|pile| {
        let through = pile.holder.map(|holder| format!(" through {}", holder.path)).unwrap_or_default();
        let message = format!(
            "Tensors from {} are caught in a reference cycle{through}. Only Python's collector releases them, \
             and up to {} has waited for it.",
            growing::lines(case, pile),
            pile.bytes,
        );
        let fix = if pile.holder.is_some_and(|holder| holder.path.contains("()")) {
            "A kept exception refers to its frame and the frame to it. Keep str(error), or del it after use."
        } else {
            "Break the cycle: hold the reference back with weakref, or delete it once the step is done."
        };
        // The collector may run at any time, so nothing is projected.
        let figures = pile.growth.map(|_| ("bytes_per_step", crate::words::bytes(pile.bytes_per_step).0));
        Finding {
            severity: super::by_size(pile.bytes),
            bytes: Some(pile.bytes),
            holder: pile.path(),
            message,
            fix: fix.to_owned(),
            figures: figures.into_iter().collect(),
            subject: (case.device == memprof_format::Device::Cpu).to_string(),
            ..case.finding(Some(pile.sites[0]))
        }
    });
    findings.collect()
}
