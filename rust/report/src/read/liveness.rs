//! Tells a rank that is still running from one that was killed. Neither has written an end.

use std::fs;
use std::sync::LazyLock;

use memprof_format::tables::{ProgressRow, SegmentRow};
use memprof_format::{Micros, Status};

/// A rank writes every second, even while its job hangs.
const RUNNING_WITHIN_S: i64 = 5;
/// A network file system can be half a minute behind, and two machines' clocks differ.
const DEAD_AFTER_S: i64 = 90;

static THIS_HOST: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned());

pub fn seconds_since(time: Micros) -> i64 {
    jiff::Timestamp::now().as_microsecond().saturating_sub(time.0).max(0) / 1_000_000
}

/// `None` if the stage has ended, or if that cannot be told.
pub fn is_running(identity: &SegmentRow, progress: Option<&ProgressRow>) -> Option<bool> {
    if progress.is_some_and(|row| row.status != Status::Unfinished || row.error.is_some()) {
        return None;
    }
    let age = seconds_since(progress.map_or(identity.time_us, |row| row.time_us));
    let is_alive = (identity.host == *THIS_HOST && !THIS_HOST.is_empty()).then(|| is_alive(identity.pid));
    match (is_alive, age) {
        (Some(false), _) | (None, DEAD_AFTER_S..) => Some(false),
        (_, ..=RUNNING_WITHIN_S) => Some(true),
        _ => None,
    }
}

/// A process that has ended keeps its entry until its parent has asked how, and has no memory by then.
fn is_alive(pid: i64) -> bool {
    fs::read_to_string(format!("/proc/{pid}/statm")).is_ok_and(|sizes| !sizes.starts_with("0 "))
}
