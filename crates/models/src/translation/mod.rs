//! The networks, criteria and settings that pix2pix and CycleGAN share, as in
//! junyanz/pytorch-CycleGAN-and-pix2pix. Weights have its names.

mod criterion;
mod discriminator;
mod generator;
#[cfg(test)]
pub mod golden;
mod layers;
mod resnet;
mod schedule;
mod settings;
mod unet;

pub use criterion::GanMode;
pub use discriminator::Discriminator;
pub use generator::{Architecture, Generator};
pub use settings::Settings;

use super::Planes;
use gantrain_data::ImageBatch;

/// Lends `work` both images of each sample.
pub fn with_sides<T>(images: &ImageBatch, work: impl FnOnce([Planes; 2]) -> T) -> T {
    let values = [0, 1].map(|part| move |sample, index| images.value(sample, part, index));
    work([0, 1].map(|part| Planes { dims: images.dims(part), values: &values[part] }))
}
