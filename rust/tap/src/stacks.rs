//! Interns Python stacks as a tree, so that one integer names a whole stack.
//!
//! Steps repeat, so nearly every stack is known by its fingerprint. A new one shares most of its frames
//! with the last, and only the rest is looked up. Both shortcuts go by the addresses of code objects,
//! and are forgotten when one dies. A function's names are copied at first sight, and outlive it.

use std::collections::HashMap;

use rustc_hash::FxHashMap;

use crate::Interpreter;
use crate::python::{CodeView, LineTable, RawFrame, Text, deaths};

/// Bounds memory in programs that never stop making new stacks.
const MAX_NODES: usize = 500_000;

/// A stack. Ids count from zero, and a parent's is lower than its child's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u32);

/// A function. Ids count from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeId(pub u32);

/// The innermost frame of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: Option<NodeId>,
    pub code: CodeId,
    pub line: i32,
    /// Set in frames of the code that [`Stacks::watch`] was given.
    pub receiver: Option<Receiver>,
}

/// The first argument of a watched frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Receiver {
    /// With the number that its address was given.
    Known(u32),
    Unknown,
}

/// A function, or a made-up frame, which has an empty `file`.
#[derive(Clone, Default)]
pub struct Function {
    pub file: String,
    pub function: String,
    pub first_line: i32,
    pub last_line: i32,
    lines: LineTable,
    identity: Identity,
}

/// An owned [`CodeView`].
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Identity {
    file: (Box<[u8]>, usize),
    function: (Box<[u8]>, usize),
    first_line: i32,
    line_table: Box<[u8]>,
}

impl Identity {
    fn copy(view: &CodeView<'_>) -> Self {
        Self {
            file: (view.file.bytes.into(), view.file.width),
            function: (view.function.bytes.into(), view.function.width),
            first_line: view.first_line,
            line_table: view.line_table.into(),
        }
    }

    fn view(&self) -> CodeView<'_> {
        CodeView {
            file: Text { bytes: &self.file.0, width: self.file.1 },
            function: Text { bytes: &self.function.0, width: self.function.1 },
            first_line: self.first_line,
            line_table: &self.line_table,
        }
    }
}

/// Every stack seen so far.
#[derive(Default)]
pub struct Stacks {
    interpreter: Option<Interpreter>,
    codes: Vec<Function>,
    code_at: FxHashMap<usize, CodeId>,
    code_like: HashMap<Identity, CodeId>,
    made_up: FxHashMap<&'static str, CodeId>,
    nodes: Vec<Node>,
    node_ids: FxHashMap<Node, NodeId>,
    watched: usize,
    receivers: FxHashMap<usize, u32>,
    frames: Vec<RawFrame>,
    /// The last stack that was walked, outermost first.
    last: Vec<(RawFrame, NodeId)>,
    last_root: Option<NodeId>,
    by_fingerprint: FxHashMap<(u64, Option<NodeId>), Option<NodeId>>,
    deaths: u64,
}

impl Stacks {
    /// The name of the made-up frame that stands for stacks past the limit.
    pub const TOO_MANY: &'static str = "<too many stacks>";

    /// Without an interpreter, every stack is empty.
    pub fn new(interpreter: Option<Interpreter>) -> Self {
        Self { interpreter, ..Self::default() }
    }

    /// In frames of the code object at `code`, looks the first argument's address up in `receivers`.
    pub fn watch(&mut self, code: usize, receivers: impl IntoIterator<Item = (usize, u32)>) {
        self.watched = code;
        self.receivers = receivers.into_iter().collect();
        self.forget_addresses();
    }

    /// The calling thread's stack, hung under `root`. That is `root` itself if it has no frames.
    #[inline]
    pub fn capture(&mut self, root: Option<NodeId>) -> Option<NodeId> {
        let fingerprint = self.interpreter.as_ref().and_then(|python| python.fingerprint(self.watched));
        let Some(fingerprint) = fingerprint else { return root };
        if self.deaths != deaths::count() || self.by_fingerprint.len() >= MAX_NODES {
            self.forget_addresses();
        }
        if let Some(stack) = self.by_fingerprint.get(&(fingerprint, root)) {
            return *stack;
        }
        let stack = self.walk(root);
        self.by_fingerprint.insert((fingerprint, root), stack);
        stack
    }

    #[cold]
    fn forget_addresses(&mut self) {
        self.deaths = deaths::count();
        self.by_fingerprint = FxHashMap::default();
        self.last.clear();
    }

    #[cold]
    fn walk(&mut self, root: Option<NodeId>) -> Option<NodeId> {
        let interpreter = self.interpreter?;
        let mut frames = std::mem::take(&mut self.frames);
        interpreter.walk(self.watched, &mut frames);
        if root != std::mem::replace(&mut self.last_root, root) {
            self.last.clear();
        }
        let shared =
            self.last.iter().zip(frames.iter().rev()).take_while(|((last, _), new)| last == *new).count();
        self.last.truncate(shared);
        let mut stack = self.last.last().map(|(_, node)| *node).or(root);
        for frame in frames.iter().rev().skip(shared) {
            // SAFETY: the frame is from the walk above, and no Python code runs in this function.
            let view = unsafe { interpreter.view(frame) };
            let Some(node) = self.intern_frame(&interpreter, stack, frame, &view) else {
                stack = Some(self.made_up(None, Self::TOO_MANY));
                break;
            };
            self.last.push((*frame, node));
            stack = Some(node);
        }
        self.frames = frames;
        stack
    }

    /// Whether the calling thread has a frame of the watched code.
    pub fn is_in_watched_code(&self) -> bool {
        self.interpreter.as_ref().is_some_and(|python| python.is_in(self.watched))
    }

    /// Interns a stack of `other`, without its receivers.
    pub fn graft(&mut self, other: &Self, stack: NodeId) -> Option<NodeId> {
        let parent = |node: &Node| node.parent.map(|parent| other.node(parent));
        let nodes: Vec<_> = std::iter::successors(Some(other.node(stack)), parent).collect();
        nodes.iter().rev().fold(None, |parent, node| {
            let code = other.code(node.code);
            let known = self.code_like.get(&code.identity).filter(|_| !code.file.is_empty()).copied();
            let code = known.unwrap_or_else(|| {
                self.codes.push(code.clone());
                self.code_like.insert(code.identity.clone(), CodeId(last_index(&self.codes)));
                CodeId(last_index(&self.codes))
            });
            Some(self.intern(Node { parent, code, line: node.line, receiver: None }))
        })
    }

    /// A frame that stands for something other than Python code.
    pub fn made_up(&mut self, parent: Option<NodeId>, name: &'static str) -> NodeId {
        let code = *self.made_up.entry(name).or_insert_with(|| {
            self.codes.push(Function { function: name.to_owned(), ..Function::default() });
            CodeId(last_index(&self.codes))
        });
        self.intern(Node { parent, code, line: 0, receiver: None })
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, id: NodeId) -> Node {
        self.nodes[id.0 as usize]
    }

    pub fn code(&self, id: CodeId) -> &Function {
        &self.codes[id.0 as usize]
    }

    /// `None` if the frame is new and there is no room for it.
    fn intern_frame(
        &mut self,
        interpreter: &Interpreter,
        parent: Option<NodeId>,
        frame: &RawFrame,
        view: &CodeView<'_>,
    ) -> Option<NodeId> {
        let full = self.nodes.len() >= MAX_NODES;
        let known = self.code_at.get(&frame.code).filter(|id| self.code(**id).identity.view() == *view);
        let code = match known {
            Some(code) => *code,
            None if full => return None,
            None => self.intern_code(interpreter, frame.code, view),
        };
        let line = self.code(code).lines.line(frame.instruction).unwrap_or(view.first_line);
        let receiver = (frame.receiver != 0).then(|| {
            self.receivers.get(&frame.receiver).map_or(Receiver::Unknown, |id| Receiver::Known(*id))
        });
        let node = Node { parent, code, line, receiver };
        if full { self.node_ids.get(&node).copied() } else { Some(self.intern(node)) }
    }

    fn intern_code(&mut self, interpreter: &Interpreter, address: usize, view: &CodeView<'_>) -> CodeId {
        let id = *self.code_like.entry(Identity::copy(view)).or_insert_with_key(|identity| {
            let (file, function, lines) =
                (view.file.decode(), view.function.decode(), interpreter.lines(view));
            self.codes.push(Function {
                file,
                function,
                first_line: view.first_line,
                last_line: lines.last_line().unwrap_or(view.first_line),
                lines,
                identity: identity.clone(),
            });
            CodeId(last_index(&self.codes))
        });
        if self.code_at.len() >= MAX_NODES {
            self.code_at.clear();
        }
        self.code_at.insert(address, id);
        id
    }

    fn intern(&mut self, node: Node) -> NodeId {
        *self.node_ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            NodeId(last_index(&self.nodes))
        })
    }
}

fn last_index<T>(items: &[T]) -> u32 {
    u32::try_from(items.len() - 1).expect("tables are bounded far below this")
}
