//! What some objects cost.

#[derive(Clone, Copy, Default)]
pub struct Weight {
    /// Bytes of private host memory that torch's allocator has not reported, and those that it has.
    pub host: f64,
    pub tensors: f64,
    /// Bytes on a GPU, from an allocator other than torch's.
    pub device: f64,
    /// Objects of native libraries, which may own any amount of memory.
    pub natives: f64,
    /// Nodes of autograd graphs.
    pub nodes: f64,
    /// The part of `host` to which, within long containers, only one reference leads.
    pub unshared: f64,
    /// The sum of the hashes of samples of their data, by which two ranks can tell that they have the same.
    pub digest: u32,
}

impl Weight {
    pub fn add(&mut self, other: Self, times: f64) {
        self.host += other.host * times;
        self.tensors += other.tensors * times;
        self.device += other.device * times;
        self.natives += other.natives * times;
        self.nodes += other.nodes * times;
        self.unshared += other.unshared * times;
        self.digest = self.digest.wrapping_add(other.digest);
    }

    pub fn figures(self) -> [f64; 6] {
        [self.host, self.tensors, self.device, self.natives, self.nodes, self.unshared]
    }
}
