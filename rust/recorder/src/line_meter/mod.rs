//! Measures chosen lines as they run, apart from any recording.
//!
//! The caller says where a line's run begins and ends, and reads the device's statistics there. The
//! tap supplies the highs in between, which torch would only give up for a reset of its counters.
//! Whatever happens on the device during a run belongs to it, on any thread. That is how a callee's
//! blocks, and those of CUDA's autograd thread, reach the line that waits for them.

mod figures;
mod listener;
mod names;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use figures::{Bounds, Figures, Stat};
use listener::{Highs, Listener};
use memprof_tap::{Allocator, Subscription};
use names::{ACTIVE, ALLOCATED, RESERVED};

use crate::growing_list::slot;
use crate::poison::lock;

/// Emptying torch's cache sends no event. Handing a segment back to the driver takes longer than this.
const TOO_SHORT_TO_RELEASE: Duration = Duration::from_micros(25);

#[derive(Default)]
struct Totals {
    worst: Vec<Figures>,
    net: i64,
    runs: u64,
}

/// What the finished runs of one line add up to on one device.
#[derive(Clone, Default)]
pub struct Line(Arc<Mutex<Totals>>);

impl Line {
    /// The highest figures that any run had for a statistic such as `reserved_bytes.all`.
    pub fn worst(&self, stat: &str) -> Figures {
        let index = names::index(stat);
        lock(&self.0).worst.get(index).copied().unwrap_or_default()
    }

    /// How much the allocated bytes changed while the line was running.
    pub fn net(&self) -> i64 {
        lock(&self.0).net
    }

    pub fn runs(&self) -> u64 {
        lock(&self.0).runs
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunId(pub u64);

struct OpenRun {
    id: RunId,
    line: Line,
    figures: Vec<Figures>,
    /// Runs of one line overlap under recursion and threads. Only one of them counts the net change.
    net_from: Option<i64>,
}

/// Follows one device.
#[derive(Default)]
pub struct Gauge {
    tap: Option<(Arc<Listener>, Subscription)>,
    last: Vec<Stat>,
    open: Vec<OpenRun>,
    begun: u64,
    /// Whether a freed block has ever been seen waiting for another stream.
    blocks_wait: bool,
    /// The tap's count of events at the last `needs_reading`, and when `last` was last known to hold.
    events: u64,
    confirmed: Option<Instant>,
}

impl Gauge {
    /// With no allocator to listen to, there are only the statistics that `read` is given.
    pub fn new(tapped: Option<Allocator>) -> Self {
        let tap = tapped.map(|allocator| {
            let listener = Arc::new(Listener::new(allocator));
            (Arc::clone(&listener), memprof_tap::subscribe(listener))
        });
        Self { tap, ..Self::default() }
    }

    /// Takes in CPU blocks that are older than the gauge, as addresses and sizes. Call it once.
    pub fn adopt(&self, blocks: &[(usize, usize)]) {
        if let Some((listener, _)) = &self.tap {
            listener.adopt(blocks);
        }
    }

    /// Whether the last reading may be out of date. Most lines allocate nothing, and a reading is slow.
    pub fn needs_reading(&mut self, now: Instant) -> bool {
        let events = self.tap.as_ref().map_or(0, |(listener, _)| listener.events());
        // Silence proves nothing until the tap has been heard.
        let quiet = std::mem::replace(&mut self.events, events) == events && events > 0;
        let brief = self.confirmed.is_some_and(|then| now.duration_since(then) < TOO_SHORT_TO_RELEASE);
        self.confirmed = (quiet && brief).then_some(now);
        self.confirmed.is_none()
    }

    /// Brings the open runs up to now. torch has no statistics for the CPU, so the tap's are used.
    pub fn read(&mut self, stats: &[(String, Stat)]) {
        let mut now = Vec::with_capacity(self.last.len());
        names::for_each(stats, |index, stat| *slot(&mut now, index) = stat);
        now.resize(now.len().max(self.last.len()).max(names::FIXED), Stat::default());
        let highs = self.tap.as_ref().map(|(listener, _)| listener.take(&mut now));
        self.last.resize(now.len(), Stat::default());

        let mut since: Vec<_> = self.last.iter().zip(&now).map(|(a, b)| Figures::between(*a, *b)).collect();
        if let Some(highs) = highs {
            let (active, allocated) = (now[ACTIVE], now[ALLOCATED]);
            self.blocks_wait |= active.current != allocated.current || active.peak != allocated.peak;
            sharpen(&mut since, highs, self.blocks_wait);
        }
        for run in &mut self.open {
            since.iter().enumerate().for_each(|(index, next)| slot(&mut run.figures, index).extend(*next));
        }
        self.last = now;
        self.confirmed = Some(Instant::now());
    }

    /// Resets the CPU's peaks, straight after a `read`. The caller must do the same to a GPU's.
    pub fn reset_peaks(&mut self) {
        if let Some((listener, _)) = &self.tap {
            listener.reset_peaks();
        }
        self.last.iter_mut().for_each(|stat| stat.peak = stat.current);
    }

    /// Opens a run at the last `read`.
    pub fn begin(&mut self, line: &Line) -> RunId {
        self.begun += 1;
        let alone = !self.open.iter().any(|run| run.line.is(line));
        self.open.push(OpenRun {
            id: RunId(self.begun),
            line: line.clone(),
            figures: self.last.iter().map(|stat| Figures::at(stat.current)).collect(),
            net_from: alone.then(|| self.allocated()),
        });
        RunId(self.begun)
    }

    /// Closes a run at the last `read`, and adds it to its line.
    pub fn end(&mut self, id: RunId) {
        let Some(run) = self.remove(id) else { return };
        let mut totals = lock(&run.line.0);
        totals.runs += 1;
        totals.net += run.net_from.map_or(0, |from| self.allocated() - from);
        totals.worst.iter_mut().zip(&run.figures).for_each(|(worst, figures)| worst.keep_worst(*figures));
        let known = totals.worst.len();
        totals.worst.extend(run.figures.iter().skip(known));
    }

    /// Forgets a run whose end was not seen.
    pub fn abandon(&mut self, id: RunId) {
        self.remove(id);
    }

    fn remove(&mut self, id: RunId) -> Option<OpenRun> {
        let mut run = self.open.remove(self.open.iter().rposition(|run| run.id == id)?);
        if run.net_from.is_some()
            && let Some(heir) = self.open.iter_mut().find(|other| other.line.is(&run.line))
        {
            heir.net_from = run.net_from.take();
        }
        Some(run)
    }

    fn allocated(&self) -> i64 {
        self.last.get(ALLOCATED).map_or(0, |stat| stat.current)
    }
}

/// Replaces the bounds on the peaks that the tap has seen for itself.
fn sharpen(since: &mut [Figures], highs: Highs, blocks_wait: bool) {
    let tap_is_deaf = highs.allocations == 0 && since[ALLOCATED].allocated.low > 0;
    if tap_is_deaf {
        return;
    }
    for (index, seen) in [(ALLOCATED, highs.allocated), (RESERVED, highs.reserved)] {
        since[index].peak = Bounds::exactly(since[index].peak.low.max(seen));
    }

    // A freed block stays active while another stream uses it, and the tap is not told when that ends.
    // It can all happen between two readings, so one sign that the job does this is enough.
    let active = &mut since[ACTIVE].peak;
    active.low = active.low.max(highs.allocated);
    active.high = if blocks_wait { active.high.max(active.low) } else { active.low };
}
