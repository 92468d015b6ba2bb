//! Garbled files, and journals whose checksums hold over a garbled content. Reading them must end, in
//! bounded memory.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn the seeded properties into a long fuzzing run.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::sync::{Arc, LazyLock};

use arrow_array::{ArrayRef, NullArray, RecordBatch, RecordBatchOptions};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::Schema;
use memprof_format::tables::{GpuProcess, GpuSampleRow, SegmentRow};
use memprof_format::{Bytes, Error, Frame, JOURNAL_LIMIT, Micros, RankReader, SegmentWriter, Step, Table};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::tempdir;

const JOURNAL: &str = "journal-000-00000.log";
const PARQUET: &str = "gpu_samples-000-00000.parquet";

/// Notes the largest request, which the system might grant without ever backing it.
struct Watching;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

#[allow(unsafe_code)]
// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

/// It has every kind of column: numbers, text, nulls and a list of structs.
fn sample(step: i64) -> GpuSampleRow {
    GpuSampleRow {
        time_us: Micros(step),
        step: Step(step),
        uuid: format!("gpu-{}", step % 2),
        total_bytes: Some(Bytes(1 << 34)),
        used_bytes: Some(Bytes(step << 20)),
        free_bytes: None,
        driver_reserved_bytes: None,
        gpu_utilization: Some(3),
        memory_utilization: None,
        pcie_in_bytes_per_s: None,
        pcie_out_bytes_per_s: None,
        processes: Some(
            (0..step).map(|pid| GpuProcess { pid, used_bytes: Some(Bytes(pid)), graphics: None }).collect(),
        ),
    }
}

/// The payload of a frame of five samples, and the Parquet file that it is sealed into.
static HONEST: LazyLock<(Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let run = tempdir().unwrap();
    let read = |name| fs::read(run.path().join("rank=0").join(name)).unwrap();
    let mut writer = SegmentWriter::create(run.path(), &SegmentRow::default(), JOURNAL_LIMIT).unwrap();
    let (start, mut frame) = (read(JOURNAL).len(), Frame::default());
    frame.push(&(0..5).map(sample).collect::<Vec<_>>()).unwrap();
    writer.append(&frame).unwrap();
    let payload = read(JOURNAL).split_off(start + 8);
    writer.close().unwrap();
    (payload, read(PARQUET))
});

fn length(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).unwrap().to_le_bytes()
}

fn journal(payload: &[u8]) -> Vec<u8> {
    [b"MEMPROFJ\x01\0\0\0".as_slice(), &length(payload), &crc32fast::hash(payload).to_le_bytes(), payload]
        .concat()
}

fn journal_of_stream(stream: &[u8]) -> Vec<u8> {
    let name = GpuSampleRow::NAME.as_bytes();
    journal(&[&length(name), name, &length(stream), stream].concat())
}

struct Outcome {
    rows: usize,
    largest_allocation: usize,
    warnings: Vec<Error>,
}

fn read(name: &str, bytes: &[u8]) -> Outcome {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    LARGEST.set(0);
    let (reader, mut rows) = (RankReader::open(&[folder.path().to_owned()]), 0);
    reader.segments[0].scan(|_: GpuSampleRow| rows += 1);
    let mut warnings = reader.into_warnings();
    warnings.retain(|warning| !matches!(warning, Error::Missing { .. }));
    Outcome { rows, largest_allocation: LARGEST.get(), warnings }
}

fn assert_refused(name: &str, bytes: &[u8], words: &str) {
    let Outcome { rows, largest_allocation, warnings } = read(name, bytes);
    assert!(rows == 0 && largest_allocation < 1 << 20, "{rows} rows, {largest_allocation} bytes");
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.to_string().contains(name) && warning.to_string().contains(words), "{warning}");
}

#[test]
fn the_files_that_are_harmed_below_are_good_to_begin_with() {
    for outcome in [read(JOURNAL, &journal(&HONEST.0)), read(PARQUET, &HONEST.1)] {
        assert_eq!((outcome.rows, outcome.warnings.len()), (5, 0));
    }
}

#[test]
fn arrow_rows_that_take_no_space_are_refused() {
    let many = 1 << 40;
    let nulls = RecordBatch::try_from_iter([("step", Arc::new(NullArray::new(many)) as ArrayRef)]);
    let options = RecordBatchOptions::new().with_row_count(Some(many));
    let bare = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &options);
    for (batch, words) in [(nulls.unwrap(), "does not use"), (bare.unwrap(), "no columns")] {
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
        writer.write(&batch).unwrap();
        assert_refused(JOURNAL, &journal_of_stream(&writer.into_inner().unwrap()), words);
    }
}

#[test]
fn an_arrow_message_longer_than_its_frame_is_refused() {
    let stream = [[0xff; 4], i32::MAX.to_le_bytes(), [0; 4]].concat();
    assert_refused(JOURNAL, &journal_of_stream(&stream), "end of stream");
}

#[test]
fn a_frame_past_the_limit_is_refused() {
    let mut bytes = journal(&HONEST.0);
    bytes[12..16].copy_from_slice(&((256_u32 << 20) + 1).to_le_bytes());
    assert_refused(JOURNAL, &bytes, "a bad frame at byte 12");
    assert_refused(JOURNAL, &journal(&vec![0; 500_000]), "a bad frame at byte 12");
}

fn varint(number: u64) -> Vec<u8> {
    let more = (0..10).take_while(|index| number >> (7 * index) > 127);
    let mut bytes: Vec<_> = more.map(|index| (number >> (7 * index)).to_le_bytes()[0] | 128).collect();
    bytes.push((number >> (7 * bytes.len())).to_le_bytes()[0]);
    bytes
}

#[test]
fn a_parquet_page_that_declares_a_huge_size_or_dictionary_is_refused() {
    // The first page's header: its type, its two sizes, and its dictionary's length.
    assert_eq!([4, 6, 8, 10, 11].map(|at| HONEST.1[at]), [0x15, 0x15, 0x15, 0x4c, 0x15]);
    for at in [7, 9, 12] {
        let mut bytes = HONEST.1.clone();
        bytes[at..at + 5].copy_from_slice(&varint(2 * 2_000_000_000));
        assert_refused(PARQUET, &bytes, "its checksum is wrong");
    }
}

/// Where to write, and what: noise, or a size as Arrow or as Parquet would spell it.
fn harms() -> impl Strategy<Value = Vec<(Index, Vec<u8>)>> {
    let size = || (0..64_u32, 0..3_u64).prop_map(|(shift, less)| (1_u64 << shift).wrapping_sub(less));
    let bytes = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..3),
        (size(), select(vec![4, 8])).prop_map(|(size, width)| size.to_le_bytes()[..width].to_vec()),
        size().prop_map(varint),
    ];
    prop::collection::vec((any::<Index>(), bytes), 1..4)
}

fn harmed(honest: &[u8], harms: &[(Index, Vec<u8>)], aligned_from: Option<usize>) -> Vec<u8> {
    let mut bytes = honest.to_vec();
    for (at, new) in harms {
        let at = at.index(bytes.len() - 18);
        let at = aligned_from.map_or(at, |start| at - at % new.len().min(8) + start % 8);
        bytes[at..at + new.len()].copy_from_slice(new);
    }
    bytes
}

fn seeded() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, cases: config.cases.max(2000), ..config }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_garbled_journal_takes_bounded_memory(harms in harms()) {
        let stream_start = 8 + GpuSampleRow::NAME.len();
        let outcome = read(JOURNAL, &journal(&harmed(&HONEST.0, &harms, Some(stream_start))));
        // This is as much as Arrow reserves for a message before it has seen the bytes.
        prop_assert!(outcome.largest_allocation <= 64 << 20, "{}", outcome.largest_allocation);
        prop_assert!(outcome.rows <= 5);
    }

    #[test]
    fn a_garbled_parquet_file_is_read_whole_or_named(harms in harms()) {
        let outcome = read(PARQUET, &harmed(&HONEST.1, &harms, None));
        prop_assert!(outcome.largest_allocation <= 64 << 20, "{}", outcome.largest_allocation);
        prop_assert!(outcome.rows == 5 || (outcome.rows < 5 && !outcome.warnings.is_empty()));
    }
}
