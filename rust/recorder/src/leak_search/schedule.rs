//! Says when the recorder's figures call for a walk over Python's objects.

use memprof_format::Bytes;

/// Memory that is suddenly kept from step to step gets a walk if it is more than this, and more than one
/// part in `JUMP_PARTS` of what was live at the last walk.
const JUMP: Bytes = Bytes(16 << 20);
const JUMP_PARTS: i64 = 16;

/// What the devices show when a batch has ended.
#[derive(Clone, Copy, Default)]
pub struct Symptoms {
    /// A growing site has risen twice as often as at the last walk.
    pub growth_doubled: bool,
    /// How many sites have blocks that wait for Python's collector.
    pub sites_with_garbage: usize,
    pub total: Bytes,
}

#[derive(Default)]
pub struct WalkSchedule {
    sites_with_garbage: usize,
    /// The most that the devices have held at any walk.
    walked_total: Option<Bytes>,
}

impl WalkSchedule {
    pub fn wants_walk(&mut self, now: Symptoms) -> bool {
        let jumped = |walked: Bytes| now.total - walked > JUMP.max(Bytes(walked.0 / JUMP_PARTS));
        let before = std::mem::replace(&mut self.sites_with_garbage, now.sites_with_garbage);
        now.growth_doubled || now.sites_with_garbage > before || self.walked_total.is_some_and(jumped)
    }

    pub fn walked(&mut self, total: Bytes) {
        self.walked_total = self.walked_total.max(Some(total));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wants_walk(walked_mib: i64, now_mib: i64) -> bool {
        let mut schedule = WalkSchedule::default();
        schedule.walked(Bytes(walked_mib << 20));
        schedule.wants_walk(Symptoms { total: Bytes(now_mib << 20), ..Symptoms::default() })
    }

    #[test]
    fn a_jump_is_large_both_in_itself_and_beside_what_was_live() {
        assert_eq!([wants_walk(10, 26), wants_walk(10, 27)], [false, true]);
        assert_eq!([wants_walk(1600, 1700), wants_walk(1600, 1701)], [false, true]);
    }

    #[test]
    fn only_a_further_site_with_garbage_gets_a_walk() {
        let mut schedule = WalkSchedule::default();
        let wanted = [1, 1, 2].map(|sites_with_garbage| {
            schedule.wants_walk(Symptoms { sites_with_garbage, ..Symptoms::default() })
        });
        assert_eq!(wanted, [true, false, true]);
    }
}
