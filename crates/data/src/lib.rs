//! Training images: where they come from, their order, and a loader that prefetches them.
//!
//! A source holds numbered images. A data set arranges sources as its recipe needs them, and makes
//! samples, each of one or more parts: an image, a pair, or an episode.

mod archive;
mod arrange;
mod cache;
mod checksums;
mod chw_image;
mod classes;
mod collection;
mod dataset;
mod folder;
mod idx;
mod images;
mod labels;
mod listing;
mod lists;
mod loader;
mod members;
mod news;
mod npy;
mod options;
mod order;
mod outline;
mod pairs;
mod path;
mod phases;
mod ranges;
mod reader;
mod report;
mod single_images;
mod source;
mod stacks;
#[cfg(test)]
mod tests;

pub use arrange::{DatasetKind, Overview};
pub use checksums::ReadImages;
pub use chw_image::{ChwImage, ImageBuilder};
pub use dataset::{Dataset, Fingerprint};
pub use gantrain_image::{
    MOST_BANDS, MOST_PIXELS, Remark, Rendering, Resize, ResizeTo, SampleType, Shape, Survey,
    ValueRange,
};
pub use images::ImageBatch;
pub use lists::TagLists;
pub use loader::Loader;
pub use news::LoaderNews;
pub use options::{DataOptions, Layout, Split};
pub use order::{BatchRequest, Sampler};
pub use path::{DataPath, expand_home};
pub use ranges::Ranges;
pub use report::{DataReport, SideReport};
pub use single_images::{Files, ImageFile, InputRule};
