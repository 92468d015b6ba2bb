//! Tags a step's gradients, or its batch, in one call.

use crate::{Fault, OwnerList, Recorder, TagHistory};

impl Recorder {
    /// Tags all of the blocks or none, and says which. Until `history` has a failure, a steady job does not wait to
    /// hear, and the blocks that can be tagged are.
    pub fn tag_each(
        &self,
        addresses: Vec<Option<usize>>,
        owners: OwnerList,
        history: TagHistory,
    ) -> Result<bool, Fault> {
        if owners.missing(&addresses).next().is_some() {
            return Ok(false);
        }
        if history.has_failed() || !self.inbox(|inbox| inbox.is_steady())? {
            return self
                .with(|engine| history.note(engine.devices().tag_each(&owners.paired_with(&addresses))));
        }
        self.later(move |engine| {
            let pairs = owners.paired_with(&addresses);
            if !history.note(engine.devices().tag_each(&pairs)) {
                for (address, owner) in pairs {
                    engine.devices().tag(address, owner);
                }
            }
        })?;
        Ok(true)
    }
}
