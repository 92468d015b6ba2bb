//! The wording that diagnoses share.

pub mod growth;
pub mod peak;
