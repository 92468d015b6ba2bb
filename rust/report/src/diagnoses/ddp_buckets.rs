//! DDP's buckets are a second copy of the gradients, which `gradient_as_bucket_view` would save.

use memprof_format::tables::{BlockGroup, PeakRow};
use memprof_format::{Bytes, Category, Framework, Phase};

use crate::advice::{ask, finding_at, fixes};
use crate::evidence::DeviceEvidence;
use crate::model::{Asks, Finding, FindingCode, Label, Ratio};

/// Views are worth a change of strategy if they lower the peak by this size and by this share.
const MIN_SAVING: Bytes = Bytes(1 << 20);
const MIN_SAVING_SHARE: Ratio = Ratio::new(1, 20);

fn gradients(peak: &PeakRow) -> impl Iterator<Item = &BlockGroup> {
    peak.blocks.iter().filter(|group| group.category == Category::Gradients)
}

pub fn check(evidence: &DeviceEvidence<'_>) -> Option<Finding> {
    // The batches that DDP does not sync make gradients of their own, with views or without. And Hugging Face's
    // Trainer has no argument for views.
    let settings = evidence.settings;
    if settings.accumulation > Some(1)
        || settings.schedules_accumulation == Some(true)
        || evidence.stage.framework == Framework::Transformers
    {
        return None;
    }
    let is_bucket = |group: &&BlockGroup| {
        group.category == Category::Communication && evidence.sites.site(group.site).is_work_of(&[Label::Ddp])
    };
    let buckets = |peak: &PeakRow| peak.blocks.iter().filter(is_bucket).map(BlockGroup::bytes).sum::<Bytes>();
    let highest = evidence.highest(|peak| !peak.first_step).filter(|_| evidence.trains_here)?;
    let with_views = |peak: &&PeakRow| {
        // Even with views, backward makes each gradient before it is copied into its bucket, so one is extra.
        let largest =
            gradients(peak).map(|group| group.block_bytes).max().filter(|_| peak.phase == Phase::Backward);
        let doubled = gradients(peak).map(BlockGroup::bytes).sum::<Bytes>().min(buckets(peak));
        peak.bytes - (doubled - largest.unwrap_or_default()).max(Bytes::ZERO)
    };
    let saved = highest.bytes
        - evidence.peaks.iter().filter(|peak| !peak.first_step).map(with_views).max().unwrap_or_default();
    if saved < MIN_SAVING_SHARE.of(highest.bytes) || saved < MIN_SAVING {
        return None;
    }
    Some(Finding {
        bytes: Some(saved),
        message: fixes::ddp_buckets(buckets(highest), saved, highest.bytes),
        question: ask(evidence, Asks::BucketViews),
        fix: match evidence.stage.framework {
            Framework::Lightning | Framework::Fabric => {
                "Give DDPStrategy gradient_as_bucket_view=True, beside the arguments that it has."
            }
            Framework::Script | Framework::Transformers => {
                "Pass gradient_as_bucket_view=True to DistributedDataParallel."
            }
        }
        .to_owned(),
        figures: [("bucket_bytes", buckets(highest).0)].into(),
        ..finding_at(FindingCode::DdpBuckets, evidence, None)
    })
}
