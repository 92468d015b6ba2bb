//! The thread that samples NVML.
//!
//! Any NVML call can hang, even the first, so nobody waits for this thread for long. NVML does not
//! survive a fork, so its handle never leaves this thread's stack.

mod driver;

use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use driver::{Gpu, Refusals};
use memprof_format::tables::NoteRow;
use nvml_wrapper::Nvml;

use crate::recorder::{Fault, Shared};
use crate::sampling::{self, Request};

/// Which GPUs a rank samples.
#[derive(Clone, Debug, Default)]
pub struct Gpus {
    /// All of the node's, rather than only those that the rank uses. One rank a node is enough.
    pub whole_node: bool,
    /// NVML's library, if not the system's.
    pub library: Option<PathBuf>,
}

pub fn run(shared: &Shared, gpus: &Gpus, requests: &Receiver<Request>) -> Result<(), Fault> {
    let nvml = match shared.nvml.time(|| driver::open(gpus.library.as_deref())) {
        Ok(nvml) => nvml,
        Err(reason) => return shared.with(|engine| engine.note(NoteRow::NVML, reason)),
    };
    let mut refusals = Refusals::default();
    let found = shared.nvml.time(|| Gpu::all(&nvml, &mut refusals));
    let mut sampler = Sampler { gpus: found, nvml: &nvml, refusals, described: Vec::new() };
    sampling::repeat(requests, || {
        shared.nvml.time(|| sampler.sample(shared, gpus.whole_node)).map(|()| Duration::ZERO)
    })
}

struct Sampler<'a> {
    nvml: &'a Nvml,
    gpus: Vec<Gpu<'a>>,
    refusals: Refusals,
    described: Vec<String>,
}

impl Sampler<'_> {
    fn sample(&mut self, shared: &Shared, whole_node: bool) -> Result<(), Fault> {
        let used: Vec<(String, u64)> = shared.with(|engine| {
            engine
                .meters
                .iter()
                .filter_map(|meter| Some((meter.uuid.clone()?, meter.reserved_changes)))
                .collect()
        })?;
        for (uuid, _) in &used {
            if !self.gpus.iter().any(|gpu| gpu.row.uuid == *uuid) {
                self.gpus.extend(Gpu::instance(self.nvml, uuid, &mut self.refusals));
            }
        }
        for gpu in &self.gpus {
            let changes_before =
                used.iter().find(|(uuid, _)| *uuid == gpu.row.uuid).map(|(_, changes)| *changes);
            if changes_before.is_none() && !whole_node {
                continue;
            }
            let mut sample = gpu.sample(changes_before.is_some(), &mut self.refusals);
            let new = !self.described.contains(&sample.uuid);
            self.described.extend(new.then(|| sample.uuid.clone()));
            shared.with(|engine| {
                for meter in &mut engine.meters {
                    if meter.uuid.as_ref() == Some(&sample.uuid) {
                        meter.device_used = sample.used_bytes;
                        if Some(meter.reserved_changes) == changes_before {
                            meter.paired_sample = Some(sample.time_us);
                        }
                    }
                }
                sample.step = engine.step();
                engine.outbox.gpus.extend(new.then(|| gpu.row.clone()));
                engine.outbox.gpu_samples.push(sample);
                engine.enforce_limit();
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
