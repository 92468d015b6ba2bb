//! Turns a panic into a message, without the lines that Rust would print into the user's terminal.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe, catch_unwind};
use std::sync::Once;

// Neither has a destructor: torch's allocator reaches them while a thread is being torn down.
thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static MESSAGE: Cell<ManuallyDrop<Option<String>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

/// Runs `action`. If it panics, returns where and why. Panics anywhere else are printed as ever.
#[inline]
pub fn catch_panic<R>(action: impl FnOnce() -> R) -> Result<R, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if CATCHING.get() {
                swap_message(Some(info.to_string().replace('\n', " ")));
            } else {
                print(info);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(action));
    CATCHING.set(outer);
    result.map_err(|_| swap_message(None).unwrap_or_else(|| "panicked".to_owned()))
}

fn swap_message(message: Option<String>) -> Option<String> {
    ManuallyDrop::into_inner(MESSAGE.replace(ManuallyDrop::new(message)))
}
