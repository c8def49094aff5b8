//! Decodes and resizes one image, within an allowance of memory.

pub mod decode;
mod jitter;
mod jpeg;
mod pixels;
mod rare_tiff;
mod transform;

pub use pixels::{DecodedImage, MOST_PIXELS, Part, Read, Visitor, Workspace, usual_range};
pub use transform::{Augmentation, Resize, ResizeTo, Shape};
