//! Decodes and resizes one image, within an allowance of memory.

mod bands;
pub mod decode;
mod decoded;
mod jitter;
mod jpeg;
mod orientation;
mod pixels;
mod range;
mod rendering;
pub mod tiff;
mod transform;

pub use decoded::{Alpha, DecodedImage, MOST_BANDS, MOST_PIXELS, SampleType, Values};
pub use pixels::{Part, Read, Remark, Visitor, Workspace};
pub use range::{Survey, ValueRange, usual_range};
pub use rendering::{Rendering, resize_bicubic};
pub use transform::{Augmentation, Resize, ResizeTo, Shape};
