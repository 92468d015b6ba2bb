//! The stretches of a trace that were spent in one phase, or in one layer of the model.

use memprof_format::tables::TraceAction;
use memprof_report::read::Trace;
use memprof_report::words;

use super::Descriptions;

/// From the event with the index `first` to that with `last`.
pub struct Span {
    pub name: String,
    pub first: usize,
    pub last: usize,
}

/// Between them, they have every event.
pub fn phase_spans(trace: &Trace) -> Vec<Span> {
    let mut next = 0;
    let runs = trace.row.events.chunk_by(|a, b| a.phase == b.phase).map(|run| {
        next += run.len();
        Span { name: run[0].phase.to_string(), first: next - run.len(), last: next - 1 }
    });
    runs.collect()
}

/// Each runs from a layer's first allocation to its last one before another layer or phase allocates.
pub fn layer_spans(trace: &Trace, descriptions: &Descriptions) -> Vec<Span> {
    let (mut spans, events) = (Vec::<Span>::new(), &trace.row.events);
    for (index, event) in events.iter().enumerate().filter(|(_, event)| event.action == TraceAction::Allocate)
    {
        let layer =
            trace.block_of(event).map_or("", |(block, ..)| words::layer(&descriptions.of(block).module));
        match spans.last_mut() {
            _ if layer.is_empty() => {}
            Some(span) if span.name == layer && events[span.last].phase == event.phase => span.last = index,
            _ => spans.push(Span { name: layer.to_owned(), first: index, last: index }),
        }
    }
    spans
}
