//! The recorder's half of the search for leaks, as a Python class.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use memprof_format::tables::EarlierModelsRow;
use memprof_format::{Bytes, Phase, SiteId};
use memprof_recorder::{Engine, FoundStorage, Holder, LeakSearch};
use pyo3::prelude::*;

use crate::recorder::{Recorder, parse};

/// For `gc.callbacks`. Python code there could swallow a signal handler's exception.
#[pyfunction]
pub fn note_collection(phase: &str, _info: &Bound<'_, PyAny>) {
    memprof_tap::set_collecting(phase == "start");
}

/// `Trail` in `lightning_memprof/_tensors/holders/trail.py`.
#[derive(FromPyObject)]
struct Trail {
    kind: String,
    root_kind: String,
    root: String,
    path: String,
    closure_variable: Option<String>,
    feature: Option<String>,
    argument: Option<String>,
}

/// `Pile` in `lightning_memprof/_tensors/holders/earlier_models.py`.
#[derive(FromPyObject)]
struct Pile {
    device: String,
    garbage: bool,
    models: i64,
    size: i64,
    class_name: String,
    seen_at_model: i64,
    /// Files, lines and functions, outermost first.
    stack: Vec<(String, i32, String)>,
}

fn holder((trail, graph_site): (Trail, Option<SiteId>)) -> PyResult<Holder> {
    let Trail { kind, root_kind, root, path, closure_variable, feature, argument } = trail;
    let (kind, root_kind, feature) =
        (parse(&kind)?, parse(&root_kind)?, feature.as_deref().map(parse).transpose()?);
    Ok(Holder { kind, root_kind, root, path, closure_variable, feature, argument, graph_site })
}

#[pyclass(frozen)]
pub struct Growth(Py<Recorder>);

impl Growth {
    fn with<R>(&self, action: impl FnOnce(&mut LeakSearch<'_>) -> R) -> PyResult<R> {
        self.0.get().with(|engine| action(&mut engine.leak_search()))
    }
}

#[pymethods]
impl Growth {
    #[new]
    fn new(recorder: Py<Recorder>) -> Self {
        Self(recorder)
    }

    /// A steady job gets the answer at its next call.
    fn look(&self, batch_bytes: Option<i64>) -> PyResult<bool> {
        let look = move |engine: &mut Engine| {
            let at = engine.timeline().position();
            let mut search = engine.leak_search();
            if let Some(size) = batch_bytes {
                search.end_batch(at, Bytes(size));
            }
            if search.look() {
                engine.mark_dirty();
            }
        };
        let recorder = self.0.get();
        recorder.later(look)?;
        if batch_bytes.is_some() && recorder.is_steady()? {
            return Ok(false);
        }
        self.wants_walk()
    }

    fn wants_walk(&self) -> PyResult<bool> {
        self.0.get().with(|engine| engine.leak_search().take_wish_for_a_walk())
    }

    fn end_epoch(&self, validation: bool) -> PyResult<()> {
        self.with(|search| search.end_epoch(validation))
    }

    #[allow(clippy::redundant_closure_for_method_calls, reason = "the method is for one lifetime only")]
    fn end_turn(&self) -> PyResult<()> {
        self.with(|search| search.end_turn())
    }

    #[allow(clippy::redundant_closure_for_method_calls, reason = "the method is for one lifetime only")]
    fn end_loop(&self) -> PyResult<()> {
        self.with(|search| search.end_loop())
    }

    fn add_earlier_models(&self, pile: Pile) -> PyResult<()> {
        let Pile { device, garbage, models, size, class_name: class, seen_at_model, stack } = pile;
        let (device, bytes) = (parse(&device)?, Bytes(size));
        self.0.get().with(|engine| {
            let site = engine.sites().described(&stack, Phase::Setup);
            let row = EarlierModelsRow { device, garbage, models, bytes, class, seen_at_model, site };
            engine.add_samples(|rows| rows.earlier_models.push(row));
        })
    }

    fn failures(&self) -> PyResult<u64> {
        self.with(|search| search.failures())
    }

    fn suspect_bytes(&self) -> PyResult<i64> {
        self.with(|search| search.suspect_bytes().0)
    }

    fn unheld(&self, held: Vec<usize>, candidates: Vec<usize>) -> PyResult<(Vec<usize>, i64)> {
        self.with(|search| search.unheld(&held, &candidates)).map(|(indices, bytes)| (indices, bytes.0))
    }

    fn claim_search(&self, held: Vec<usize>) -> PyResult<bool> {
        self.with(|search| search.claim_search(&held))
    }

    fn add_walk(
        &self,
        trails: Vec<(Trail, Option<u64>)>,
        found: Vec<(usize, Option<i64>, usize)>,
        graph: Option<usize>,
        objects: Vec<(usize, i64)>,
    ) -> PyResult<()> {
        let trails: Vec<_> = self.0.get().with(|engine| {
            let with_site =
                |(trail, node): (_, Option<u64>)| (trail, node.and_then(|node| engine.sites().of_node(node)));
            trails.into_iter().map(with_site).collect()
        })?;
        let holders = trails.into_iter().map(holder).collect::<PyResult<Vec<_>>>()?;
        let storage = |(address, size, holder): (_, Option<i64>, _)| FoundStorage {
            address,
            cpu_bytes: size.map(Bytes),
            holder,
        };
        let found: Vec<_> = found.into_iter().map(storage).collect();
        self.with(|search| {
            for (holder, count) in objects {
                search.add_objects(&holders[holder], count);
            }
            search.add_walk(&holders, &found, graph);
        })
    }
}
