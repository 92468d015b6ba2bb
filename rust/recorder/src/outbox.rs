//! Rows that wait for the writer thread.

use memprof_format::tables::{
    AllocatorRow, CapacityRow, CollectedRow, DeviceRow, GpuRow, GpuSampleRow, GrowthRow, HolderRow,
    HostSampleRow, NoteRow, PeakRow, PhaseRow, ProgressRow, ScalingRow, SettingsRow, ShortageRow,
    SiteLiveRow, SiteRow, SiteTotalRow, StackRow, TrafficRow, TransferRow,
};
use memprof_format::{Error, Frame};

use crate::source::Excerpt;

/// The most rows that one of the growing tables may queue while the disk is stalled.
const MAX_ROWS: usize = 100_000;

#[derive(Default)]
pub struct Outbox {
    pub progress: Vec<ProgressRow>,
    pub devices: Vec<DeviceRow>,
    pub notes: Vec<NoteRow>,
    pub phases: Vec<PhaseRow>,
    pub allocator: Vec<AllocatorRow>,
    pub peaks: Vec<PeakRow>,
    pub site_totals: Vec<SiteTotalRow>,
    pub site_live: Vec<SiteLiveRow>,
    pub sites: Vec<SiteRow>,
    pub stacks: Vec<StackRow>,
    pub gpus: Vec<GpuRow>,
    pub gpu_samples: Vec<GpuSampleRow>,
    pub host_samples: Vec<HostSampleRow>,
    pub transfers: Vec<TransferRow>,
    pub traffic: Vec<TrafficRow>,
    pub growth: Vec<GrowthRow>,
    pub collected: Vec<CollectedRow>,
    pub holders: Vec<HolderRow>,
    pub shortages: Vec<ShortageRow>,
    pub capacity: Vec<CapacityRow>,
    pub scaling: Vec<ScalingRow>,
    pub settings: Vec<SettingsRow>,
    /// Source for the writer to read, since the engine may not touch the disk.
    pub excerpts: Vec<Excerpt>,
}

impl Outbox {
    /// Drops the newest rows of any table that is over its limit, and returns how many.
    pub fn enforce_limit(&mut self) -> usize {
        fn cut<T>(rows: &mut Vec<T>) -> usize {
            rows.drain(rows.len().min(MAX_ROWS)..).count()
        }
        cut(&mut self.phases)
            + cut(&mut self.allocator)
            + cut(&mut self.site_live)
            + cut(&mut self.gpu_samples)
            + cut(&mut self.host_samples)
    }

    pub fn frame(&self) -> Result<Frame, Error> {
        let mut frame = Frame::default();
        frame.push(&self.progress)?;
        frame.push(&self.devices)?;
        frame.push(&self.notes)?;
        frame.push(&self.phases)?;
        frame.push(&self.allocator)?;
        frame.push(&self.peaks)?;
        frame.push(&self.site_totals)?;
        frame.push(&self.site_live)?;
        frame.push(&self.sites)?;
        frame.push(&self.stacks)?;
        frame.push(&self.gpus)?;
        frame.push(&self.gpu_samples)?;
        frame.push(&self.host_samples)?;
        frame.push(&self.transfers)?;
        frame.push(&self.traffic)?;
        frame.push(&self.growth)?;
        frame.push(&self.collected)?;
        frame.push(&self.holders)?;
        frame.push(&self.shortages)?;
        frame.push(&self.capacity)?;
        frame.push(&self.scaling)?;
        frame.push(&self.settings)?;
        Ok(frame)
    }
}
