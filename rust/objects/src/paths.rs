//! Gives each path from a variable a number. The items of a container share one path, so there are few.

use std::hash::{BuildHasher, BuildHasherDefault};

use rustc_hash::{FxHashMap, FxHasher};

use crate::links::Link;

/// A path goes no further than this many steps.
const MAX_STEPS: usize = 24;
/// A step that comes more often than this makes a chain of objects, whose head is the holder. Wrappers give
/// paths such as `model.model.model.layers`.
const MAX_REPEATS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PathId(u32);

impl PathId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub struct Path {
    pub id: PathId,
    /// All that lies behind it has the same path.
    pub is_closed: bool,
}

struct Step {
    parent: Option<PathId>,
    text: std::ops::Range<u32>,
}

#[derive(Default)]
pub struct Paths {
    steps: Vec<Step>,
    /// The texts of all steps, one after another.
    texts: String,
    /// By the parent and the hash of the step's text.
    known: FxHashMap<(Option<PathId>, u64), Path>,
}

impl Paths {
    pub fn root(&mut self, name: &str) -> Path {
        let start = self.texts.len();
        self.texts.push_str(name);
        self.intern(None, start, false)
    }

    /// With `exactly`, an item that is one of many gets a path of its own.
    pub fn extend(&mut self, path: Path, link: &Link<'_>, exactly: bool) -> Path {
        if path.is_closed || matches!(link, Link::Internal("")) {
            return path;
        }
        let start = self.texts.len();
        link.spell(&mut self.texts, exactly);
        self.intern(Some(path.id), start, !matches!(link, Link::Registered(_)) && !link.is_one_of_many())
    }

    /// The step's text has been added to `texts`, from `start`.
    #[allow(clippy::cast_possible_truncation, reason = "a walk meets far fewer than 2^32 objects")]
    fn intern(&mut self, parent: Option<PathId>, start: usize, can_be_a_chain: bool) -> Path {
        let text = &self.texts[start..];
        let key = (parent, BuildHasherDefault::<FxHasher>::default().hash_one(text));
        if let Some(known) = self.known.get(&key) {
            self.texts.truncate(start);
            return *known;
        }
        let above = || parent.into_iter().flat_map(|parent| self.ancestors(parent));
        let same = || above().filter(|id| can_be_a_chain && self.step(*id) == text);
        let path = match same().nth(MAX_REPEATS - 1).and_then(|first| self.parent(first)) {
            Some(head) => Path { id: head, is_closed: true },
            None => Path { id: PathId(self.steps.len() as u32), is_closed: above().count() >= MAX_STEPS },
        };
        if path.id.index() == self.steps.len() {
            self.steps.push(Step { parent, text: start as u32..self.texts.len() as u32 });
        }
        self.known.insert(key, path);
        path
    }

    /// A parent's number is lower than its children's.
    #[allow(clippy::cast_possible_truncation, reason = "as above")]
    pub fn all(&self) -> impl DoubleEndedIterator<Item = PathId> + use<> {
        (0..self.steps.len() as u32).map(PathId)
    }

    pub fn parent(&self, id: PathId) -> Option<PathId> {
        self.steps[id.index()].parent
    }

    /// The path itself comes first.
    pub fn ancestors(&self, id: PathId) -> impl Iterator<Item = PathId> {
        std::iter::successors(Some(id), |id| self.parent(*id))
    }

    /// The text of its last step.
    pub fn step(&self, id: PathId) -> &str {
        let text = &self.steps[id.index()].text;
        &self.texts[text.start as usize..text.end as usize]
    }

    pub fn steps(&self, id: PathId) -> Vec<String> {
        let mut steps: Vec<_> = self.ancestors(id).map(|each| self.step(each).to_owned()).collect();
        steps.reverse();
        steps
    }

    pub fn text(&self, id: PathId) -> String {
        self.steps(id).concat()
    }
}
