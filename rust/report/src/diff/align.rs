//! Lays two runs' recorded source side by side, as a diff of the files would.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use similar::{Algorithm, DiffTag};

use crate::model::SourceText;

/// Lines of the two runs correspond if their marks are equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// One line of each, with the same code.
    Kept(usize),
    /// The lines of one stretch that was rewritten.
    Rewritten(usize),
}

/// By file and line.
pub type Marks<'a> = BTreeMap<(&'a str, i32), Mark>;

pub fn align<'a>(a: &'a SourceText, b: &'a SourceText) -> [Marks<'a>; 2] {
    let mut marks = [Marks::new(), Marks::new()];
    for files in same_files(a, b) {
        let [(old_numbers, old), (new_numbers, new)] = [&a[files[0]], &b[files[1]]].map(|lines| {
            let lines = lines.iter().filter_map(|(number, text)| Some((*number, code(text)?)));
            lines.unzip::<_, _, Vec<_>, Vec<_>>()
        });
        for operation in similar::capture_diff_slices(Algorithm::Patience, &old, &new) {
            let (tag, old, new) = operation.as_tag_tuple();
            let first = marks[0].len() + marks[1].len();
            for (side, numbers) in [&old_numbers[old], &new_numbers[new]].into_iter().enumerate() {
                for (offset, number) in numbers.iter().enumerate() {
                    let mark = if tag == DiffTag::Equal {
                        Mark::Kept(first + offset)
                    } else {
                        Mark::Rewritten(first)
                    };
                    marks[side].insert((files[side], *number), mark);
                }
            }
        }
    }
    marks
}

/// Files of one name, in checkouts that may lie anywhere. The paths that end the most alike go together.
fn same_files<'a>(a: &'a SourceText, b: &'a SourceText) -> Vec<[&'a str; 2]> {
    let all = a.keys().flat_map(|a| b.keys().map(move |b| [&**a, &**b]));
    let mut candidates: Vec<_> = all.filter(|[a, b]| shared_ending(a, b) > 0).collect();
    candidates.sort_by_key(|[a, b]| Reverse(shared_ending(a, b)));
    let mut pairs = Vec::<[&str; 2]>::new();
    for [a, b] in candidates {
        if pairs.iter().all(|pair| pair[0] != a && pair[1] != b) {
            pairs.push([a, b]);
        }
    }
    pairs
}

/// How many names two paths share, counted from the file's own.
pub fn shared_ending(a: &str, b: &str) -> usize {
    a.rsplit(['/', '\\']).zip(b.rsplit(['/', '\\'])).take_while(|(a, b)| a == b).count()
}

/// A line without its comment and its spaces, unless that leaves nothing.
pub fn code(text: &str) -> Option<String> {
    let outside_strings = |index: &usize| {
        ['"', '\''].iter().all(|quote| text[..*index].matches(*quote).count().is_multiple_of(2))
    };
    let end = text.match_indices('#').map(|(index, _)| index).find(outside_strings);
    Some(text[..end.unwrap_or(text.len())].replace(char::is_whitespace, "")).filter(|code| !code.is_empty())
}
