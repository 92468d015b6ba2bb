//! Reads the source of the functions that allocate, so that a report needs no source files.
//!
//! Only those functions are kept. The rest of a script, where its secrets would be, is not.

use std::collections::BTreeMap;
use std::fs;
use std::time::SystemTime;

use memprof_format::tables::{FileRow, Rows, SourceRow};
use memprof_tap::Function;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::authorship::{Authorship, CodeOverride};

/// Of a longer function, only the lines that allocate are kept.
const MAX_FUNCTION_LINES: i32 = 400;
const MAX_LINE_CHARACTERS: usize = 400;
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(PartialEq)]
pub struct Excerpt {
    file: String,
    lines: (i32, i32),
}

impl Excerpt {
    pub fn around(code: &Function, line: i32) -> Self {
        let whole = code.function != "<module>" && code.last_line - code.first_line < MAX_FUNCTION_LINES;
        let lines = if whole { (code.first_line, code.last_line) } else { (line, line) };
        Self { file: code.file.clone(), lines }
    }
}

/// Source that is in no file, as a notebook's is.
pub struct Cell {
    /// What its code has in the place of a file's name.
    pub file: String,
    pub name: Option<String>,
    pub text: String,
}

pub struct SourceReader {
    started: SystemTime,
    cells: FxHashMap<String, Cell>,
    authorship: Authorship,
    seen: FxHashMap<String, FxHashSet<i32>>,
}

impl SourceReader {
    pub fn new(cells: Vec<Cell>, overrides: Vec<CodeOverride>) -> Self {
        Self {
            started: SystemTime::now(),
            cells: cells.into_iter().map(|cell| (cell.file.clone(), cell)).collect(),
            authorship: Authorship::new(overrides),
            seen: FxHashMap::default(),
        }
    }

    /// Adds the files and the lines of `excerpts` that have not been read before.
    pub fn read(&mut self, excerpts: &[Excerpt], rows: &mut Rows) {
        let mut wanted = BTreeMap::<&str, Vec<i32>>::new();
        for Excerpt { file, lines: (first, last) } in excerpts {
            let seen = self.seen.entry(file.clone()).or_insert_with(|| {
                let row = self.authorship.describe(file);
                rows.files.push(FileRow {
                    name: self.cells.get(file).and_then(|cell| cell.name.clone()).or(row.name),
                    ..row
                });
                FxHashSet::default()
            });
            wanted.entry(file).or_default().extend((*first..=*last).filter(|line| seen.insert(*line)));
        }
        for (file, numbers) in wanted.into_iter().filter(|(_, numbers)| !numbers.is_empty()) {
            let Some(text) =
                self.cells.get(file).map(|cell| cell.text.clone()).or_else(|| self.unchanged_text(file))
            else {
                continue;
            };
            let lines: Vec<_> = text.lines().collect();
            rows.source.extend(numbers.into_iter().filter_map(|line| {
                let text = lines.get(usize::try_from(line - 1).ok()?)?.chars().take(MAX_LINE_CHARACTERS);
                Some(SourceRow { file: file.to_owned(), line, text: text.collect() })
            }));
        }
    }

    /// A file that was edited while the job ran no longer matches its line numbers.
    fn unchanged_text(&self, file: &str) -> Option<String> {
        let metadata = fs::metadata(file).ok()?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES || metadata.modified().ok()? > self.started
        {
            return None;
        }
        let text = String::from_utf8_lossy(&fs::read(file).ok()?).into_owned();
        // Python ends a line at a lone carriage return too.
        Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }
}
