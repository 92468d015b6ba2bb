//! The made-up rows that explain a lack of memory. Each is of the step in which the stage stops.

use memprof_format::tables::{LargeInputRow, PrivatePoolRow, RefusalRow};
use memprof_format::{Bytes, Error, Frame, Micros};

use super::MadeUp;

#[derive(Default)]
pub struct PostMortemRows {
    inputs: Vec<LargeInputRow>,
    pools: Vec<PrivatePoolRow>,
    refusals: Vec<RefusalRow>,
}

impl PostMortemRows {
    pub fn push_to(&self, frame: &mut Frame) -> Result<(), Error> {
        frame.push(&self.inputs)?;
        frame.push(&self.pools)?;
        frame.push(&self.refusals)
    }
}

impl MadeUp {
    pub fn large_input(mut self, name: &str, shape: &[i64], usual_shape: &[i64]) -> Self {
        self.rows.post_mortem.inputs.push(LargeInputRow {
            step: self.progress.step,
            validation_batch: None,
            name: name.into(),
            shape: shape.into(),
            usual_shape: usual_shape.into(),
        });
        self
    }

    pub fn private_pools(mut self, free: i64) -> Self {
        let (device, step) = (self.device(), self.progress.step);
        self.rows.post_mortem.pools.push(PrivatePoolRow {
            device,
            step,
            time_us: Micros(1),
            free_bytes: Bytes(free),
        });
        self
    }

    /// `library` finds no memory under `site`, while torch has so many bytes allocated and reserved.
    pub fn refused(mut self, library: &str, site: &'static str, allocated: i64, reserved: i64) -> Self {
        let row = RefusalRow {
            library: library.into(),
            step: self.progress.step,
            time_us: Micros(0),
            site: Some(self.id(site)),
            device: Some(self.device()),
            allocated_bytes: Some(Bytes(allocated)),
            reserved_bytes: Some(Bytes(reserved)),
        };
        self.rows.post_mortem.refusals.push(row);
        self
    }
}
