//! What `lightning_memprof.memlab` needs of the tap.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use memprof_recorder::line_meter::{self, Bounds, RunId, Stat};
use memprof_tap::Allocator;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

#[pyclass(frozen)]
struct Line(line_meter::Line);

#[pymethods]
impl Line {
    #[new]
    fn new() -> Self {
        Self(line_meter::Line::default())
    }

    #[getter]
    fn net(&self) -> i64 {
        self.0.net()
    }

    #[getter]
    fn runs(&self) -> u64 {
        self.0.runs()
    }

    fn worst(&self, stat: &str, measure: &str) -> PyResult<(i64, bool)> {
        let figures = self.0.worst(stat);
        let bounds = match measure {
            "current" => Bounds::exactly(figures.current),
            "peak" => figures.peak,
            "allocated" => figures.allocated,
            "freed" => figures.freed,
            _ => return Err(PyValueError::new_err(format!("unknown measure {measure:?}"))),
        };
        Ok((bounds.low, bounds.is_exact()))
    }
}

#[pyclass(frozen)]
struct Gauge(Mutex<line_meter::Gauge>);

impl Gauge {
    fn lock(&self) -> MutexGuard<'_, line_meter::Gauge> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Gauge {
    #[new]
    fn new(gpu: Option<u8>, tapped: bool) -> Self {
        Self(Mutex::new(line_meter::Gauge::new(
            tapped.then_some(gpu.map_or(Allocator::Cpu, Allocator::Cuda)),
        )))
    }

    fn adopt(&self, blocks: Vec<(usize, usize)>) {
        self.lock().adopt(&blocks);
    }

    fn needs_reading(&self) -> bool {
        self.lock().needs_reading(Instant::now())
    }

    fn read(&self, stats: &Bound<'_, PyDict>) -> PyResult<()> {
        let mut flat = Vec::new();
        flatten(stats, "", &mut flat)?;
        self.lock().read(&flat);
        Ok(())
    }

    fn reset_peaks(&self) {
        self.lock().reset_peaks();
    }

    fn begin(&self, line: &Line) -> u64 {
        self.lock().begin(&line.0).0
    }

    fn end(&self, run: u64) {
        self.lock().end(RunId(run));
    }

    fn abandon(&self, run: u64) {
        self.lock().abandon(RunId(run));
    }
}

/// Names what is in torch's nested statistics as `torch.cuda.memory_stats` does.
fn flatten(group: &Bound<'_, PyDict>, prefix: &str, flat: &mut Vec<(String, Stat)>) -> PyResult<()> {
    for (key, value) in group {
        let name = match key.cast::<PyString>() {
            Ok(key) => [prefix, key.to_str()?].concat(),
            Err(_) => prefix.to_owned() + &pool_name(&key),
        };
        if let Ok(inner) = value.cast::<PyDict>() {
            match stat(inner)? {
                Some(stat) => flat.push((name, stat)),
                None => flatten(inner, &(name + "."), flat)?,
            }
        } else if let Ok(count) = value.extract() {
            flat.push((name, Stat { current: count, peak: count, allocated: count, freed: 0 }));
        }
    }
    Ok(())
}

fn pool_name(id: &Bound<'_, PyAny>) -> String {
    let parts =
        id.cast::<PyTuple>().map(|parts| parts.iter().map(|part| part.to_string()).collect::<Vec<_>>());
    parts.map_or_else(|_| id.to_string(), |parts| parts.join("_"))
}

fn stat(fields: &Bound<'_, PyDict>) -> PyResult<Option<Stat>> {
    let py = fields.py();
    let Some(current) = fields.get_item(intern!(py, "current"))? else { return Ok(None) };
    let field = |name| fields.as_any().get_item(name)?.extract::<i64>();
    Ok(Some(Stat {
        current: current.extract()?,
        peak: field(intern!(py, "peak"))?,
        allocated: field(intern!(py, "allocated"))?,
        freed: field(intern!(py, "freed"))?,
    }))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Gauge>()?;
    module.add_class::<Line>()
}
