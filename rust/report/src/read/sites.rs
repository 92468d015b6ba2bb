//! One segment's sites and stacks: what an id means.

use std::sync::Arc;

use memprof_format::tables::{SiteRow, StackRow};
use memprof_format::{Phase, SegmentReader, SiteId, StackId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Place, StackLine};

const MAX_STACK: usize = 32;

pub struct CallSite {
    pub place: Place,
    pub module: Arc<str>,
    pub phase: Phase,
    pub via: Option<Arc<str>>,
    stack: Option<StackId>,
}

pub struct SourceFrame {
    pub place: Place,
    pub function: Arc<str>,
    parent: Option<StackId>,
    nearest_line: Option<StackId>,
}

pub struct SiteIndex {
    by_id: FxHashMap<SiteId, CallSite>,
    frames: FxHashMap<StackId, SourceFrame>,
    /// Stands for a site whose row was in a damaged file.
    lost: CallSite,
}

impl SiteIndex {
    pub fn read(segment: &SegmentReader) -> Self {
        let mut texts = FxHashSet::<Arc<str>>::default();
        let mut share = |text: String| {
            texts.get(text.as_str()).cloned().unwrap_or_else(|| {
                let shared = Arc::<str>::from(text);
                texts.insert(shared.clone());
                shared
            })
        };
        let (mut sites, mut frames) = (FxHashMap::default(), FxHashMap::default());
        segment.scan(|row: SiteRow| {
            let place =
                Place { file: row.file.map(&mut share), line: row.line, label: row.label.map(&mut share) };
            sites.insert(
                row.site,
                CallSite {
                    place,
                    module: share(row.module),
                    phase: row.phase,
                    via: row.via.map(&mut share),
                    stack: row.stack,
                },
            );
        });
        segment.scan(|row: StackRow| {
            let place = Place { file: Some(share(row.file)), line: Some(row.line), label: None };
            // Ids only fall along these links, so that a corrupt file cannot make a walk endless.
            let parent = row.parent.filter(|parent| *parent < row.stack);
            let nearest_line = row.line_frame.filter(|line| *line <= row.stack);
            frames.insert(
                row.stack,
                SourceFrame { place, function: share(row.function), parent, nearest_line },
            );
        });
        let lost = Place { file: None, line: None, label: Some("lost with a damaged file".into()) };
        Self {
            by_id: sites,
            frames,
            lost: CallSite { place: lost, module: "".into(), phase: Phase::Setup, via: None, stack: None },
        }
    }

    pub fn site(&self, id: SiteId) -> &CallSite {
        self.by_id.get(&id).unwrap_or(&self.lost)
    }

    /// As [`Self::lines`], for a finding.
    pub fn stack(&self, id: SiteId) -> Vec<StackLine> {
        let line = |frame: &SourceFrame| {
            Some(StackLine {
                file: frame.place.file.clone()?,
                line: frame.place.line?,
                function: frame.function.clone(),
            })
        };
        self.lines(self.site(id)).filter_map(line).take(MAX_STACK).collect()
    }

    /// Whether both have a line, and the same lines of the job's own code lead to it.
    pub fn have_one_stack(&self, sites: [SiteId; 2]) -> bool {
        let [first, second] = sites.map(|site| self.lines(self.site(site)).map(|frame| &frame.place));
        let mut first = first.peekable();
        first.peek().is_some() && first.eq(second)
    }

    /// The site's line, and then each line that called it.
    pub fn lines(&self, site: &CallSite) -> impl Iterator<Item = &SourceFrame> {
        let line_of = |stack: Option<StackId>| self.frames.get(&self.frames.get(&stack?)?.nearest_line?);
        std::iter::successors(line_of(site.stack), move |frame| line_of(frame.parent))
    }
}
