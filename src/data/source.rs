//! Numbered pictures, wherever they are kept.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::images::Part;
use crate::device::{self, Device, meter};

/// In one picture: 16,384 squared.
pub const MOST_PIXELS: u64 = 1 << 28;

/// Rows of interleaved 8-bit channels.
#[derive(Clone, Copy)]
pub struct Picture<'a> {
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

impl Read {
    /// Takes from the budget what this reading lacked, so that the next gets further.
    pub(super) fn make_up(
        &self,
        allowance: &mut u64,
        parts: &mut [Part],
        device: &Device,
    ) -> device::Result<()> {
        match *self {
            Self::Needs(bytes) => {
                device.reserve_on_host(bytes)?;
                *allowance = bytes;
            }
            Self::Outgrows(bytes) => {
                device
                    .reserve_on_host(meter::footprint(bytes) * parts.len() as u64 + *allowance)?;
                parts.iter_mut().for_each(|part| part.pixels = Vec::with_capacity(bytes));
            }
            Self::Done | Self::Damaged(..) => {}
        }
        Ok(())
    }
}

/// What a visitor allocates for a picture of this width and height.
pub type Workspace<'w> = &'w dyn Fn(u32, u32) -> u64;
pub type Visitor<'v> = &'v mut dyn FnMut(Picture) -> Result<Read>;

pub trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// The same wherever the source is moved.
    fn checksum(&self) -> u32;

    /// For messages.
    fn name(&self, index: usize) -> String;

    /// A path for it under another folder.
    fn relative(&self, index: usize) -> PathBuf {
        format!("{index:06}").into()
    }

    /// Whether reading a picture again costs much more than keeping a small copy.
    fn is_slow(&self) -> bool {
        false
    }

    /// The memory that reading most of the pictures takes, leaving out those that take over `most`.
    fn usual_need(&self, workspace: Workspace, most: u64) -> u64;

    /// Shows a picture to `visit`, unless that takes more memory than `allowance`.
    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read>;
}

/// Some of a source's pictures, in another order.
pub struct Selection {
    pub source: Arc<dyn Source>,
    pub indices: Vec<u32>,
}

impl Source for Selection {
    fn len(&self) -> usize {
        self.indices.len()
    }

    fn checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        self.indices.iter().for_each(|index| crc.update(&index.to_le_bytes()));
        crc.sum() ^ self.source.checksum()
    }

    fn name(&self, index: usize) -> String {
        self.source.name(self.indices[index] as usize)
    }

    fn relative(&self, index: usize) -> PathBuf {
        self.source.relative(self.indices[index] as usize)
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        self.source.usual_need(workspace, most)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        self.source.read(self.indices[index] as usize, workspace, allowance, visit)
    }
}
