//! The post-mortem of a job that ended without a word near its node's limit on memory. It is a kind of `oom`.
//!
//! The kernel ends such a process with SIGKILL, so all there is to go by is the last samples.

use memprof_format::{Bytes, Device, Status};

use crate::advice::fixes;
use crate::model::{
    Finding, FindingCode, FindingKind, NodeUse, RankReport, Ratio, Report, Severity, StageReport,
};
use crate::words;

/// A node is at its limit with less than this share of it left.
const NO_ROOM: Ratio = Ratio::new(1, 20);
/// It also is if its latest pace would have used up the room within this many microseconds, which the last
/// sample and the last flush can be behind the end. That needs `MOSTLY_USED` of the limit to be in use.
const UNSEEN_US: f64 = 3e6;
const MOSTLY_USED: Ratio = Ratio::new(1, 2);
/// What torch raises in the rank when the kernel has chosen one of its workers.
const KILLED_WORKER: &str = "is killed by signal: Killed";

pub fn check_run(report: &Report) -> Vec<Finding> {
    report.ranks.iter().filter_map(|rank| find(report, rank)).collect()
}

fn find(report: &Report, rank: &RankReport) -> Option<Finding> {
    let stage = rank.stages.last()?;
    let lost_a_worker = stage.error.as_ref().is_some_and(|error| error.contains(KILLED_WORKER));
    if !lost_a_worker && (stage.status != Status::Unfinished || stage.error.is_some()) {
        return None;
    }
    let uses: Vec<_> = rank.host_memory.as_ref()?.last_uses.iter().copied().collect();
    let fullest = if lost_a_worker {
        (0..uses.len()).min_by_key(|at| uses[*at].room())?
    } else {
        uses.len().checked_sub(1)?
    };
    let last = uses[fullest];
    if last.room() > NO_ROOM.of(last.limit) && !is_about_to_fill(&uses[..=fullest]) {
        return None;
    }
    let node = report.nodes.iter().find(|node| node.host == rank.host)?;
    let ranks = (node.ranks.len() > 1)
        .then(|| format!(", which its {} share", words::count(node.ranks.len(), "rank")));
    let state = format!(
        "{} of the {} that the {} were in use{}",
        last.used,
        last.limit,
        if last.is_cgroup { "node's cgroup allows" } else { "machine has" },
        ranks.unwrap_or_default()
    );
    let message = if lost_a_worker {
        format!(
            "A DataLoader worker was killed{}, most likely for lack of host memory: {state}.",
            when(stage)
        )
    } else {
        format!(
            "The recording breaks off{} with the host's memory all but full: {state}. Unless the job is still running, \
             the kernel most likely killed it for that.",
            when(stage)
        )
    };
    Some(Finding {
        severity: Severity::Error,
        kind: Some(FindingKind::Host),
        ranks: vec![rank.rank],
        device: Some(Device::Cpu),
        bytes: Some(last.used),
        message,
        fix: format!(
            "{1} `merge --rank {0}` shows what each process held.",
            rank.rank,
            fixes::one_of([
                (true, "ask for more memory"),
                (
                    lost_a_worker || rank.host_memory.iter().any(|host| !host.workers.is_empty()),
                    "run fewer DataLoader workers"
                ),
                (node.ranks.len() > 1, "run fewer ranks on the node"),
            ])
        ),
        figures: [("used_bytes", last.used.0), ("limit_bytes", last.limit.0)].into(),
        subject: "host".to_owned(),
        ..Finding::new(FindingCode::Oom)
    })
}

fn is_about_to_fill(uses: &[NodeUse]) -> bool {
    let Some((first, last)) = uses.first().zip(uses.last()) else { return false };
    let elapsed = last.time.0.saturating_sub(first.time.0).max(1) as f64;
    // A large process is sampled less often.
    let unseen = UNSEEN_US.max(elapsed / (uses.len() - 1).max(1) as f64);
    let gained = (last.used - first.used).max(Bytes::ZERO).0 as f64;
    last.used >= MOSTLY_USED.of(last.limit) && gained / elapsed * unseen >= last.room().0 as f64
}

fn when(stage: &StageReport) -> String {
    stage.last_step.map(|step| format!(" in step {step}")).unwrap_or_default()
}
