//! Says whose code a function is. The rules come from the caller, which knows torch and Lightning.

use memprof_tap::{CodeId, Function, Stacks};
use rustc_hash::FxHashMap;

/// How frames are attributed.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Prefixes of file names, each with whether frames under it can be lines. The longest match
    /// decides, and a file with no match can.
    pub paths: Vec<(String, bool)>,
    /// The first match decides.
    pub markers: Vec<Marker>,
}

/// Library code that gives a label to the work under it.
#[derive(Clone, Debug)]
pub struct Marker {
    /// A prefix of the file's name.
    pub path: String,
    /// `None` matches every function under `path`.
    pub function: Option<String>,
    pub label: String,
    pub kind: MarkerKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum MarkerKind {
    /// The framework starts this work, so no line outside it answers for it.
    Starts,
    /// The label is used only if no line called this.
    Names,
    /// As `Names`, and its blocks are for communication between ranks.
    Communicates,
    /// As `Names`, and it runs a backward.
    Differentiates,
    /// A checkpoint runs its forward again. The label is not used.
    Recomputes,
    /// As `Names`, and it runs compiled code. In backward the label is not used.
    Compiled,
    /// As `Starts`, and the frames under it are not kept.
    Compiles,
    /// A library wrote this code, though its file does not show that. The label is not used.
    Generated,
    /// The profiler's own frame around an operator. A stack counts as it would be without it.
    Watches,
    /// What torch puts between an operator's caller and such a frame.
    Wraps,
}

#[derive(Clone, Copy)]
pub enum Role {
    Line,
    Library,
    Watcher,
    Wrapper,
    /// The index of a marker.
    Marker(usize),
}

/// The rules, with the role that they have given each function so far.
#[derive(Default)]
pub struct Roles {
    rules: Rules,
    known: FxHashMap<CodeId, Role>,
}

impl Roles {
    pub fn new(rules: Rules) -> Self {
        Self { rules, known: FxHashMap::default() }
    }

    pub fn of(&mut self, code: CodeId, function: &Function) -> Role {
        *self.known.entry(code).or_insert_with(|| self.rules.role(&function.file, &function.function))
    }

    /// The innermost line, label and start of a framework's work decide what a stack is attributed to. Each
    /// has a number here, so that a shortened stack keeps those frames.
    pub fn part_in_attribution(&mut self, code: CodeId, function: &Function) -> Option<u8> {
        match self.of(code, function) {
            Role::Line => Some(0),
            Role::Marker(index) => Some(match self.marker(index).kind {
                MarkerKind::Starts => 1,
                MarkerKind::Recomputes => 3,
                MarkerKind::Differentiates => 4,
                MarkerKind::Compiles => Stacks::OPAQUE,
                _ => 2,
            }),
            Role::Library | Role::Watcher | Role::Wrapper => None,
        }
    }

    pub fn marker(&self, index: usize) -> &Marker {
        &self.rules.markers[index]
    }

    pub fn is_wrapper(&self, code: CodeId) -> bool {
        matches!(self.known.get(&code), Some(Role::Wrapper))
    }

    pub fn has_seen(&self, label: &str) -> bool {
        self.known
            .values()
            .any(|role| matches!(role, Role::Marker(index) if self.marker(*index).label == label))
    }
}

impl Rules {
    /// Whether a function's frames can be lines.
    pub fn is_line(&self, file: &str, function: &str) -> bool {
        matches!(self.role(file, function), Role::Line)
    }

    /// Whether a framework starts some work in the function, so that no line outside it answers for that.
    pub fn is_start(&self, file: &str, function: &str) -> bool {
        matches!(self.role(file, function), Role::Marker(at) if self.markers[at].kind == MarkerKind::Starts)
    }

    fn role(&self, file: &str, function: &str) -> Role {
        let marks = |marker: &Marker| {
            file.starts_with(&marker.path) && marker.function.as_ref().is_none_or(|name| name == function)
        };
        if let Some(marker) = self.markers.iter().position(marks) {
            return match self.markers[marker].kind {
                MarkerKind::Generated => Role::Library,
                MarkerKind::Watches => Role::Watcher,
                MarkerKind::Wraps => Role::Wrapper,
                _ => Role::Marker(marker),
            };
        }
        let paths = self.paths.iter().filter(|(prefix, _)| file.starts_with(prefix));
        match paths.max_by_key(|(prefix, _)| prefix.len()) {
            Some((_, false)) => Role::Library,
            _ if file.is_empty() => Role::Library,
            _ => Role::Line,
        }
    }
}
