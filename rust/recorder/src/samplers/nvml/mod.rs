//! The thread that samples NVML.
//!
//! Any NVML call can hang, even the first, so nobody waits for this thread for long. NVML does not
//! survive a fork, so its handle never leaves this thread's stack.

mod driver;

use std::path::PathBuf;
use std::time::Duration;

use driver::{NvmlGpu, Refusals};
use memprof_format::tables::NoteRow;
use nvml_wrapper::Nvml;

use super::Schedule;
use crate::Fault;
use crate::shared::Shared;

/// Which GPUs a rank samples.
#[derive(Clone, Debug, Default)]
pub struct NvmlConfig {
    /// All of the node's, rather than only those that the rank uses. One rank a node is enough.
    pub whole_node: bool,
    /// NVML's library, if not the system's.
    pub library: Option<PathBuf>,
}

pub fn run(shared: &Shared, config: &NvmlConfig, schedule: Schedule<'_>) -> Result<(), Fault> {
    let nvml = match shared.nvml.time(|| driver::open(config.library.as_deref())) {
        Ok(nvml) => nvml,
        Err(reason) => return shared.with(|engine| engine.note(NoteRow::NVML, reason)),
    };
    let mut refusals = Refusals::default();
    let found = shared.nvml.time(|| NvmlGpu::all(&nvml, &mut refusals));
    let mut sampler = GpuSampler { gpus: found, nvml: &nvml, refusals, described: Vec::new() };
    schedule
        .repeat(|| shared.nvml.time(|| sampler.sample(shared, config.whole_node)).map(|()| Duration::ZERO))
}

struct GpuSampler<'a> {
    nvml: &'a Nvml,
    gpus: Vec<NvmlGpu<'a>>,
    refusals: Refusals,
    described: Vec<String>,
}

impl GpuSampler<'_> {
    fn sample(&mut self, shared: &Shared, whole_node: bool) -> Result<(), Fault> {
        let used = shared.with(|engine| engine.devices().gpus_in_use())?;
        for (uuid, _) in &used {
            if !self.gpus.iter().any(|gpu| gpu.row.uuid == *uuid) {
                self.gpus.extend(NvmlGpu::instance(self.nvml, uuid, &mut self.refusals));
            }
        }
        for gpu in &self.gpus {
            let reserve = used.iter().find(|(uuid, _)| *uuid == gpu.row.uuid).map(|(_, mark)| *mark);
            if reserve.is_none() && !whole_node {
                continue;
            }
            let mut sample = gpu.sample(reserve.is_some(), &mut self.refusals);
            let new = !self.described.contains(&sample.uuid);
            self.described.extend(new.then(|| sample.uuid.clone()));
            shared.with(|engine| {
                if let Some(before) = reserve {
                    engine.devices().see_sample(&sample, before);
                }
                sample.step = engine.timeline().position().step;
                engine.add_samples(|rows| {
                    rows.gpus.extend(new.then(|| gpu.row.clone()));
                    rows.gpu_samples.push(sample);
                });
            })?;
        }
        for (reason, alarming) in self.refusals.new.drain(..) {
            if alarming {
                shared.note_and_warn(NoteRow::NVML, reason)?;
            } else {
                shared.with(|engine| engine.note(NoteRow::NVML, reason))?;
            }
        }
        Ok(())
    }
}
