//! What a run tells of itself: metrics, events, TensorBoard files and preview grids.

pub mod grid;
pub mod logger;
pub mod status;
pub mod tensorboard;
