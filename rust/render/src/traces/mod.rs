//! Shows one step's trace: which one to show, what to say of it, and its export to other viewers.

mod describe;
mod perfetto;
mod snapshot;
mod spans;

use std::cmp::Reverse;

pub use describe::{BlockDescription, Descriptions};
use memprof_format::tables::{TraceHead, TraceRole};
use memprof_format::{RankReader, SegmentReader, Status};
use memprof_report::model::{DeviceReport, RankReport};
use memprof_report::read::Trace;
use memprof_report::words;
pub use perfetto::perfetto;
pub use snapshot::snapshot;
pub use spans::{Span, layer_spans, phase_spans};

/// Each stage that has traces of `device`, with those. The first trace of the first stage is the one to show
/// unasked: the step that ran out of memory, or else the one with the peak. Stages are read on demand.
pub fn by_interest<'a>(
    reader: &'a RankReader,
    rank: &'a RankReport,
    device: &'a DeviceReport,
) -> impl Iterator<Item = (&'a SegmentReader, Vec<TraceHead>)> {
    let mut stages: Vec<_> = rank.stages.iter().collect();
    let peak = device.peak.as_ref();
    stages.sort_by_key(|stage| {
        (stage.status != Status::Oom, peak.is_none_or(|peak| peak.segment != stage.segment))
    });
    stages.into_iter().filter_map(move |stage| {
        let index = reader.segments.binary_search_by_key(&stage.segment, |segment| segment.number).ok()?;
        let mut heads = reader.segments[index].trace_heads();
        heads.retain(|head| head.device == device.device);
        heads.sort_by_key(|head| {
            let is_fatal = head.role == TraceRole::Oom && stage.status == Status::Oom;
            (!is_fatal, Reverse(head.peak_bytes), head.step, head.role != TraceRole::Worst, head.role)
        });
        (!heads.is_empty()).then_some((&reader.segments[index], heads))
    })
}

/// Why [`by_interest`] found nothing.
pub fn why_none(device: &DeviceReport) -> String {
    match &device.reason {
        Some(reason) => format!("a trace needs the allocator tap, and {reason}"),
        None if device.peak.as_ref().is_some_and(|peak| peak.at_least_bytes.0 == 0) => {
            "no tensor was on this device".to_owned()
        }
        None => {
            "it was recorded by a release without traces, or was killed before one was written, or their \
                 file is lost. Record the job again to get them"
                .to_owned()
        }
    }
}

/// "step 2 (steady)".
pub fn title(trace: &Trace) -> String {
    let step = trace.row.step;
    match (trace.row.role, trace.row.validation_batch) {
        (TraceRole::Oom, Some(batch)) => format!("validation batch {batch} (a request failed)"),
        (_, Some(batch)) => format!("validation batch {batch} (worst)"),
        (TraceRole::Oom, None) => format!("step {step} (a request failed)"),
        (TraceRole::Outside, None) => format!("outside the batch of step {step}"),
        (TraceRole::Worst, None) => format!("step {step} (worst after the first)"),
        (role, None) => format!("step {step} ({role})"),
    }
}

/// A sentence for each thing that the trace lacks.
pub fn caveats(trace: &Trace) -> Vec<String> {
    let row = &trace.row;
    let cut = (row.cut_events > 0).then(|| {
        format!(
            "The trace was cut after {}, and lacks the last {}. The whole step peaked at {}.",
            words::count(row.events.len(), "event"),
            words::count(row.cut_events, "event"),
            row.peak_bytes
        )
    });
    let counted = row.blocks.iter().filter(|block| block.address.is_none()).map(|block| block.count);
    let counted = Some(counted.fold(0, i64::saturating_add)).filter(|blocks| *blocks > 0).map(|blocks| {
        format!(
            "{} of earlier steps were too many to list, and are grouped by kind.",
            words::count(blocks, "block")
        )
    });
    cut.into_iter().chain(counted).collect()
}
