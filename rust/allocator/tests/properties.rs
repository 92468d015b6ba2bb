//! What holds for any settings, snapshot and requests, absurd ones too; and a comparison with a naive model.

use std::collections::BTreeMap;

use memprof_allocator::{Allocator, Block, Segment, Settings, Ties};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

const MIB: u64 = 1 << 20;

#[derive(Clone, Debug)]
enum Event {
    Allocate {
        requested: u64,
        stream: u64,
        address: Option<u64>,
    },
    /// Frees the live block with this index, modulo their number.
    Free(usize),
    EmptyCache,
}

fn size() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![1..2 * MIB, 1..100 * MIB, (1..24u64).prop_map(|mib| mib * MIB)]
}

/// Mostly a size, and sometimes of any magnitude.
fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![6 => size(), 1 => (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)]
}

fn events(size: impl Strategy<Value = u64>) -> impl Strategy<Value = Vec<Event>> {
    let address = option::of(prop_oneof![number(), (0..40u64).prop_map(|slot| slot << 32)]);
    let allocate = (size, 0..2u64, address);
    let event = prop_oneof![
        10 => allocate.prop_map(|(requested, stream, address)| Event::Allocate { requested, stream, address }),
        8 => (0..1000usize).prop_map(Event::Free),
        1 => Just(Event::EmptyCache),
    ];
    vec(event, 0..200)
}

prop_compose! {
    fn settings()(
        expandable_segments: bool,
        mibs in proptest::array::uniform3(option::of(prop_oneof![4 => 0..80u64, 1 => any::<u64>()])),
        divisions in prop_oneof![Just(0), 0..9u64, any::<u64>()],
        garbage_collection_threshold in option::of(prop_oneof![0.0..1.0, any::<f64>()]),
    ) -> Settings {
        Settings {
            expandable_segments,
            max_split_size_mb: mibs[0],
            max_non_split_rounding_mb: mibs[1],
            large_segment_size_mb: mibs[2],
            roundup_power2_divisions: [divisions; 16],
            garbage_collection_threshold,
            per_process_memory_fraction: None,
        }
    }
}

/// Segments one after another, each with a live block at most. Only huge numbers make them invalid.
fn snapshot() -> impl Strategy<Value = (Vec<Segment>, Vec<Block>)> {
    let length = || prop_oneof![number(), (0..3u64).prop_map(|pages| pages * 20 * MIB)];
    vec((length(), length(), any::<[bool; 3]>(), 0..4u64), 0..6).prop_map(|drawn| {
        let (mut segments, mut live, mut end) = (vec![], vec![], 20 * MIB);
        for (gap, bytes, [small, expandable, is_used], quarter) in drawn {
            let address = end.saturating_add(gap);
            end = address.saturating_add(bytes);
            if bytes > 0 {
                segments.push(Segment { address, bytes, stream: 0, small, expandable, private_pool: None });
            }
            if is_used && bytes >= 4 {
                live.push(Block { address: address.saturating_add(bytes / 4 * quarter), bytes: bytes / 4 });
            }
        }
        (segments, live)
    })
}

/// The default settings with no cap, as one list of pieces that is searched in full each time.
#[derive(Default)]
struct Naive(Vec<Piece>);

#[derive(Clone, Copy)]
struct Piece {
    /// The number of the request that made the segment, and the offset in it.
    place: (usize, u64),
    pool: (u64, bool),
    bytes: u64,
    /// The number of the request that holds it.
    holder: Option<usize>,
}

impl Naive {
    fn allocate(&mut self, number: usize, requested: u64, stream: u64) -> u64 {
        let bytes = requested.next_multiple_of(512);
        let pool = (stream, bytes <= MIB);
        let fits = |piece: &Piece| piece.holder.is_none() && piece.pool == pool && piece.bytes >= bytes;
        if !self.0.iter().any(fits) {
            let step = if pool.1 || bytes >= 10 * MIB { 2 * MIB } else { 20 * MIB };
            self.0.push(Piece {
                place: (number, 0),
                pool,
                bytes: bytes.next_multiple_of(step),
                holder: None,
            });
        }
        let fitting = self.0.iter_mut().filter(|piece| fits(piece));
        let best = fitting.min_by_key(|piece| (piece.bytes, piece.place)).unwrap();
        let rest = Piece { place: (best.place.0, best.place.1 + bytes), bytes: best.bytes - bytes, ..*best };
        best.holder = Some(number);
        if rest.bytes <= if pool.1 { 0 } else { MIB } {
            return best.bytes;
        }
        best.bytes = bytes;
        self.0.push(rest);
        bytes
    }

    fn free(&mut self, number: usize) {
        self.0.iter_mut().find(|piece| piece.holder == Some(number)).unwrap().holder = None;
        self.0.sort_by_key(|piece| piece.place);
        self.0.dedup_by(|next, piece| {
            let joins = piece.place.0 == next.place.0 && piece.holder.or(next.holder).is_none();
            piece.bytes += if joins { next.bytes } else { 0 };
            joins
        });
    }

    fn empty_cache(&mut self) {
        let used: Vec<_> = self.0.iter().filter_map(|piece| piece.holder.and(Some(piece.place.0))).collect();
        self.0.retain(|piece| used.contains(&piece.place.0));
    }
}

proptest! {
    #[test]
    fn blocks_never_overlap_and_the_totals_add_up(
        settings in settings(),
        ties in prop_oneof![Just(Ties::LowestAddress), Just(Ties::OldestSegment)],
        cap in option::of(number().prop_map(|bytes| bytes.saturating_mul(16))),
        (segments, mut live) in snapshot(),
        events in events(number()),
    ) {
        let mut allocator = Allocator::new(settings.clone(), ties, cap);
        if allocator.restore(&segments, &live).is_err() {
            live.clear();
        }
        let restored = allocator.reserved();
        for event in events {
            match event {
                Event::Allocate { requested, stream, address } => {
                    let result = match address {
                        Some(address) => allocator.allocate_at(requested, stream, address),
                        None => allocator.allocate(requested, stream),
                    };
                    if let Some(block) = result.ok().filter(|_| requested > 0) {
                        prop_assert!(block.bytes >= requested);
                        live.push(block);
                    }
                }
                Event::Free(index) if !live.is_empty() => {
                    let block = live.swap_remove(index % live.len());
                    allocator.free(block.address);
                    allocator.free(block.address);
                }
                Event::Free(_) | Event::EmptyCache => allocator.empty_cache(),
            }
            prop_assert_eq!(allocator.allocated(), live.iter().map(|block| block.bytes).sum::<u64>());
            prop_assert!(allocator.allocated() <= allocator.reserved());
        }
        let ends: BTreeMap<_, _> = live.iter().map(|block| (block.address, block.address + block.bytes)).collect();
        prop_assert_eq!(ends.len(), live.len());
        prop_assert!(ends.values().zip(ends.keys().skip(1)).all(|(end, next)| end <= next));
        if let Some(cap) = cap.filter(|_| !settings.expandable_segments) {
            prop_assert!(allocator.peak_reserved() <= cap.max(restored));
        }

        for block in live {
            allocator.free(block.address);
        }
        allocator.empty_cache();
        // A made-up mapped range need not be whole pages, and only those can be unmapped.
        prop_assert!(allocator.reserved() == 0 || segments.iter().any(|segment| segment.expandable));
    }

    #[test]
    fn the_defaults_agree_with_a_naive_model(events in events(size())) {
        let mut allocator = Allocator::new(Settings::default(), Ties::OldestSegment, None);
        let (mut naive, mut live) = (Naive::default(), vec![]);
        for (number, event) in events.into_iter().enumerate() {
            match event {
                Event::Allocate { requested, stream, .. } => {
                    let block = allocator.allocate(requested, stream).unwrap();
                    prop_assert_eq!(block.bytes, naive.allocate(number, requested, stream));
                    live.push((number, block.address));
                }
                Event::Free(index) if !live.is_empty() => {
                    let (number, address) = live.swap_remove(index % live.len());
                    allocator.free(address);
                    naive.free(number);
                }
                Event::Free(_) | Event::EmptyCache => {
                    allocator.empty_cache();
                    naive.empty_cache();
                }
            }
            prop_assert_eq!(allocator.reserved(), naive.0.iter().map(|piece| piece.bytes).sum::<u64>());
        }
    }
}
