//! A tensor from earlier steps keeps their autograd graphs, with all that those have saved.

use super::growing;
use crate::evidence::{Case, Keeper};
use crate::model::Finding;

pub fn check(case: &Case<'_>) -> Vec<Finding> {
    let piles = case.piles.iter().filter(|pile| pile.keeper == Keeper::Graph);
    let findings = piles.filter_map(|pile| {
        let (holder, rate) = (pile.holder?, growing::rate(pile, pile.growth?));
        let opening = format!(
            "{} keeps the autograd graphs of earlier steps, and with them gains {rate} from {}.",
            holder.path,
            growing::lines(case, pile)
        );
        let fix = format!("Call detach() on the value before it goes into {}.", holder.root);
        Some(growing::finding(case, pile, &opening, fix))
    });
    findings.collect()
}
