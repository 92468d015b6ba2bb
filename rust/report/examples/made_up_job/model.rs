//! The made-up model: its source, its sites, and what they held and moved.

use memprof_format::tables::{
    BlockGroup, PeakRow, SiteRow, SiteTotalRow, SourceRow, StackRow, TrafficRow, TransferRow,
};
use memprof_format::{Bytes, Category, Device, Direction, Frame, Phase, SiteId, StackId, Step};

use crate::{GPU, HOST_BATCH, MadeUpRank, Written, mib};

const FILE: &str = "project/model.py";
pub const LAYERS: i32 = 24;
/// The function and the text of each line, from 1. The first calls the second and the third.
const LINES: [(&str, &str); 4] = [
    ("training_step", "        logits = self.net(tokens)"),
    ("forward", "        x = x + self.attention(x)"),
    ("forward", "        return x + self.mlp(x)"),
    ("training_step", "        self.samples.append(logits.cpu())"),
];

impl MadeUpRank {
    pub fn totals(self, frame: &mut Frame) -> Written {
        let totals = (0..=2 * LAYERS).map(|site| SiteTotalRow {
            device: GPU,
            site: SiteId(site),
            allocations: self.steps,
            allocated_bytes: mib(100) * self.steps,
            freed_bytes: mib(100) * self.steps,
            peak_bytes: mib(8400) + self.extra(0),
            line_held_peak_bytes: mib(if site == 0 { 100 } else { 2400 }),
        });
        frame.push(&totals.collect::<Vec<_>>())?;
        frame.push(&[Some(Direction::DeviceToHost), None].map(|direction| TransferRow {
            device: GPU,
            site: SiteId(0),
            direction,
            count: self.steps,
            bytes: direction.map_or(Bytes::ZERO, |_| mib(100) * self.steps),
            blocked_ns: (4_000_000 + i64::from(self.rank)) * self.steps,
            line_steps: Some(self.steps),
            line_least_count: Some(1),
            line_least_bytes: Some(direction.map_or(Bytes::ZERO, |_| mib(100))),
        }))?;
        let traffic = (1..=2 * LAYERS).map(|site| TrafficRow {
            step: Step(2),
            device: GPU,
            site: SiteId(site),
            backward: false,
            operator: "aten.addmm".into(),
            calls: 1,
            read_bytes: mib(100 + 200 * i64::from(site % 2)),
            written_bytes: mib(100),
        });
        frame.push(&traffic.collect::<Vec<_>>())
    }

    pub fn peak(self, frame: &mut Frame) -> Written {
        let step = self.spike_step().unwrap_or(0);
        let group = |site, category, block_bytes| BlockGroup {
            site: SiteId(site),
            category,
            block_bytes,
            count: 1,
            name: None,
            module: None,
            shape: None,
            dtype: None,
            averaged: None,
            saved_by: None,
        };
        let of_a_module =
            [(Category::Parameters, 25), (Category::OptimizerState, 50), (Category::Activations, 100)];
        let modules = (1..=2 * LAYERS)
            .flat_map(|site| of_a_module.map(|(category, size)| group(site, category, mib(size))));
        let blocks: Vec<_> =
            modules.chain([group(0, Category::Temporaries, mib(600) + self.extra(step))]).collect();
        let batch = vec![group(0, Category::Inputs, mib(HOST_BATCH))];
        let peaks = [(GPU, Phase::Backward, step, blocks), (Device::Cpu, Phase::Data, 0, batch)];
        frame.push(&peaks.map(|(device, phase, step, blocks)| PeakRow {
            device,
            phase,
            first_step: step == 0,
            step: Step(step),
            event: 0,
            bytes: blocks.iter().map(BlockGroup::bytes).sum(),
            untracked_bytes: Bytes::ZERO,
            blocks,
        }))
    }
}

/// Site 0 is the last line. Each layer has a site for each of the two lines of `forward`.
pub fn code(frame: &mut Frame) -> Written {
    let lines = || LINES.into_iter().zip(1..);
    let source = lines().map(|((_, text), line)| SourceRow { file: FILE.into(), line, text: text.into() });
    frame.push(&source.collect::<Vec<_>>())?;
    let stacks = lines().map(|((function, _), line)| StackRow {
        stack: StackId(line),
        parent: (function == "forward").then_some(StackId(1)),
        file: FILE.into(),
        line,
        function: function.into(),
        line_frame: Some(StackId(line)),
        module: None,
    });
    frame.push(&stacks.collect::<Vec<_>>())?;
    let sites = (0..=2 * LAYERS).map(|site| {
        let (line, module) = match (site, (site - 1) / 2) {
            (0, _) => (4, String::new()),
            (_, layer) if site % 2 == 1 => (2, format!("net.layers.{layer}.attention")),
            (_, layer) => (3, format!("net.layers.{layer}.mlp")),
        };
        SiteRow {
            site: SiteId(site),
            stack: Some(StackId(line)),
            phase: Phase::Forward,
            module,
            file: Some(FILE.into()),
            line: Some(line),
            label: None,
            via: None,
            growth_site: None,
            node: None,
            forward_site: None,
            recomputed: None,
        }
    });
    frame.push(&sites.collect::<Vec<_>>())
}
