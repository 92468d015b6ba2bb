//! Adds the sites' totals up by line, each on its own and with the lines that it calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::SiteTotalRow;
use rustc_hash::FxHashSet;

use super::SiteIndex;
use crate::model::{Flow, LineTotals, Place};

#[derive(Default)]
pub struct LineFold(BTreeMap<Place, LineTotals>);

impl LineFold {
    /// Takes a site's last row of a segment.
    pub fn add(&mut self, row: &SiteTotalRow, sites: &SiteIndex) {
        let site = sites.site(row.site);
        let own = self.line(&site.place);
        add(&mut own.own, row);
        own.held_peak_bytes = own.held_peak_bytes.max(row.line_held_peak_bytes);
        add(&mut own.inclusive, row);
        // A line that recurs in the stack counts once.
        let mut counted = FxHashSet::from_iter([&site.place]);
        for frame in sites.lines(site) {
            let line = self.line(&frame.place);
            line.function.get_or_insert_with(|| frame.function.to_string());
            if counted.insert(&frame.place) {
                add(&mut line.inclusive, row);
            }
        }
        let origin = sites.origin(row.site);
        if let Some(work) = origin.work.filter(|_| origin.site.place.file.is_some()) {
            let line = self.line(&origin.site.place);
            line.function =
                line.function.take().or_else(|| Some(sites.lines(origin.site).next()?.function.to_string()));
            add(line.indirect.entry(work).or_default(), row);
        }
    }

    /// Those that hold the most come first.
    pub fn finish(self) -> Vec<LineTotals> {
        let mut lines: Vec<_> = self.0.into_values().collect();
        lines.sort_by_key(|line| Reverse((line.held_peak_bytes, line.own.freed_bytes)));
        lines
    }

    fn line(&mut self, place: &Place) -> &mut LineTotals {
        self.0.entry(place.clone()).or_insert_with(|| LineTotals {
            place: place.clone(),
            function: None,
            own: Flow::default(),
            held_peak_bytes: Bytes::ZERO,
            inclusive: Flow::default(),
            indirect: BTreeMap::new(),
        })
    }
}

fn add(flow: &mut Flow, row: &SiteTotalRow) {
    flow.allocated_bytes += row.allocated_bytes;
    flow.freed_bytes += row.freed_bytes;
    flow.net_bytes = flow.allocated_bytes - flow.freed_bytes;
    flow.peak_bytes = flow.peak_bytes.max(row.peak_bytes);
}
