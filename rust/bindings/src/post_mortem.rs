//! Takes the rows that explain a lack of memory, which Python gathers.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use memprof_format::tables::{LargeInputRow, PrivatePoolRow, RefusalRow};
use memprof_format::{Bytes, Device, Micros};
use memprof_recorder::Position;
use pyo3::prelude::*;

use crate::errors::parse;
use crate::recorder::Recorder;

#[pyclass(frozen)]
pub struct PostMortem(Py<Recorder>);

#[pymethods]
impl PostMortem {
    #[new]
    fn new(recorder: Py<Recorder>) -> Self {
        Self(recorder)
    }

    fn add_large_input(&self, name: String, shape: Vec<i64>, usual_shape: Vec<i64>) -> PyResult<()> {
        self.0.get().add_to_step(|rows, Position { step, validation_batch }| {
            rows.large_inputs.push(LargeInputRow { step, validation_batch, name, shape, usual_shape });
        })
    }

    fn set_private_pools(&self, device: &str, free: i64) -> PyResult<()> {
        let (device, time_us, free_bytes) = (parse(device)?, Micros::now(), Bytes(free));
        self.0.get().add_to_step(|rows, at| {
            rows.private_pools.push(PrivatePoolRow { device, step: at.step, time_us, free_bytes });
        })
    }

    fn add_refusal(
        &self,
        library: String,
        stack: Vec<(String, i32, String)>,
        gpu: Option<u8>,
        sizes: Option<(i64, i64)>,
    ) -> PyResult<()> {
        let (allocated, reserved) = sizes.unzip();
        self.0.get().with(|engine| {
            let phase = engine.timeline().phase();
            let row = RefusalRow {
                library,
                step: engine.timeline().position().step,
                time_us: Micros::now(),
                site: engine.sites().described(&stack, phase),
                device: gpu.map(Device::Cuda),
                allocated_bytes: allocated.map(Bytes),
                reserved_bytes: reserved.map(Bytes),
            };
            engine.add_samples(|rows| rows.refusals.push(row));
        })
    }
}
