//! Finds the runs under a folder, wherever they lie in it.
//!
//! A rank belongs to the run that its files name, not to the folder that it is in. So a renamed
//! run still opens, and one whose nodes wrote to different folders is put together.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use crate::names::{FileName, parse_rank_folder};
use crate::tables::SegmentRow;
use crate::{Error, Micros, Rank, RankReader, SegmentReader, StageKind};

/// Ranks above this are refused, which bounds what a corrupt world size can cost.
const MAX_WORLD_SIZE: i32 = 1 << 20;

/// One Trainer's recording.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub id: String,
    /// The folder that holds the first rank found.
    pub path: PathBuf,
    pub started: Option<Micros>,
    pub world_size: i32,
    /// In the order in which they first ran.
    pub stages: Vec<StageKind>,
    pub ranks: BTreeMap<Rank, Vec<PathBuf>>,
    /// The run inside whose stage this one ran.
    pub outer: Option<String>,
    pub name: Option<String>,
}

impl Run {
    pub fn segment(&self, rank: Rank, number: i32) -> Option<SegmentReader> {
        RankReader::open(self.ranks.get(&rank)?).segments.into_iter().find(|segment| segment.number == number)
    }

    pub fn missing_ranks(&self) -> Vec<Rank> {
        (0..self.world_size).map(Rank).filter(|rank| !self.ranks.contains_key(rank)).collect()
    }
}

/// The runs at or under `root`, newest first, and the folders and newer files that could not be read.
/// The ranks are read in the caller's pool of threads.
pub fn find_runs(root: &Path) -> Result<(Vec<Run>, Vec<Error>), Error> {
    // A path that was pasted, or read from a file, may bring a space or a carriage return along.
    let trimmed =
        root.to_str().map(|text| Path::new(text.trim())).filter(|path| !root.exists() && path.exists());
    let root = trimmed.unwrap_or(root);
    let run_of_a_file = root.canonicalize().ok().and_then(|file| run_of(&file));
    let root = run_of_a_file.as_deref().unwrap_or(root);
    fs::read_dir(root).map_err(Error::io(root))?;
    let mut runs = BTreeMap::<String, Run>::new();
    let mut warnings = Vec::new();
    let mut found = Vec::new();
    let mut visited = HashSet::new();
    let mut walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next() {
        let folder = match entry {
            Ok(entry) if entry.file_type().is_dir() => entry.into_path(),
            Ok(_) => continue,
            Err(error) => {
                // Loops and dangling links hide nothing, but a folder that we may not enter might.
                let path = error.path().unwrap_or(root).to_owned();
                let denied =
                    error.into_io_error().filter(|io| io.kind() == std::io::ErrorKind::PermissionDenied);
                warnings.extend(denied.map(Error::io(&path)));
                continue;
            }
        };
        let real = folder.canonicalize().unwrap_or_else(|_| folder.clone());
        if !visited.insert(real.clone()) {
            walk.skip_current_dir();
        } else if let Some(rank) = parse_rank_folder(&real).filter(|rank| rank.0 < MAX_WORLD_SIZE)
            && holds_our_files(&folder)
        {
            found.push(Found { rank, folder, real, segments: Vec::new() });
            walk.skip_current_dir();
        }
    }
    let newer = found.par_iter_mut().filter_map(|rank| {
        let problems;
        (rank.segments, problems) = RankReader::identities(&rank.folder);
        // Such a run has no date, so an older one would be taken for the newest without a word.
        problems.into_iter().find(|problem| matches!(problem, Error::Newer { .. }))
    });
    warnings.par_extend(newer);
    let mut named = HashMap::<_, BTreeSet<_>>::new();
    for Found { real, segments, .. } in &found {
        named.entry(real.parent()).or_default().extend(segments.first().map(|segment| &segment.run_id));
    }
    for rank in &found {
        add_rank(&mut runs, rank.run_id(&named[&rank.real.parent()]), rank);
    }
    let mut runs: Vec<_> = runs.into_values().collect();
    runs.sort_by(|a, b| (b.started, &b.id).cmp(&(a.started, &a.id)));
    Ok((runs, warnings))
}

/// The folder of the run, if this is one of its files.
fn run_of(file: &Path) -> Option<PathBuf> {
    let rank_folder = file.parent().filter(|_| FileName::parse(file).is_some())?;
    parse_rank_folder(rank_folder).and(rank_folder.parent()).map(Path::to_owned)
}

/// A rank's folder, as it was reached and without links.
struct Found {
    rank: Rank,
    folder: PathBuf,
    real: PathBuf,
    segments: Vec<SegmentRow>,
}

impl Found {
    /// A rank too damaged to name its run goes with the ranks beside it, or else by its folder.
    fn run_id(&self, beside: &BTreeSet<&String>) -> String {
        match (self.segments.first(), beside.first()) {
            (Some(segment), _) => segment.run_id.clone(),
            (None, Some(id)) if beside.len() == 1 => (*id).clone(),
            _ => self.real.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into(),
        }
    }
}

fn holds_our_files(folder: &Path) -> bool {
    let ours = |name: FileName| {
        name.table.is_none_or(|name| crate::tables::ALL.iter().any(|table| table.name == name))
    };
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(|file| FileName::parse(&file.path())).any(ours)
}

fn add_rank(runs: &mut BTreeMap<String, Run>, id: String, Found { rank, folder, real, segments }: &Found) {
    let shown = if parse_rank_folder(folder).is_some() { folder } else { real };
    let run = runs.entry(id.clone()).or_insert_with(|| Run {
        id,
        path: shown.parent().unwrap_or(shown).to_owned(),
        ..Run::default()
    });
    run.world_size = run.world_size.max(rank.0 + 1);
    for segment in segments {
        run.started = Some(run.started.map_or(segment.time_us, |started| started.min(segment.time_us)));
        run.world_size = run.world_size.max(segment.world_size.min(MAX_WORLD_SIZE));
        run.outer = run.outer.take().or_else(|| segment.outer_run_id.clone());
        run.name = run.name.take().or_else(|| segment.name.clone());
        if !run.stages.contains(&segment.stage) {
            run.stages.push(segment.stage);
        }
    }
    run.ranks.entry(*rank).or_default().push(folder.clone());
}
