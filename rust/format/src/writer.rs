//! Writes one segment of one rank: a journal at a time, each sealed when it is full or done.
//!
//! No file is ever opened for overwriting, and no two writers share one, so nothing needs a lock.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::disk_thread::{DiskThread, Job};
use crate::journal::JournalWriter;
use crate::names::{FileName, PartId, rank_folder};
use crate::seal::seal;
use crate::tables::SegmentRow;
use crate::{Error, Frame, Table};

/// The size at which a journal is sealed and the next one begun.
pub const JOURNAL_LIMIT: u64 = 256 << 20;

/// Sealing takes this much memory, and more for a long journal and for a large frame: see `borrow_for_sealing`.
const BYTES_TO_SEAL: u64 = 16 << 20;

/// The open journal of a segment.
pub struct SegmentWriter {
    folder: PathBuf,
    id: PartId,
    journal: JournalWriter,
    limit: u64,
    disk: DiskThread,
    /// Sealing takes seconds, in which flushes must go on.
    sealing: Job,
    /// So can a sync, while a checkpoint is being written to the same disk.
    syncing: Job,
    largest_frame: u64,
    /// Sets this many bytes aside until its result is dropped. If it cannot, the journal is left unsealed.
    pub lender: fn(usize) -> Option<Box<dyn Send>>,
}

impl SegmentWriter {
    /// Begins the rank's next segment in `run_folder`, with `segment` already on disk.
    pub fn create(run_folder: &Path, segment: &SegmentRow, limit: u64) -> Result<Self, Error> {
        Self::create_from(run_folder, segment, limit, None)
    }

    /// As [`Self::create`]. If the caller knows that no number below `first_free` is free, the folder is not
    /// listed, which takes longer with each segment.
    pub fn create_from(
        run_folder: &Path,
        segment: &SegmentRow,
        limit: u64,
        first_free: Option<i32>,
    ) -> Result<Self, Error> {
        let folder = run_folder.join(rank_folder(segment.global_rank));
        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        let first_part = |segment| PartId { segment, part: 0 };
        let is_sealed =
            |&number: &i32| folder.join(first_part(number).parquet_name(SegmentRow::NAME)).exists();
        // Another process of the rank, such as a forked worker, may have written stages in between.
        let mut id = first_part(match first_free.filter(|number| !is_sealed(number)) {
            Some(number) => number,
            None => after_the_last(&folder)?,
        });
        let mut first = Frame::default();
        first.push(std::slice::from_ref(segment))?;
        let journal = loop {
            match JournalWriter::create(folder.join(id.journal_name()), &first, id.segment) {
                Err(Error::Io { source, .. })
                    if source.kind() == ErrorKind::AlreadyExists && id.segment < i32::MAX =>
                {
                    id.segment = after_the_last(&folder)?.max(id.segment + 1);
                }
                journal => break journal?,
            }
        };
        let disk = DiskThread::start(&folder)?;
        let (sealing, syncing) = Default::default();
        Ok(Self {
            folder,
            id,
            journal,
            limit,
            disk,
            sealing,
            syncing,
            largest_frame: 0,
            lender: |_| Some(Box::new(())),
        })
    }

    pub fn segment(&self) -> i32 {
        self.id.segment
    }

    pub fn append(&mut self, frame: &Frame) -> Result<(), Error> {
        if self.journal.length >= self.limit {
            self.rotate()?;
        }
        let before = self.journal.length;
        self.journal.append(frame, self.id.segment)?;
        self.largest_frame = self.largest_frame.max(self.journal.length - before);
        Ok(())
    }

    /// Begins to push the journal to storage, and returns the outcome of the push before. Network
    /// file systems hold writes, and their errors, until then.
    pub fn sync(&mut self) -> Result<(), Error> {
        if let Some(outcome) = self.syncing.poll() {
            outcome?;
            self.syncing = self.disk.begin(self.journal.sync()?);
        }
        Ok(())
    }

    /// Seals the last journal. If this fails, or is never called, the journal stays readable.
    pub fn close(mut self) -> Result<(), Error> {
        self.sealing.finish()?;
        self.follow_a_move();
        let loan = self.borrow_for_sealing();
        drop(self.journal);
        begin_sealing(&self.disk, self.folder, self.id, loan).finish()
    }

    /// Sealing keeps an index of the journal and a compressed row group, and makes several copies of one frame.
    fn borrow_for_sealing(&mut self) -> Option<Box<dyn Send>> {
        let bytes = BYTES_TO_SEAL + self.journal.length / 4 + 6 * std::mem::take(&mut self.largest_frame);
        (self.lender)(bytes.try_into().ok()?)
    }

    /// The log folder may have been moved or renamed, and the open journal with it.
    fn follow_a_move(&mut self) {
        if !self.journal.path.exists()
            && let Some(folder) = self.journal.path_now().as_deref().and_then(Path::parent)
        {
            folder.clone_into(&mut self.folder);
        }
    }

    fn rotate(&mut self) -> Result<(), Error> {
        self.sealing.finish()?;
        self.follow_a_move();
        let (folder, full) = (self.folder.clone(), self.id);
        let loan = self.borrow_for_sealing();
        self.id.part += 1;
        self.journal =
            JournalWriter::create(folder.join(self.id.journal_name()), &Frame::default(), full.segment)?;
        self.sealing = begin_sealing(&self.disk, folder, full, loan);
        Ok(())
    }
}

fn begin_sealing(disk: &DiskThread, folder: PathBuf, id: PartId, loan: Option<Box<dyn Send>>) -> Job {
    loan.map_or_else(Job::default, |loan| disk.begin(move || seal(&folder, id).map(|()| drop(loan))))
}

fn after_the_last(folder: &Path) -> Result<i32, Error> {
    let files = fs::read_dir(folder).map_err(Error::io(folder))?.flatten();
    let last = files.filter_map(|file| FileName::parse(&file.path())).map(|name| name.id.segment).max();
    Ok(last.map_or(0, |last| last.saturating_add(1)))
}
