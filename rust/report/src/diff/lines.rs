//! Matches the lines of two runs by what they say, since edits move them and checkouts differ.
//!
//! Each pass pairs some of the lines that are left, from the surest rule to the loosest. A row names
//! both of its lines, so a reader can see what was paired.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::Bytes;
use serde::Serialize;

use super::align::{self, Mark, Marks};
use super::{Side, SizeChange};
use crate::model::{Label, Place};

/// Work that Lightning does under a label, with the code that does it on a line of a plain loop.
const LABELS: [(Label, &[&str]); 5] = [
    (Label::Backward, &[".backward(", "manual_backward("]),
    (Label::OptimizerStep, &[".step("]),
    (Label::ZeroGrad, &[".zero_grad("]),
    (Label::Ddp, &["DistributedDataParallel(", "DDP("]),
    (Label::Dataloader, &["loader:", "loader):", "loader))"]),
];

#[derive(Serialize)]
pub struct LineChange {
    /// `None` where the run has no such line.
    pub a: Option<Located>,
    pub b: Option<Located>,
    #[serde(flatten)]
    pub change: SizeChange,
}

#[derive(Serialize)]
pub struct Located {
    #[serde(flatten)]
    pub place: Place,
    pub function: Option<String>,
    pub text: Option<String>,
}

struct DiffLine<'a> {
    place: &'a Place,
    function: Option<&'a str>,
    text: Option<&'a str>,
    code: Option<String>,
    mark: Option<Mark>,
    /// At the peak.
    bytes: Bytes,
}

/// Lines with equal keys can be paired. A line with none sits the pass out.
type PairingRule = fn(&DiffLine) -> Option<String>;

/// Each rule, and whether it may choose among several lines with one key.
const PASSES: [(PairingRule, bool); 9] = [
    (|line| line.place.label.as_deref().map(str::to_owned), true),
    // The line kept its place among the others.
    (
        |line| {
            Some(format!("{:?} {}", line.mark.filter(|mark| matches!(mark, Mark::Kept(_)))?, line.function?))
        },
        true,
    ),
    // It moved within its function, or the function moved, perhaps to another file.
    (|line| Some(format!("{} {}", line.function?, line.code.as_ref()?)), true),
    // Its function was renamed.
    (|line| Some(format!("{}\n{}", line.file_name()?, line.code.as_ref()?)), false),
    // It was edited, and still starts alike, or else is the only one in its stretch.
    (|line| Some(format!("{:?} {} {}", line.mark?, line.function?, line.start()?)), true),
    (|line| Some(format!("{:?} {}", line.mark?, line.function?)), false),
    // It moved from a plain loop into a module, or Lightning now does its work.
    (|line| Some(line.code.as_ref()?.replace("self.", "")), false),
    (|line| line.work().map(str::to_owned), true),
    // Its source was not recorded.
    (
        |line| {
            line.text.is_none().then_some(format!(
                "{}:{} {:?}",
                line.file_name()?,
                line.place.line?,
                line.function
            ))
        },
        true,
    ),
];

pub fn compare(a: Side, b: Side) -> Option<Vec<LineChange>> {
    let marks = align::align(&a.report.source, &b.report.source);
    let (mut a, mut b) = (lines(a, &marks[0])?, lines(b, &marks[1])?);
    let mut pairs = Vec::new();
    for (rule, may_choose) in PASSES {
        for (first, second) in pair(&a, &b, rule, may_choose) {
            pairs.push((a[first].take(), b[second].take()));
        }
    }
    pairs.extend(a.into_iter().map(|line| (line, None)).chain(b.into_iter().map(|line| (None, line))));
    let row = |(a, b): (Option<DiffLine>, Option<DiffLine>)| {
        let sizes = [&a, &b].map(|line| line.as_ref().map_or(Bytes::ZERO, |line| line.bytes));
        (sizes != [Bytes::ZERO; 2]).then(|| LineChange {
            a: a.as_ref().map(DiffLine::located),
            b: b.as_ref().map(DiffLine::located),
            change: SizeChange::new(sizes[0], sizes[1]),
        })
    };
    let mut rows: Vec<_> = pairs.into_iter().filter_map(row).collect();
    rows.sort_by_key(|row| row.change.order());
    Some(rows)
}

/// Also the lines that hold nothing at the peak: they are still the same lines in the other run.
fn lines<'a>(side: Side<'a>, marks: &Marks) -> Option<Vec<Option<DiffLine<'a>>>> {
    let mut places = BTreeMap::<&Place, (Option<&str>, Bytes)>::new();
    for row in side.peak.held.by_line.as_ref()? {
        places.entry(&row.place).or_default().1 += row.bytes;
    }
    for row in side.device.lines.iter().flatten() {
        places.entry(&row.place).or_default().0 = row.function.as_deref();
    }
    let lines = places.into_iter().map(|(place, (function, bytes))| {
        let at = place.file.as_deref().zip(place.line);
        let text = at.and_then(|(file, line)| Some(side.report.source.get(file)?.get(&line)?.trim()));
        let mark = at.and_then(|at| marks.get(&at).copied());
        Some(DiffLine { place, function, text, code: text.and_then(align::code), mark, bytes })
    });
    Some(lines.collect())
}

/// Indices into `a` and `b`, none of them twice.
fn pair(
    a: &[Option<DiffLine>],
    b: &[Option<DiffLine>],
    rule: PairingRule,
    may_choose: bool,
) -> Vec<(usize, usize)> {
    let mut groups = BTreeMap::<String, [Vec<(usize, &DiffLine)>; 2]>::new();
    for (side, lines) in [a, b].into_iter().enumerate() {
        for (index, line) in lines.iter().enumerate() {
            if let Some((key, line)) = line.as_ref().and_then(|line| Some((rule(line)?, line))) {
                groups.entry(key).or_default()[side].push((index, line));
            }
        }
    }
    let mut pairs = Vec::new();
    let mut taken = (vec![false; a.len()], vec![false; b.len()]);
    for [of_a, of_b] in groups.into_values().filter(|[a, b]| may_choose || (a.len(), b.len()) == (1, 1)) {
        let mut candidates: Vec<_> = of_a.iter().flat_map(|a| of_b.iter().map(move |b| (*a, *b))).collect();
        // The sort is stable, so lines that are alike in every way pair up in their order.
        candidates.sort_by_cached_key(|((_, a), (_, b))| Reverse(a.likeness(b)));
        for ((first, _), (second, _)) in candidates {
            if !taken.0[first] && !taken.1[second] {
                (taken.0[first], taken.1[second]) = (true, true);
                pairs.push((first, second));
            }
        }
    }
    pairs
}

impl DiffLine<'_> {
    fn file_name(&self) -> Option<&str> {
        self.place.file.as_ref()?.rsplit(['/', '\\']).next()
    }

    /// What it assigns to, or calls.
    fn start(&self) -> Option<&str> {
        self.code.as_ref()?.split(['=', '(']).next()
    }

    fn work(&self) -> Option<&str> {
        self.place.label.as_deref().or_else(|| {
            let code = self.code.as_ref()?;
            LABELS
                .iter()
                .find(|(_, calls)| calls.iter().any(|call| code.contains(call)))
                .map(|(label, _)| label.into())
        })
    }

    fn likeness(&self, other: &Self) -> (usize, Bytes) {
        match self.place.file.as_ref().zip(other.place.file.as_ref()) {
            Some((own, other)) => (align::shared_ending(own, other), Bytes::ZERO),
            // Of several lines that call `.step()`, a label stands for the one that holds the most.
            None => (0, self.bytes + other.bytes),
        }
    }

    fn located(&self) -> Located {
        Located {
            place: self.place.clone(),
            function: self.function.map(str::to_owned),
            text: self.text.map(str::to_owned),
        }
    }
}
