//! Adds blocks up by line, and ties each line of a library to the user's own line that led to it.

use std::collections::BTreeMap;

use memprof_format::Bytes;
use memprof_format::tables::BlockGroup;

use super::SiteIndex;
use crate::model::{Label, LineBytes, OwnCaller, Place, StackLine, sum_by_line};

pub fn by_line(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<LineBytes> {
    let mut callers = BTreeMap::<&Place, BTreeMap<Place, (Bytes, StackLine)>>::new();
    for group in blocks {
        let place = &sites.site(group.site).place;
        if let Some(own) = place.is_in_a_library().then(|| sites.own_line(group.site)).flatten() {
            callers.entry(place).or_default().entry(own.place()).or_insert((Bytes::ZERO, own)).0 +=
                group.bytes();
        }
    }
    let mut rows =
        sum_by_line(blocks.iter().map(|group| (sites.site(group.site).place.clone(), group.bytes())));
    for row in &mut rows {
        let largest =
            callers.remove(&row.place).and_then(|own| own.into_values().max_by_key(|(bytes, _)| *bytes));
        row.caller = largest.map(|(bytes, line)| OwnCaller { line, alone: bytes == row.bytes });
    }
    rows
}

/// Work with no line keeps its label, and a library's line that none of the user's led to gets one.
pub fn by_own_line(blocks: &[BlockGroup], sites: &SiteIndex) -> Vec<LineBytes> {
    sum_by_line(blocks.iter().map(|group| {
        let place = &sites.site(group.site).place;
        let own = match sites.own_line(group.site) {
            Some(own) => own.place(),
            None if place.is_in_a_library() => {
                Place { file: None, line: None, label: Some(<&str>::from(Label::LibraryCode).into()) }
            }
            None => place.clone(),
        };
        (own, group.bytes())
    }))
}
