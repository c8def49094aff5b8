//! Training images: where they come from, which come when, and a loader that reads ahead.
//!
//! A source holds numbered pictures. A data set arranges sources as its recipe needs them, and
//! makes samples, each of one or more parts: an image, a pair, or an episode.

mod archive;
mod arrange;
mod bitmap;
mod cache;
mod collection;
mod dataset;
mod decode;
mod folder;
mod idx;
mod images;
mod jitter;
mod jpeg;
mod listing;
mod lists;
mod loader;
mod npy;
mod order;
mod outline;
mod rare_tiff;
mod source;
mod survey;
#[cfg(test)]
mod tests;
mod transform;

pub use arrange::Arrangement;
pub use bitmap::{Bitmap, Files};
pub use dataset::{Dataset, Fingerprint};
pub use images::Images;
pub use lists::Family;
pub use loader::Loader;
pub use order::{Order, Request};
pub use source::MOST_PIXELS;
pub use survey::Survey;
pub use transform::{Canvas, Resize, Shape};
