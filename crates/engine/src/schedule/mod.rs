//! From a step's graph to the programs of one update.
//!
//! `update` finds what the update computes, what it takes from earlier updates and what it leaves
//! for later ones. `groups` sorts that into independent pieces of work. `lower` puts one group's
//! operations in order, and `partition` cuts them into chunked and checkpointed segments.

mod groups;
mod lower;
mod partition;
mod program;
mod update;

pub use groups::{Group, Purpose, Root};
pub use lower::Sources;
pub use program::{BatchOp, ChunkOp, Item, Program, Recompute, Segment, TailOp};
pub use update::{Schedule, Selection};
