//! Computes gradients under a [`Plan`], with the same mathematics under every plan.
//!
//! A recipe works at two levels. A [`Pass`] handles whole [`ChunkedTensor`]es, and hands chunks of them to
//! closures that see only a [`Tape`] and its [`DualTensor`]s. Layers that couple samples need the
//! `Pass`, so they cannot be called where the batch may be split.

mod attempt;
mod batch;
mod buffers;
mod commit;
mod conv;
mod join;
pub mod nn;
mod ops;
mod param;
mod pass;
mod penalty;
mod plan;
mod planes;
mod region;
mod state;
mod tape;
#[cfg(test)]
mod tests;

pub use attempt::{Attempt, EVAL, INCEPTION, Outcome, RunMode, SAMPLE};
pub use batch::ChunkedTensor;
pub use commit::{Adam, Commit, Ema, EpsilonPlacement, Update};
pub use param::{Init, Param};
pub use pass::Pass;
pub use penalty::PENALTY;
pub use plan::{Offload, Plan, Plans};
pub use state::{AdamState, ModelSpec, POOL_PREFIX, State, StateEntry, ema_name};
pub use tape::{DualTensor, Tape, Variable};
