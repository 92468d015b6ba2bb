//! Finds the memory limit that the kernel would kill the job for.

use std::fs;
use std::path::Path;

use memprof_format::Bytes;
use procfs::ProcessCGroup;

/// Version 1 spells "no limit" as nearly `i64::MAX`.
const UNLIMITED_FROM: Bytes = Bytes(1 << 62);

/// The lowest limit of the process's cgroups and their ancestors, with that group's usage.
///
/// A scheduler sets it on the job, above the task's own group. A container mounts its own group at
/// `root`, so that the path does not exist there and the walk finds it at the top.
pub fn tightest(root: &Path, groups: &[ProcessCGroup]) -> Option<(Bytes, Option<Bytes>)> {
    let limits = groups.iter().flat_map(|group| {
        let files = if group.controllers.is_empty() {
            Some((root.to_owned(), "memory.max", "memory.current"))
        } else {
            let has_memory = group.controllers.iter().any(|controller| controller == "memory");
            has_memory.then(|| (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"))
        };
        Path::new(group.pathname.trim_start_matches('/')).ancestors().filter_map(move |path| {
            let (mount, limit, used) = files.as_ref()?;
            let read =
                |name| fs::read_to_string(mount.join(path).join(name)).ok()?.trim().parse().ok().map(Bytes);
            Some((read(limit).filter(|limit| *limit < UNLIMITED_FROM)?, read(used)))
        })
    });
    limits.min_by_key(|(limit, _)| *limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(files: &[(&str, &str)], controllers: &[&str], path: &str) -> Option<(i64, Option<i64>)> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let controllers = controllers.iter().map(ToString::to_string).collect();
        let group = ProcessCGroup { hierarchy: 0, controllers, pathname: path.into() };
        tightest(root.path(), &[group]).map(|(limit, used)| (limit.0, used.map(|used| used.0)))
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
