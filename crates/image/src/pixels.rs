//! Images before and after resizing, and the outcomes of reading one.

use anyhow::Result;
use gantrain_host::{DeviceError, HostMemory, meter};

/// The most pixels in one image: 16,384 squared.
pub const MOST_PIXELS: u64 = 1 << 28;

/// An 8-bit image in HWC order.
#[derive(Clone, Copy)]
pub struct DecodedImage<'a> {
    pub width: u32,
    pub height: u32,
    /// 1 or 3.
    pub channels: usize,
    pub values: &'a [u8],
    /// The file format that it was stored in.
    pub format: &'static str,
}

/// The values of black and white: the first usual pair that holds these extremes, give or take the
/// overshoot of resizing.
pub fn usual_range(least: f64, most: f64, are_floats: bool) -> Option<[f64; 2]> {
    let (signed, slack) = if are_floats { ([-1.0, 1.0], 0.2) } else { ([-128.0, 127.0], 0.0) };
    // Values that were normalised by their deviation only look like very dark bytes.
    let is_standardised = are_floats && least < 0.0 && most < 16.0;
    let usual = [[0.0, 1.0], signed, [0.0, 255.0], [0.0, 65535.0]];
    let mut usual = usual.into_iter().filter(|&[black, white]| {
        (black >= 0.0 || least < 0.0) && (white <= 1.0 || !is_standardised)
    });
    usual.find(|&[black, white]| least >= black - slack * white && most <= white + slack * white)
}

/// The outcome of reading an image within an allowance of memory.
#[derive(Debug, PartialEq, Eq)]
pub enum Read {
    Done,
    Needs(u64),
    /// The result takes this many bytes, which is more than its buffer's capacity.
    Outgrows(usize),
    /// The image of this name can be read but not decoded, for this reason.
    Damaged(String, String),
}

/// What a visitor allocates for an image of this width and height.
pub type Workspace<'w> = &'w dyn Fn(u32, u32) -> u64;
pub type Visitor<'v> = &'v mut dyn FnMut(DecodedImage) -> Result<Read>;

impl Read {
    /// Reserves the memory that this read lacked, so that a retry gets further.
    pub fn reserve(
        &self,
        allowance: &mut u64,
        parts: &mut [Part],
        host: &dyn HostMemory,
    ) -> Result<(), DeviceError> {
        match *self {
            Self::Needs(bytes) => {
                host.reserve_on_host(bytes)?;
                *allowance = bytes;
            }
            Self::Outgrows(bytes) => {
                host.reserve_on_host(meter::footprint(bytes) * parts.len() as u64 + *allowance)?;
                parts.iter_mut().for_each(|part| part.pixels = Vec::with_capacity(bytes));
            }
            Self::Done | Self::Damaged(..) => {}
        }
        Ok(())
    }
}

/// One image of a sample.
#[derive(Default)]
pub struct Part {
    pub size: [usize; 2],
    /// The size after resizing and before cropping.
    pub resized_size: [usize; 2],
    /// The pixels, in CHW order. Only the training thread may allocate or free them.
    pub pixels: Vec<u8>,
}

impl Part {
    /// Resizes the buffer, or returns the bytes that it needs if that would allocate.
    pub fn make_room(&mut self, channels: usize) -> Option<usize> {
        let bytes = channels * self.size[0] * self.size[1];
        if bytes > self.pixels.capacity() {
            return Some(bytes);
        }
        self.pixels.resize(bytes, 0);
        None
    }

    pub fn flip_if(&mut self, flipped: bool) {
        if flipped {
            self.pixels.chunks_exact_mut(self.size[1]).for_each(<[u8]>::reverse);
        }
    }
}
