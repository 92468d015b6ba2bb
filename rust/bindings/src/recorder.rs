//! The recorder as a Python class.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use memprof_format::tables::{DeviceRow, SegmentRow, TrafficRow};
use memprof_format::{Bytes, Micros, Rank, SiteId, Source, Step};
use memprof_recorder::{AllocatorStats, Config, Engine, Gpus, HostFacts, Marker, Position, Rules};
use memprof_tap::Interpreter;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime_error;

pub fn parse<T: FromStr>(name: &str) -> PyResult<T> {
    name.parse().map_err(|_| PyValueError::new_err(format!("unknown name {name:?}")))
}

#[pyclass(frozen)]
pub struct Owner(Arc<memprof_recorder::Owner>);

#[pymethods]
impl Owner {
    #[new]
    fn new(
        category: &str,
        name: String,
        module: Option<String>,
        shape: Option<Vec<i64>>,
        dtype: Option<String>,
    ) -> PyResult<Self> {
        Ok(Self(Arc::new(memprof_recorder::Owner { category: parse(category)?, name, module, shape, dtype })))
    }
}

#[pyclass(frozen)]
pub struct Owners(Vec<Option<Arc<memprof_recorder::Owner>>>);

#[pymethods]
impl Owners {
    #[new]
    fn new(owners: Vec<Option<Bound<'_, Owner>>>) -> Self {
        Self(owners.iter().map(|owner| Some(Arc::clone(&owner.as_ref()?.get().0))).collect())
    }
}

/// `lightning_memprof._recording.Identity`.
#[derive(FromPyObject)]
struct Identity {
    run_folder: PathBuf,
    run_id: String,
    global_rank: i32,
    local_rank: i32,
    world_size: i32,
    stage: String,
    host: String,
    training_device: String,
    strategy: String,
    versions: String,
}

/// `lightning_memprof._selfcheck.Obstacles`.
#[derive(FromPyObject)]
struct Obstacles {
    cuda: Option<String>,
    transfers: Option<String>,
    stacks: Option<String>,
}

/// A device, a site, whether in backward and an operator; then calls, bytes read and bytes written.
type Traffic = ((String, i32, bool, String), [i64; 3]);

#[pyclass(frozen)]
pub struct Recorder(memprof_recorder::Recorder);

impl Recorder {
    pub fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> PyResult<R> {
        self.0.with(action).map_err(runtime_error)
    }
}

#[pymethods]
impl Recorder {
    #[new]
    #[pyo3(signature = (identity, paths, markers, obstacles, nvml_library, cells = Vec::new()))]
    fn new(
        identity: Identity,
        paths: Vec<(String, bool)>,
        markers: Vec<(String, Option<String>, String, String)>,
        obstacles: Obstacles,
        nvml_library: Option<PathBuf>,
        cells: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let markers = markers
            .into_iter()
            .map(|(path, function, label, kind)| Ok(Marker { path, function, label, kind: parse(&kind)? }));
        let config = Config {
            interpreter: obstacles.stacks.is_none().then(Interpreter::find).and_then(Result::ok),
            rules: Rules { paths, markers: markers.collect::<PyResult<_>>()? },
            tap_cuda: obstacles.cuda.is_none(),
            tap_transfers: obstacles.transfers.is_none(),
            gpus: Gpus { whole_node: identity.local_rank == 0, library: nvml_library },
            cells,
            run_folder: identity.run_folder,
            segment: SegmentRow {
                run_id: identity.run_id,
                global_rank: Rank(identity.global_rank),
                local_rank: identity.local_rank,
                world_size: identity.world_size,
                stage: parse(&identity.stage)?,
                host: identity.host,
                pid: std::process::id().into(),
                time_us: Micros::now(),
                training_device: identity.training_device,
                strategy: identity.strategy,
                versions: identity.versions,
                framework: None,
            },
        };
        memprof_recorder::Recorder::start(config).map(Self).map_err(runtime_error)
    }

    #[getter]
    fn segment(&self) -> i32 {
        self.0.segment()
    }

    fn enter(&self, phase: &str) -> PyResult<()> {
        let phase = parse(phase)?;
        self.with(|engine| engine.enter(phase))
    }

    fn next_step(&self, step: i64, validation_batch: Option<i64>, phase: &str) -> PyResult<()> {
        let phase = parse(phase)?;
        self.with(|engine| engine.next_step(Position { step: Step(step), validation_batch }, phase))
    }

    fn await_forward(&self, awaits: bool) -> PyResult<bool> {
        self.with(|engine| engine.await_forward(awaits))
    }

    /// An earlier recording that has failed has nothing to hand on.
    fn inherit(&self, earlier: &Self) -> PyResult<()> {
        earlier.with(|earlier| self.with(|engine| engine.inherit(earlier))).unwrap_or(Ok(()))
    }

    fn take_series(&self, device: &str) -> PyResult<Vec<(String, i64)>> {
        let Ok(device) = device.parse() else { return Ok(Vec::new()) };
        let series = self.with(|engine| engine.take_series(device))?;
        Ok(series.into_iter().map(|(name, bytes)| (name, bytes.0)).collect())
    }

    fn finish_batch(&self) -> PyResult<()> {
        self.with(Engine::finish_batch)
    }

    fn declare(&self, device: &str, no_tap_reason: Option<String>, uuid: Option<String>) -> PyResult<()> {
        let source = if no_tap_reason.is_some() { Source::Counters } else { Source::Tap };
        let row = DeviceRow { device: parse(device)?, source, reason: no_tap_reason, uuid };
        self.with(|engine| engine.declare(row))
    }

    fn note(&self, topic: &str, message: String) -> PyResult<()> {
        self.with(|engine| engine.note(topic, message))
    }

    fn name_modules(&self, call: usize, modules: Vec<(usize, String)>) -> PyResult<()> {
        self.with(|engine| engine.name_modules(call, modules))
    }

    fn adopt(&self, device: &str, blocks: Vec<(usize, usize)>) -> PyResult<()> {
        let device = parse(device)?;
        self.with(|engine| engine.adopt(device, &blocks))
    }

    fn untagged(&self, category: &str, addresses: Vec<usize>) -> PyResult<(Vec<usize>, Vec<usize>)> {
        let category = parse(category)?;
        self.with(|engine| engine.untagged(category, &addresses))
    }

    fn tag(&self, owners: Vec<(usize, Bound<'_, Owner>)>) -> PyResult<()> {
        self.with(|engine| {
            for (address, owner) in &owners {
                engine.tag(*address, &owner.get().0);
            }
        })
    }

    fn tag_each(&self, addresses: Vec<Option<usize>>, owners: &Owners) -> PyResult<bool> {
        let pair = |(index, address): (usize, Option<usize>)| {
            address.map(|address| Some((address, owners.0.get(index)?.as_ref()?)))
        };
        let pairs: Option<Vec<_>> = addresses.into_iter().enumerate().filter_map(pair).collect();
        pairs.map_or(Ok(false), |pairs| self.with(|engine| engine.tag_each(&pairs)))
    }

    fn has_new_peak(&self) -> PyResult<bool> {
        self.with(Engine::has_new_peak)
    }

    fn take_lost_owner(&self) -> PyResult<bool> {
        self.with(Engine::take_lost_owner)
    }

    fn set_untracked(&self, device: &str, size: i64) -> PyResult<()> {
        let device = parse(device)?;
        self.with(|engine| engine.set_untracked(device, Bytes(size)))
    }

    fn read_counters(&self, device: &str, current: i64, peak: i64) -> PyResult<()> {
        let device = parse(device)?;
        self.with(|engine| engine.read_counters(device, Bytes(current), Bytes(peak)))
    }

    fn read_allocator(&self, device: &str, sizes: [i64; 4], retries: i64, ooms: i64) -> PyResult<u64> {
        let (device, [allocated, reserved, peak_reserved, inactive_split]) =
            (parse(device)?, sizes.map(Bytes));
        let stats = AllocatorStats { allocated, reserved, peak_reserved, inactive_split, retries, ooms };
        self.with(|engine| engine.read_allocator(device, stats))
    }

    fn set_host(&self, workers: Vec<i32>, worker_name: Option<String>, pinned: Option<i64>) -> PyResult<()> {
        self.with(|engine| engine.host = HostFacts { workers, worker_name, pinned: pinned.map(Bytes) })
    }

    fn has_seen(&self, label: &str) -> PyResult<bool> {
        self.with(|engine| engine.has_seen(label))
    }

    fn site(&self) -> PyResult<i32> {
        self.with(|engine| engine.site().0)
    }

    fn set_sampled(&self, sampled: bool) -> PyResult<()> {
        self.with(|engine| engine.set_sampled(sampled))
    }

    fn add_traffic(&self, traffic: Vec<Traffic>) -> PyResult<()> {
        let rows = traffic.into_iter().map(|((device, site, backward, operator), [calls, read, written])| {
            let (device, site, read_bytes, written_bytes) =
                (parse(&device)?, SiteId(site), Bytes(read), Bytes(written));
            Ok(TrafficRow {
                step: Step::default(),
                device,
                site,
                backward,
                operator,
                calls,
                read_bytes,
                written_bytes,
            })
        });
        let rows = rows.collect::<PyResult<_>>()?;
        self.with(|engine| engine.add_traffic(rows))
    }

    fn sample(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.sample()).map_err(runtime_error)
    }

    fn sample_host_soon(&self) -> PyResult<()> {
        self.0.sample_host_soon().map_err(runtime_error)
    }

    fn take_warnings(&self) -> PyResult<Vec<String>> {
        self.0.take_warnings().map_err(runtime_error)
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.flush()).map_err(runtime_error)
    }

    fn close(&self, py: Python<'_>, status: &str, error: Option<String>) -> PyResult<()> {
        let status = parse(status)?;
        py.detach(|| self.0.close(status, error)).map_err(runtime_error)
    }
}
