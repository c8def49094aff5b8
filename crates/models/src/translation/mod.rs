//! The networks and settings that pix2pix and CycleGAN share, as in
//! junyanz/pytorch-CycleGAN-and-pix2pix. Weights have its names.

mod discriminator;
mod generator;
#[cfg(test)]
pub mod golden;
mod layers;
mod resnet;
mod schedule;
mod settings;
mod unet;

pub use discriminator::PatchGan;
pub use generator::{Architecture, Generator};
#[cfg(test)]
pub use settings::SamplingStatistics;
pub use settings::{GanMode, NormKind, Settings};
