//! Text for a terminal, a hundred columns wide. Each file is one page or one part of several.

mod account;
mod findings;
mod gpus;
pub(crate) mod holders;
pub(super) mod host;
mod lines;
mod list;
mod modules;
pub(crate) mod overview;
pub(crate) mod page;
mod phases;
mod plan;
mod summary;
mod traffic;
mod transfers;

pub use account::account;
pub use lines::lines;
pub use list::list;
pub use overview::overview;
pub use plan::plan;
pub use summary::summary;
pub use traffic::traffic;

pub use crate::words::{clean, ranks};
