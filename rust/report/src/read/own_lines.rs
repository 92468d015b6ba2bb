//! Adds blocks up by line, and ties each line of a library to the user's own line that led to it.
//!
//! A row is that of the line which its blocks are booked to. Its parts are those of their origins.

use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::BlockGroup;

use super::sites::CallSite;
use super::{SiteIndex, shown_place};
use crate::model::{Label, LineBytes, OwnCaller, Place, ShownLine, StackLine, sum_by_line};

/// The bytes of one row, and how many of them each of the user's lines led to.
#[derive(Default)]
struct Sum {
    bytes: Bytes,
    callers: BTreeMap<Place, (Bytes, StackLine)>,
}

impl Sum {
    fn add(&mut self, bytes: Bytes, place: &Place, site: &CallSite, sites: &SiteIndex) {
        self.bytes += bytes;
        if let Some(own) = place.is_in_a_library().then(|| sites.own_line(site)).flatten() {
            self.callers.entry(own.place()).or_insert((Bytes::ZERO, own)).0 += bytes;
        }
    }

    fn caller(self) -> Option<OwnCaller> {
        let largest = self.callers.into_values().max_by_key(|(bytes, _)| *bytes);
        largest.map(|(bytes, line)| OwnCaller { line, alone: bytes == self.bytes })
    }
}

pub fn by_line(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<LineBytes> {
    rows(blocks, sites, |_, place| place)
}

/// Work with no line keeps its label, and a library's line that none of the user's led to gets one.
pub fn by_own_line(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<LineBytes> {
    rows(blocks, sites, |site, place| match sites.own_line(site) {
        Some(own) => own.place(),
        None if place.is_in_a_library() => Place::labelled(Label::LibraryCode.into()),
        None => place,
    })
}

/// `row_of` takes a site with its place, and gives the place of its row.
fn rows(
    blocks: &[BlockGroup],
    sites: &SiteIndex,
    row_of: impl Fn(&CallSite, Place) -> Place,
) -> Vec<LineBytes> {
    let mut sums = BTreeMap::<Place, (Sum, BTreeMap<_, Sum>)>::new();
    for group in blocks {
        let (site, origin) = (sites.site(group.site), sites.origin(group.site));
        let booked = row_of(site, site.place.clone());
        let shown = row_of(origin.site, shown_place(origin.site, group.category));
        let (whole, parts) = sums.entry(booked.clone()).or_default();
        whole.add(group.bytes(), &booked, site, sites);
        parts.entry((shown.clone(), origin.work)).or_default().add(group.bytes(), &shown, origin.site, sites);
    }
    let mut rows = sum_by_line(sums.iter().map(|(place, (whole, _))| (place.clone(), whole.bytes)));
    for row in &mut rows {
        let (whole, parts) = sums.remove(&row.place).unwrap_or_default();
        row.caller = whole.caller();
        if parts.keys().any(|(place, work)| *place != row.place || work.is_some()) {
            let part = |((place, work), sum): (_, Sum)| ShownLine {
                place,
                work,
                bytes: sum.bytes,
                caller: sum.caller(),
            };
            row.parts = parts.into_iter().map(part).collect();
        }
    }
    rows
}
