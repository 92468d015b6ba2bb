//! Writes a made-up GPU job through the real writer, for testing reports where there is no GPU and
//! at sizes that no test could train: `made_up_job FOLDER RANKS STEPS`.
//!
//! Every rank holds 9,000 MiB in backward, and differs from the others by its rank in KiB, so that
//! no two are alike. The last rank also keeps 2,000 MiB, in one step, two thirds into the run.

use std::error::Error;
use std::path::Path;

use memprof_format::tables::{
    AllocatorRow, BlockGroup, DeviceRow, GpuProcess, GpuRow, GpuSampleRow, HostSampleRow, PeakRow, PhaseRow,
    ProcessMemory, ProgressRow, SegmentRow, SiteRow, SiteTotalRow, SourceRow, StackRow, TrafficRow,
    TransferRow,
};
use memprof_format::{
    Bytes, Category, Device, Direction, Frame, JOURNAL_LIMIT, Micros, Phase, Rank, SegmentWriter, SiteId,
    Source, StackId, Status, Step,
};
use rayon::prelude::*;

type Written = Result<(), memprof_format::Error>;

const GPU: Device = Device::Cuda(0);
const FILE: &str = "project/model.py";
const STEPS_IN_A_FRAME: usize = 10_000;
const LAYERS: i32 = 24;
const SPIKE: i64 = 2000;
/// Each phase's peak, in MiB.
const PHASES: [(Phase, i64); 6] = [
    (Phase::Data, 3600),
    (Phase::Transfer, 3700),
    (Phase::Forward, 8400),
    (Phase::Backward, 9000),
    (Phase::Optimizer, 6000),
    (Phase::Between, 3600),
];
/// The function and the text of each line, from 1. The first calls the second and the third.
const LINES: [(&str, &str); 4] = [
    ("training_step", "        logits = self.net(tokens)"),
    ("forward", "        x = x + self.attention(x)"),
    ("forward", "        return x + self.mlp(x)"),
    ("training_step", "        self.samples.append(logits.cpu())"),
];

const fn mib(size: i64) -> Bytes {
    Bytes(size << 20)
}

#[derive(Clone, Copy)]
struct Job {
    rank: i32,
    ranks: i32,
    steps: i64,
}

impl Job {
    fn uuid(self) -> String {
        format!("{:08x}-0000-0000-0000-000000000000", self.rank)
    }

    fn pid(self) -> i64 {
        i64::from(100 + self.rank % 8)
    }

    fn spike_step(self) -> Option<i64> {
        (self.rank == self.ranks - 1).then_some(self.steps * 2 / 3)
    }

    fn extra(self, step: i64) -> Bytes {
        Bytes(i64::from(self.rank) << 10) + mib(if self.spike_step() == Some(step) { SPIKE } else { 0 })
    }

    fn reserved(self, step: i64) -> Bytes {
        mib(if self.spike_step().is_some_and(|spike| step >= spike) { 12_000 } else { 10_000 })
    }

    fn write(self, folder: &Path) -> Written {
        let identity = SegmentRow {
            run_id: "made-up".into(),
            global_rank: Rank(self.rank),
            world_size: self.ranks,
            stage: "fit".into(),
            host: format!("node{:03}", self.rank / 8),
            pid: self.pid(),
            training_device: GPU.to_string(),
            ..SegmentRow::default()
        };
        let mut writer = SegmentWriter::create(folder, &identity, JOURNAL_LIMIT)?;
        for steps in (0..self.steps).collect::<Vec<_>>().chunks(STEPS_IN_A_FRAME) {
            let mut frame = Frame::default();
            self.steps(&mut frame, steps)?;
            self.samples(
                &mut frame,
                steps.iter().copied().filter(|step| step % (self.steps / 100 + 1) == 0),
            )?;
            writer.append(&frame)?;
        }
        let mut frame = Frame::default();
        code(&mut frame)?;
        self.totals(&mut frame)?;
        self.peak(&mut frame)?;
        frame.push(&[DeviceRow {
            device: GPU,
            source: Source::Tap,
            reason: None,
            uuid: Some(self.uuid()),
        }])?;
        frame.push(&[GpuRow {
            uuid: self.uuid(),
            index: Some(self.rank % 8),
            name: Some("Big GPU".into()),
        }])?;
        frame.push(&[ProgressRow {
            time_us: Micros(self.steps),
            status: Status::Finished,
            finished_steps: self.steps,
            step: Step(self.steps - 1),
            phase: Phase::Between,
            error: None,
            dropped_rows: 0,
        }])?;
        writer.append(&frame)
    }

    fn steps(self, frame: &mut Frame, steps: &[i64]) -> Written {
        let phases = steps.iter().flat_map(|&step| {
            PHASES.map(|(phase, size)| PhaseRow {
                step: Step(step),
                validation_batch: None,
                device: GPU,
                phase,
                time_us: Micros(step),
                peak_bytes: mib(size) + self.extra(step),
                slack_bytes: Some(Bytes::ZERO),
                net_bytes: Bytes::ZERO,
                sampled: false,
            })
        });
        frame.push(&phases.collect::<Vec<_>>())
    }

    fn samples(self, frame: &mut Frame, steps: impl Iterator<Item = i64> + Clone) -> Written {
        let allocator = steps.clone().map(|step| AllocatorRow {
            step: Step(step),
            validation_batch: None,
            device: GPU,
            time_us: Micros(step),
            allocated_bytes: mib(3600),
            reserved_bytes: self.reserved(step),
            peak_reserved_bytes: self.reserved(step),
            inactive_split_bytes: mib(300),
            retries: 0,
            ooms: 0,
            sample_time_us: Some(Micros(step)),
        });
        frame.push(&allocator.collect::<Vec<_>>())?;
        let gpu = steps.clone().map(|step| GpuSampleRow {
            time_us: Micros(step),
            step: Step(step),
            uuid: self.uuid(),
            total_bytes: Some(mib(16 << 10)),
            used_bytes: Some(self.reserved(step) + mib(620)),
            gpu_utilization: Some(90),
            memory_utilization: Some(40),
            processes: Some(vec![GpuProcess {
                pid: self.pid(),
                used_bytes: Some(self.reserved(step) + mib(600)),
            }]),
            ..GpuSampleRow::default()
        });
        frame.push(&gpu.collect::<Vec<_>>())?;
        let process = |pid, bytes| ProcessMemory {
            pid,
            rss_bytes: Some(bytes),
            pss_bytes: Some(bytes),
            ..ProcessMemory::default()
        };
        let host = steps.map(|step| HostSampleRow {
            step: Step(step),
            process: process(self.pid(), mib(4000) + self.extra(0)),
            workers: (1..=4).map(|pid| process(pid, mib(500))).collect(),
            pinned_bytes: Some(mib(256)),
            ..HostSampleRow::default()
        });
        frame.push(&host.collect::<Vec<_>>())
    }

    fn totals(self, frame: &mut Frame) -> Written {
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

    fn peak(self, frame: &mut Frame) -> Written {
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
        };
        let of_a_module =
            [(Category::Parameters, 25), (Category::OptimizerState, 50), (Category::Activations, 100)];
        let modules = (1..=2 * LAYERS)
            .flat_map(|site| of_a_module.map(|(category, size)| group(site, category, mib(size))));
        let blocks: Vec<_> =
            modules.chain([group(0, Category::Temporaries, mib(600) + self.extra(step))]).collect();
        frame.push(&[PeakRow {
            device: GPU,
            phase: Phase::Backward,
            first_step: step == 0,
            step: Step(step),
            event: 0,
            bytes: blocks.iter().map(BlockGroup::bytes).sum(),
            untracked_bytes: Bytes::ZERO,
            blocks,
        }])
    }
}

/// Site 0 is the last line. Each layer has a site for each of the two lines of `forward`.
fn code(frame: &mut Frame) -> Written {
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
        }
    });
    frame.push(&sites.collect::<Vec<_>>())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, folder, ranks, steps] = &arguments[..] else { return Err("expected FOLDER RANKS STEPS".into()) };
    let (ranks, steps) = (ranks.parse()?, steps.parse()?);
    Ok((0..ranks).into_par_iter().try_for_each(|rank| Job { rank, ranks, steps }.write(Path::new(folder)))?)
}
