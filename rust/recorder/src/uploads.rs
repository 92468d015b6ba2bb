//! Knows a plain loop's batch on the GPU, where only the loop's own variables have it.
//!
//! The batch is seen on the host as it is fetched. `tensor.to(device)` allocates a block and at once copies into it.

use memprof_format::Bytes;

use crate::devices::Devices;
use crate::tapped::Tag;

#[derive(Default)]
pub struct Uploads {
    /// The tensors of the latest batch that have not been uploaded, in its order.
    expected: Vec<(Bytes, Tag)>,
    /// The address of the newest block on a GPU, unless something has been copied since.
    newest: Option<usize>,
}

impl Uploads {
    pub fn expect(&mut self, tensors: Vec<(Bytes, Tag)>) {
        *self = Self { expected: tensors, newest: None };
    }

    pub fn allocated(&mut self, address: usize) {
        self.newest = Some(address);
    }

    pub fn uploaded(&mut self, size: Bytes, devices: &mut Devices<'_>) {
        let wanted = self.expected.iter().position(|(expected, _)| *expected == size);
        if let Some((address, at)) = self.newest.take().zip(wanted)
            && devices.block_bytes(address).is_some_and(|block| block >= size)
        {
            devices.tag(address, &self.expected.remove(at).1);
        }
    }
}
