//! The table of phases: across ranks, or for one device.

use std::collections::BTreeSet;

use memprof_format::{Bytes, Phase};

use super::page::Page;
use crate::model::{DeviceReport, PhaseSummary, RankReport};
use crate::words;

const MAX_COLUMNS: usize = 6;

fn peak(phase: &PhaseSummary) -> String {
    words::bounded(phase.peak_bytes, phase.at_least_bytes)
}

/// `ranks` are heaviest first. Phases are the rows, so the table is as tall at 1,024 ranks as at two.
pub fn across_ranks(page: &mut Page, ranks: &[&RankReport]) {
    let mut shown = ranks.to_vec();
    if ranks.len() > MAX_COLUMNS {
        shown = [0, 1, 2, ranks.len() / 2, ranks.len() - 1].map(|index| ranks[index]).to_vec();
        let all = words::count(ranks.len(), "rank");
        page.heading(&format!("Peak by phase: the three heaviest, the median and the lightest of {all}"));
    } else {
        shown.sort_by_key(|rank| rank.rank);
        page.heading("Peak by phase");
    }
    let of = |rank: &RankReport, phase: Phase| rank.training()?.phases.get(&phase).copied();
    let phases: BTreeSet<_> =
        ranks.iter().filter_map(|rank| rank.training()).flat_map(|device| device.phases.keys()).collect();
    let rows = phases.into_iter().map(|&phase| {
        let cells = shown.iter().map(|rank| of(rank, phase).as_ref().map_or("-".to_owned(), peak));
        let exact: Option<Vec<_>> =
            ranks.iter().filter_map(|rank| of(rank, phase)).map(|phase| phase.peak_bytes).collect();
        let spread = exact
            .filter(|peaks| peaks.len() > 1)
            .and_then(|peaks| Some(*peaks.iter().max()? - *peaks.iter().min()?));
        [phase.to_string()]
            .into_iter()
            .chain(cells)
            .chain([spread.map_or("-".to_owned(), |spread| spread.to_string())])
            .collect()
    });
    let header =
        ["phase".to_owned()].into_iter().chain(shown.iter().map(|rank| format!("rank {}", rank.rank)));
    page.table("<>", [header.chain(["spread".to_owned()]).collect()].into_iter().chain(rows));
}

pub fn of_device(page: &mut Page, device: &DeviceReport) {
    page.heading("Peak by phase");
    let header = ["phase", "peak", "at step", "mean net change"].map(str::to_owned).to_vec();
    let rows = device.phases.iter().map(|(phase, summary)| {
        let mean = summary.net_bytes.0.checked_div(summary.count).map(Bytes);
        let mean = mean.map_or("-".to_owned(), |mean| format!("{mean:+}"));
        vec![phase.to_string(), peak(summary), summary.step.to_string(), mean]
    });
    page.table("<>", [header].into_iter().chain(rows));
}
