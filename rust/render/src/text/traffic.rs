//! `traffic`: what keeps a device's memory busy, kept apart from what is copied to and from it.

use memprof_format::{Bytes, Device};
use memprof_report::model::{Activity, DeviceReport, Moved, Movement, RankReport, SourceText};
use memprof_report::words;

use super::page::Page;
use super::transfers;

const MAX_LINES: usize = 8;
const MAX_OTHERS: usize = 5;

pub fn traffic(rank: &RankReport, device: &DeviceReport, source: &SourceText) -> String {
    let mut page = Page::default();
    let movement = &device.movement;
    let mut verdict = in_short(device);
    if let Some(reason) = &movement.traffic_reason {
        verdict.insert(0, format!("There is no estimate of memory traffic: {reason}."));
    }
    for sentence in &verdict {
        page.paragraph(sentence);
    }
    if device.device != Device::Cpu {
        page.heading(
            "These are two separate costs. NVML's utilization.memory is the share of time in which the GPU's own \
             memory was being read or written. Kernels cause that, and it is the traffic below. Copies between \
             host and GPU barely move it: they cost time in which Python is blocked.",
        );
    }
    estimate(&mut page, rank, device, source);
    if device.device != Device::Cpu {
        transfers::tables(&mut page, movement, source);
    }
    if let Some(activity) = &movement.activity {
        over_time(&mut page, activity);
    }
    page.finish()
}

fn total(movement: &Movement) -> Bytes {
    movement.traffic.iter().flatten().map(|row| row.moved.total()).sum()
}

/// A sentence for the traffic and one for the copies, where there is something to say.
pub fn in_short(device: &DeviceReport) -> Vec<String> {
    let movement = &device.movement;
    let busiest = movement.traffic.as_ref().and_then(|rows| rows.first()).map(|row| {
        let (total, place) = (total(movement), words::place(&row.place));
        let share = words::percent(row.moved.total(), total);
        format!("Most memory traffic: {place}, {share} of an estimated {total} a step.")
    });
    busiest.into_iter().chain(transfers::in_short(movement)).collect()
}

fn estimate(page: &mut Page, rank: &RankReport, device: &DeviceReport, source: &SourceText) {
    let movement = &device.movement;
    let Some(step) = movement.traffic_step else { return };
    let total = total(movement);
    let table = |page: &mut Page, last: &str, limit: usize, rows: Vec<(Moved, String)>| {
        let header = ["share", "read", "written", last].map(str::to_owned).to_vec();
        let cells = |moved: Moved, name: String| {
            vec![
                words::percent(moved.total(), total),
                moved.read_bytes.to_string(),
                moved.written_bytes.to_string(),
                name,
            ]
        };
        let rest = rows.get(limit..).filter(|rest| !rest.is_empty()).map(|rest| {
            let sum = |part: fn(&Moved) -> Bytes| rest.iter().map(|(moved, _)| part(moved)).sum();
            let moved = Moved {
                read_bytes: sum(|moved| moved.read_bytes),
                written_bytes: sum(|moved| moved.written_bytes),
                ..Moved::default()
            };
            cells(moved, format!("{} more", rest.len()))
        });
        let shown = rows.into_iter().take(limit).map(|(moved, name)| cells(moved, name));
        page.table(">>><", [header].into_iter().chain(shown).chain(rest));
        page.gap();
    };
    page.heading(&format!(
        "Traffic on {} in step {step} of rank {}, with backward booked to its forward line. It is an estimate from \
         tensor sizes: kernels that reread their inputs move more, and tensors that stay in the cache less.",
        device.device, rank.rank,
    ));
    let lines = movement.traffic.iter().flatten();
    let lines = lines.map(|row| {
        (row.moved, format!("{}  {}", words::place(&row.place), words::source(&row.place, source)))
    });
    table(page, "line", MAX_LINES, lines.collect());
    let modules = movement.traffic_by_module.iter().flatten();
    let name = |module: &str| {
        Some(words::module(module))
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "(outside any submodule)".to_owned())
    };
    table(page, "module", MAX_OTHERS, modules.map(|row| (row.moved, name(&row.module))).collect());
    let operators = movement.traffic_by_operator.iter().flatten();
    let operators =
        operators.map(|row| (row.moved, format!("{} ({})", row.operator, words::count(row.calls, "call"))));
    table(page, "operator", MAX_OTHERS, operators.collect());
}

fn over_time(page: &mut Page, activity: &[Activity]) {
    page.heading("NVML over time, for the whole GPU");
    let header = ["steps", "busy", "memory busy", "PCIe in", "PCIe out"].map(str::to_owned).to_vec();
    let rate = |bytes: Option<Bytes>| words::or_unknown(bytes.map(|bytes| format!("{bytes}/s")));
    let rows = activity.iter().map(|range| {
        let (first, last) = (range.first_step, range.last_step);
        vec![
            if first == last { first.to_string() } else { format!("{first}-{last}") },
            words::share(range.gpu_utilization),
            words::share(range.memory_utilization),
            rate(range.pcie_in_bytes_per_s),
            rate(range.pcie_out_bytes_per_s),
        ]
    });
    page.table(">", [header].into_iter().chain(rows));
}
