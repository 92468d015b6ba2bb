//! The made-up rows on memory outside torch's tensors.

use memprof_format::tables::{
    Contents, FootprintRow, LargeDataRow, NcclRow, OutsideHolderRow, OutsideLineRow,
};
use memprof_format::{Bytes, Error, Frame, Step};

use super::MadeUp;

/// The step of the first census.
const FIRST: i64 = 4;

#[derive(Default)]
pub struct OutsideRows {
    footprints: Vec<FootprintRow>,
    holders: Vec<OutsideHolderRow>,
    lines: Vec<OutsideLineRow>,
    large_data: Vec<LargeDataRow>,
    nccl: Vec<NcclRow>,
}

impl OutsideRows {
    pub fn push_to(&self, frame: &mut Frame) -> Result<(), Error> {
        frame.push(&self.footprints)?;
        frame.push(&self.holders)?;
        frame.push(&self.lines)?;
        frame.push(&self.large_data)?;
        frame.push(&self.nccl)
    }
}

impl MadeUp {
    /// What the process has gained by each step, and once more after the last.
    pub fn gains(mut self, gained: impl Fn(i64) -> i64) -> Self {
        let device = self.device();
        self.rows.outside.footprints.extend((0..=self.progress.finished_steps).map(|step| FootprintRow {
            device,
            step: Step(step),
            batches: step,
            gained_bytes: Bytes(gained(step)),
            freed_bytes: Some(Bytes::ZERO),
            mapped_bytes: Some(Bytes(gained(step))),
        }));
        self
    }

    pub fn footprints(mut self, change: impl FnMut(&mut FootprintRow)) -> Self {
        self.rows.outside.footprints.iter_mut().for_each(change);
        self
    }

    /// A census after `step` finds all of the gain at `path`, which has gained an item in each step.
    pub fn census(mut self, step: i64, contents: Contents, path: &str) -> Self {
        let gained =
            |step| self.rows.outside.footprints.iter().find(|row| row.batches == step).unwrap().gained_bytes;
        let row = OutsideHolderRow {
            device: self.device(),
            worker: None,
            census: i32::try_from(step).unwrap(),
            step: Step(step),
            first_batches: FIRST,
            batches: step,
            footprint_bytes: gained(step),
            contents,
            path: path.into(),
            first_bytes: gained(FIRST),
            grown_bytes: gained(step) - gained(FIRST),
            first_items: path.ends_with("[*]").then_some(FIRST),
            items: path.ends_with("[*]").then_some(step),
            max_items: None,
            max_bytes: None,
            in_dataset: false,
        };
        self.rows.outside.holders.push(row);
        self
    }

    /// Changes the row of the last census.
    pub fn share(mut self, change: impl FnOnce(&mut OutsideHolderRow)) -> Self {
        change(self.rows.outside.holders.last_mut().unwrap());
        self
    }

    /// `path` was seen to grow at `site`, in the process of the last census.
    pub fn traced(mut self, path: &str, site: &'static str) -> Self {
        let in_worker = self.rows.outside.holders.last().is_some_and(|row| row.worker.is_some());
        let (device, site) = (self.device(), self.id(site));
        self.rows.outside.lines.push(OutsideLineRow {
            device,
            in_worker,
            path: path.into(),
            site,
            rival_site: None,
        });
        self
    }

    pub fn large_data(mut self, path: &str, bytes: i64, digest: i64) -> Self {
        self.rows.outside.large_data.push(LargeDataRow { path: path.into(), bytes: Bytes(bytes), digest });
        self
    }

    pub fn nccl(mut self, bytes: i64) -> Self {
        self.rows.outside.nccl.push(NcclRow { device: self.device(), step: Step(0), bytes: Bytes(bytes) });
        self
    }

    pub fn local_ranks(mut self, ranks: i32) -> Self {
        self.identity.local_ranks = Some(ranks);
        self
    }

    /// In each step the node's cgroup holds `held(step)` of its `limit`, and this rank `own(step)` of that.
    /// Samples are a second apart.
    pub fn cgroup(self, limit: i64, held: impl Fn(i64) -> i64, own: impl Fn(i64) -> i64) -> Self {
        self.host(|step, row| {
            row.time_us.0 = step * 1_000_000;
            (row.cgroup_limit_bytes, row.cgroup_held_bytes) = (Some(Bytes(limit)), Some(Bytes(held(step))));
            row.process.pss_bytes = Some(Bytes(own(step)));
        })
    }
}
