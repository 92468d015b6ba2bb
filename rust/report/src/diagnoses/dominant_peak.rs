//! One line, module or category holds much of the peak.

use std::collections::BTreeMap;

use memprof_format::tables::{BlockGroup, PeakRow};
use memprof_format::{Bytes, Category, Phase, SiteId};

use super::phase_spike;
use crate::advice::peak::{self as advice, MODEL_STATE, OF_THE_STEP, total};
use crate::evidence::{DeviceEvidence, is_the_jobs_doing};
use crate::model::Finding;
use crate::words;

const WORTH_A_WORD: Bytes = Bytes(1 << 20);

struct Dominant {
    kind: &'static str,
    bytes: Bytes,
    site: Option<SiteId>,
    holder: Option<String>,
    /// What holds the bytes, as the subject of a sentence.
    what: String,
    fix: String,
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let Some(peak) =
        evidence.highest(|_| true).filter(|peak| evidence.trains_here && peak.bytes >= WORTH_A_WORD)
    else {
        return Vec::new();
    };
    // Those have findings of their own.
    if evidence.piled(&peak.blocks) * 4 >= peak.bytes || phase_spike::find(evidence).is_some() {
        return Vec::new();
    }
    let kinds = [kept, first_step, recast, optimizer, large_tensors, one_module, one_category];
    let finding = kinds.iter().find_map(|kind| kind(evidence, peak)).map(|dominant| Finding {
        bytes: Some(dominant.bytes),
        holder: dominant.holder,
        message: format!(
            "{} of the peak ({} of {}) is {}.",
            words::percent(dominant.bytes, peak.bytes),
            dominant.bytes,
            peak.bytes,
            dominant.what
        ),
        fix: dominant.fix,
        figures: [("peak_bytes", peak.bytes.0)].into(),
        kind: Some(dominant.kind),
        subject: format!(
            "{} {}",
            dominant.kind,
            dominant.site.map(|site| evidence.spell(site)).unwrap_or_default()
        ),
        weight: Some(peak.bytes.0),
        ..evidence.finding(dominant.site)
    });
    finding.into_iter().collect()
}

fn largest_line(
    evidence: &DeviceEvidence<'_>,
    peak: &PeakRow,
    categories: &[Category],
) -> Option<(SiteId, Bytes)> {
    evidence.largest_line(evidence.passing(peak, categories).map(|group| (group.site, group.bytes())))
}

/// A cache or a table. Without a variable that holds it, it may be a library's workspace.
fn kept(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let kept = peak.blocks.iter().filter(|group| evidence.made_once(group));
    let (site, bytes) = evidence.largest_line(kept.map(|group| (group.site, group.bytes())))?;
    let holders = evidence.holders.iter().filter(|row| row.site == Some(site) && is_the_jobs_doing(row.kind));
    let holder = &holders.max_by_key(|row| row.bytes)?.path;
    (bytes * 3 >= peak.bytes && evidence.sites.site(site).phase != Phase::Setup).then(|| Dominant {
        kind: "kept",
        bytes,
        site: Some(site),
        holder: Some(holder.clone()),
        what: format!("what {} made once, and {holder} keeps", evidence.spell(site)),
        fix: "Release it when it is not needed, or keep less of it.".to_owned(),
    })
}

fn first_step(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let excess = peak.bytes - evidence.highest(|peak| !peak.first_step)?.bytes;
    let (site, bytes) = largest_line(evidence, peak, &[Category::Temporaries])?;
    let fix = if evidence.settings.cudnn_benchmark && peak.phase != Phase::Setup {
        "That is how cuDNN tries its algorithms. Trainer(benchmark=False) avoids it, and a smaller batch is not needed."
    } else {
        "Later steps do not need it. Do that work in pieces, and leave the batch as it is."
    };
    (excess * 5 >= peak.bytes && bytes * 2 >= excess).then(|| Dominant {
        kind: "first_step",
        bytes,
        site: Some(site),
        holder: None,
        what: format!("scratch of {} in step 0. Later steps peak {excess} lower", evidence.spell(site)),
        fix: fix.to_owned(),
    })
}

/// Autocast keeps one cast of a trainable parameter. Any other weight is cast again at each use.
fn recast(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let mut weights = BTreeMap::<i64, (i64, &BlockGroup)>::new();
    for group in
        peak.blocks.iter().filter(|group| matches!(group.category, Category::Parameters | Category::Buffers))
    {
        weights.entry(group.block_bytes.0 / 2).or_insert((0, group)).0 += group.count;
    }
    let mut copies = BTreeMap::<_, (i64, SiteId)>::new();
    for group in peak.blocks.iter().filter(|group| group.category == Category::Activations) {
        let site = evidence.sites.site(group.site);
        copies.entry((&site.place, &site.module, group.block_bytes)).or_insert((0, group.site)).0 +=
            group.count;
    }
    let ((.., size), (count, site)) =
        copies.into_iter().max_by_key(|((.., size), (count, _))| *size * *count)?;
    let (alike, weight) = weights.get(&size.0).filter(|_| evidence.settings.mixed_precision)?;
    (count >= alike.saturating_mul(8) && size * count * 5 >= peak.bytes).then(|| Dominant {
        kind: "recast",
        bytes: size * count,
        site: Some(site),
        holder: weight.name.clone().filter(|_| *alike == 1),
        what: format!("{count} tensors from {}, each as large as a weight in half precision", evidence.spell(site)),
        fix: "Autocast casts a frozen or computed weight again at every use, and saves each copy. Cast it once, \
              before the loop."
            .to_owned(),
    })
}

fn optimizer(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let (site, bytes) = largest_line(evidence, peak, &[Category::Temporaries])?;
    (peak.phase == Phase::Optimizer && bytes * 10 >= peak.bytes).then(|| Dominant {
        kind: "optimizer",
        bytes,
        site: Some(site),
        holder: None,
        what: "scratch of the optimizer's step".to_owned(),
        fix: advice::FOR_THE_OPTIMIZER.to_owned(),
    })
}

/// Logits, say, with their softmax, their casts and their gradients.
fn large_tensors(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let unowned = || evidence.passing(peak, &[Category::Activations, Category::Temporaries]);
    let size = unowned().map(|group| group.block_bytes).max().filter(|size| *size * 10 >= peak.bytes)?;
    let large: Vec<_> = unowned().filter(|group| group.block_bytes * 21 >= size * 10).collect();
    let (bytes, count) = large
        .iter()
        .fold((Bytes::ZERO, 0), |sum, group| (sum.0 + group.bytes(), group.count.saturating_add(sum.1)));
    let on_a_line = large.iter().filter(|group| evidence.place(group.site).file.is_some());
    let (site, _) = evidence.largest_line(on_a_line.map(|group| (group.site, group.bytes())))?;
    (bytes * 3 >= peak.bytes).then(|| Dominant {
        kind: "line",
        bytes,
        site: Some(site),
        holder: None,
        what: match count {
            1 => format!("one tensor from {}", evidence.spell(site)),
            _ => format!("{count} tensors of up to {size}, around {}", evidence.spell(site)),
        },
        fix: "Compute it in chunks, each under torch.utils.checkpoint, so that it never exists whole. A smaller batch \
              shrinks it too."
            .to_owned(),
    })
}

fn one_module(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let mut modules = BTreeMap::<&str, Bytes>::new();
    for group in peak.blocks.iter().filter(|group| MODEL_STATE.contains(&group.category)) {
        *modules.entry(group.module.as_deref().unwrap_or_default()).or_default() += group.bytes();
    }
    let (module, bytes) =
        modules.into_iter().filter(|(module, _)| !module.is_empty()).max_by_key(|(_, bytes)| *bytes)?;
    (bytes * 2 >= peak.bytes).then(|| Dominant {
        kind: "module",
        bytes,
        site: None,
        holder: Some(format!("model.{module}")),
        what: format!("the parameters, gradients and optimizer state of {module}"),
        fix: advice::for_model_state(evidence),
    })
}

fn one_category(evidence: &DeviceEvidence<'_>, peak: &PeakRow) -> Option<Dominant> {
    let state = total(&peak.blocks, MODEL_STATE);
    let step = evidence.passing(peak, OF_THE_STEP).map(BlockGroup::bytes).sum();
    let dominant = if step >= state {
        let (site, bytes) = largest_line(evidence, peak, OF_THE_STEP)?;
        let what = format!("the step's activations and scratch, with {bytes} from {}", evidence.spell(site));
        Dominant {
            kind: "activations",
            bytes: step,
            site: Some(site),
            holder: None,
            what,
            fix: advice::for_the_step(evidence, peak.phase, peak.bytes),
        }
    } else {
        let (what, fix) = (
            "the model's parameters, gradients and optimizer state".to_owned(),
            advice::for_model_state(evidence),
        );
        Dominant { kind: "model_state", bytes: state, site: None, holder: None, what, fix }
    };
    (dominant.bytes * 5 >= peak.bytes * 3).then_some(dominant)
}
