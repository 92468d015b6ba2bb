//! The row types. A field is a column; `docs/format.md` explains each one.

mod code;
mod evidence;
mod host;
mod identity;
mod memory;
mod movement;
mod nvml;

pub use code::{SiteRow, SourceRow, StackRow};
pub use evidence::{
    CapacityRow, CollectedRow, GrowthRow, GrowthState, HolderKind, HolderRow, RootKind, ScalingRow,
    SettingsRow, ShortageRow,
};
pub use host::{HostSampleRow, ProcessMemory};
pub use identity::{DeviceRow, NoteRow, ProgressRow, SegmentRow};
pub use memory::{AllocatorRow, BlockGroup, PeakRow, PhaseRow, SiteLiveRow, SiteTotalRow};
pub use movement::{TrafficRow, TransferRow};
pub use nvml::{GpuProcess, GpuRow, GpuSampleRow};

use arrow_schema::FieldRef;

use crate::table::Thinning;
use crate::{Error, Table};

/// One table of the format, for code that handles them all alike.
pub struct Entry {
    pub name: &'static str,
    pub fields: fn() -> Result<Vec<FieldRef>, Error>,
    pub(crate) thinning: Option<Thinning>,
}

const fn entry<T: Table>() -> Entry {
    Entry { name: T::NAME, fields: T::fields, thinning: T::THINNING }
}

/// Every table.
pub const ALL: &[Entry] = &[
    entry::<SegmentRow>(),
    entry::<ProgressRow>(),
    entry::<DeviceRow>(),
    entry::<NoteRow>(),
    entry::<PhaseRow>(),
    entry::<AllocatorRow>(),
    entry::<PeakRow>(),
    entry::<SiteTotalRow>(),
    entry::<SiteLiveRow>(),
    entry::<SiteRow>(),
    entry::<StackRow>(),
    entry::<SourceRow>(),
    entry::<GpuRow>(),
    entry::<GpuSampleRow>(),
    entry::<HostSampleRow>(),
    entry::<TransferRow>(),
    entry::<TrafficRow>(),
    entry::<GrowthRow>(),
    entry::<CollectedRow>(),
    entry::<HolderRow>(),
    entry::<ShortageRow>(),
    entry::<CapacityRow>(),
    entry::<ScalingRow>(),
    entry::<SettingsRow>(),
];
