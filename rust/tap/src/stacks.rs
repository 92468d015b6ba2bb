//! Interns Python stacks as a tree, so that one integer names a whole stack.
//!
//! A stack shares most of its frames with the last, and only the rest is looked up. That goes by the addresses
//! of code objects, and is forgotten when one dies. A function's names are copied at first sight, and outlive it.

use std::collections::HashMap;

use rustc_hash::FxHashMap;

use crate::Interpreter;
use crate::python::{CodeView, LineTable, RawFrame, Text, deaths};

/// Some programs never stop making new stacks, as with recursion that depends on the data. Once there are
/// this many frames, new stacks are shortened. With all that is kept for it, a frame takes about 500 bytes.
const WHOLE_STACK_NODES: usize = 12_000;
/// A large model has that many in its ordinary stacks, so the limit rises with each known receiver.
const NODES_PER_RECEIVER: usize = 64;
/// Shortened stacks may add this many frames. Only code that is generated without end gets that far.
const SHORT_STACK_NODES: usize = 20_000;
/// The table of code objects by address is begun afresh at this size.
const MAX_CODE_ADDRESSES: usize = 50_000;

/// Says what a function is to the caller of [`Stacks::capture`]. A shortened stack keeps the innermost
/// frame of each part, which is a number below 8, and no frame that has none.
pub trait PartOf: FnMut(CodeId, &Function) -> Option<u8> {}
impl<F: FnMut(CodeId, &Function) -> Option<u8>> PartOf for F {}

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

/// A function, or a synthetic frame, which has an empty `file`.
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
    synthetic: FxHashMap<&'static str, CodeId>,
    nodes: Vec<Node>,
    node_ids: FxHashMap<Node, NodeId>,
    watched: usize,
    receivers: FxHashMap<usize, u32>,
    frames: Vec<RawFrame>,
    /// The last stack that was walked, outermost first.
    last: Vec<(RawFrame, NodeId)>,
    last_root: Option<NodeId>,
    deaths: u64,
}

impl Stacks {
    /// The names of the synthetic frames at the root of a shortened stack, and of one that found no room at all.
    pub const SHORTENED: &'static str = "<callers not kept>";
    pub const TOO_MANY: &'static str = "<too many stacks>";

    /// The part of a function under which no frames are kept. A compiler's would soon fill the tree.
    pub const OPAQUE: u8 = 7;

    /// Without an interpreter, every stack is empty.
    pub fn new(interpreter: Option<Interpreter>) -> Self {
        Self { interpreter, ..Self::default() }
    }

    /// In frames of the code object at `code`, looks the first argument's address up in `receivers`.
    pub fn watch(&mut self, code: usize, receivers: impl IntoIterator<Item = (usize, u32)>) {
        self.watched = code;
        self.receivers = receivers.into_iter().collect();
        self.last.clear();
    }

    /// The calling thread's stack, hung under `root`. That is `root` itself if it has no frames.
    pub fn capture(&mut self, root: Option<NodeId>, mut part_of: impl PartOf) -> Option<NodeId> {
        let Some(interpreter) = self.interpreter else { return root };
        let mut frames = std::mem::take(&mut self.frames);
        interpreter.walk(self.watched, &mut frames);
        if (root, deaths::count()) != (self.last_root, self.deaths) {
            (self.last_root, self.deaths) = (root, deaths::count());
            self.last.clear();
        }
        let shared =
            self.last.iter().zip(frames.iter().rev()).take_while(|((last, _), new)| last == *new).count();
        self.last.truncate(shared);
        let mut stack = self.last.last().map(|(_, node)| *node).or(root);
        for frame in frames.iter().rev().skip(shared) {
            let node = self
                .node_of(&interpreter, stack, frame)
                .and_then(|node| self.intern_within(node, self.limit()));
            let Some(node) = node else {
                let short = self.shorten(&interpreter, &frames, root, part_of);
                stack = Some(short.unwrap_or_else(|| self.synthetic(None, Self::TOO_MANY)));
                break;
            };
            stack = Some(node);
            let code = self.node(node).code;
            if part_of(code, self.code(code)) == Some(Self::OPAQUE) {
                break;
            }
            self.last.push((*frame, node));
        }
        self.frames = frames;
        stack
    }

    /// Interns a few of `frames`, which are the calling thread's, innermost first.
    fn shorten(
        &mut self,
        interpreter: &Interpreter,
        frames: &[RawFrame],
        root: Option<NodeId>,
        mut part_of: impl PartOf,
    ) -> Option<NodeId> {
        const RECEIVER: u16 = 1 << 8;
        let (mut kept, mut seen) = (Vec::new(), 0_u16);
        for frame in frames {
            let node = self.node_of(interpreter, None, frame)?;
            let part = match node.receiver {
                Some(Receiver::Known(_)) => RECEIVER,
                _ => part_of(node.code, self.code(node.code)).map_or(0, |part| 1 << part),
            };
            if part & !seen != 0 {
                kept.push(node);
                seen |= part;
            }
        }
        let root = self.synthetic(root, Self::SHORTENED);
        let limit = self.limit() + SHORT_STACK_NODES;
        kept.iter()
            .rev()
            .try_fold(root, |parent, node| self.intern_within(Node { parent: Some(parent), ..*node }, limit))
    }

    /// Whether any stack has been shortened.
    pub fn has_shortened(&self) -> bool {
        self.synthetic.contains_key(Self::SHORTENED)
    }

    /// How many frames whole stacks may take.
    pub fn limit(&self) -> usize {
        WHOLE_STACK_NODES + self.receivers.len() * NODES_PER_RECEIVER
    }

    /// Whether the calling thread has a frame of the watched code.
    pub fn is_in_watched_code(&self) -> bool {
        self.interpreter.as_ref().is_some_and(|python| python.is_in(self.watched))
    }

    /// Interns a stack of `other`, without its receivers.
    pub fn import(&mut self, other: &Self, stack: NodeId) -> Option<NodeId> {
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
    pub fn synthetic(&mut self, parent: Option<NodeId>, name: &'static str) -> NodeId {
        let code = *self.synthetic.entry(name).or_insert_with(|| {
            self.codes.push(Function { function: name.to_owned(), ..Function::default() });
            CodeId(last_index(&self.codes))
        });
        self.intern(Node { parent, code, line: 0, receiver: None })
    }

    /// A frame that is known by its names, and was not seen running. `None` if there is no room.
    pub fn described(&mut self, parent: Option<NodeId>, file: &str, name: &str, line: i32) -> Option<NodeId> {
        let text = |text: &str| (text.as_bytes().into(), 1);
        let identity =
            Identity { file: text(file), function: text(name), first_line: line, ..Identity::default() };
        let code = *self.code_like.entry(identity).or_insert_with_key(|identity| {
            let (file, function, identity) = (file.to_owned(), name.to_owned(), identity.clone());
            let lines = LineTable::default();
            self.codes.push(Function { file, function, first_line: line, last_line: line, lines, identity });
            CodeId(last_index(&self.codes))
        });
        self.intern_within(Node { parent, code, line, receiver: None }, self.limit())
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

    /// `frame` must be from this thread's latest walk. `None` if its function is new and there is no room.
    fn node_of(
        &mut self,
        interpreter: &Interpreter,
        parent: Option<NodeId>,
        frame: &RawFrame,
    ) -> Option<Node> {
        // SAFETY: no Python code has run since the walk, and none runs in this function.
        let view = unsafe { interpreter.view(frame) };
        let known = self.code_at.get(&frame.code).filter(|id| self.code(**id).identity.view() == view);
        let code = match known {
            Some(code) => *code,
            None if self.nodes.len() >= self.limit() + SHORT_STACK_NODES => return None,
            None => self.intern_code(interpreter, frame.code, &view),
        };
        let line = self.code(code).lines.line(frame.instruction).unwrap_or(view.first_line);
        let receiver = (frame.receiver != 0).then(|| {
            self.receivers.get(&frame.receiver).map_or(Receiver::Unknown, |id| Receiver::Known(*id))
        });
        Some(Node { parent, code, line, receiver })
    }

    fn intern_within(&mut self, node: Node, limit: usize) -> Option<NodeId> {
        if self.nodes.len() < limit { Some(self.intern(node)) } else { self.node_ids.get(&node).copied() }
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
        if self.code_at.len() >= MAX_CODE_ADDRESSES {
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
