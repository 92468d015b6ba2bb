//! Starting from a snapshot.

use memprof_allocator::{Allocator, Block, RestoreError, Segment, Ties};

const MIB: u64 = 1 << 20;

fn segment(address_mib: u64, mib: u64) -> Segment {
    let Block { address, bytes } = block(address_mib, mib);
    Segment { address, bytes, stream: 0, small: false, expandable: false, private_pool: None }
}

fn block(address_mib: u64, mib: u64) -> Block {
    Block { address: address_mib * MIB, bytes: mib * MIB }
}

fn restored(settings: &str, segments: &[Segment], live: &[Block]) -> Allocator {
    let mut allocator = Allocator::new(settings.parse().unwrap(), Ties::OldestSegment, None);
    allocator.allocate(999 * MIB, 0).unwrap();
    allocator.restore(segments, live).unwrap();
    allocator
}

#[test]
fn the_gaps_between_live_blocks_are_the_cache() {
    let mut allocator = restored("", &[segment(100, 20)], &[block(110, 4), block(100, 2)]);
    assert_eq!((allocator.peak_allocated(), allocator.peak_reserved()), (6 * MIB, 20 * MIB));
    assert_eq!(allocator.allocate(5 * MIB, 0), Ok(block(114, 6)));
    allocator.free(110 * MIB);
    assert_eq!(allocator.allocate(12 * MIB, 0), Ok(block(102, 12)));
}

#[test]
fn a_private_pool_serves_no_request_and_keeps_its_segments() {
    let in_pool = |id, address| Segment { private_pool: Some(id), ..segment(address, 20) };
    let mut allocator = restored("", &[in_pool((0, 1), 200), in_pool((0, 0), 100)], &[]);
    assert_eq!(allocator.clone().allocate(20 * MIB, 0), Ok(block(100, 20)));
    allocator.empty_cache();
    assert_eq!(allocator.reserved(), 20 * MIB);
}

#[test]
fn a_higher_segment_counts_as_older_unless_the_real_address_says_otherwise() {
    let allocator = restored("", &[segment(100, 20), segment(200, 20), segment(300, 22)], &[]);
    assert_eq!(allocator.clone().allocate(20 * MIB, 0), Ok(block(200, 20)));
    assert_eq!(allocator.clone().allocate_at(20 * MIB, 0, 100 * MIB), Ok(block(100, 20)));
    assert_eq!(allocator.clone().allocate_at(20 * MIB, 0, 300 * MIB), Ok(block(200, 20)));
}

#[test]
fn mapped_ranges_are_one_segment_with_gaps() {
    let ranges = [100, 140].map(|address| Segment { expandable: true, ..segment(address, 20) });
    let mut allocator = restored("expandable_segments:True", &ranges, &[block(100, 10)]);
    assert_eq!(allocator.allocate(60 * MIB, 0), Ok(block(110, 60)));
    assert_eq!(allocator.reserved(), 80 * MIB);

    let mut turned_off = restored("", &ranges, &[]);
    turned_off.allocate(12 * MIB, 0).unwrap();
    assert_eq!(turned_off.reserved(), 52 * MIB);
}

#[test]
fn a_snapshot_that_cannot_be_is_refused_and_changes_nothing() {
    let mut allocator = restored("", &[segment(100, 20)], &[]);
    let sound = segment(10, 20);
    for (segments, live, error) in [
        (vec![segment(10, 0)], vec![], RestoreError::ImpossibleSegment(10 * MIB)),
        (vec![Segment { bytes: u64::MAX, ..sound }], vec![], RestoreError::ImpossibleSegment(10 * MIB)),
        (vec![sound, segment(29, 2)], vec![], RestoreError::OverlappingSegments(29 * MIB)),
        (vec![sound], vec![block(2, 1)], RestoreError::StrayBlock(2 * MIB)),
        (vec![sound, segment(30, 2)], vec![block(29, 2)], RestoreError::StrayBlock(29 * MIB)),
        (vec![sound], vec![block(10, 4), block(12, 4)], RestoreError::OverlappingBlocks(12 * MIB)),
    ] {
        assert_eq!(allocator.restore(&segments, &live), Err(error));
        assert_eq!(allocator.reserved(), 20 * MIB);
    }
}
