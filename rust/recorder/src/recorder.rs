//! Starts and stops a segment's recording, and keeps its faults away from the job.

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use memprof_format::tables::{NoteRow, SegmentRow};
use memprof_format::{JOURNAL_LIMIT, SegmentWriter, Status, catch_panic};
use memprof_tap::{AutogradKey, Event, Interpreter, Sink, Subscription, reserve};

use crate::samplers::{HostFacts, NvmlConfig, SampleRequest, Schedule, host, nvml};
use crate::source::SourceReader;
use crate::warnings::{PATIENCE, Stopwatch, Warnings};
use crate::{Cell, CodeOverride, Engine, Rules, writer};

/// How long the job is made to wait for a sample, for a flush, and for the final seal.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// What a recording needs to begin.
pub struct Config {
    pub run_folder: PathBuf,
    pub segment: SegmentRow,
    /// No lower number is free. Without it, the rank's folder is listed.
    pub first_free_segment: Option<i32>,
    /// Until then, NVML and the host are only sampled on request.
    pub first_sample_after: Duration,
    /// `None` records without lines.
    pub interpreter: Option<Interpreter>,
    pub rules: Rules,
    /// Whether a GPU that nobody has declared is tapped as soon as it is used.
    pub tap_cuda: bool,
    pub tap_transfers: bool,
    pub nvml: NvmlConfig,
    pub cells: Vec<Cell>,
    pub code_overrides: Vec<CodeOverride>,
}

/// Why a recording stopped. What had been written until then stays readable.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("could not write {0}")]
    Write(Arc<memprof_format::Error>),
    #[error("could not start a thread: {0}")]
    Thread(Arc<std::io::Error>),
    #[error("the process is so near its limit on memory that there is none left to record with")]
    OutOfMemory,
    #[error("{} did not answer for {} s", .0.display(), PATIENCE.as_secs())]
    Silent(PathBuf),
    #[error(
        "{} is not answering. Rows wait in memory, and past a limit are dropped and counted. \
         Those that are still waiting when the process ends are lost",
        .0.display()
    )]
    Stalled(PathBuf),
    #[error("the recorder {0}. This is a bug in lightning-memprof")]
    Panicked(String),
    /// Not a fault of the recording, which goes on in the parent.
    #[error("this process is a fork of the one that is recording")]
    Forked,
}

impl<T> From<PoisonError<T>> for Fault {
    fn from(_: PoisonError<T>) -> Self {
        Self::Panicked("panicked".to_owned())
    }
}

impl From<memprof_format::Error> for Fault {
    fn from(error: memprof_format::Error) -> Self {
        Self::Write(Arc::new(error))
    }
}

/// What the job's threads and ours have in common.
pub(crate) struct Shared {
    engine: Mutex<Engine>,
    fault: OnceLock<Fault>,
    pub host_facts: Mutex<HostFacts>,
    pub warnings: Warnings,
    pub disk: Stopwatch,
    pub nvml: Stopwatch,
}

impl Shared {
    pub fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Result<R, Fault> {
        self.locked(|engine| {
            engine.book_queued();
            action(engine)
        })
    }

    fn locked<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Result<R, Fault> {
        self.check()?;
        let mut engine = self.engine.lock()?;
        // The fault is set before the lock is released, so nobody sees a half-changed engine.
        if !reserve::is_sufficient() {
            self.fail(Fault::OutOfMemory);
        }
        self.check()?;
        catch_panic(|| action(&mut engine))
            .map_err(|panic| self.fault.get_or_init(|| Fault::Panicked(panic)).clone())
    }

    /// Tells the report, and the job if it has not yet heard of this topic, why samples are missing.
    pub fn note_and_warn(&self, topic: &'static str, message: String) -> Result<(), Fault> {
        self.warnings.add(topic, format!("{message}. Its figures are missing from the recording"));
        self.with(|engine| engine.note(topic, message))
    }

    pub fn fail(&self, fault: Fault) {
        let _ = self.fault.set(fault);
    }

    fn check(&self) -> Result<(), Fault> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }
}

impl Sink for Shared {
    fn event(&self, event: Event) {
        // The job hears of a fault at its next call.
        let _ = self.locked(|engine| engine.event(event));
    }

    fn node_made(&self, key: AutogradKey) {
        let _ = self.locked(|engine| engine.node_made(key));
    }
}

struct Running {
    folder: PathBuf,
    shared: Arc<Shared>,
    subscription: Mutex<Option<Subscription>>,
    writer: Sender<writer::WriteRequest>,
    gpu_sampler: Sampler,
    host_sampler: Sampler,
}

/// `None` once the thread has been told to stop, or has failed to answer.
type Sampler = Mutex<Option<Sender<SampleRequest>>>;

/// The recording of one segment. In a forked child every call fails and nothing is dropped: the
/// threads are gone there, and may have held any lock.
pub struct Recorder {
    forks: u32,
    segment: i32,
    running: Option<Running>,
}

impl Recorder {
    pub fn start(config: Config) -> Result<Self, Fault> {
        if !reserve::set_aside() {
            return Err(Fault::OutOfMemory);
        }
        let engine = Engine::new(config.interpreter, config.rules, config.tap_cuda, config.tap_transfers);
        let shared = Arc::new(Shared {
            engine: Mutex::new(engine),
            fault: OnceLock::new(),
            host_facts: Mutex::default(),
            warnings: Warnings::default(),
            disk: Stopwatch::default(),
            nvml: Stopwatch::default(),
        });
        let (source, folder) =
            (SourceReader::new(config.cells, config.code_overrides), config.run_folder.clone());
        // Even making the folder can hang, on a mount whose server has gone.
        let (created, creation) = mpsc::channel();
        let writer = spawn("memprof-writer", &shared, move |shared, requests| {
            let (folder, first_free) = (&config.run_folder, config.first_free_segment);
            match catch_panic(|| {
                SegmentWriter::create_from(folder, &config.segment, JOURNAL_LIMIT, first_free)
            }) {
                Ok(Ok(journal)) if created.send(Ok(journal.segment())).is_ok() => {
                    writer::run(shared, journal, source, requests);
                }
                Ok(Ok(_)) => {}
                Ok(Err(error)) => drop(created.send(Err(error.into()))),
                Err(panic) => drop(created.send(Err(Fault::Panicked(panic)))),
            }
        })?;
        let segment = creation.recv_timeout(PATIENCE).map_err(|_| Fault::Silent(folder.clone()))??;
        // A sampler only fails if the recording already has.
        let delay = config.first_sample_after;
        let gpu_sampler = spawn("memprof-nvml", &shared, move |shared, requests| {
            let _ =
                Schedule::after(delay, requests).map(|schedule| nvml::run(shared, &config.nvml, schedule));
        })?;
        let host_sampler = spawn("memprof-host", &shared, move |shared, requests| {
            let _ = Schedule::after(delay, requests).map(|schedule| host::run(shared, schedule));
        })?;
        let running = Running {
            subscription: Mutex::new(Some(memprof_tap::subscribe(shared.clone()))),
            gpu_sampler: Mutex::new(Some(gpu_sampler)),
            host_sampler: Mutex::new(Some(host_sampler)),
            folder,
            shared,
            writer,
        };
        Ok(Self { forks: memprof_tap::forks(), segment, running: Some(running) })
    }

    pub fn segment(&self) -> i32 {
        self.segment
    }

    /// Runs `action` under the lock that torch's allocator also takes: it must not call Python.
    pub fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Result<R, Fault> {
        self.running()?.shared.with(action)
    }

    /// Has NVML and the host sampled now, and waits for that.
    pub fn sample(&self) -> Result<(), Fault> {
        let running = self.running()?;
        for (sampler, topic, name) in
            [(&running.gpu_sampler, NoteRow::NVML, "NVML"), (&running.host_sampler, NoteRow::HOST, "/proc")]
        {
            let mut sampler = sampler.lock()?;
            if sampler.as_ref().is_some_and(|sampler| !ask(sampler, |done| done, SAMPLE_TIMEOUT)) {
                *sampler = None;
                let message = format!("{name} did not answer within {} s", SAMPLE_TIMEOUT.as_secs());
                running.shared.note_and_warn(topic, message)?;
            }
        }
        Ok(())
    }

    /// What has gone wrong since the last call without stopping the recording. No thread can say
    /// that it hangs, so the job finds that out here.
    pub fn take_warnings(&self) -> Result<Vec<String>, Fault> {
        let Running { shared, folder, .. } = self.running()?;
        if shared.disk.is_overdue() {
            shared.warnings.add("disk", Fault::Stalled(folder.clone()).to_string());
        }
        if shared.nvml.is_overdue() && !shared.warnings.has(NoteRow::NVML) {
            let message = format!("NVML did not answer within {} s", PATIENCE.as_secs());
            shared.note_and_warn(NoteRow::NVML, message)?;
        }
        Ok(shared.warnings.take())
    }

    pub fn set_host_facts(&self, facts: HostFacts) -> Result<(), Fault> {
        *self.running()?.shared.host_facts.lock()? = facts;
        Ok(())
    }

    /// Has the host sampled soon, without waiting.
    pub fn sample_host_soon(&self) -> Result<(), Fault> {
        if let Some(sampler) = self.running()?.host_sampler.lock()?.as_ref() {
            let _ = sampler.send(mpsc::channel().0);
        }
        Ok(())
    }

    /// Writes all that is known now, because the process may be about to die.
    pub fn flush(&self) -> Result<(), Fault> {
        let running = self.running()?;
        running.shared.with(Engine::hurry_traces)?;
        if let Err(panic) = catch_panic(|| ask(&running.writer, writer::WriteRequest::Flush, FLUSH_TIMEOUT)) {
            running.shared.fail(Fault::Panicked(panic));
        }
        running.shared.check()
    }

    /// Stops the tap and ends the segment. Unless it is sealed, it stays one journal. Later calls do nothing.
    pub fn close(&self, status: Status, error: Option<String>, seal: bool) -> Result<(), Fault> {
        let running = self.running()?;
        if running.subscription.lock()?.take().is_none() {
            return Ok(());
        }
        for sampler in [&running.gpu_sampler, &running.host_sampler] {
            sampler.lock()?.take();
        }
        running.shared.with(|engine| {
            engine.end(status, error);
            // A journal is left unsealed for a brief stage in a loop, whose earlier turns have traces.
            if !seal {
                engine.forgo_traces();
            }
        })?;
        let timeout = if running.shared.disk.is_overdue() { FLUSH_TIMEOUT } else { CLOSE_TIMEOUT };
        if !ask(&running.writer, |done| writer::WriteRequest::Close { done, seal }, timeout) {
            return Err(Fault::Stalled(running.folder.clone()));
        }
        running.shared.check()
    }

    fn running(&self) -> Result<&Running, Fault> {
        self.running.as_ref().filter(|_| self.forks == memprof_tap::forks()).ok_or(Fault::Forked)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.forks != memprof_tap::forks() {
            let _ = ManuallyDrop::new(self.running.take());
        }
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    shared: &Arc<Shared>,
    work: impl FnOnce(&Shared, &mpsc::Receiver<T>) + Send + 'static,
) -> Result<Sender<T>, Fault> {
    if !reserve::has_room_for_a_thread() {
        return Err(Fault::OutOfMemory);
    }
    let (shared, (sender, receiver)) = (Arc::clone(shared), mpsc::channel());
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        if let Err(panic) = catch_panic(|| work(&shared, &receiver)) {
            shared.fail(Fault::Panicked(panic));
        }
    });
    thread.map(|_| sender).map_err(|error| Fault::Thread(Arc::new(error)))
}

/// Sends a request and waits for its answer. Returns false if the thread is alive and silent.
fn ask<T>(thread: &Sender<T>, request: impl FnOnce(Sender<()>) -> T, timeout: Duration) -> bool {
    let (done, answer) = mpsc::channel();
    thread.send(request(done)).is_err() || answer.recv_timeout(timeout) != Err(RecvTimeoutError::Timeout)
}
