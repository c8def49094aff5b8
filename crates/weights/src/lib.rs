//! Weights from outside a run: PyTorch's checkpoints and safetensors files.

mod file;
mod implied;
mod initial;

pub use file::WeightFile;
pub use initial::{EMA_KEY, InitialWeights};
