//! The recorder's calls that gather evidence for the diagnoses, as a Python class.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use memprof_format::Bytes;
use memprof_format::tables::SettingsRow;
use memprof_recorder::{Engine, Found, Holder, Place};
use pyo3::prelude::*;

use crate::recorder::{Recorder, parse};

/// A kind, a root and a path.
type Trail = (String, String, String);
/// An address, a size, a category, and a file and a line or else a label.
type Block = (usize, i64, String, Option<String>, Option<i32>, Option<String>);

/// For `gc.callbacks`. Python code there could swallow a signal handler's exception.
#[pyfunction]
pub fn note_collection(phase: &str, _info: &Bound<'_, PyAny>) {
    memprof_recorder::set_collecting(phase == "start");
}

/// `lightning_memprof._inquiry.Settings`.
#[derive(FromPyObject)]
struct Settings {
    batch_size: Option<i64>,
    epoch_steps: Option<i64>,
    validation_steps: Option<i64>,
    total_steps: Option<i64>,
    mixed_precision: bool,
}

fn holder((kind, root, path): Trail) -> PyResult<Holder> {
    Ok(Holder { kind: parse(&kind)?, root, path })
}

#[pyclass(frozen)]
pub struct Evidence(Py<Recorder>);

impl Evidence {
    fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> PyResult<R> {
        self.0.get().with(action)
    }
}

#[pymethods]
impl Evidence {
    #[new]
    fn new(recorder: Py<Recorder>) -> Self {
        Self(recorder)
    }

    fn set_settings(
        &self,
        settings: Settings,
        cudnn_benchmark: bool,
        expandable_segments: bool,
        workspaces: Vec<i64>,
    ) -> PyResult<()> {
        let Settings { batch_size, epoch_steps, validation_steps, total_steps, mixed_precision } = settings;
        let row = SettingsRow {
            batch_size,
            epoch_steps,
            validation_steps,
            total_steps,
            mixed_precision,
            cudnn_benchmark,
            expandable_segments,
        };
        self.with(|engine| engine.set_settings(row, workspaces.into_iter().map(Bytes).collect()))
    }

    fn set_room(&self, device: &str, room: i64, capped: bool, allocated: Option<i64>) -> PyResult<()> {
        let device = parse(device)?;
        self.with(|engine| engine.set_room(device, Bytes(room), capped, allocated.map(Bytes)))
    }

    fn look(&self, batch_bytes: Option<i64>) -> PyResult<bool> {
        self.with(|engine| engine.look(batch_bytes.map(Bytes)))
    }

    fn end_epoch(&self, validation: bool) -> PyResult<()> {
        self.with(|engine| engine.end_epoch(validation))
    }

    fn failures(&self) -> PyResult<u64> {
        self.with(|engine| engine.failures())
    }

    fn suspect_bytes(&self) -> PyResult<i64> {
        self.with(|engine| engine.suspect_bytes().0)
    }

    fn unheld(&self, held: Vec<usize>, candidates: Vec<usize>) -> PyResult<(Vec<usize>, i64)> {
        self.with(|engine| engine.unheld(&held, &candidates)).map(|(indices, bytes)| (indices, bytes.0))
    }

    fn add_walk(
        &self,
        trails: Vec<Trail>,
        found: Vec<(usize, Option<i64>, usize)>,
        graph: Option<usize>,
        objects: Vec<(usize, i64)>,
    ) -> PyResult<()> {
        let holders = trails.into_iter().map(holder).collect::<PyResult<Vec<_>>>()?;
        let found = found.into_iter().map(|(address, size, holder)| Found {
            address,
            cpu_bytes: size.map(Bytes),
            holder,
        });
        let found: Vec<_> = found.collect();
        self.with(|engine| {
            for (holder, count) in objects {
                engine.add_objects(&holders[holder], count);
            }
            engine.add_walk(&holders, &found, graph);
        })
    }

    fn live_blocks(&self, device: &str) -> PyResult<Option<Vec<Block>>> {
        let device = parse(device)?;
        let Some(blocks) = self.with(|engine| engine.live_blocks(device))? else { return Ok(None) };
        let blocks = blocks.into_iter().map(|block| {
            let (file, line, label) = match block.place {
                Place::Line(file, line) => (Some(file), Some(line), None),
                Place::Label(label) => (None, None, Some(label.to_string())),
            };
            (block.address, block.size.0, block.category.to_string(), file, line, label)
        });
        Ok(Some(blocks.collect()))
    }
}
