//! Running totals of each site's copies and waits.

use std::time::Duration;

use memprof_format::tables::TransferRow;
use memprof_format::{Bytes, Device, Direction, SiteId};
use memprof_tap::CopyDirection;
use rustc_hash::FxHashMap;

/// Each row, and whether it changed since it was last taken.
#[derive(Default)]
pub struct Transfers(FxHashMap<(Device, SiteId, Option<Direction>), (TransferRow, bool)>);

impl Transfers {
    /// `copy` is `None` for a wait.
    pub fn add(
        &mut self,
        device: Device,
        site: SiteId,
        copy: Option<(CopyDirection, usize)>,
        blocked: Duration,
    ) {
        let direction = copy.map(|(direction, _)| match direction {
            CopyDirection::HostToDevice => Direction::HostToDevice,
            CopyDirection::DeviceToHost => Direction::DeviceToHost,
            CopyDirection::DeviceToDevice => Direction::DeviceToDevice,
        });
        let new = TransferRow { device, site, direction, count: 0, bytes: Bytes::ZERO, blocked_ns: 0 };
        let (row, changed) = self.0.entry((device, site, direction)).or_insert((new, true));
        row.count += 1;
        row.bytes += copy.map_or(Bytes::ZERO, |(_, size)| size.into());
        row.blocked_ns = row.blocked_ns.saturating_add(blocked.as_nanos().try_into().unwrap_or(i64::MAX));
        *changed = true;
    }

    pub fn take_rows(&mut self) -> impl Iterator<Item = TransferRow> {
        self.0.values_mut().filter_map(|(row, changed)| std::mem::take(changed).then(|| row.clone()))
    }
}
