//! Computes gradients under a [`Plan`], with the same mathematics under every plan.
//!
//! A recipe works at two levels. A [`Pass`] handles whole [`Batch`]es, and hands chunks of them to
//! closures that see only a [`Tape`] and its [`Value`]s. Layers that couple samples need the
//! `Pass`, so they cannot be called where the batch may be split.

mod attempt;
mod batch;
mod buffers;
mod commit;
mod conv;
mod join;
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

pub use attempt::{Attempt, EVAL, INCEPTION, Outcome, Role, SAMPLE};
pub use batch::Batch;
pub use commit::{Adam, Average, Commit, EpsilonPlacement, Update};
pub use param::{Init, Param};
pub use pass::Pass;
pub use penalty::PENALTY;
pub use plan::{Offload, Plan, Plans};
pub use state::{Layout, Moments, POOL_PREFIX, State, Weight, average_name};
pub use tape::{Tape, Value, Var};
