//! Relates findings to each other.

mod symptoms;

pub use symptoms::cause;
