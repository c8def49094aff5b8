//! From a step's graph to the programs of one update.
//!
//! `update` finds what the update computes, what it takes from earlier updates and what it leaves
//! for later ones. `groups` sorts that into independent pieces of work. `lower` puts one group's
//! operations in order, and `partition` cuts them into chunked and checkpointed segments.
//! Under a plan with tiles, `stretches` finds what is computed tile by tile.

mod groups;
mod halo;
mod lower;
mod partition;
mod program;
mod stretches;
mod update;

pub use groups::{Group, Purpose, Root};
pub use halo::{Reach, is_reduction, reach};
pub use lower::Sources;
pub use program::{BatchOp, ChunkOp, Item, Program, Recompute, Segment, TailOp};
pub use stretches::{Stretch, TileSize, TileStep};
pub use update::{Schedule, Selection};
