//! What recording a whole script needs: phases without hooks, and blocks that outlive a segment.

use memprof_format::{Device, Phase};
use memprof_tap::Allocator;
use rustc_hash::FxHashMap;

use super::Engine;

impl Engine {
    /// While this is on, the first work inside a module's call opens `forward` and turns it off. A
    /// forward hook would be seen by torch.compile. Returns whether it was on.
    pub fn await_forward(&mut self, awaits: bool) -> bool {
        std::mem::replace(&mut self.awaits_forward, awaits)
    }

    pub(super) fn notice_forward(&mut self) {
        if self.sites.is_in_a_model(&mut self.outbox) {
            self.awaits_forward = false;
            self.catch_up();
            self.enter(Phase::Forward);
        }
    }

    /// Takes in the live blocks of the segment before, with their stacks. Both must still be tapping.
    pub fn inherit(&mut self, earlier: &mut Self) {
        let mut sites = FxHashMap::default();
        for meter in &mut earlier.meters {
            let allocator = match meter.device {
                Device::Cpu => Allocator::Cpu,
                Device::Cuda(index) => Allocator::Cuda(index),
            };
            let Some((tapped, index)) = meter.blocks().zip(self.tapped_index(allocator)) else { continue };
            for (address, size, site, _) in tapped.live() {
                let inherit = || self.sites.inherit(&earlier.sites, site, &mut self.outbox);
                let site = *sites.entry(site).or_insert_with(inherit);
                self.meters[index].adopt(self.phase, address, size, site);
            }
        }
    }
}
