//! What holds a peak, or a gap: lines and categories.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::{Bytes, Category};
use memprof_report::model::{LineBytes, Ratio, ShownLine, SourceText};
use memprof_report::words;

use super::page::Page;

/// Categories under this share of the whole are shown together, as "the rest".
const NAMED_CATEGORY: Ratio = Ratio::new(1, 100);

/// The `limit` rows that matter most, and the sum and the name of the rest, so that the column still adds up.
pub fn largest(mut rows: Vec<ShownLine>, limit: usize) -> (Vec<ShownLine>, Option<(Bytes, String)>) {
    rows.sort_by_key(|row| Reverse(row.bytes.0.unsigned_abs()));
    let rest = rows.split_off(if rows.len() > limit + 1 { limit } else { rows.len() });
    let sum = rest.iter().map(|row| row.bytes).sum();
    (rows, (!rest.is_empty()).then(|| (sum, words::count(rest.len(), "more line"))))
}

pub fn lines(page: &mut Page, rows: &[LineBytes], source: &SourceText, limit: usize, signed: bool) {
    let size = |bytes: Bytes| if signed { format!("{bytes:+}") } else { bytes.to_string() };
    let (mut rows, rest) = largest(ShownLine::of(rows), limit);
    rows.sort_by_key(|row| Reverse(row.bytes));
    let shown = rows.iter().map(|row| {
        let text = words::source_for(row.work, &row.place, source);
        let text = row
            .caller
            .as_ref()
            .map_or_else(|| text.clone(), |own| format!("({}) {text}", words::caller(own)));
        vec![size(row.bytes), words::place(&row.place), text]
    });
    page.table("><", shown.chain(rest.map(|(bytes, name)| vec![size(bytes), name])));
}

pub fn largest_first(categories: &BTreeMap<Category, Bytes>) -> Vec<(Category, Bytes)> {
    let mut rows: Vec<_> = categories.iter().map(|(category, bytes)| (*category, *bytes)).collect();
    rows.sort_by_key(|(_, bytes)| Reverse(*bytes));
    rows
}

/// "By category: activations 3.2 GiB, ...", with the smallest taken together.
pub fn categories_in_a_line(page: &mut Page, categories: &BTreeMap<Category, Bytes>) {
    let total: Bytes = categories.values().copied().sum();
    let (shown, rest): (Vec<_>, Vec<_>) =
        largest_first(categories).into_iter().partition(|(_, bytes)| *bytes >= NAMED_CATEGORY.of(total));
    let mut parts: Vec<_> =
        shown.iter().map(|(category, bytes)| format!("{} {bytes}", words::category(*category))).collect();
    if !rest.is_empty() {
        parts.push(format!("the rest {}", rest.iter().map(|(_, bytes)| *bytes).sum::<Bytes>()));
    }
    if !parts.is_empty() {
        page.indented(&format!("By category: {}.", parts.join(", ")));
    }
}
