//! Thresholds as exact fractions, so that no verdict depends on how a float rounds.

use std::cmp::Ordering;

use memprof_format::Bytes;

/// A threshold relative to a size or a count. It is used as in `part >= THRESHOLD.of(whole)`.
#[derive(Clone, Copy)]
pub struct Ratio {
    numerator: i32,
    denominator: i32,
}

/// A ratio of something, which compares exactly with sizes and counts.
#[derive(Clone, Copy)]
pub struct Portion {
    scaled: i128,
    denominator: i128,
}

/// A size or a count.
pub trait Quantity: Copy {
    fn number(self) -> i64;
}

impl Ratio {
    /// # Panics
    /// If the denominator is not positive.
    pub const fn new(numerator: i32, denominator: i32) -> Self {
        assert!(denominator > 0);
        Self { numerator, denominator }
    }

    #[inline]
    pub fn of(self, whole: impl Quantity) -> Portion {
        let scaled = i128::from(whole.number()) * i128::from(self.numerator);
        Portion { scaled, denominator: self.denominator.into() }
    }

    /// As [`Self::of`], rounded toward zero to a whole number.
    pub fn truncated(self, whole: i64) -> i64 {
        let portion = self.of(whole);
        i64::try_from(portion.scaled / portion.denominator).unwrap_or(i64::MAX)
    }

    /// For rates, which are floats to begin with.
    pub fn is_reached(self, part: f64, whole: f64) -> bool {
        part * f64::from(self.denominator) >= whole * f64::from(self.numerator)
    }
}

macro_rules! quantity {
    ($type:ty, $number:expr) => {
        impl Quantity for $type {
            fn number(self) -> i64 {
                $number(self)
            }
        }

        impl PartialEq<Portion> for $type {
            fn eq(&self, portion: &Portion) -> bool {
                self.partial_cmp(portion) == Some(Ordering::Equal)
            }
        }

        impl PartialOrd<Portion> for $type {
            #[inline]
            fn partial_cmp(&self, portion: &Portion) -> Option<Ordering> {
                Some((i128::from(self.number()) * portion.denominator).cmp(&portion.scaled))
            }
        }
    };
}

quantity!(Bytes, |bytes: Bytes| bytes.0);
quantity!(i64, std::convert::identity);

#[cfg(test)]
mod tests {
    use super::*;

    const THIRD: Ratio = Ratio::new(1, 3);

    #[test]
    fn a_portion_is_not_rounded() {
        assert!(Bytes(33) < THIRD.of(Bytes(100)) && Bytes(34) > THIRD.of(Bytes(100)));
        assert!(Bytes(33) == THIRD.of(Bytes(99)));
        assert_eq!(THIRD.truncated(101), 33);
    }

    #[test]
    fn sizes_from_a_corrupt_file_do_not_overflow() {
        assert!(i64::MAX < Ratio::new(3, 2).of(i64::MAX) && i64::MIN < THIRD.of(i64::MIN));
    }
}
