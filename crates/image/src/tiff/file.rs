//! Shows the `tiff` crate one page of a file, with some tags changed.
//!
//! That crate refuses palettes and packed 12-bit samples, and drops unnamed bands. It reads them
//! all if they are labelled as something plainer.

use std::io::{self, Read, Seek, SeekFrom};

use tiff::tags::Tag;

const LONG: u64 = 4;
const MOST_ENTRIES: u64 = 4096;

pub trait Seekable: Read + Seek {}

impl<R: Read + Seek> Seekable for R {}

pub struct PageView<'f> {
    file: &'f mut dyn Seekable,
    position: u64,
    is_little: bool,
    /// The size of an offset: 4, or 8 in a BigTIFF.
    word: usize,
    directory: u64,
    patches: Vec<(u64, Vec<u8>)>,
    /// For `FillOrder = 2`, once the tags have been read.
    pub reverses_bits: bool,
}

impl<'f> PageView<'f> {
    /// `page` is the offset of a directory. Without one, the first is meant.
    pub fn new(file: &'f mut dyn Seekable, page: Option<u64>) -> io::Result<Self> {
        let mut start = [0; 4];
        file.rewind()?;
        file.read_exact(&mut start)?;
        let mut view = Self {
            file,
            position: 4,
            is_little: start.starts_with(b"II"),
            word: if start.contains(&b'+') { 8 } else { 4 },
            directory: 0,
            patches: Vec::new(),
            reverses_bits: false,
        };
        let word = view.word;
        view.directory = page.map_or_else(|| view.number_at(word as u64, word), Ok)?;
        view.patches.push((word as u64, view.encode(view.directory, word)));
        view.rewind().map(|()| view)
    }

    /// Gives a tag one new value, if the page has that tag.
    pub fn set(&mut self, tag: Tag, value: u32) -> io::Result<()> {
        let count_bytes = if self.word == 8 { 8 } else { 2 };
        for entry in 0..self.number_at(self.directory, count_bytes)?.min(MOST_ENTRIES) {
            let place = self.directory + count_bytes as u64 + entry * (4 + 2 * self.word as u64);
            if self.number_at(place, 2)? == u64::from(tag.to_u16()) {
                let fields = [(LONG, 2), (1, self.word), (value.into(), 4)];
                let fields = fields.map(|(number, bytes)| self.encode(number, bytes));
                self.patches.push((place + 2, fields.concat()));
            }
        }
        self.rewind()
    }

    fn number_at(&mut self, place: u64, len: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.seek(SeekFrom::Start(place))?;
        self.read_exact(&mut bytes[..len])?;
        if !self.is_little {
            bytes[..len].reverse();
        }
        Ok(u64::from_le_bytes(bytes))
    }

    fn encode(&self, number: u64, len: usize) -> Vec<u8> {
        match self.is_little {
            true => number.to_le_bytes()[..len].to_vec(),
            false => number.to_be_bytes()[8 - len..].to_vec(),
        }
    }
}

impl Read for PageView<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buffer)?;
        let buffer = &mut buffer[..len];
        for (start, bytes) in &self.patches {
            for (place, &byte) in (*start..).zip(bytes) {
                let within = place.checked_sub(self.position);
                if let Some(own) = within.and_then(|within| buffer.get_mut(within as usize)) {
                    *own = byte;
                }
            }
        }
        if self.reverses_bits {
            buffer.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for PageView<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.file.seek(to)?;
        Ok(self.position)
    }
}
