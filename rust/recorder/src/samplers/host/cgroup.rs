//! Finds the memory limit that the kernel would kill the job for.

use std::fs;
use std::path::{Path, PathBuf};

use memprof_format::Bytes;
use procfs::ProcessCGroup;

/// Version 1 spells "no limit" as nearly `i64::MAX`.
const UNLIMITED_FROM: Bytes = Bytes(1 << 62);

pub struct Cgroup {
    pub limit: Bytes,
    /// With the page cache.
    pub used: Option<Bytes>,
    /// Anonymous and shared memory, which the kernel cannot take back.
    pub held: Option<Bytes>,
}

/// What a version of cgroups calls its files, and the entries of `memory.stat` that count as held.
struct Names {
    folder: &'static str,
    limit: &'static str,
    used: &'static str,
    held: [&'static str; 2],
}

const VERSION_1: Names = Names {
    folder: "memory",
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    held: ["total_rss", "total_shmem"],
};
const VERSION_2: Names =
    Names { folder: "", limit: "memory.max", used: "memory.current", held: ["anon", "shmem"] };

/// Of the process's cgroups and their ancestors, the one with the lowest limit.
///
/// A scheduler sets it on the job, above the task's own group. A container mounts its own group at
/// `root`, so that the path does not exist there and the walk finds it at the top.
pub fn tightest(root: &Path, groups: &[ProcessCGroup]) -> Option<Cgroup> {
    let number = |file: PathBuf| fs::read_to_string(file).ok()?.trim().parse().ok().map(Bytes);
    let limits = groups.iter().flat_map(|group| {
        let has_memory = group.controllers.iter().any(|controller| controller == "memory");
        let names =
            if group.controllers.is_empty() { Some(&VERSION_2) } else { has_memory.then_some(&VERSION_1) };
        Path::new(group.pathname.trim_start_matches('/')).ancestors().filter_map(move |path| {
            let folder = root.join(names?.folder).join(path);
            Some((number(folder.join(names?.limit)).filter(|limit| *limit < UNLIMITED_FROM)?, folder, names?))
        })
    });
    let (limit, folder, names) = limits.min_by_key(|(limit, ..)| *limit)?;
    let statistics = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let [anonymous, shared] = names.held.map(|name| {
        let mut values = statistics.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        values.next()?.parse().ok().map(Bytes)
    });
    let held = anonymous.map(|anonymous| anonymous + shared.unwrap_or_default());
    Some(Cgroup { limit, used: number(folder.join(names.used)), held })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(files: &[(&str, &str)], controllers: &[&str], path: &str) -> Option<(i64, Option<i64>)> {
        find(files, controllers, path).map(|group| (group.limit.0, group.used.map(|used| used.0)))
    }

    fn find(files: &[(&str, &str)], controllers: &[&str], path: &str) -> Option<Cgroup> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let controllers = controllers.iter().map(ToString::to_string).collect();
        let group = ProcessCGroup { hierarchy: 0, controllers, pathname: path.into() };
        tightest(root.path(), &[group])
    }

    #[test]
    fn the_page_cache_is_not_held() {
        let new = [("memory.max", "4096"), ("memory.stat", "anon_thp 8\nanon 100\nfile 900\nshmem 20\n")];
        let old = [
            ("memory/memory.limit_in_bytes", "4096"),
            (
                "memory/memory.stat",
                "rss 1\ntotal_cache 900\ntotal_rss 100\ntotal_rss_huge 8\ntotal_shmem 20\n",
            ),
        ];
        assert_eq!(find(&new, &[], "/").unwrap().held, Some(Bytes(120)));
        assert_eq!(find(&old, &["memory"], "/").unwrap().held, Some(Bytes(120)));
    }

    #[test]
    fn a_jobs_limit_binds_its_unlimited_task() {
        let files =
            [("job/memory.max", "4096\n"), ("job/memory.current", "100\n"), ("job/task/memory.max", "max\n")];
        assert_eq!(limit(&files, &[], "/job/task"), Some((4096, Some(100))));
    }

    #[test]
    fn a_containers_limit_is_found_at_the_mount() {
        let files = [("memory/memory.limit_in_bytes", "8192\n"), ("memory/memory.usage_in_bytes", "7\n")];
        assert_eq!(limit(&files, &["memory"], "/docker/abc"), Some((8192, Some(7))));
    }

    #[test]
    fn no_limit_is_not_a_huge_limit() {
        assert_eq!(
            limit(&[("memory/memory.limit_in_bytes", "9223372036854771712\n")], &["memory"], "/"),
            None
        );
    }
}
