//! What NVML saw: GPUs by process, and one GPU's ledger.

use std::cmp::Reverse;

use memprof_format::Bytes;
use memprof_report::model::{GpuLedger, GpuReport};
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
        let busy = [gpu.gpu_utilization, gpu.memory_utilization].map(words::share);
        [
            [
                host.unwrap_or_default() + &number,
                words::or_unknown(gpu.used_bytes),
                words::or_unknown(gpu.total_bytes),
            ]
            .as_slice(),
            &busy,
            &[processes(gpu)],
        ]
        .concat()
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

fn processes(gpu: &GpuReport) -> String {
    let Some(processes) = &gpu.processes else { return "not listed by NVML".to_owned() };
    let named = processes.iter().take(MAX_PROCESSES).map(|process| {
        let name = process.rank.map_or_else(|| format!("pid {}", process.pid), |rank| format!("rank {rank}"));
        let name = if process.graphics { name + " (graphics)" } else { name };
        process.used_bytes.map_or_else(|| name.clone(), |bytes| format!("{name}: {bytes}"))
    });
    let more =
        processes.len().checked_sub(MAX_PROCESSES).filter(|more| *more > 0).map(|more| format!("+{more}"));
    let text = named.chain(more).collect::<Vec<_>>().join(", ");
    if text.is_empty() { "none".to_owned() } else { text }
}

pub fn ledger(page: &mut Page, ledger: &GpuLedger) {
    let unexplained =
        if ledger.process.is_some() { "unexplained" } else { "this process's context, and other processes" };
    let rows = [
        (" ", Some(ledger.allocated), "allocated: live tensors"),
        ("+", Some(ledger.cached_free), "cached: free, and kept by torch for the next step"),
        ("+", Some(ledger.fragmented), "fragmented: free, in segments that are partly in use"),
        ("=", Some(ledger.reserved), "reserved by torch"),
        ("+", ledger.context_without_nccl(), "CUDA context and libraries"),
        ("+", ledger.nccl, "NCCL's buffers"),
        ("=", ledger.process, "this process"),
        ("+", ledger.other_ranks, "other ranks"),
        ("+", ledger.other_processes, "other processes"),
        ("+", ledger.unexplained, unexplained),
        ("=", ledger.device_used, "used, as nvidia-smi shows it"),
    ];
    let rows = rows
        .into_iter()
        .filter_map(|(sign, bytes, what)| Some(vec![sign.to_owned(), bytes?.to_string(), what.to_owned()]));
    page.table("<><", rows);
    if ledger.device_used.is_none() {
        page.indented("nvidia-smi had no total for this GPU.");
    }
    if let Some(reason) = &ledger.reason {
        page.indented(&format!("The rest cannot be split by process: {reason}."));
    }
}

/// The ledger in a sentence. Between steps most of the peak is cache, so the peak is given instead.
pub fn ledger_in_short(ledger: &GpuLedger, peak: Option<Bytes>) -> String {
    let (tensors, what) = match peak.filter(|peak| *peak <= ledger.reserved) {
        Some(peak) => (peak, "for the peak's tensors"),
        None => (ledger.allocated, "in tensors between steps"),
    };
    let others = ledger.other_ranks.zip(ledger.other_processes).map(|(ranks, processes)| ranks + processes);
    let parts = [
        (Some(tensors), what),
        (Some(ledger.reserved - tensors), "more in torch's cache"),
        (ledger.context_without_nccl(), "for the CUDA context and libraries"),
        (ledger.nccl, "for NCCL"),
        (others, "in other processes"),
        (
            ledger.unexplained,
            if others.is_some() { "unexplained" } else { "for the context and any other processes" },
        ),
    ];
    let parts = parts.into_iter().filter_map(|(bytes, what)| {
        bytes.filter(|bytes| *bytes != Bytes::ZERO).map(|bytes| format!("{bytes} {what}"))
    });
    let whole = ledger.device_used.map_or("had no total".to_owned(), |used| format!("showed {used}"));
    format!("nvidia-smi {whole}: {}.", parts.collect::<Vec<_>>().join(", "))
}
