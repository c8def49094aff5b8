//! One range of bytes in several scratch files. A file system lets only one thread at a time write
//! to a file's page cache, so threads that write together need a file each.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use crate::os;
use crate::random::RngKey;

pub const FILES: usize = 4;
const STRIPE: u64 = 1 << 20;
/// Each run of this many bytes has one stripe in each file.
const GROUP: u64 = FILES as u64 * STRIPE;

pub struct StripedFile(Vec<File>);

/// The part of a read or write that lies in one stripe.
struct Piece {
    file: usize,
    offset: u64,
    bytes: Range<usize>,
}

fn pieces(offset: u64, len: usize) -> impl Iterator<Item = Piece> {
    let end = offset + len as u64;
    (offset / STRIPE..end.div_ceil(STRIPE)).map(move |stripe| {
        let [from, to] = [stripe, stripe + 1].map(|edge| (edge * STRIPE).clamp(offset, end));
        let group = from / GROUP;
        // A tile's feature maps are a power of two apart, so in a fixed order they would share a file.
        let rotation = RngKey::new(group).below(FILES as u64);
        Piece {
            file: ((stripe + rotation) % FILES as u64) as usize,
            offset: group * STRIPE + from % STRIPE,
            bytes: (from - offset) as usize..(to - offset) as usize,
        }
    })
}

impl StripedFile {
    pub fn create_in(folder: &Path) -> io::Result<Self> {
        (0..FILES).map(|_| os::scratch_file(folder)).collect::<io::Result<_>>().map(Self)
    }

    pub fn is_in_memory(&self) -> bool {
        os::is_in_memory(&self.0[0])
    }

    pub fn size(&self) -> io::Result<u64> {
        self.0.iter().map(|file| Ok(file.metadata()?.len())).sum()
    }

    /// Keeps only the first `len` bytes.
    pub fn shorten(&self, len: u64) -> io::Result<()> {
        let mut ends = [len / GROUP * STRIPE; FILES];
        for own in pieces(len - len % GROUP, (len % GROUP) as usize) {
            ends[own.file] += own.bytes.len() as u64;
        }
        let mut files = self.0.iter().zip(ends);
        files.try_for_each(|(file, end)| file.set_len(end.min(file.metadata()?.len())))
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        pieces(offset, bytes.len())
            .try_for_each(|own| os::read_at(&self.0[own.file], own.offset, &mut bytes[own.bytes]))
    }

    /// Writes those of the bytes that lie in one of the [`FILES`].
    pub fn write_part(&self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut pieces = pieces(offset, bytes.len()).filter(|own| own.file == file);
        pieces.try_for_each(|own| os::write_at(&self.0[file], own.offset, &bytes[own.bytes]))
    }
}

#[test]
fn it_holds_what_one_file_would_in_as_much_space() {
    let file = StripedFile::create_in(&std::env::temp_dir()).unwrap();
    let key = RngKey::new(1);
    let len = 3 * GROUP as usize;
    let write = |start: usize, bytes: &[u8]| {
        (0..FILES).for_each(|part| file.write_part(part, start as u64, bytes).unwrap())
    };
    let holds = |start: usize, expected: &[u8]| {
        let mut read = vec![0; expected.len()];
        file.read_at(start as u64, &mut read).unwrap();
        read == expected
    };
    let pattern = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
    let mut expected = pattern.clone();
    write(0, &expected);
    for round in 0..20 {
        let mut ends = [0, 1].map(|end| key.at(round).at(end).below(len as u64) as usize);
        ends.sort();
        let [start, end] = ends;
        assert!(holds(start, &expected[start..end]), "round {round}");
        write(start, &pattern[..end - start]);
        expected[start..end].copy_from_slice(&pattern[..end - start]);
    }
    assert!(holds(0, &expected) && file.size().unwrap() == 3 * GROUP);
    for len in [2 * GROUP, GROUP + 2 * STRIPE + 1, 7, 0] {
        file.shorten(len).unwrap();
        assert!(holds(0, &expected[..len as usize]) && file.size().unwrap() == len, "{len}");
    }
}

#[test]
fn the_rows_of_a_tile_reach_every_file() {
    let mut counts = [0; FILES];
    (0..64).flat_map(|map| pieces(map * GROUP, 1000)).for_each(|own| counts[own.file] += 1);
    assert!(counts.iter().all(|&count| count >= 8), "{counts:?}");
}
