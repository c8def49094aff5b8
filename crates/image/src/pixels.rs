//! Images before and after resizing, and the outcomes of reading one.

use anyhow::Result;
use gantrain_host::{DeviceError, HostMemory, meter};

/// In one picture: 16,384 squared.
pub const MOST_PIXELS: u64 = 1 << 28;

/// Rows of interleaved 8-bit channels.
#[derive(Clone, Copy)]
pub struct DecodedImage<'a> {
    pub width: u32,
    pub height: u32,
    /// 1 or 3.
    pub channels: usize,
    pub values: &'a [u8],
    /// What it was stored as.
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

/// The outcome of reading a picture within an allowance of memory.
#[derive(Debug, PartialEq, Eq)]
pub enum Read {
    Done,
    Needs(u64),
    /// The result takes this many bytes, which is more than was set aside for it.
    Outgrows(usize),
    /// The picture of this name can be read but not decoded, for this reason.
    Damaged(String, String),
}

/// What a visitor allocates for a picture of this width and height.
pub type Workspace<'w> = &'w dyn Fn(u32, u32) -> u64;
pub type Visitor<'v> = &'v mut dyn FnMut(DecodedImage) -> Result<Read>;

impl Read {
    /// Takes from the budget what this reading lacked, so that the next gets further.
    pub fn make_up(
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
    /// The size that it was cropped from.
    pub canvas: [usize; 2],
    /// Channels, rows and columns. Only the training thread may allocate or free them.
    pub pixels: Vec<u8>,
}

impl Part {
    /// Sizes the pixels, or gives the bytes that they need if that would allocate.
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
