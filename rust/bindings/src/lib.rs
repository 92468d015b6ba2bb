//! `lightning_memprof._native`: converts arguments and delegates. `_native.pyi` describes it.
//!
//! Arguments are converted before the recorder's lock is taken, since converting can run Python,
//! which can free a tensor, whose hook takes that lock.

mod leak_search;
mod memlab;
mod objects;
mod owners;
mod recorder;
mod report;

use std::cell::RefCell;
use std::path::PathBuf;

use memprof_tap::{Event, Interpreter, Stacks};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

type AddressAndSize = (usize, Option<usize>);

fn runtime_error(error: impl std::fmt::Display) -> PyErr {
    PyRuntimeError::new_err(format!("{error}"))
}

#[pyfunction]
fn install_tap() -> [Option<String>; 3] {
    let hooks = memprof_tap::install();
    [&hooks.cpu, &hooks.cuda, &hooks.transfers].map(|hook| hook.as_ref().err().map(ToString::to_string))
}

#[pyfunction]
fn hide_dispatch_mode(hide: bool) -> Option<String> {
    memprof_tap::hide_dispatch_mode(hide).err().map(|error| error.to_string())
}

#[pyfunction]
fn observe(action: &Bound<'_, PyAny>) -> PyResult<(usize, Vec<AddressAndSize>)> {
    let (result, events) = memprof_tap::observe(|| action.call0()?.extract());
    let events = events.into_iter().filter_map(|event| match event {
        Event::Allocate { address, size, .. } => Some((address, Some(size))),
        Event::Free { address, .. } => Some((address, None)),
        Event::OutOfMemory { .. } | Event::Transfer { .. } => None,
    });
    Ok((result?, events.collect()))
}

#[pyfunction]
fn read_stack() -> PyResult<Vec<(String, String, i32)>> {
    // Kept between calls, so that checks go through the shortcuts that a recording takes.
    thread_local! {
        static STACKS: RefCell<Option<Stacks>> = const { RefCell::new(None) };
    }
    let interpreter = Interpreter::find().map_err(runtime_error)?;
    STACKS.with_borrow_mut(|stacks| {
        let stacks = stacks.get_or_insert_with(|| Stacks::new(Some(interpreter)));
        let innermost = stacks.capture(None, |_, _: &_| None).map(|id| stacks.node(id));
        let nodes = std::iter::successors(innermost, |node| node.parent.map(|id| stacks.node(id)));
        let frames = nodes.map(|node| (stacks.code(node.code), node.line));
        Ok(frames.map(|(code, line)| (code.file.clone(), code.function.clone(), line)).collect())
    })
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]
fn summary(
    py: Python<'_>,
    run_folder: PathBuf,
    rank: i32,
    segment: i32,
    detailed: bool,
) -> (String, Option<i64>, Vec<String>) {
    let summary =
        py.detach(|| memprof_report::summary(&run_folder, memprof_format::Rank(rank), segment, detailed));
    (summary.text, summary.peak.map(|bytes| bytes.0), summary.problems)
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]
fn alarm(py: Python<'_>, run_folder: PathBuf, rank: i32, segment: i32) -> Option<String> {
    py.detach(|| memprof_report::alarm(&run_folder, memprof_format::Rank(rank), segment))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::leak_search::{Growth, note_collection};
    #[pymodule_export]
    use super::objects::{instances_of, referrers};
    #[pymodule_export]
    use super::owners::{Owner, OwnerList};
    #[pymodule_export]
    use super::recorder::Recorder;
    #[pymodule_export]
    use super::{alarm, hide_dispatch_mode, install_tap, observe, read_stack, summary};
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::report::register(module)?;
        super::memlab::register(module)
    }
}
