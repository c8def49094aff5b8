//! The pages of a TIFF stack, which are read without the rest of their file.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek, SeekFrom};

use tiff::decoder::Decoder;
use tiff::tags::Tag;
use tiff::{TiffError, TiffResult};

use super::file::{PageView, Seekable};
use crate::MOST_BANDS;
use crate::decode::without_panics;

pub const MOST_PAGES: usize = 1 << 16;
/// Bits of `NewSubfileType`.
const OVERVIEW_OR_MASK: u32 = 0b101;

const IMAGE_DEPTH: Tag = Tag::Unknown(32997);

#[derive(Default, PartialEq)]
pub struct Stack {
    /// The offsets of the pages that are images, up to one more than [`MOST_PAGES`]. It is empty if
    /// only the first page is one.
    pub pages: Vec<u64>,
    /// Why these may not be the images that were meant, to follow the file's name.
    pub doubt: Option<String>,
}

impl Stack {
    /// Takes the pages of the first one's size, without overviews and masks.
    pub fn of(file: &mut dyn Seekable) -> Self {
        let (mut stack, mut first, mut size) = (Self::default(), None, None);
        let mut description = String::new();
        let walked = without_panics(|| -> TiffResult<()> {
            let mut decoder = Decoder::new(file)?;
            description = decoder.get_tag_ascii_string(Tag::ImageDescription).unwrap_or_default();
            if decoder.get_tag_u32(IMAGE_DEPTH).is_ok_and(|depth| depth > 1) {
                stack.doubt = Some("is a volume, of which only the first slice is read. Save it with a page for each slice".to_owned());
            }
            first = decoder.ifd_pointer();
            let (mut next, mut seen) = (first, BTreeSet::new());
            while let Some(page) =
                next.filter(|page| seen.len() <= MOST_PAGES && seen.insert(page.0))
            {
                let directory = decoder.read_directory(page)?;
                let mut tags = decoder.read_directory_tags(&directory);
                let kind: u32 = tags.find_tag_unsigned(Tag::NewSubfileType)?.unwrap_or(0);
                let own = (tags.get_tag_u32(Tag::ImageWidth)?, tags.get_tag_u32(Tag::ImageLength)?);
                if kind & OVERVIEW_OR_MASK == 0 {
                    match own == *size.get_or_insert(own) {
                        true => stack.pages.push(page.0),
                        false => stack.doubt = Some("has pages of several sizes, and only those of the first one's are read".to_owned()),
                    }
                }
                next = directory.next();
            }
            Ok(())
        });
        if let Some((width, _)) = size {
            let is_whole = matches!(walked, Ok(Ok(())));
            stack.doubt =
                stack.doubt.or(doubt_about(stack.pages.len(), is_whole, width, &description));
        }
        if stack.pages == first.map(|page| page.0).as_slice() {
            stack.pages.clear();
        }
        stack
    }
}

/// Compares the pages that were found with what ImageJ, OME or tifffile wrote about them.
fn doubt_about(pages: usize, is_whole: bool, width: u32, description: &str) -> Option<String> {
    let number = |key: &str| -> Option<usize> {
        let (_, rest) = description.split_once(key)?;
        rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
    };
    let has_channels = ["\nchannels=", "SizeC=\""].iter().any(|key| number(key) > Some(1));
    // tifffile writes an array of height x width x bands as pages that are a few pixels wide.
    let has_bands_last = description.starts_with("{\"shape\"") && width as usize <= MOST_BANDS;
    if !is_whole || number("\nimages=") > Some(pages) {
        Some(format!("is cut short, or lists only some of its pages: {pages} can be read"))
    } else if pages > 1 && (has_channels || has_bands_last) {
        Some("seems to keep its bands in several pages, and each page is read as an image. To train on bands, save each image as one page, as tifffile does with `planarconfig=\"contig\"`".to_owned())
    } else {
        None
    }
}

/// The CRC-32 of a page's stored pixels.
pub fn page_checksum(file: &mut dyn Seekable, page: u64) -> io::Result<u32> {
    let mut view = PageView::new(file, Some(page))?;
    let chunks = without_panics(|| -> TiffResult<_> {
        let mut decoder = Decoder::new(&mut view)?;
        let mut list = |of_strips, of_tiles| {
            decoder.get_tag_u64_vec(of_strips).or_else(|_| decoder.get_tag_u64_vec(of_tiles))
        };
        let starts = list(Tag::StripOffsets, Tag::TileOffsets)?;
        Ok(starts.into_iter().zip(list(Tag::StripByteCounts, Tag::TileByteCounts)?))
    });
    let chunks = chunks.map_err(io::Error::other)?.map_err(|error| match error {
        TiffError::IoError(error) => error,
        error => io::Error::other(error),
    })?;
    // Chunks that overlap could otherwise make this take any time.
    let mut left = view.seek(SeekFrom::End(0))?;
    let mut crc = flate2::CrcWriter::new(io::sink());
    for (start, len) in chunks {
        view.seek(SeekFrom::Start(start.min(i64::MAX as u64 / 2)))?;
        left -= io::copy(&mut view.by_ref().take(len.min(left)), &mut crc)?;
    }
    Ok(crc.crc().sum())
}
