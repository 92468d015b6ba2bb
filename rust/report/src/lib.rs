//! Merges the ranks of a recording into one [`Report`](model::Report), and diagnoses it.
//!
//! This crate knows a job only through its files. What they do not hold is `None`, never zero.
//!
//! Each layer imports only from those above it, which `tests/diagnoses/layers.rs` enforces:
//!
//! | Layer | Its job |
//! |---|---|
//! | `model`, `words` | The report's types, and how their values are spelled |
//! | `read` | Turns files into facts |
//! | `evidence` | Derives measures from the facts |
//! | `planning` | Feeds `memprof_plan`, and words its results |
//! | `advice` | The wording that diagnoses share, and the fixes that the planner works out |
//! | `diagnoses` | Each turns evidence into findings, and knows of no other |
//! | `findings` | Relates findings to each other |
//! | `merge` | Runs the layers above over all ranks |
//! | `diff`, `check` | Compare a report with another, or with limits |
//! | `watch` | Follows a running job |

mod advice;
pub mod check;
pub mod diagnoses;
pub mod diff;
mod evidence;
pub mod findings;
pub mod merge;
pub mod model;
pub mod planning;
pub mod read;
pub mod watch;
pub mod words;
