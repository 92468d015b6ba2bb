//! Gives each event a site: its stack in its phase, booked to a line or a label, and a module.
//!
//! What a stack is booked to is worked out once, from its parent's booking and its own frame.

mod backward;
mod callers;
mod compiled;
mod graphs;
mod growth_sites;
mod modules;
mod nodes;
mod rules;
mod site;

use std::sync::Arc;

pub use callers::{Seen, Under};
use growth_sites::{CallChain, GrowthSites, Scope, Work};
use memprof_format::tables::{NoteRow, Rows, SiteRow, StackRow};
use memprof_format::{Phase, SiteId, StackId};
use memprof_tap::{Interpreter, Node, NodeId, Receiver, Stacks};
use modules::Modules;
pub use nodes::Caller;
pub use rules::{Marker, MarkerKind, Rules};
use rules::{Role, Roles};
use rustc_hash::{FxHashMap, FxHashSet};
pub use site::{GrowthSite, Location, Purpose, Site, slot};

use crate::source::Excerpt;

/// Made-up frames at the root of threads that torch runs, and their labels.
const AUTOGRAD_THREAD: (&str, &str) = ("<autograd thread>", backward::BACKWARD);
const COLLECTIVE_THREAD: (&str, &str) = ("<collective thread>", "ddp");
/// The label of work that no line and no marker answers for.
const NO_LINE: &str = "no Python line";
const MOVING_THE_MODEL: &str = "model_to_device";
/// Sites stop having nodes at this many for each frame that stacks may take. A frame makes about one.
const SITES_PER_FRAME: usize = 3;

/// What the frames from a stack's root down to one of them add up to.
#[derive(Clone, Default)]
#[allow(clippy::struct_excessive_bools, reason = "each is a separate fact about the frames")]
struct Booking {
    /// The innermost frame that is a line.
    line: Option<(NodeId, CallChain)>,
    label: Option<Arc<str>>,
    /// The label was given after the line, by library code that the line called.
    labelled_under_line: bool,
    /// The number of the innermost module that has a name.
    module: Option<u32>,
    in_a_module: bool,
    /// The line that calls the outermost module.
    model_call: Option<NodeId>,
    communicates: bool,
    recomputed: bool,
    /// Compiled code is running, and no line under it.
    compiled: bool,
    /// The caller of the operator that the profiler is watching, while no line runs under it.
    watched_from: Option<NodeId>,
}

impl Booking {
    fn line_frame(&self) -> Option<NodeId> {
        self.line.map(|(frame, _)| frame)
    }

    /// The label of the library code that did the work, where a line called it.
    fn via(&self) -> Option<Arc<str>> {
        self.label.clone().filter(|_| self.line.is_some() && self.labelled_under_line)
    }

    fn label(&self) -> Arc<str> {
        self.label.clone().unwrap_or_else(|| NO_LINE.into())
    }
}

pub struct Sites {
    stacks: Stacks,
    roles: Roles,
    /// One for each of the stacks that has been looked at.
    bookings: Vec<Booking>,
    modules: Modules,
    locations: FxHashMap<Location, u32>,
    growth: GrowthSites,
    by_stack: FxHashMap<(Caller, Phase), Site>,
    /// Each site with its stack, by the site's number.
    all: Vec<(Site, Caller)>,
    nodes: nodes::Nodes,
    compiled: compiled::Compiled,
    backward_line: Option<NodeId>,
    /// The frames that have called a function with a line that began backward, directly or not.
    loop_callers: FxHashSet<NodeId>,
    graphs: graphs::Graphs,
    site_rows: Vec<SiteRow>,
    stack_rows: Vec<StackRow>,
    excerpts: Vec<Excerpt>,
    has_noted_limit: bool,
    has_noted_nodes: bool,
    stirred: bool,
}

impl Sites {
    pub(crate) fn new(interpreter: Option<Interpreter>, rules: Rules) -> Self {
        let mut sites = Self {
            stacks: Stacks::new(interpreter),
            roles: Roles::new(rules),
            has_noted_limit: false,
            bookings: Vec::new(),
            modules: Modules::default(),
            locations: FxHashMap::default(),
            growth: GrowthSites::default(),
            by_stack: FxHashMap::default(),
            all: Vec::new(),
            nodes: nodes::Nodes::default(),
            compiled: compiled::Compiled::default(),
            has_noted_nodes: false,
            stirred: false,
            backward_line: None,
            loop_callers: FxHashSet::default(),
            graphs: graphs::Graphs::default(),
            site_rows: Vec::new(),
            stack_rows: Vec::new(),
            excerpts: Vec::new(),
        };
        // These take the ids of `Site::BEFORE_RECORDING` and `Site::UNEXPLAINED`.
        for (label, purpose) in
            [("before recording", Purpose::BeforeRecording), ("unexplained", Purpose::Other)]
        {
            sites.add(
                Caller::default(),
                Phase::Setup,
                purpose,
                &Booking { label: Some(label.into()), ..Booking::default() },
            );
        }
        sites
    }

    /// Names modules by address. `call` is the address of the code that every module call runs.
    pub(crate) fn name_modules(&mut self, call: usize, modules: Vec<(usize, String)>) {
        self.stacks.watch(call, self.modules.name(modules));
    }

    /// Notes the line that is about to begin backward, which on a GPU runs on another thread.
    pub(crate) fn begin_backward(&mut self, line: Option<NodeId>) {
        let frames = std::iter::successors(line, |frame| self.stacks.node(*frame).parent);
        self.loop_callers.extend(frames.skip(1));
        self.backward_line = line;
    }

    /// Whether there is a new site since the last call.
    pub(crate) fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    /// Whether the site is in a caller of a function that has begun backward. A function's variables are
    /// released there when it returns.
    pub(crate) fn calls_a_loop(&self, site: SiteId) -> bool {
        self.all[site.0.unsigned_abs() as usize]
            .1
            .stack
            .is_some_and(|frame| self.loop_callers.contains(&frame))
    }

    /// Whether any stack so far has run through a marker with this label.
    pub fn has_seen(&self, label: &str) -> bool {
        self.roles.has_seen(label)
    }

    /// The locations, by the numbers that sites have for them.
    pub(crate) fn locations(&self) -> FxHashMap<u32, Location> {
        self.locations.iter().map(|(location, number)| (*number, location.clone())).collect()
    }

    pub(crate) fn via(&self, site: Site) -> Option<Arc<str>> {
        self.booked(self.all[site.id.0.unsigned_abs() as usize].1.stack).via()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = Site> {
        self.all.iter().map(|(site, _)| *site)
    }

    /// Hands over the new sites and stacks, and returns the source that they need.
    pub(crate) fn take_rows(&mut self, rows: &mut Rows) -> Vec<Excerpt> {
        self.list_unused_graphs(&mut rows.unused_graphs);
        rows.sites = std::mem::take(&mut self.site_rows);
        rows.stacks = std::mem::take(&mut self.stack_rows);
        rows.compiled = std::mem::take(&mut self.compiled.rows);
        self.note_if_nodes_are_missing(rows);
        if self.stacks.has_shortened() && !std::mem::replace(&mut self.has_noted_limit, true) {
            let message = "The job made more different stacks than are kept, as recursion can. The later ones have their line and their module, and not their callers";
            rows.notes.push(NoteRow { topic: NoteRow::LIMIT.to_owned(), message: message.to_owned() });
        }
        std::mem::take(&mut self.excerpts)
    }

    /// A site for blocks that an earlier segment of this process saw being made.
    pub(crate) fn inherit(&mut self, earlier: &Self, site: Site) -> Site {
        let Some(stack) = earlier.all[site.id.0.unsigned_abs() as usize].1.stack else {
            return Site::BEFORE_RECORDING;
        };
        let stack = self.stacks.graft(&earlier.stacks, stack);
        let booking = self.booking(stack);
        self.request_source(booking.line_frame());
        self.add(Caller { stack, origin: None }, Phase::Setup, Purpose::BeforeRecording, &booking)
    }

    /// A site for a stack that is known by its names, outermost first. `None` if it has no line.
    pub fn described(&mut self, frames: &[compiled::SourceFrame], phase: Phase) -> Option<SiteId> {
        let mut stack = None;
        for (file, line, function) in frames {
            stack = Some(self.stacks.described(stack, file, function, *line)?);
        }
        let booking = self.booking(stack);
        self.request_source(Some(booking.line_frame()?));
        Some(self.add(Caller { stack, origin: None }, phase, Purpose::BeforeRecording, &booking).id)
    }

    pub(crate) fn of(&mut self, caller: Caller, phase: Phase) -> Site {
        if let Some(site) = self.by_stack.get(&(caller, phase)) {
            return *site;
        }
        let booking = self.booking(caller.stack);
        let purpose = match phase {
            _ if booking.communicates => Purpose::Communication,
            _ if booking.line.is_none() && booking.label.as_deref() == Some(MOVING_THE_MODEL) => {
                Purpose::MovingTheModel
            }
            Phase::Forward => Purpose::Forward,
            _ => Purpose::Other,
        };
        let site = match booking.watched_from {
            Some(frame) => self.of(Caller { stack: Some(frame), ..caller }, phase),
            // Stacks and origins are each bounded, and this bounds their pairs.
            None if caller.origin.is_some() && self.all.len() >= SITES_PER_FRAME * self.stacks.limit() => {
                return self.of(Caller { origin: None, ..caller }, phase);
            }
            None => self.add(caller, phase, purpose, &booking),
        };
        self.by_stack.insert((caller, phase), site);
        self.request_source(booking.line_frame());
        site
    }

    fn add(&mut self, caller: Caller, phase: Phase, purpose: Purpose, booking: &Booking) -> Site {
        let (node, forward_site) = self.node_columns(caller);
        self.lead_growth(caller, phase, purpose, booking);
        let id = SiteId(i32::try_from(self.all.len()).unwrap_or(i32::MAX));
        // An inherited block is no part of what the same lines go on to make in this segment.
        let growth =
            if purpose == Purpose::BeforeRecording { id } else { self.growth_site(id, phase, booking) };
        let location = match booking.line_frame().map(|line| self.stacks.node(line)) {
            Some(frame) => Location::Line(self.stacks.code(frame.code).file.clone(), frame.line),
            None => Location::Label(booking.label()),
        };
        let (file, line, label) = match &location {
            Location::Line(file, line) => (Some(file.clone()), Some(*line), None),
            Location::Label(label) => (None, None, Some(label.to_string())),
        };
        self.site_rows.push(SiteRow {
            site: id,
            stack: caller.stack.map(stack_id),
            phase,
            module: booking.module.map(|module| self.modules.path(module).to_owned()).unwrap_or_default(),
            file,
            line,
            label,
            via: booking.via().as_deref().map(str::to_owned),
            growth_site: Some(growth),
            node,
            forward_site,
            recomputed: memprof_tap::autograd_obstacle().is_none().then_some(booking.recomputed),
        });
        self.compiled.waiting.extend(booking.compiled.then_some(id));
        let next = u32::try_from(self.locations.len()).unwrap_or(u32::MAX);
        let site =
            Site { id, growth, location: *self.locations.entry(location).or_insert(next), purpose, phase };
        self.all.push((site, caller));
        self.stirred = true;
        site
    }

    fn growth_site(&mut self, id: SiteId, phase: Phase, booking: &Booking) -> SiteId {
        let work = booking.line.map_or_else(|| Work::Label(booking.label()), |(_, chain)| Work::Lines(chain));
        let scope = match booking.module {
            Some(module) => Scope::Module(self.modules.identity(module)),
            None if booking.in_a_module => Scope::Unnamed,
            None => Scope::NoModule,
        };
        self.growth.assign(id, work, scope, phase == Phase::Validation)
    }

    /// Books and queues the stacks that are new, and returns this one's booking.
    fn booking(&mut self, stack: Option<NodeId>) -> Booking {
        while let Some(&node) = self.stacks.nodes().get(self.bookings.len()) {
            let id = NodeId(u32::try_from(self.bookings.len()).unwrap_or(u32::MAX));
            let booking = self.book(id, node);
            let code = self.stacks.code(node.code);
            self.stack_rows.push(StackRow {
                stack: stack_id(id),
                parent: node.parent.map(stack_id),
                file: code.file.clone(),
                line: node.line,
                function: code.function.clone(),
                line_frame: booking.line_frame().map(stack_id),
                module: match node.receiver {
                    Some(Receiver::Known(module)) => Some(self.modules.path(module).to_owned()),
                    _ => None,
                },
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
            // A framework may call a wrapper of the model with no line above it.
            (booking.in_a_module, booking.model_call) = (true, booking.model_call.or(booking.line_frame()));
        }
        if let Some(Receiver::Known(module)) = node.receiver {
            // A wrapper such as DDP has handed over to the model.
            booking.label = booking.label.filter(|_| !booking.communicates);
            (booking.module, booking.communicates) = (Some(module), false);
        }
        if code.file.is_empty() {
            let thread =
                [AUTOGRAD_THREAD, COLLECTIVE_THREAD].into_iter().find(|(name, _)| *name == code.function);
            booking.label =
                Some(thread.map_or(code.function.trim_matches(['<', '>']), |(_, label)| label).into());
            booking.communicates = thread == Some(COLLECTIVE_THREAD);
            booking.labelled_under_line |= thread == Some(AUTOGRAD_THREAD);
        }
        match self.roles.of(node.code, code) {
            Role::Line => {
                let chain = self.growth.chain(booking.line.map(|(_, callers)| callers), node.code, node.line);
                booking.line = Some((id, chain));
                (booking.labelled_under_line, booking.communicates) = (false, false);
                (booking.watched_from, booking.compiled) = (None, false);
            }
            Role::Library | Role::Wrapper => {}
            Role::Watcher => {
                let mut callers =
                    std::iter::successors(node.parent, |caller| self.stacks.node(*caller).parent);
                let wraps = |caller| self.roles.is_wrapper(self.stacks.node(caller).code);
                booking.watched_from = callers.find(|caller| !wraps(*caller));
            }
            Role::Marker(index) => {
                let marker = self.roles.marker(index);
                if booking.pass(marker) {
                    booking.label = Some(marker.label.as_str().into());
                    booking.labelled_under_line = true;
                    let starts = matches!(marker.kind, MarkerKind::Starts | MarkerKind::Compiles);
                    booking.line = booking.line.filter(|_| !starts);
                    booking.communicates = marker.kind == MarkerKind::Communicates;
                }
            }
        }
        booking
    }

    /// Asks for the text of a line's function and of its callers'.
    fn request_source(&mut self, mut line: Option<NodeId>) {
        while let Some(frame) = line.map(|line| self.stacks.node(line)) {
            let excerpt = Excerpt::around(self.stacks.code(frame.code), frame.line);
            if !self.excerpts.iter().rev().take(64).any(|queued| *queued == excerpt) {
                self.excerpts.push(excerpt);
            }
            line = frame.parent.and_then(|parent| self.bookings[parent.0 as usize].line_frame());
        }
    }
}

fn stack_id(node: NodeId) -> StackId {
    StackId(node.0.cast_signed())
}
