//! Matches modules by their paths. A model that one run wraps, as `net` of a `LightningModule` or
//! `module` of DDP, has a prefix there, which is found and taken off.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use serde::Serialize;

use super::sides::{SizeChange, changes};
use crate::model::ModuleBytes;

/// How many wrappers deep a model may be.
const MAX_PREFIX_DEPTH: usize = 3;

#[derive(Serialize)]
pub struct ModuleChange {
    pub module: String,
    #[serde(flatten)]
    pub change: SizeChange,
}

/// Also returns the prefix that was taken off each run's paths.
pub fn compare(a: &[ModuleBytes], b: &[ModuleBytes]) -> (Vec<ModuleChange>, [Option<String>; 2]) {
    let prefixes = match (best_prefix(a, b), best_prefix(b, a)) {
        (Some((of_a, prefix)), of_b) if of_b.is_none_or(|(of_b, _)| of_a >= of_b) => [Some(prefix), None],
        (_, of_b) => [None, of_b.map(|(_, prefix)| prefix)],
    };
    let [a, b] = [(a, prefixes[0]), (b, prefixes[1])]
        .map(|(rows, prefix)| rows.iter().map(move |row| (stripped(&row.module, prefix), row.bytes)));
    let rows = changes(a, b).map(|(module, change)| ModuleChange { module: module.to_owned(), change });
    (rows.collect(), prefixes.map(|prefix| prefix.map(str::to_owned)))
}

fn stripped<'a>(path: &'a str, prefix: Option<&str>) -> &'a str {
    match prefix.and_then(|prefix| path.strip_prefix(prefix)) {
        Some("") => "",
        rest => rest.and_then(|rest| rest.strip_prefix('.')).unwrap_or(path),
    }
}

/// The prefix without which the most of `own` are in `other`, and how many, if that beats having none.
fn best_prefix<'a>(own: &'a [ModuleBytes], other: &[ModuleBytes]) -> Option<(usize, &'a str)> {
    let other: FxHashSet<_> = other.iter().map(|row| row.module.as_str()).collect();
    let matches = |prefix| {
        let paths = own.iter().map(|row| stripped(&row.module, prefix)).filter(|path| !path.is_empty());
        let mut seen = FxHashSet::default();
        // Two modules must not become one.
        paths.map(|path| seen.insert(path).then(|| usize::from(other.contains(path)))).sum::<Option<usize>>()
    };
    let as_they_are = matches(None)?;
    let parents = own.iter().filter_map(|row| row.module.rsplit_once('.')).map(|(parent, _)| parent);
    let wrappers: FxHashSet<_> = parents
        .filter(|path| !other.contains(path) && path.split('.').count() <= MAX_PREFIX_DEPTH)
        // A numbered module is one of several layers, and no wrapper.
        .filter(|path| path.split('.').all(|name| name.parse::<u32>().is_err()))
        .collect();
    let scored = wrappers.into_iter().filter_map(|prefix| Some((matches(Some(prefix))?, prefix)));
    scored.filter(|(count, _)| *count > as_they_are).min_by_key(|&(count, prefix)| (Reverse(count), prefix))
}

#[cfg(test)]
mod tests {
    use memprof_format::Bytes;

    use super::*;

    fn prefixes(a: &str, b: &str) -> [Option<String>; 2] {
        let row =
            |module: &str| ModuleBytes { module: module.into(), bytes: Bytes(1), inclusive_bytes: Bytes(1) };
        let [a, b] = [a, b].map(|paths| paths.split(' ').map(row).collect::<Vec<_>>());
        compare(&a, &b).1
    }

    #[test]
    fn a_wrapper_is_found_on_either_side() {
        assert_eq!(prefixes("fc head", "net net.fc net.head network"), [None, Some("net".into())]);
        assert_eq!(prefixes("a a.b a.b.0 a.b.1 loss", "0 1"), [Some("a.b".into()), None]);
    }

    #[test]
    fn a_new_module_is_not_taken_for_a_wrapper() {
        assert_eq!(prefixes("fc head", "fc head ema ema.fc ema.head"), [None, None]);
        assert_eq!(prefixes("fc", "other other.layer"), [None, None]);
    }
}
