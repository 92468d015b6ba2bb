//! The row types. A field is a column; `docs/reference/format.md` explains each one.
//!
//! To add a table, define its row type in one of these modules and add it to the list at the end.

mod code;
mod evidence;
mod host;
mod identity;
mod memory;
mod movement;
mod nvml;
mod outside;
mod post_mortem;
mod settings;
mod traces;

use arrow_schema::FieldRef;
pub use code::*;
pub use evidence::*;
pub use host::*;
pub use identity::*;
pub use memory::*;
pub use movement::*;
pub use nvml::*;
pub use outside::*;
pub use post_mortem::*;
pub use settings::*;
pub use traces::*;

use crate::table::Thinning;
use crate::{Error, Frame, Table};

/// One table of the format, for code that handles them all alike.
pub struct Entry {
    pub name: &'static str,
    pub fields: fn() -> Result<Vec<FieldRef>, Error>,
    pub(crate) thinning: Option<Thinning>,
    pub(crate) bulky: bool,
}

fn drop_excess<T: Table>(rows: &mut Vec<T>, most: usize) -> usize {
    if T::DROPPABLE { rows.drain(rows.len().min(most)..).count() } else { 0 }
}

macro_rules! tables {
    ($($field:ident: $row:ty,)*) => {
        /// Every table.
        pub const ALL: &[Entry] =
            &[$(Entry { name: <$row>::NAME, fields: <$row>::fields, thinning: <$row>::THINNING, bulky: <$row>::BULKY }),*];

        /// Rows of every table that are yet to be written.
        #[derive(Default)]
        pub struct Rows {
            $(pub $field: Vec<$row>,)*
        }

        impl Rows {
            pub fn frame(&self) -> Result<Frame, Error> {
                let mut frame = Frame::default();
                $(frame.push(&self.$field)?;)*
                Ok(frame)
            }

            /// Cuts each [droppable](Table::DROPPABLE) table to its oldest `most` rows, and returns how
            /// many rows that dropped.
            pub fn drop_excess(&mut self, most: usize) -> usize {
                0 $(+ drop_excess(&mut self.$field, most))*
            }
        }
    };
}

tables! {
    segments: SegmentRow,
    progress: ProgressRow,
    devices: DeviceRow,
    notes: NoteRow,
    phases: PhaseRow,
    allocator: AllocatorRow,
    peaks: PeakRow,
    site_totals: SiteTotalRow,
    site_live: SiteLiveRow,
    sites: SiteRow,
    compiled: CompiledRow,
    stacks: StackRow,
    source: SourceRow,
    gpus: GpuRow,
    gpu_samples: GpuSampleRow,
    host_samples: HostSampleRow,
    footprints: FootprintRow,
    outside_holders: OutsideHolderRow,
    outside_lines: OutsideLineRow,
    large_data: LargeDataRow,
    nccl: NcclRow,
    transfers: TransferRow,
    traffic: TrafficRow,
    growth: GrowthRow,
    collected: CollectedRow,
    holders: HolderRow,
    unused_graphs: UnusedGraphRow,
    earlier_models: EarlierModelsRow,
    shortages: ShortageRow,
    large_inputs: LargeInputRow,
    private_pools: PrivatePoolRow,
    refusals: RefusalRow,
    capacity: CapacityRow,
    scaling: ScalingRow,
    settings: SettingsRow,
    traces: TraceRow,
    files: FileRow,
}
