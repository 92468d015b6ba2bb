//! What NVML saw: GPUs by process.

use std::cmp::Reverse;

use memprof_report::model::GpuReport;
use memprof_report::words;

use super::page::Page;

const MAX_GPUS: usize = 8;
const MAX_PROCESSES: usize = 3;
/// In columns: a UUID's first group of eight digits, and an ellipsis.
const UUID_WIDTH: usize = 11;
/// In columns. It leaves a GPU's row room for its processes.
const HOST_WIDTH: usize = 16;

pub fn by_process(page: &mut Page, gpus: &[GpuReport]) {
    let Some(first) = gpus.first() else { return };
    let one_model = first.name.as_ref().filter(|_| gpus.iter().all(|gpu| gpu.name == first.name));
    let model = one_model.map(|name| format!(" ({name})")).unwrap_or_default();
    let mut shown: Vec<_> = gpus.iter().collect();
    if gpus.len() > MAX_GPUS {
        shown.sort_by_key(|gpu| Reverse(gpu.used_bytes));
        shown.drain(4..gpus.len() - 1);
        let all = words::count(gpus.len(), "GPU");
        page.heading(&format!("GPUs by process: the four fullest and the emptiest of {all}{model}"));
    } else {
        page.heading(&format!("GPUs by process, each at its fullest{model}"));
    }
    let several_hosts = gpus.iter().any(|gpu| gpu.host != first.host);
    let rows = shown.iter().map(|gpu| {
        let number = gpu.index.map_or_else(
            || format!("MIG {}", words::shorten(&gpu.uuid, UUID_WIDTH)),
            |index| index.to_string(),
        );
        let host = gpu
            .host
            .as_ref()
            .filter(|_| several_hosts)
            .map(|host| words::shorten_start(host, HOST_WIDTH) + " ");
        vec![
            host.unwrap_or_default() + &number,
            words::or_unknown(gpu.used_bytes),
            words::or_unknown(gpu.total_bytes),
            words::share(gpu.gpu_utilization),
            words::share(gpu.memory_utilization),
            processes(gpu, MAX_PROCESSES),
        ]
    });
    let header = ["GPU", "used", "of", "busy", "memory busy", "processes"].map(str::to_owned).to_vec();
    page.table("<>>>><", [header].into_iter().chain(rows));
    let unnamed = |gpu: &GpuReport| {
        let computing = || gpu.processes.iter().flatten().filter(|process| !process.graphics);
        !gpu.ranks.is_empty()
            && computing().next().is_some()
            && computing().all(|process| process.rank.is_none())
    };
    if gpus.iter().any(unnamed) {
        page.indented(
            "NVML's process ids match no rank, as happens in a container: a pid here may be a rank.",
        );
    }
}

pub fn processes(gpu: &GpuReport, most: usize) -> String {
    let Some(processes) = &gpu.processes else { return "not listed by NVML".to_owned() };
    let named = processes.iter().take(most).map(|process| {
        let name = process.rank.map_or_else(|| format!("pid {}", process.pid), |rank| format!("rank {rank}"));
        let name = if process.graphics { name + " (graphics)" } else { name };
        process.used_bytes.map_or_else(|| name.clone(), |bytes| format!("{name}: {bytes}"))
    });
    let more = processes.len().checked_sub(most).filter(|more| *more > 0).map(|more| format!("+{more}"));
    let text = named.chain(more).collect::<Vec<_>>().join(", ");
    if text.is_empty() { "none".to_owned() } else { text }
}
