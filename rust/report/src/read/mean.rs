//! A running mean of figures that may be missing.

#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f64,
    count: f64,
}

impl Mean {
    pub fn add(&mut self, value: Option<impl Into<i64>>) {
        if let Some(value) = value {
            self.merge(Self { sum: value.into() as f64, count: 1.0 });
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
    }

    pub fn value(self) -> Option<f64> {
        (self.count > 0.0).then(|| self.sum / self.count)
    }
}
