//! What a block keeps of the site that made it.

use std::sync::Arc;

use memprof_format::{Phase, SiteId};

/// What a block's category depends on, apart from its owner and its age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Communication,
    BeforeRecording,
    Forward,
    /// The framework moves the model to or from its device.
    MovingTheModel,
    Other,
}

/// A line, or the label of work that has none.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Location {
    Line(String, i32),
    Label(Arc<str>),
}

impl Location {
    /// A file and a line, or else a label.
    pub fn columns(&self) -> (Option<String>, Option<i32>, Option<String>) {
        match self {
            Self::Line(file, line) => (Some(file.clone()), Some(*line), None),
            Self::Label(label) => (None, None, Some(label.to_string())),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub id: SiteId,
    /// The id of its [`GrowthSite`].
    pub growth: SiteId,
    /// Numbers its [`Location`], which many sites share.
    pub location: u32,
    pub purpose: Purpose,
    pub phase: Phase,
}

/// The sites whose growth is followed together, by the id of the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GrowthSite {
    pub id: SiteId,
    pub in_validation: bool,
}

impl Site {
    pub const BEFORE_RECORDING: Self = Self::by_itself(0, Purpose::BeforeRecording, Phase::Setup);
    pub const UNEXPLAINED: Self = Self::by_itself(1, Purpose::Other, Phase::Setup);

    /// A site that shares neither its location nor its growth.
    pub const fn by_itself(id: i32, purpose: Purpose, phase: Phase) -> Self {
        Self { id: SiteId(id), growth: SiteId(id), location: id.unsigned_abs(), purpose, phase }
    }

    pub fn growth_site(self) -> GrowthSite {
        GrowthSite { id: self.growth, in_validation: self.phase == Phase::Validation }
    }
}

/// Where a list by site has this one.
pub fn index_of(site: SiteId) -> usize {
    site.0.unsigned_abs() as usize
}
