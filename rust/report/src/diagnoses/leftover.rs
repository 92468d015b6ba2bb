//! Memory from before the first batch that the model and its optimizers have no use for.

use std::collections::BTreeMap;

use memprof_format::tables::{HolderKind, HolderRow};
use memprof_format::{Bytes, Device, Phase};

use super::{by_size, held_by};
use crate::evidence::DeviceEvidence;
use crate::model::{Finding, Severity, StageReport};
use crate::words;

const WORTH_A_WORD: Bytes = Bytes(8 << 20);

pub fn check(evidence: &DeviceEvidence<'_>) -> Vec<Finding> {
    let is_left = |row: &&&HolderRow| {
        let from_setup = row.site.map(|site| evidence.sites.site(site)).is_none_or(|site| {
            let communicates = [&site.place.label, &site.via]
                .iter()
                .any(|label| matches!(label.as_deref(), Some("ddp" | "fsdp")));
            site.phase == Phase::Setup && !communicates
        });
        let piled =
            row.site.is_some_and(|site| evidence.growth.iter().any(|group| group.sites.contains(&site)));
        from_setup
            && !piled
            && matches!(row.kind, HolderKind::Other | HolderKind::Graph | HolderKind::Deliberate)
    };
    let rows: Vec<_> = evidence.holders.iter().filter(is_left).collect();
    let first_walk = rows.iter().map(|row| row.walk).min().filter(|_| evidence.trains_here);
    let mut roots = BTreeMap::<&str, Vec<&HolderRow>>::new();
    for row in rows.into_iter().filter(|row| Some(row.walk) == first_walk) {
        roots.entry(&row.root).or_default().push(row);
    }
    roots.into_iter().filter_map(|(root, rows)| finding(evidence, root, &rows)).collect()
}

fn finding(evidence: &DeviceEvidence<'_>, root: &str, rows: &[&HolderRow]) -> Option<Finding> {
    let bytes = Some(rows.iter().map(|row| row.bytes).sum()).filter(|bytes| *bytes >= WORTH_A_WORD)?;
    let largest = rows.iter().max_by_key(|row| row.bytes)?;
    let tensors = words::count(rows.iter().fold(0, |sum: i64, row| sum.saturating_add(row.blocks)), "tensor");
    let made_here =
        largest.site.filter(|site| evidence.place(*site).label.as_deref() != Some("before recording"));
    let (origin, hint) = match made_here {
        Some(site) => (format!("made in set-up by {}", evidence.spell(site)), ""),
        None => (
            "from before the recording".to_owned(),
            " To see which line made it, start the job with `lightning-memprof run`.",
        ),
    };
    let on_purpose = largest.kind == HolderKind::Deliberate;
    let at = if largest.path == root { String::new() } else { format!(" The most is at {}.", largest.path) };
    let on_cpu = evidence.device == Device::Cpu;
    let (message, fix) = if on_purpose {
        (
            format!("{root} keeps {bytes} on {}, {origin}. That looks intended.{at}", evidence.device),
            format!(
                "If it is seldom used, it could be kept {}in half precision.",
                if on_cpu { "" } else { "on the CPU or " }
            ),
        )
    } else {
        (
            format!(
                "{root} holds {bytes} in {tensors} on {}, {origin}, which the model and its optimizers do not own.{at}",
                evidence.device
            ),
            format!(
                "{} delete it before training, or keep only what you need of it{}.{hint}",
                if evidence.is(StageReport::SCRIPT) {
                    "Unless the loop takes its batches from it,"
                } else {
                    "If you can,"
                },
                if on_cpu { "" } else { ", off the GPU" },
            ),
        )
    };
    Some(Finding {
        // A plain loop may slice its data out of any variable.
        severity: if on_purpose || evidence.is(StageReport::SCRIPT) {
            Severity::Info
        } else {
            by_size(bytes)
        },
        bytes: Some(bytes),
        holder: Some(largest.path.clone()),
        message,
        fix,
        subject: held_by(evidence, root),
        ..evidence.finding(made_here)
    })
}
