//! Says when autograd makes a node, and which node each thread is running.
//!
//! A node takes its number from a counter of the thread that makes it, and keeps that number and the thread's
//! id. One hook hears the counter, and another reads the pair back from the node that is about to run.
//!
//! Where a node keeps the pair depends on torch's version. It is found from the job's own nodes, and not by a
//! trial: the first backward of a process starts autograd's threads, after which a fork cannot run one.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sinks::each_sink;
use crate::slot::Slot;
use crate::system::{self, Imports};
use crate::thread::LOCAL;
use crate::{AutogradClass, AutogradKey, RunningNode, Unavailable};

const LIBRARY: &CStr = c"libtorch_cpu.so";
static NEXT_NUMBER: Slot = Slot::new(
    LIBRARY,
    c"_ZN2at15sequence_number17get_and_incrementEv",
    "at::sequence_number::get_and_increment",
);
static THREAD_ID: Slot =
    Slot::new(LIBRARY, c"_ZN2at14RecordFunction15currentThreadIdEv", "at::RecordFunction::currentThreadId");
static GRAD_MODE: Slot =
    Slot::new(c"libc10.so", c"_ZN3c108GradMode10is_enabledEv", "c10::GradMode::is_enabled");
static EVALUATE: Slot = Slot::new(
    LIBRARY,
    c"_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_11InputBufferERKS2_INS0_10ReadyQueueEE",
    "torch::autograd::Engine::evaluate_function",
);
pub(crate) const HOOKED: [&Slot; 2] = [&NEXT_NUMBER, &EVALUATE];

type Counter = unsafe extern "C-unwind" fn() -> u64;
type Evaluate =
    unsafe extern "C-unwind" fn(*mut c_void, *mut c_void, *const NodeHead, *mut c_void, *mut c_void);

/// A node's first words. It has several times as many.
type NodeHead = [u64; 7];
/// The words that a node's number can be in: after an intrusive count, or after a weak pointer to itself.
const NUMBER_WORDS: [usize; 2] = [2, 3];
/// The thread's id comes this many words after the number.
const WORDS_TO_THREAD: usize = 3;
/// The layout is reported as unknown once this many nodes have fitted none. A few can fit none in any version:
/// `AccumulateGrad`, and those that are older than the hooks.
const MAX_MISFITS: u64 = 100;

static INSTALLED: OnceLock<Result<(), Unavailable>> = OnceLock::new();
/// One of `NUMBER_WORDS`, or 0 until it is known.
static NUMBER_WORD: AtomicUsize = AtomicUsize::new(0);
// These three are only kept up until then.
static HIGHEST_NUMBER: AtomicU64 = AtomicU64::new(0);
static HIGHEST_THREAD: AtomicU64 = AtomicU64::new(0);
static MISFITS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn install(imports: &mut Imports) {
    let _ = INSTALLED.get_or_init(|| {
        if system::has_its_own_unwinder() {
            return Err(Unavailable::Unwinder);
        }
        THREAD_ID.resolve()?;
        GRAD_MODE.resolve()?;
        // SAFETY: each hook has the arguments that its symbol's mangled name spells, and its header's result.
        unsafe {
            NEXT_NUMBER.patch(imports, next_number as Counter as usize)?;
            EVALUATE.patch(imports, evaluate as Evaluate as usize)
        }
    });
}

/// Why nodes are not followed. That can turn out at the process's first backward.
pub fn autograd_obstacle() -> Option<Unavailable> {
    let unreadable = NUMBER_WORD.load(Relaxed) == 0 && MISFITS.load(Relaxed) >= MAX_MISFITS;
    INSTALLED.get()?.clone().err().or(unreadable.then_some(Unavailable::NodeLayout))
}

/// Whether the calling thread has gradients on. A custom function makes its node even when it has not.
#[inline]
pub fn records_graphs() -> bool {
    // SAFETY: it was resolved if the hooks are installed, and only reads a thread-local flag.
    is_installed() && unsafe { GRAD_MODE.original::<unsafe extern "C-unwind" fn() -> bool>()() }
}

/// The id that the calling thread's nodes have.
pub fn autograd_thread() -> Option<u64> {
    // SAFETY: it was resolved if the hooks are installed.
    is_installed().then(|| unsafe { THREAD_ID.original::<Counter>()() })
}

#[inline]
fn is_installed() -> bool {
    matches!(INSTALLED.get(), Some(Ok(())))
}

unsafe extern "C-unwind" fn next_number() -> u64 {
    // SAFETY: both were resolved before the hook was installed. The node's constructor calls the second next.
    let key = unsafe {
        AutogradKey { number: NEXT_NUMBER.original::<Counter>()(), thread: THREAD_ID.original::<Counter>()() }
    };
    if NUMBER_WORD.load(Relaxed) == 0 {
        HIGHEST_NUMBER.fetch_max(key.number, Relaxed);
        HIGHEST_THREAD.fetch_max(key.thread, Relaxed);
    }
    each_sink(|sink| sink.node_made(key));
    key.number
}

unsafe extern "C-unwind" fn evaluate(
    engine: *mut c_void,
    task: *mut c_void,
    node: *const NodeHead,
    inputs: *mut c_void,
    queue: *mut c_void,
) {
    /// Also runs when a C++ exception passes through.
    struct Restore<'a>(&'a Cell<Option<RunningNode>>, Option<RunningNode>);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    // SAFETY: the engine keeps the node alive during this call, and a node is larger than its head. The read is
    // volatile because the head has padding, and counts that other threads change. Neither is used.
    let (head, class) = unsafe { (node.read_volatile(), AutogradClass(node.cast::<usize>().read())) };
    LOCAL.with(|local| {
        let outer = Restore(&local.node, local.node.get());
        local.node.set(number_word(&head).map(|word| {
            let key = Some(key_at(&head, word)).filter(|key| key.number != u64::MAX);
            RunningNode { class, key: key.or_else(|| outer.1?.key) }
        }));
        // SAFETY: `patch` stored the address of the function that has this signature.
        unsafe { EVALUATE.original::<Evaluate>()(engine, task, node, inputs, queue) }
    });
}

fn key_at(head: &NodeHead, word: usize) -> AutogradKey {
    AutogradKey { number: head[word], thread: head[word + WORDS_TO_THREAD] }
}

fn number_word(head: &NodeHead) -> Option<usize> {
    let known = NUMBER_WORD.load(Relaxed);
    if known != 0 {
        return Some(known);
    }
    let highest = AutogradKey { thread: HIGHEST_THREAD.load(Relaxed), number: HIGHEST_NUMBER.load(Relaxed) };
    let found = only_fit(head, highest);
    match found {
        Some(word) => NUMBER_WORD.store(word, Relaxed),
        None => drop(MISFITS.fetch_add(u64::from(highest.thread > 0), Relaxed)),
    }
    found
}

/// The one word at which `head` has a number and a thread that have been given out. Threads count from 1.
fn only_fit(head: &NodeHead, highest: AutogradKey) -> Option<usize> {
    let mut fits = NUMBER_WORDS.into_iter().filter(|word| {
        let key = key_at(head, *word);
        key.number <= highest.number && (1..=highest.thread).contains(&key.thread)
    });
    fits.next().filter(|_| fits.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_is_found_in_either_layout_and_in_no_other() {
        const POINTER: u64 = 0x7f00_0000_1000;
        let fit = |head| only_fit(&head, AutogradKey { thread: 1, number: 40 });
        assert_eq!(fit([POINTER, POINTER, POINTER, 40, 7, 1, 1]), Some(3));
        assert_eq!(fit([POINTER, 1 << 32, 40, 7, 1, 1, 0]), Some(2));
        assert_eq!(fit([POINTER, 40, 7, 1, 1, 0, 0]), None);
        assert_eq!(fit([POINTER, 0, 1, 1, 1, 1, 1]), None);
    }
}
