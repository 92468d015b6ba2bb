//! A thread for the slow work on a segment's files, so that flushes go on meanwhile.
//!
//! It starts with the segment. Later the job may have taken all memory, and the C library aborts the
//! process if a new thread cannot get its thread-locals.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use crate::{Error, catch_panic};

type Outcome = Result<(), Error>;
type Work = Box<dyn FnOnce() + Send>;

pub struct DiskThread {
    folder: PathBuf,
    queue: Sender<Work>,
}

impl DiskThread {
    /// Its errors name `folder`. It ends once it has been dropped and its work is done.
    pub fn start(folder: &Path) -> Result<Self, Error> {
        let (queue, waiting) = mpsc::channel::<Work>();
        let thread = thread::Builder::new().name("memprof-disk".into());
        thread.spawn(move || waiting.into_iter().for_each(|work| work())).map_err(Error::io(folder))?;
        Ok(Self { folder: folder.to_owned(), queue })
    }

    pub fn begin(&self, work: impl FnOnce() -> Outcome + Send + 'static) -> Job {
        let (folder, (done, outcome)) = (self.folder.clone(), mpsc::channel());
        let guarded =
            move || catch_panic(work).map_err(|panic| Error::io(&folder)(io::Error::other(panic)))?;
        // The thread catches panics, so it lives for as long as the queue.
        let _ = self.queue.send(Box::new(move || drop(done.send(guarded()))));
        Job(Some(outcome))
    }
}

/// Work that was begun, if any was. Its outcome is given once.
#[derive(Default)]
pub struct Job(Option<Receiver<Outcome>>);

impl Job {
    /// `None` while it is running.
    pub fn poll(&mut self) -> Option<Outcome> {
        match self.0.as_ref().map(Receiver::try_recv) {
            Some(Ok(outcome)) => Some(outcome),
            Some(Err(TryRecvError::Empty)) => None,
            Some(Err(TryRecvError::Disconnected)) | None => Some(Ok(())),
        }
    }

    pub fn finish(&mut self) -> Outcome {
        self.0.take().and_then(|outcome| outcome.recv().ok()).unwrap_or(Ok(()))
    }
}
