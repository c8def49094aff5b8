//! A run's logs: metrics, events, TensorBoard files and preview grids.

pub mod event;
pub mod grid;
pub mod logger;
pub mod scores;
pub mod status;
pub mod tensorboard;
