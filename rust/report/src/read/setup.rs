//! What a run is: its name, its script and its settings.

use memprof_format::tables::{SegmentRow, SettingsRow};
use memprof_format::{SegmentReader, StageKind};

use super::migrate;
use crate::model::Setup;

/// Goes by one rank's first stage that fits, or else by its first that has a batch, or else by its last.
pub fn of(segments: &[SegmentReader]) -> Setup {
    let mut chosen = None;
    for segment in segments {
        let identity = segment.last::<SegmentRow>().unwrap_or_default();
        let fits = identity.stage == StageKind::Fit;
        let has_batch = |(_, settings): &(SegmentRow, SettingsRow)| settings.batch_shape.is_some();
        if fits || !chosen.as_ref().is_some_and(has_batch) {
            chosen = Some((identity, segment.last().unwrap_or_default()));
        }
        if fits {
            break;
        }
    }
    let Some((identity, settings)) = chosen else { return Setup::default() };
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    Setup {
        framework: Some(migrate::framework(&identity)),
        name: identity.name,
        script: identity.script,
        batch_size: settings.batch_size.or(settings.eval_batch_size),
        batch_shape: settings.batch_shape,
        accumulation: settings.accumulation,
        precision: settings.precision,
        strategy: given(identity.strategy),
        optimizers: settings.optimizers.into_iter().flatten().map(|optimizer| optimizer.name).collect(),
        allocator: settings.allocator.and_then(given),
        versions: given(identity.versions),
    }
}
