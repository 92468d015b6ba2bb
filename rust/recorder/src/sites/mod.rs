//! Gives each event a site: its stack in its phase, booked to a line or a label, and a module.
//!
//! What a stack is booked to is worked out once, from its parent's booking and its own frame.

mod rules;

use std::sync::Arc;

use memprof_format::tables::{SiteRow, StackRow};
use memprof_format::{Phase, SiteId, StackId};
use memprof_tap::{CodeId, Interpreter, Node, NodeId, Stacks, ThreadKind, thread_kind};
use rules::Role;
pub use rules::{Marker, MarkerKind, Rules};
use rustc_hash::FxHashMap;

use crate::outbox::Outbox;
use crate::source::Excerpt;

/// Made-up frames at the root of threads that torch runs, and their labels.
const AUTOGRAD_THREAD: (&str, &str) = ("<autograd thread>", "backward");
const COLLECTIVE_THREAD: (&str, &str) = ("<collective thread>", "ddp");
/// The label of work that no line and no marker answers for.
const NO_LINE: &str = "no Python line";

/// What a block's category depends on, apart from its owner and its age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Communication,
    BeforeRecording,
    Forward,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub id: SiteId,
    /// Numbers the line or label, which many sites share.
    pub place: usize,
    pub origin: Origin,
    pub phase: Phase,
}

impl Site {
    pub const BEFORE_RECORDING: Self =
        Self { id: SiteId(0), place: 0, origin: Origin::BeforeRecording, phase: Phase::Setup };
    pub const UNEXPLAINED: Self =
        Self { id: SiteId(1), place: 1, origin: Origin::Other, phase: Phase::Setup };

    pub fn index(self) -> usize {
        self.id.0.unsigned_abs() as usize
    }
}

#[derive(Clone, Default)]
struct Booking {
    line: Option<NodeId>,
    label: Option<Arc<str>>,
    /// The label was given after the line, by library code that the line called.
    labelled_under_line: bool,
    module: Option<u32>,
    communicates: bool,
    /// The caller of the operator that the profiler is watching, while no line runs under it.
    watched_from: Option<NodeId>,
}

/// A line, or the label of work that has none.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Place {
    Line(String, i32),
    Label(Arc<str>),
}

pub struct Sites {
    stacks: Stacks,
    rules: Rules,
    roles: FxHashMap<CodeId, Role>,
    /// One for each of the stacks that has been looked at.
    bookings: Vec<Booking>,
    modules: Vec<String>,
    places: FxHashMap<Place, usize>,
    by_stack: FxHashMap<(Option<NodeId>, Phase), Site>,
    /// Each site's stack, by the site's number.
    site_stacks: Vec<Option<NodeId>>,
    /// The root of autograd's threads in the backward phase, once one has asked for it.
    backward_root: Option<NodeId>,
    backward_line: Option<NodeId>,
}

impl Sites {
    pub fn new(interpreter: Option<Interpreter>, rules: Rules, outbox: &mut Outbox) -> Self {
        let mut sites = Self {
            stacks: Stacks::new(interpreter),
            rules,
            roles: FxHashMap::default(),
            bookings: Vec::new(),
            modules: Vec::new(),
            places: FxHashMap::default(),
            by_stack: FxHashMap::default(),
            site_stacks: Vec::new(),
            backward_root: None,
            backward_line: None,
        };
        // These take the ids of `Site::BEFORE_RECORDING` and `Site::UNEXPLAINED`.
        for label in ["before recording", "unexplained"] {
            sites.add(
                None,
                Phase::Setup,
                &Booking { label: Some(label.into()), ..Booking::default() },
                outbox,
            );
        }
        sites
    }

    /// Names modules by address. `call` is the address of the code that every module call runs.
    pub fn name_modules(&mut self, call: usize, modules: Vec<(usize, String)>) {
        let mut ids: FxHashMap<String, u32> = self.modules.iter().cloned().zip(0..).collect();
        let receivers = modules.into_iter().map(|(address, name)| {
            let next = u32::try_from(ids.len()).unwrap_or(u32::MAX);
            let id = ids.entry(name).or_insert_with_key(|name| {
                self.modules.push(name.clone());
                next
            });
            (address, *id)
        });
        self.stacks.watch(call, receivers);
    }

    /// Notes the line that is about to begin backward, which on a GPU runs on another thread.
    pub fn begin_backward(&mut self, outbox: &mut Outbox) {
        let stack = self.stacks.capture(None);
        (self.backward_line, self.backward_root) = (self.booking(stack, outbox).line, None);
    }

    /// Whether any stack so far has run through a marker with this label.
    pub fn has_seen(&self, label: &str) -> bool {
        self.roles
            .values()
            .any(|role| matches!(role, Role::Marker(index) if self.rules.markers[*index].label == label))
    }

    /// The places, by the numbers that sites have for them.
    pub fn places(&self) -> FxHashMap<usize, Place> {
        self.places.iter().map(|(place, number)| (*number, place.clone())).collect()
    }

    /// Whether the calling thread is inside a module's call, and not for a data loader.
    pub fn is_in_a_model(&mut self, outbox: &mut Outbox) -> bool {
        let stack = self.stacks.capture(None);
        self.stacks.is_in_watched_code() && self.booking(stack, outbox).label.as_deref() != Some("dataloader")
    }

    /// A site for blocks that an earlier segment of this process saw being made.
    pub fn inherit(&mut self, earlier: &Self, site: Site, outbox: &mut Outbox) -> Site {
        let Some(stack) = earlier.site_stacks[site.index()] else { return Site::BEFORE_RECORDING };
        let stack = self.stacks.graft(&earlier.stacks, stack);
        let booking = self.booking(stack, outbox);
        self.request_source(booking.line, outbox);
        Site { origin: Origin::BeforeRecording, ..self.add(stack, Phase::Setup, &booking, outbox) }
    }

    /// The stack of the calling thread.
    #[inline]
    pub fn stack(&mut self, phase: Phase) -> Option<NodeId> {
        let root = match thread_kind() {
            ThreadKind::Autograd if phase == Phase::Backward => {
                let new = || self.stacks.made_up(self.backward_line, AUTOGRAD_THREAD.0);
                Some(*self.backward_root.get_or_insert_with(new))
            }
            ThreadKind::Autograd => Some(self.stacks.made_up(None, AUTOGRAD_THREAD.0)),
            ThreadKind::Collective => Some(self.stacks.made_up(None, COLLECTIVE_THREAD.0)),
            ThreadKind::Other => None,
        };
        self.stacks.capture(root)
    }

    pub fn of(&mut self, stack: Option<NodeId>, phase: Phase, outbox: &mut Outbox) -> Site {
        if let Some(site) = self.by_stack.get(&(stack, phase)) {
            return *site;
        }
        let booking = self.booking(stack, outbox);
        let site = match booking.watched_from {
            Some(caller) => self.of(Some(caller), phase, outbox),
            None => self.add(stack, phase, &booking, outbox),
        };
        self.by_stack.insert((stack, phase), site);
        self.request_source(booking.line, outbox);
        site
    }

    fn add(&mut self, stack: Option<NodeId>, phase: Phase, booking: &Booking, outbox: &mut Outbox) -> Site {
        let place = match booking.line.map(|line| self.stacks.node(line)) {
            Some(frame) => Place::Line(self.stacks.code(frame.code).file.clone(), frame.line),
            None => Place::Label(booking.label.clone().unwrap_or_else(|| NO_LINE.into())),
        };
        let (file, line, label) = match &place {
            Place::Line(file, line) => (Some(file.clone()), Some(*line), None),
            Place::Label(label) => (None, None, Some(label.to_string())),
        };
        let id = SiteId(i32::try_from(self.site_stacks.len()).unwrap_or(i32::MAX));
        self.site_stacks.push(stack);
        let module = booking.module.map(|module| self.modules[module as usize].clone()).unwrap_or_default();
        let via = booking.label.as_deref().filter(|_| file.is_some() && booking.labelled_under_line);
        let via = via.map(str::to_owned);
        outbox.sites.push(SiteRow {
            site: id,
            stack: stack.map(stack_id),
            phase,
            module,
            file,
            line,
            label,
            via,
            growth_site: None,
        });
        let origin = match phase {
            _ if booking.communicates => Origin::Communication,
            Phase::Forward => Origin::Forward,
            _ => Origin::Other,
        };
        let next = self.places.len();
        Site { id, place: *self.places.entry(place).or_insert(next), origin, phase }
    }

    /// Books and queues the stacks that are new, and returns this one's booking.
    fn booking(&mut self, stack: Option<NodeId>, outbox: &mut Outbox) -> Booking {
        while let Some(&node) = self.stacks.nodes().get(self.bookings.len()) {
            let id = NodeId(u32::try_from(self.bookings.len()).unwrap_or(u32::MAX));
            let booking = self.book(id, node);
            let code = self.stacks.code(node.code);
            outbox.stacks.push(StackRow {
                stack: stack_id(id),
                parent: node.parent.map(stack_id),
                file: code.file.clone(),
                line: node.line,
                function: code.function.clone(),
                line_frame: booking.line.map(stack_id),
            });
            self.bookings.push(booking);
        }
        self.booked(stack)
    }

    fn booked(&self, stack: Option<NodeId>) -> Booking {
        stack.map(|stack| self.bookings[stack.0 as usize].clone()).unwrap_or_default()
    }

    fn book(&mut self, id: NodeId, node: Node) -> Booking {
        let mut booking = self.booked(node.parent);
        let code = self.stacks.code(node.code);
        if node.receiver.is_some() {
            // A wrapper such as DDP has handed over to the model.
            booking.label = booking.label.filter(|_| !booking.communicates);
            (booking.module, booking.communicates) = (node.receiver, false);
        }
        if code.file.is_empty() {
            let thread =
                [AUTOGRAD_THREAD, COLLECTIVE_THREAD].into_iter().find(|(name, _)| *name == code.function);
            booking.label =
                Some(thread.map_or(code.function.trim_matches(['<', '>']), |(_, label)| label).into());
            booking.communicates = thread == Some(COLLECTIVE_THREAD);
        }
        match *self.roles.entry(node.code).or_insert_with(|| self.rules.role(&code.file, &code.function)) {
            Role::Line => {
                (booking.line, booking.labelled_under_line, booking.communicates) = (Some(id), false, false);
                booking.watched_from = None;
            }
            Role::Library | Role::Wrapper => {}
            Role::Watcher => {
                let mut callers =
                    std::iter::successors(node.parent, |caller| self.stacks.node(*caller).parent);
                let wraps = |caller| matches!(self.roles[&self.stacks.node(caller).code], Role::Wrapper);
                booking.watched_from = callers.find(|caller| !wraps(*caller));
            }
            Role::Marker(index) => {
                let marker = &self.rules.markers[index];
                booking.label = Some(marker.label.as_str().into());
                booking.labelled_under_line = true;
                booking.line = booking.line.filter(|_| marker.kind != MarkerKind::Starts);
                booking.communicates = marker.kind == MarkerKind::Communicates;
            }
        }
        booking
    }

    /// Asks for the text of a line's function and of its callers'.
    fn request_source(&self, mut line: Option<NodeId>, outbox: &mut Outbox) {
        while let Some(frame) = line.map(|line| self.stacks.node(line)) {
            let excerpt = Excerpt::around(self.stacks.code(frame.code), frame.line);
            if !outbox.excerpts.iter().rev().take(64).any(|queued| *queued == excerpt) {
                outbox.excerpts.push(excerpt);
            }
            line = frame.parent.and_then(|parent| self.bookings[parent.0 as usize].line);
        }
    }
}

fn stack_id(node: NodeId) -> StackId {
    StackId(node.0.cast_signed())
}
