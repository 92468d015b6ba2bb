//! Measures a device by torch's own counters, where the tap cannot see it.
//!
//! We never reset torch's peak counter, since the job may be reading it. So it gives a phase's
//! peak only if it rose in that phase. Otherwise it only bounds it.

use memprof_format::{Bytes, Phase};

use super::tally::Tally;

#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// torch's current and peak figures at the last boundary.
    last: Option<(Bytes, Bytes)>,
}

impl Counters {
    pub fn total(self) -> Option<Bytes> {
        self.last.map(|(current, _)| current)
    }

    /// Counts what happened in `phase` since the last reading.
    pub fn read(&mut self, tally: &mut Tally, phase: Phase, current: Bytes, peak: Bytes) {
        let Some((current_before, peak_before)) = self.last.replace((current, peak)) else { return };
        let (least, most) = match peak.cmp(&peak_before) {
            std::cmp::Ordering::Greater => (peak, Some(peak)),
            std::cmp::Ordering::Equal => (current, Some(peak)),
            // The job reset the counter, which hides whatever came before that.
            std::cmp::Ordering::Less => (peak, None),
        };
        tally.count(phase, current - current_before, least, most);
    }
}

#[cfg(test)]
mod tests {
    use memprof_format::{Device, Micros};

    use super::*;
    use crate::Position;

    fn peak_and_slack(before: (i64, i64), after: (i64, i64)) -> (i64, Option<i64>) {
        let (mut counters, mut tally) = (Counters::default(), Tally::default());
        counters.read(&mut tally, Phase::Forward, Bytes(before.0), Bytes(before.1));
        tally.open(Phase::Forward, Micros(0), Bytes(before.0));
        counters.read(&mut tally, Phase::Forward, Bytes(after.0), Bytes(after.1));
        let row = tally.take_rows(Device::Cuda(0), Position::default()).next().unwrap();
        assert_eq!(row.net_bytes, Bytes(after.0 - before.0));
        (row.peak_bytes.0, row.slack_bytes.map(|slack| slack.0))
    }

    #[test]
    fn a_peak_is_exact_only_where_torchs_own_rose() {
        assert_eq!(peak_and_slack((10, 50), (20, 70)), (70, Some(0)));
        assert_eq!(peak_and_slack((10, 50), (20, 50)), (20, Some(30)));
        assert_eq!(peak_and_slack((30, 50), (20, 50)), (30, Some(20)));
        assert_eq!(peak_and_slack((10, 50), (20, 40)), (40, None));
    }
}
