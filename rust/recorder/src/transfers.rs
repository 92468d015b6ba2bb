//! Running totals of each site's copies and waits, and the steps in which its line made them.
//!
//! Steps are counted by line, since a line has many sites and their counts could not be added up afterwards.

use std::sync::Arc;
use std::time::Duration;

use memprof_format::tables::TransferRow;
use memprof_format::{Bytes, Device, Direction, Phase, SiteId};
use memprof_tap::CopyDirection;
use rustc_hash::FxHashMap;

use crate::sites::Site;
use crate::timeline::Position;

/// A device, a location, the label of the library code under it, a phase and a direction.
type LineKey = (Device, u32, Option<Arc<str>>, Phase, Option<Direction>);

#[derive(Default)]
struct SiteTotals {
    count: i64,
    bytes: Bytes,
    blocked: Duration,
    /// They have changed since their row was last taken.
    changed: bool,
    /// An index into [`Transfers::lines`].
    line: usize,
}

#[derive(Default)]
struct LineSteps {
    steps: i64,
    /// The latest of them, with its count and its bytes so far.
    latest: Option<(Position, i64, Bytes)>,
    /// The lowest count and the fewest bytes of the earlier ones.
    least: Option<(i64, Bytes)>,
}

impl LineSteps {
    fn add(&mut self, position: Position, bytes: Bytes) {
        if self.latest.is_none_or(|(latest, ..)| latest != position) {
            self.close_step();
            self.steps += 1;
        }
        let latest = self.latest.get_or_insert((position, 0, Bytes::ZERO));
        *latest = (position, latest.1 + 1, latest.2 + bytes);
    }

    fn close_step(&mut self) {
        if let Some((_, count, bytes)) = self.latest.take() {
            let least = self.least.unwrap_or((count, bytes));
            self.least = Some((least.0.min(count), least.1.min(bytes)));
        }
    }
}

#[derive(Default)]
pub struct Transfers {
    sites: FxHashMap<(Device, SiteId, Option<Direction>), SiteTotals>,
    lines: Vec<LineSteps>,
    line_indices: FxHashMap<LineKey, usize>,
}

impl Transfers {
    /// `copy` is `None` for a wait. `via` gives the label of the library code that the site's line has called.
    pub fn add(
        &mut self,
        (device, position): (Device, Position),
        (site, via): (Site, impl FnOnce() -> Option<Arc<str>>),
        copy: Option<(CopyDirection, usize)>,
        blocked: Duration,
    ) {
        let direction = copy.map(|(direction, _)| match direction {
            CopyDirection::HostToDevice => Direction::HostToDevice,
            CopyDirection::DeviceToHost => Direction::DeviceToHost,
            CopyDirection::DeviceToDevice => Direction::DeviceToDevice,
        });
        let totals = self.sites.entry((device, site.id, direction)).or_insert_with(|| {
            let key = (device, site.location, via(), site.phase, direction);
            let line = *self.line_indices.entry(key).or_insert_with(|| {
                self.lines.push(LineSteps::default());
                self.lines.len() - 1
            });
            SiteTotals { line, ..SiteTotals::default() }
        });
        let bytes = copy.map_or(Bytes::ZERO, |(_, size)| size.into());
        totals.count += 1;
        totals.bytes += bytes;
        totals.blocked += blocked;
        totals.changed = true;
        self.lines[totals.line].add(position, bytes);
    }

    /// The segment has ended, so each line's latest step is whole.
    pub fn end(&mut self) {
        self.lines.iter_mut().for_each(LineSteps::close_step);
        self.sites.values_mut().for_each(|totals| totals.changed = true);
    }

    pub fn take_rows(&mut self) -> impl Iterator<Item = TransferRow> {
        self.sites.iter_mut().filter_map(|(&(device, site, direction), totals)| {
            let line = &self.lines[totals.line];
            let (line_least_count, line_least_bytes) = line.least.unzip();
            std::mem::take(&mut totals.changed).then(|| TransferRow {
                device,
                site,
                direction,
                count: totals.count,
                bytes: totals.bytes,
                blocked_ns: totals.blocked.as_nanos().try_into().unwrap_or(i64::MAX),
                line_steps: Some(line.steps),
                line_least_count,
                line_least_bytes,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use memprof_format::Step;

    use super::*;
    use crate::sites::Purpose;

    #[test]
    fn the_sites_of_a_line_share_its_steps() {
        let mut transfers = Transfers::default();
        // Site 2 runs in steps 0 and 1, and site 3 of the same line in steps 1 and 5.
        for (step, id, size) in [(0, 2, 100), (0, 2, 100), (1, 2, 10), (1, 3, 10), (5, 3, 30)] {
            let site = Site { location: 7, ..Site::by_itself(id, Purpose::Forward, Phase::Forward) };
            let at = (Device::Cuda(0), Position { step: Step(step), validation_batch: None });
            transfers.add(at, (site, || None), Some((CopyDirection::DeviceToHost, size)), Duration::ZERO);
        }
        let figures = |row: TransferRow| (row.line_steps, row.line_least_count, row.line_least_bytes);
        let running: Vec<_> = transfers.take_rows().map(figures).collect();
        assert_eq!(running, [(Some(3), Some(2), Some(Bytes(20))); 2]);
        transfers.end();
        let ended: Vec<_> = transfers.take_rows().map(figures).collect();
        assert_eq!(ended, [(Some(3), Some(1), Some(Bytes(20))); 2]);
    }
}
