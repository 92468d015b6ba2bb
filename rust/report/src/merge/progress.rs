//! A progress bar on stderr, for work that turns out to be long. Only a terminal sees it.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const DELAY: Duration = Duration::from_millis(400);
const TICK: Duration = Duration::from_millis(120);

/// The default shows nothing. Dropping it clears the bar.
#[derive(Default)]
pub struct Progress(Option<Shown>);

struct Shown {
    bar: ProgressBar,
    stop: Sender<()>,
    painter: JoinHandle<()>,
}

impl Progress {
    pub fn on_terminal() -> Self {
        Self(io::stderr().is_terminal().then(Shown::start).flatten())
    }

    pub fn begin(&self, work: &'static str, ranks: usize) {
        if let Some(Shown { bar, .. }) = &self.0 {
            bar.set_style(style("{spinner} {msg} [{bar:30}] {pos}/{len}, {elapsed}"));
            bar.set_message(work);
            bar.set_position(0);
            bar.set_length(ranks as u64);
        }
    }

    pub fn advance(&self) {
        if let Some(Shown { bar, .. }) = &self.0 {
            bar.inc(1);
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    style.progress_chars("=> ").tick_chars(r"-\|/ ")
}

impl Shown {
    fn start() -> Option<Self> {
        let bar = ProgressBar::hidden().with_style(style("{spinner} Looking for runs, {elapsed}"));
        let (stop, stopped) = mpsc::channel();
        let painted = bar.clone();
        let paint = move || {
            let goes_on = |wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            if goes_on(DELAY) {
                painted.set_draw_target(ProgressDrawTarget::stderr());
                while goes_on(TICK) {
                    painted.tick();
                }
            }
        };
        Some(Self { bar, stop, painter: thread::Builder::new().spawn(paint).ok()? })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(Shown { bar, stop, painter }) = self.0.take() {
            drop(stop);
            let _ = painter.join();
            bar.finish_and_clear();
        }
    }
}
