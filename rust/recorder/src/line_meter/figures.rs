//! What two readings of one of torch's statistics prove about the time between them.

/// One of the statistics in `torch.cuda.memory_stats()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub current: i64,
    pub peak: i64,
    /// The sum of all increases.
    pub allocated: i64,
    /// The sum of all decreases.
    pub freed: i64,
}

impl Stat {
    pub(super) fn change(&mut self, by: i64) {
        self.current += by;
        self.peak = self.peak.max(self.current);
        self.allocated += by.max(0);
        self.freed -= by.min(0);
    }
}

/// The true value lies between these, ends included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub low: i64,
    pub high: i64,
}

impl Bounds {
    pub fn exactly(value: i64) -> Self {
        Self { low: value, high: value }
    }

    pub fn is_exact(self) -> bool {
        self.low == self.high
    }

    fn max(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.max(other.high) }
    }

    fn plus(self, other: Self) -> Self {
        Self { low: self.low.saturating_add(other.low), high: self.high.saturating_add(other.high) }
    }
}

/// A statistic over a stretch of time, as torch would give it had its counters been reset at the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub current: i64,
    pub peak: Bounds,
    pub allocated: Bounds,
    pub freed: Bounds,
}

impl Figures {
    pub(super) fn at(current: i64) -> Self {
        Self { current, peak: Bounds::exactly(current), ..Self::default() }
    }

    pub(super) fn between(before: Stat, after: Stat) -> Self {
        let (up, down) = (after.allocated - before.allocated, after.freed - before.freed);
        let change = after.current.saturating_sub(before.current);
        // They do not add up if the job has reset them.
        let counted = up >= 0 && down >= 0 && up - down == change;
        let sum = |counter: i64, least: i64| {
            if counted { Bounds::exactly(counter) } else { Bounds { low: least.max(0), high: i64::MAX } }
        };

        let mut peak = Bounds { low: before.current.max(after.current), high: i64::MAX };
        if after.peak > before.peak {
            peak.low = peak.low.max(after.peak);
        }
        if after.peak >= before.peak {
            peak.high = after.peak;
        }
        // The cudaMallocAsync backend leaves the sums at zero.
        if counted && after.allocated > 0 {
            peak.high = peak.high.min(before.current + up);
        }
        peak.high = peak.high.max(peak.low);
        Self { current: after.current, peak, allocated: sum(up, change), freed: sum(down, -change) }
    }

    /// Appends the stretch that came next.
    pub(super) fn extend(&mut self, next: Self) {
        self.current = next.current;
        self.peak = self.peak.max(next.peak);
        self.allocated = self.allocated.plus(next.allocated);
        self.freed = self.freed.plus(next.freed);
    }

    pub(super) fn keep_worst(&mut self, other: Self) {
        self.current = self.current.max(other.current);
        self.peak = self.peak.max(other.peak);
        self.allocated = self.allocated.max(other.allocated);
        self.freed = self.freed.max(other.freed);
    }
}
