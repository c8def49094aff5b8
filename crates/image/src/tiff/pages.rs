//! The pages of a TIFF stack, which are read without the rest of their file.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek, SeekFrom};

use tiff::decoder::Decoder;
use tiff::tags::Tag;
use tiff::{TiffError, TiffResult};

use super::file::{PageView, Seekable};
use crate::decode::without_panics;

pub const MOST_PAGES: usize = 1 << 16;
/// Bits of `NewSubfileType`.
const OVERVIEW_OR_MASK: u32 = 0b101;

/// The offsets of the pages that have the first one's size, without overviews and masks. A stack that
/// is cut short gives the pages before the cut. It stops at one more than [`MOST_PAGES`].
pub fn pages(file: &mut dyn Seekable) -> Vec<u64> {
    let mut found = Vec::new();
    let _ = without_panics(|| -> TiffResult<()> {
        let mut decoder = Decoder::new(file)?;
        let size = decoder.dimensions()?;
        let mut next = decoder.ifd_pointer();
        let mut seen = BTreeSet::new();
        while let Some(page) = next.filter(|page| seen.len() <= MOST_PAGES && seen.insert(page.0)) {
            let directory = decoder.read_directory(page)?;
            let mut tags = decoder.read_directory_tags(&directory);
            let kind: u32 = tags.find_tag_unsigned(Tag::NewSubfileType)?.unwrap_or(0);
            let own = (tags.get_tag_u32(Tag::ImageWidth)?, tags.get_tag_u32(Tag::ImageLength)?);
            found.extend((own == size && kind & OVERVIEW_OR_MASK == 0).then_some(page.0));
            next = directory.next();
        }
        Ok(())
    });
    found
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
