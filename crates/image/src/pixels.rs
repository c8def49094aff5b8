//! Resized images, and the outcomes of reading one.

use anyhow::Result;
use gantrain_host::{DeviceError, HostMemory, meter};

use crate::DecodedImage;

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

/// Something of an image that did not reach the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remark {
    Clipped,
    InOtherUnits,
    ReducedToBytes,
    BandsLeftOut(usize),
    /// TIFF writers mark any fourth band as alpha, unless they are told not to.
    BandTakenAsAlpha(usize),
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
                let short = parts.iter_mut().filter(|part| part.pixels.capacity() < bytes);
                short.for_each(|part| part.pixels = Vec::with_capacity(bytes));
            }
            Self::Done | Self::Damaged(..) => {}
        }
        Ok(())
    }
}

impl Remark {
    pub fn warning(self, name: &str) -> String {
        let what = match self {
            Self::Clipped => "has values outside the data's range, which are clipped. `gantrain data` proposes a `data.range` that holds them".to_owned(),
            Self::InOtherUnits => "has floats from 0 to 1, so it is one flat shade in the data's range. Convert it to the units of the other files".to_owned(),
            Self::ReducedToBytes => "has more than 8 bits, and is reduced to 8 like the rest of this run's data. A new run with `data.range` keeps them".to_owned(),
            Self::BandsLeftOut(bands) => format!("has {bands} bands, and only its colours are used. To use them all, give the model {bands} channels"),
            Self::BandTakenAsAlpha(bands) => format!("has a band that is marked as alpha, so it is laid over white. If that band is data, give the model {bands} channels"),
        };
        format!("WARNING: {name} {what}")
    }
}

/// One image of a sample.
#[derive(Default)]
pub struct Part {
    pub size: [usize; 2],
    /// The size after resizing and before cropping.
    pub resized_size: [usize; 2],
    /// The pixels, in CHW order. The thread that allocates them must be the one to free them.
    pub pixels: Vec<u8>,
    /// Whether each value is an f32 from −1 to 1, and not a shade.
    pub is_float: bool,
    pub remark: Option<Remark>,
}

impl Part {
    pub fn flip_if(&mut self, flipped: bool) {
        match (flipped, self.is_float) {
            (false, _) => {}
            (true, false) => self.pixels.chunks_exact_mut(self.size[1]).for_each(<[u8]>::reverse),
            (true, true) => {
                let values = self.pixels.as_chunks_mut::<4>().0;
                values.chunks_exact_mut(self.size[1]).for_each(<[_]>::reverse)
            }
        }
    }
}
