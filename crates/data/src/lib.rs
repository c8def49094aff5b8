//! Training images: where they come from, their order, and a loader that prefetches them.
//!
//! A source holds numbered images. A data set arranges sources as its recipe needs them, and makes
//! samples, each of one or more parts: an image, a pair, or an episode.

mod archive;
mod arrange;
mod cache;
mod checksums;
mod collection;
mod dataset;
mod folder;
mod idx;
mod images;
mod listing;
mod lists;
mod loader;
mod npy;
mod order;
mod outline;
mod path;
mod report;
mod single_images;
mod source;
#[cfg(test)]
mod tests;

pub use arrange::DatasetKind;
pub use checksums::ReadImages;
pub use dataset::{Dataset, Fingerprint};
pub use gantrain_image::{MOST_PIXELS, Resize, ResizeTo, Shape};
pub use images::ImageBatch;
pub use lists::TagLists;
pub use loader::Loader;
pub use order::{BatchRequest, Sampler};
pub use path::{DataPath, expand_home};
pub use report::DataReport;
pub use single_images::{ChwImage, Files};
