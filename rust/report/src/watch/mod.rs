//! What `watch` knows of a running job. It is brought up to date by [`Job::refresh`].

mod rank;
mod verdicts;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use memprof_format::{Rank, Run};
pub use rank::{Figure, LiveRank, RankFindings};
use verdicts::Verdicts;

use crate::model::Finding;
use crate::read::{ReportError, runs};

/// While ranks are missing or all have ended, the folder is searched this often, unless that takes more of the time than this.
const SEARCH_EVERY: Duration = Duration::from_secs(1);
const SEARCH_ONE_PART_IN: u32 = 20;

pub struct Job {
    folder: PathBuf,
    wanted: Option<String>,
    /// `None` until something is recorded.
    pub run: Option<Run>,
    pub ranks: BTreeMap<Rank, LiveRank>,
    verdicts: Verdicts,
    next_search: Instant,
}

impl Job {
    /// A folder with no recording yet is no error.
    pub fn open(folder: &Path, wanted: Option<&str>) -> Result<Self, ReportError> {
        let mut job = Self {
            folder: folder.to_owned(),
            wanted: wanted.map(str::to_owned),
            run: None,
            ranks: BTreeMap::new(),
            verdicts: Verdicts::start(),
            next_search: Instant::now(),
        };
        match job.search() {
            Ok(()) | Err(ReportError::NoRuns(_)) => Ok(job),
            Err(error) => Err(error),
        }
    }

    /// The `chosen` rank is diagnosed before the others.
    pub fn refresh(&mut self, chosen: Option<Rank>) {
        let is_whole = self.run.as_ref().is_some_and(|run| run.missing_ranks().is_empty());
        if (!is_whole || self.has_ended()) && Instant::now() >= self.next_search {
            // The folder may be gone for a moment, and what is known stays on show.
            let _ = self.search();
        }
        self.ranks.values_mut().for_each(LiveRank::refresh);
        self.verdicts.refresh(&mut self.ranks, chosen);
    }

    fn search(&mut self) -> Result<(), ReportError> {
        let started = Instant::now();
        let found = runs::under(&self.folder);
        self.next_search = Instant::now() + SEARCH_EVERY.max(started.elapsed() * SEARCH_ONE_PART_IN);
        let (found, _) = found?;
        let run = runs::choose(&found, self.wanted.as_deref(), &self.folder)?;
        if self.run.as_ref().is_some_and(|known| known.id != run.id) {
            self.ranks.clear();
            self.verdicts = Verdicts::start();
        }
        for (rank, folders) in &run.ranks {
            self.ranks.entry(*rank).or_insert_with(|| LiveRank::new(folders[0].clone()));
        }
        self.run = Some(run.clone());
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        !self.ranks.is_empty() && self.ranks.values().all(LiveRank::has_ended)
    }

    /// Whether every rank's findings are of all that it has written.
    pub fn is_diagnosed(&self) -> bool {
        !self.verdicts.is_busy() && self.ranks.values().all(|rank| rank.undiagnosed.is_none())
    }

    /// The warnings and errors, worst first. One that several ranks have is given once, with those ranks.
    pub fn findings(&self) -> Vec<(&Finding, Vec<Rank>)> {
        let mut found = Vec::<(&Finding, Vec<Rank>)>::new();
        for (rank, live) in &self.ranks {
            for finding in live.verdict.iter().flat_map(|verdict| &verdict.findings) {
                match found.iter_mut().find(|(known, _)| known.identity() == finding.identity()) {
                    Some((_, ranks)) => ranks.push(*rank),
                    None => found.push((finding, vec![*rank])),
                }
            }
        }
        found.sort_by_key(|(finding, _)| std::cmp::Reverse(finding.severity));
        found
    }
}
