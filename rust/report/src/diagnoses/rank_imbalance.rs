//! Ranks differ at the same step and phase.

use memprof_format::{Bytes, Category};

use super::{WARNS_FROM, by_size};
use crate::Report;
use crate::model::{Finding, HeldLine, Imbalance, RankReport, Severity, StackLine};
use crate::words;

const WORTH_A_WORD: Bytes = Bytes(1 << 20);

pub fn check_run(report: &Report) -> Vec<Finding> {
    report.imbalance.as_ref().and_then(|imbalance| find(report, imbalance)).into_iter().collect()
}

fn find(report: &Report, imbalance: &Imbalance) -> Option<Finding> {
    let (heavy, light) = (report.rank(imbalance.max_rank)?, report.rank(imbalance.min_rank)?);
    // A rank that only got further, in a job that grows, is no heavier at any step that both ran.
    let ((first_gap, gap), since) = imbalance.gaps.zip(imbalance.since_step)?;
    let (bytes, floor) = (gap.min(imbalance.spread_bytes), light.peak()?.at_least_bytes);
    let of = |category| {
        imbalance.by_category.as_ref().and_then(|gaps| gaps.get(&category).copied()).unwrap_or_default()
    };
    let batch = |rank: &RankReport| {
        let held = &rank.peak()?.held;
        Some(
            held.by_category.as_ref()?.get(&Category::Inputs).copied().unwrap_or_default()
                + held.untracked_bytes?,
        )
    };
    let of_the_step = of(Category::Activations) + of(Category::Temporaries) + of(Category::Inputs);
    let follows_batch = of_the_step * 2 > imbalance.spread_bytes && batch(heavy) > batch(light);
    // Inputs of varying length always differ a little.
    let is_small = if follows_batch { bytes * 4 < floor } else { bytes < WARNS_FROM && bytes * 10 < floor };
    if bytes < WORTH_A_WORD || is_small {
        return None;
    }
    let origin = origin(heavy, imbalance);
    let from = origin.as_ref().map(|origin| {
        let holder = origin
            .holder
            .as_ref()
            .filter(|_| !follows_batch)
            .map(|holder| format!(", and {holder} keeps it"));
        format!(" The most comes from {}{}.", words::place(&origin.place), holder.unwrap_or_default())
    });
    let stays = imbalance.until_step.is_none() && imbalance.openings == Some(1);
    let (kind, how, fix) = if follows_batch {
        let how = format!("because its batch in step {} is larger", imbalance.step);
        ("batch_shape", how, "Cap the length of a sample, or build batches by their number of tokens.")
    } else if stays && first_gap * 2 <= gap && imbalance.step.0.saturating_sub(since.0) >= 2 {
        let fix = "Give what only that rank keeps a bound, and keep it on the CPU with detach().cpu().";
        ("growing", format!("and the gap has grown since step {since}"), fix)
    } else if stays {
        let fix = "Keep what only that rank needs on the CPU, or share it out among the ranks.";
        ("constant", format!("in every step since step {since}"), fix)
    } else {
        let fix = "Do the work that only that rank does under torch.no_grad(), in pieces, or on the CPU.";
        ("occasional", format!("in step {}, though not in every step", imbalance.step), fix)
    };
    let near = |peak: Bytes| (peak - floor) * 2 > imbalance.spread_bytes;
    let heavier = report.by_weight().into_iter().filter(|(_, peak)| near(peak.at_least_bytes));
    let (holder, stack) =
        origin.map(|origin| (origin.holder.filter(|_| !follows_batch), origin.stack)).unwrap_or_default();
    Some(Finding {
        severity: by_size(bytes),
        ranks: heavier.map(|(rank, _)| rank.rank).collect(),
        device: heavy.training_device,
        bytes: Some(bytes),
        holder,
        message: format!(
            "Rank {} needs {bytes} more than rank {}, {how}.{}",
            heavy.rank,
            light.rank,
            from.unwrap_or_default()
        ),
        fix: fix.to_owned(),
        stack,
        figures: [("since_step", since.0), ("lightest_rank", light.rank.0.into())].into(),
        kind: Some(kind),
        ..Finding::default()
    })
}

/// The line that makes up most of the gap. Backward's scratch follows from a line, so that comes first.
fn origin(heavy: &RankReport, imbalance: &Imbalance) -> Option<HeldLine> {
    let rows = imbalance.by_line.as_ref()?;
    let on_a_line =
        rows.iter().find(|row| row.place.file.is_some() && row.bytes * 5 >= imbalance.spread_bytes);
    let place = &on_a_line.or(rows.first())?.place;
    heavy.held_lines.iter().find(|origin| origin.place == *place).cloned().or_else(|| {
        let totals = heavy.training()?.lines.as_ref()?.iter().find(|line| line.place == *place);
        let function = totals.and_then(|line| line.function.as_deref()).unwrap_or_default().into();
        let stack = place.file.clone().zip(place.line).map(|(file, line)| StackLine { file, line, function });
        Some(HeldLine { place: place.clone(), stack: stack.into_iter().collect(), holder: None })
    })
}

/// Where the gap and another finding have one cause, leaves the warning to one of them.
pub fn relate(findings: &mut [Finding]) {
    let Some(gap) = findings.iter().position(|finding| finding.code == "rank-imbalance") else { return };
    for other in 0..findings.len() {
        let (a, b) = (&findings[gap], &findings[other]);
        let alike = (a.holder.is_some() && a.holder == b.holder)
            || (!a.stack.is_empty() && a.stack.first() == b.stack.first());
        let (cause, symptom) = match b.code {
            "leak" | "retained-graph" | "reference-cycle"
                if alike && b.severity >= a.severity && b.cause.is_none() =>
            {
                (other, gap)
            }
            "leftover" if alike && b.ranks == a.ranks && a.cause.is_none() => (gap, other),
            _ => continue,
        };
        (findings[symptom].severity, findings[symptom].cause) = (Severity::Info, Some(findings[cause].code));
    }
}
