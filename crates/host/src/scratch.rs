//! The striped file to which the CPU offloads tensors. The system removes it however the
//! process ends.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::error::bad_input;
use crate::size::Size;
pub use crate::striped_file::FILES;
use crate::striped_file::StripedFile;
use crate::{DeviceError, os};

/// Clusters name their node-local disks in these environment variables.
const VARIABLES: [&str; 2] = ["SLURM_TMPDIR", "TMPDIR"];

pub struct Scratch {
    file: StripedFile,
    folder: PathBuf,
    /// The free ranges: their lengths by offset.
    holes: RefCell<BTreeMap<u64, u64>>,
    end: Cell<u64>,
}

/// A part of the file, which is free again once this is dropped.
pub struct Block {
    scratch: Rc<Scratch>,
    offset: u64,
    len: u64,
}

/// A block as other threads can use it.
#[derive(Clone, Copy)]
pub struct BlockView<'b> {
    file: &'b StripedFile,
    offset: u64,
    len: u64,
}

impl Scratch {
    /// Opens the file in `folder`, or else in the first usual place that is on a disk, if any is.
    pub fn find(folder: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let open = |folder: &Path| {
            let opened = fs::create_dir_all(folder).and_then(|()| Self::open(folder));
            opened.map_err(|error| {
                bad_input!(
                    "`fit.scratch_dir` cannot be {}: {error}. Choose a folder on a local disk",
                    folder.display()
                )
            })
        };
        let scratch = folder.map(open).transpose()?.or_else(|| {
            let named = VARIABLES.into_iter().filter_map(std::env::var_os).map(PathBuf::from);
            let usual = os::SCRATCH_FOLDERS.iter().map(PathBuf::from).chain([std::env::temp_dir()]);
            named.chain(usual).find_map(|folder| Self::open(&folder).ok())
        });
        Ok(scratch)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn open(folder: &Path) -> io::Result<Self> {
        let file = StripedFile::create_in(folder)?;
        if file.is_in_memory() {
            return Err(io::Error::other(
                "it is a tmpfs, which is held in memory, so offloading there would save none",
            ));
        }
        Ok(Self { file, folder: folder.to_owned(), holes: RefCell::default(), end: Cell::new(0) })
    }

    /// The most that the file could hold, if the system says.
    pub fn capacity(&self) -> Option<u64> {
        Some(os::free_space(&self.folder)? + self.file.size().ok()?)
    }

    /// Gives the free end of the file back, so that a full disk has room for a checkpoint.
    pub fn trim(&self) {
        let mut holes = self.holes.borrow_mut();
        if let Some(last) =
            holes.last_entry().filter(|last| last.key() + last.get() == self.end.get())
            && self.file.shorten(*last.key()).is_ok()
        {
            self.end.set(last.remove_entry().0);
        }
    }

    /// A block with whatever bytes were there before.
    pub fn allocate(self: &Rc<Self>, len: u64) -> Block {
        Block { scratch: self.clone(), offset: self.take_range(len), len }
    }

    pub fn failure(&self, error: &io::Error) -> DeviceError {
        DeviceError::Scratch(format!(
            "cannot offload to {}, which has to hold at least {}: {error}. Make room there, or set `fit.scratch_dir` to another disk",
            self.folder.display(),
            Size(self.end.get())
        ))
    }

    /// Takes the smallest free range that fits, so that a tensor that replaces another takes its
    /// place.
    fn take_range(&self, len: u64) -> u64 {
        let mut holes = self.holes.borrow_mut();
        let fitting = holes.iter().filter(|(_, hole)| **hole >= len);
        let Some((&offset, &hole)) = fitting.min_by_key(|(_, hole)| **hole) else {
            let last = holes.last_entry().filter(|last| last.key() + last.get() == self.end.get());
            let offset = last.map_or(self.end.get(), |last| last.remove_entry().0);
            self.end.set(offset + len);
            return offset;
        };
        holes.remove(&offset);
        holes.extend((hole > len).then_some((offset + len, hole - len)));
        offset
    }
}

impl Block {
    pub fn view(&self) -> BlockView<'_> {
        BlockView { file: &self.scratch.file, offset: self.offset, len: self.len }
    }

    pub fn failure(&self, error: &io::Error) -> DeviceError {
        self.scratch.failure(error)
    }
}

impl BlockView<'_> {
    pub fn read_at(self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_at(self.offset + start as u64, bytes)
    }

    /// Writes those of the bytes that lie in one of the [`FILES`], each of which can have its own thread.
    pub fn write_part(self, file: usize, start: usize, bytes: &[u8]) -> io::Result<()> {
        assert!((start + bytes.len()) as u64 <= self.len, "a write stays within its block");
        self.file.write_part(file, self.offset + start as u64, bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut holes = self.scratch.holes.borrow_mut();
        let end = self.offset + self.len;
        let end = end + holes.remove(&end).unwrap_or(0);
        let touching = holes
            .range(..self.offset)
            .next_back()
            .filter(|(start, len)| **start + **len == self.offset);
        let start = touching.map_or(self.offset, |(&start, _)| start);
        holes.insert(start, end - start);
    }
}

#[test]
fn blocks_keep_their_bytes_and_the_file_stays_small() {
    let scratch = Rc::new(Scratch::find(None).unwrap().unwrap());
    let key = crate::random::RngKey::new(1);
    let write = |bytes: &[u8]| {
        let block = scratch.allocate(bytes.len() as u64);
        (0..FILES).for_each(|file| block.view().write_part(file, 0, bytes).unwrap());
        block
    };
    let mut held = Vec::new();
    for round in 0..2000 {
        let bytes = vec![round as u8; 1 + key.at(round).below(1000) as usize];
        held.push((write(&bytes), bytes));
        if held.len() > 8 {
            let (block, expected) = held.swap_remove(key.at(round).at(0).below(9) as usize);
            let mut read = vec![0; expected.len()];
            block.view().read_at(0, &mut read).unwrap();
            assert_eq!(read, expected);
        }
    }
    drop(held);
    assert!(scratch.end.get() < 16_000);
    assert_eq!(*scratch.holes.borrow(), BTreeMap::from([(0, scratch.end.get())]));
    let kept = write(&[7; 10]);
    drop(write(&vec![8; 20 << 20]));
    scratch.trim();
    assert_eq!((scratch.file.size().unwrap(), kept.offset), (10, 0));
}
