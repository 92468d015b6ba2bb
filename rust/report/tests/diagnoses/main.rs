//! Every diagnosis, on made-up jobs that go through the real writer, reader and merge, and the rule that none
//! of them imports another.
//!
//! A snapshot shows what a family of jobs is told. A `boundary` holds one threshold from both sides, so
//! tuning a threshold needs no training run.

mod coverage;
mod expect;
mod gpus;
mod growth;
mod host;
mod layers;
mod made_up;
mod memory_runs_out;
mod outside;
mod peaks;
mod ranks;
mod recorded_columns;
mod relations;
mod transfers;
