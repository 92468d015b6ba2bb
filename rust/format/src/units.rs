//! Numbers that must not be mixed up. All are signed, since Spark reads unsigned columns badly.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);
    };
}

number! {
    /// A size, or a change in one. Arithmetic saturates, because sizes also come from files.
    Bytes(i64)
}
number! {
    /// A process's global rank.
    Rank(i32)
}
number! {
    /// The zero-based count of batches on a rank in a stage.
    Step(i64)
}
number! {
    /// A row of the `sites` table, within one segment.
    SiteId(i32)
}
number! {
    /// A row of the `stacks` table, within one segment.
    StackId(i32)
}
number! {
    /// Microseconds since the Unix epoch.
    Micros(i64)
}

impl Micros {
    pub fn now() -> Self {
        let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self(i64::try_from(elapsed.as_micros()).unwrap_or(i64::MAX))
    }
}

impl Bytes {
    pub const ZERO: Self = Self(0);

    /// A negative size counts as none.
    #[inline]
    pub fn unsigned(self) -> u64 {
        self.0.max(0).unsigned_abs()
    }
}

impl From<u64> for Bytes {
    fn from(size: u64) -> Self {
        Self(i64::try_from(size).unwrap_or(i64::MAX))
    }
}

impl From<usize> for Bytes {
    fn from(size: usize) -> Self {
        Self(i64::try_from(size).unwrap_or(i64::MAX))
    }
}

impl Add for Bytes {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<i64> for Bytes {
    type Output = Self;
    fn mul(self, count: i64) -> Self {
        Self(self.0.saturating_mul(count))
    }
}

impl AddAssign for Bytes {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

/// Binary units with one decimal, or two from GiB up. `{:+}` gives growth a sign.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self.0 {
            ..=-1 => "-",
            1.. if f.sign_plus() => "+",
            _ => "",
        };
        let size = self.0.unsigned_abs();
        let text = [(40, "TiB", 2), (30, "GiB", 2), (20, "MiB", 1), (10, "KiB", 1)]
            .into_iter()
            // What would round to 1,024 of one unit is shown in the next.
            .find(|(shift, ..)| (size + size / 20_000) >> shift > 0)
            .map_or_else(
                || format!("{sign}{size} B"),
                |(shift, unit, decimals)| {
                    format!("{sign}{:.decimals$} {unit}", size as f64 / (1_u64 << shift) as f64)
                },
            );
        f.pad(&text)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn sizes_read_as_people_write_them() {
        assert_eq!(Bytes(0).to_string(), "0 B");
        assert_eq!(Bytes(1023).to_string(), "1023 B");
        assert_eq!(Bytes((1 << 20) - 8).to_string(), "1.0 MiB");
        assert_eq!(Bytes(1536).to_string(), "1.5 KiB");
        assert_eq!(Bytes(-(64 << 20)).to_string(), "-64.0 MiB");
        assert_eq!(format!("{:+}", Bytes(5 << 28)), "+1.25 GiB");
        assert_eq!(format!("{:+}", Bytes(0)), "0 B");
    }
}
