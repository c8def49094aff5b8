//! Weights from outside a run: PyTorch's checkpoints, StyleGAN's snapshots and safetensors files.

mod file;
mod implied;
mod initial;
mod pickle;
mod snapshot;
#[cfg(test)]
mod snapshot_tests;

pub use file::WeightFile;
pub use initial::{EMA_KEY, InitialWeights};
