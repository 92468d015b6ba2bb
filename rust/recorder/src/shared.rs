//! What the job's threads and ours have in common, and its two locks. Whoever takes both takes the engine's first.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memprof_format::catch_panic;
use memprof_tap::{AutogradKey, Event, Interpreter, Sink, ThreadState, reserve};

use crate::inbox::Inbox;
use crate::samplers::HostFacts;
use crate::sites::{Seen, Under};
use crate::warnings::{Stopwatch, Warnings};
use crate::{Engine, Fault};

pub struct Shared {
    inbox: Mutex<Inbox>,
    fault: OnceLock<Fault>,
    engine: Mutex<Engine>,
    pub host_facts: Mutex<HostFacts>,
    pub warnings: Warnings,
    pub disk: Stopwatch,
    pub nvml: Stopwatch,
}

impl Shared {
    pub fn new(engine: Engine, interpreter: Option<Interpreter>) -> Self {
        Self {
            inbox: Mutex::new(Inbox::new(interpreter)),
            fault: OnceLock::new(),
            engine: Mutex::new(engine),
            host_facts: Mutex::default(),
            warnings: Warnings::default(),
            disk: Stopwatch::default(),
            nvml: Stopwatch::default(),
        }
    }

    /// Books the messages that wait, and runs `action`.
    pub fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Result<R, Fault> {
        self.locked(|engine| {
            engine.book(|empty| self.inbox().map(|mut inbox| inbox.exchange(empty)))?;
            // A table may have doubled, and by the next booking the job may have taken what the reserve needs.
            let _ = reserve::is_sufficient();
            let result = action(engine);
            if engine.take_stirred() {
                self.inbox()?.disturb();
            }
            Ok(result)
        })
    }

    fn locked<R>(&self, action: impl FnOnce(&mut Engine) -> Result<R, Fault>) -> Result<R, Fault> {
        self.check()?;
        let mut engine = self.engine.lock()?;
        // The fault is set before the lock is released, so nobody sees a half-changed engine.
        self.check_memory()?;
        catch_panic(|| action(&mut engine))
            .map_err(|panic| self.fault.get_or_init(|| Fault::Panicked(panic)).clone())?
    }

    #[inline]
    pub fn inbox(&self) -> Result<MutexGuard<'_, Inbox>, Fault> {
        self.check()?;
        Ok(self.inbox.lock()?)
    }

    /// Lets go of the writer, even after a fault. It would otherwise wait for requests for ever.
    pub fn close_inbox(&self) {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner).set_writer(None);
    }

    /// Lets `action` leave messages.
    pub fn post(&self, action: impl FnOnce(&mut Inbox)) -> Result<(), Fault> {
        self.check_memory()?;
        let mut inbox = self.inbox()?;
        action(&mut inbox);
        self.book_if_full(inbox)
    }

    /// Lets `action` leave messages, with what is known of the calling thread's stack.
    #[inline]
    pub fn post_from_stack(
        &self,
        under: impl FnOnce(&Inbox) -> Under,
        action: impl FnOnce(&mut Inbox, Seen),
    ) -> Result<(), Fault> {
        let mut inbox = self.inbox()?;
        let under = under(&inbox);
        let seen = if let Some(seen) = inbox.stacks.get(under) {
            seen
        } else {
            drop(inbox);
            let seen = self.learn_stack(under)?;
            inbox = self.inbox()?;
            seen
        };
        action(&mut inbox, seen);
        self.book_if_full(inbox)
    }

    #[cold]
    fn learn_stack(&self, under: Under) -> Result<Seen, Fault> {
        self.locked(|engine| {
            let (seen, is_new) = engine.sites().see(under);
            let mut inbox = self.inbox()?;
            inbox.learn(under, seen, engine.sites().frame_limit());
            if is_new {
                inbox.disturb();
            }
            Ok(seen)
        })
    }

    #[inline]
    fn book_if_full(&self, inbox: MutexGuard<'_, Inbox>) -> Result<(), Fault> {
        let is_full = inbox.is_full();
        drop(inbox);
        if is_full { self.book() } else { Ok(()) }
    }

    #[cold]
    pub fn book(&self) -> Result<(), Fault> {
        self.with(|_| ())
    }

    /// Called inside torch, on the thread that caused it. The job hears of a fault at its next call.
    #[inline]
    fn hear(&self, tell: impl FnOnce(&mut Inbox, Seen, &ThreadState)) {
        let thread = ThreadState::current();
        let _ = self.post_from_stack(|inbox| inbox.under(&thread), |inbox, seen| tell(inbox, seen, &thread));
    }

    /// Tells the report, and the job if it has not yet heard of this topic, why samples are missing.
    pub fn note_and_warn(&self, topic: &'static str, message: String) -> Result<(), Fault> {
        self.warnings.add(topic, format!("{message}. Its figures are missing from the recording"));
        self.with(|engine| engine.note(topic, message))
    }

    pub fn fail(&self, fault: Fault) {
        let _ = self.fault.set(fault);
    }

    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        #[cold]
        fn copy(fault: &Fault) -> Result<(), Fault> {
            Err(fault.clone())
        }
        self.fault.get().map_or(Ok(()), copy)
    }

    fn check_memory(&self) -> Result<(), Fault> {
        if !reserve::is_sufficient() {
            self.fail(Fault::OutOfMemory);
        }
        self.check()
    }
}

impl Sink for Shared {
    fn event(&self, event: Event) {
        self.hear(|inbox, seen, thread| inbox.event(event, seen, thread));
        // A failure is timed when it is booked, and its time says which rank failed first.
        if matches!(event, Event::OutOfMemory { .. }) {
            let _ = self.book();
        }
    }

    fn node_made(&self, key: AutogradKey) {
        self.hear(|inbox, seen, thread| inbox.node_made(key, seen, thread));
    }
}
