//! The image files in a folder or a zip archive, at any depth, in little memory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::size::KIB;
use gantrain_image::decode::{file_need, has_image_extension, starts_like_an_image};
use gantrain_image::tiff::Seekable;
use walkdir::{DirEntry, WalkDir};

use super::archive::{Archive, Member};
use super::stacks::Page;

pub struct Listing {
    pub root: PathBuf,
    /// The relative paths, end to end.
    names: Vec<u8>,
    pub files: Vec<Listed>,
    /// The page that each of `files` is. It is empty if there are no stacks.
    pub pages: Vec<Option<Page>>,
    pub warning: Option<String>,
    archive: Option<(Archive, Vec<Member>)>,
}

#[derive(Clone)]
pub struct Listed {
    name: Range<u32>,
    /// The file's index in the order in which the files were found.
    found: u32,
    pub len: u64,
}

impl Listing {
    pub fn new(root: &Path) -> Self {
        let (names, files, pages) = Default::default();
        Self { root: root.to_owned(), names, files, pages, warning: None, archive: None }
    }

    /// Lists the images, sorted so that the order is the same on every file system.
    pub fn scan(root: &Path, as_released: bool, host: &dyn HostMemory) -> Result<Self> {
        let mut listing = Self::new(root);
        if root.is_dir() {
            listing.walk(host)?
        } else {
            listing.list_archive(host)?
        }
        // A folder's files come before any sibling whose name merely starts like the folder's.
        let key = |file: &Listed| {
            listing.names[file.name.start as usize..file.name.end as usize]
                .iter()
                .map(|&byte| if std::path::is_separator(byte.into()) { 0 } else { byte })
        };
        listing.files.sort_unstable_by(|a, b| key(a).cmp(key(b)));
        listing.drop_stray_arrays(as_released);
        if !as_released {
            listing.list_pages(host)?;
        }
        Ok(listing)
    }

    /// Arrays are images only where they are at least a third of the files, and no picture has their
    /// name. Otherwise they are likely labels or cached features.
    fn drop_stray_arrays(&mut self, drops_all: bool) {
        let count = self.files.len();
        let is_own = |index: usize| {
            let stem = |index| self.relative(index).with_extension("");
            let mut beside = [index.wrapping_sub(1), index + 1].into_iter();
            !beside.any(|other| other < count && stem(other) == stem(index))
        };
        let arrays = (0..count).filter(|&index| is_array(self.relative(index)));
        let (own, mut stray): (Vec<_>, Vec<_>) = arrays.partition(|&index| is_own(index));
        if drops_all || 3 * own.len() < count - stray.len() {
            stray.extend(own);
            stray.sort_unstable();
        }
        let mut indices = 0..count;
        self.files.retain(|_| indices.next().is_some_and(|own| stray.binary_search(&own).is_err()));
    }

    pub fn page(&self, index: usize) -> Option<Page> {
        self.pages.get(index).copied().flatten()
    }

    /// The memory that [`Self::open_seekable`] takes. An archive's member has to be unpacked.
    pub fn seeking_need(&self, index: usize) -> u64 {
        file_need(0) + if self.is_archive() { self.files[index].len } else { 0 }
    }

    pub fn open_seekable(&self, index: usize) -> io::Result<Box<dyn Seekable>> {
        if self.is_archive() {
            return Ok(Box::new(Cursor::new(self.contents(index)?)));
        }
        let file = File::open(self.root.join(self.relative(index)))?;
        let is_same = file.metadata()?.len() == self.files[index].len;
        if is_same { Ok(Box::new(BufReader::new(file))) } else { Err(changed()) }
    }

    pub fn push(&mut self, name: &Path, len: u64, host: &dyn HostMemory) -> Result<()> {
        let name = name.as_os_str().as_encoded_bytes();
        let start = self.names.len();
        if start + name.len() > self.names.capacity() || self.files.len() == self.files.capacity() {
            // Each list doubles when it grows, and an archive's members grow with them.
            host.reserve_on_host(
                2 * (start + (size_of::<Listed>() + size_of::<Member>()) * self.files.len()) as u64
                    + 64 * KIB,
            )?;
        }
        self.names.extend_from_slice(name);
        let end = u32::try_from(self.names.len()).map_err(|_| {
            bad_input!(
                "the file names in {} come to over 4 GiB; train on a part of it",
                self.root.display()
            )
        })?;
        self.files.push(Listed { name: start as u32..end, found: self.files.len() as u32, len });
        Ok(())
    }

    pub fn relative(&self, index: usize) -> &Path {
        let name = &self.files[index].name;
        // SAFETY: these are exactly the bytes that `as_encoded_bytes` gave for one name.
        Path::new(unsafe {
            OsStr::from_encoded_bytes_unchecked(&self.names[name.start as usize..name.end as usize])
        })
    }

    pub fn is_archive(&self) -> bool {
        self.archive.is_some()
    }

    /// Gives at most one byte more than the file had when it was listed.
    pub fn open(&self, index: usize) -> io::Result<impl Read> {
        let Listed { found, len, .. } = self.files[index];
        let file: Box<dyn Read> = match &self.archive {
            _ if len == 0 => Box::new(io::empty()),
            Some((archive, members)) => Box::new(archive.open(members[found as usize])?),
            None => Box::new(File::open(self.root.join(self.relative(index)))?),
        };
        Ok(file.take(len + 1))
    }

    /// Opens a file that is not listed, if it is there, and gives its length.
    pub fn open_other(&self, name: &Path) -> Result<Option<(u64, Box<dyn Read + '_>)>> {
        let path = self.root.join(name);
        let unreadable = |error| bad_input!("cannot read {}: {error}", path.display());
        let Some((archive, _)) = &self.archive else {
            let Some(found) = path.metadata().ok().filter(fs::Metadata::is_file) else {
                return Ok(None);
            };
            return Ok(Some((found.len(), Box::new(File::open(&path).map_err(unreadable)?))));
        };
        let mut found = None;
        archive.for_each(|own, member, len| {
            found = found.or((own == name).then_some((member, len)));
            Ok(())
        })?;
        let Some((member, len)) = found else { return Ok(None) };
        Ok(Some((len, Box::new(archive.open(member).map_err(unreadable)?))))
    }

    /// Reads a whole file. An error without an OS error code means that the file itself is damaged.
    pub fn contents(&self, index: usize) -> io::Result<Vec<u8>> {
        let len = self.files[index].len;
        let mut bytes = Vec::with_capacity(len as usize + 1);
        self.open(index)?.read_to_end(&mut bytes)?;
        // Skipping a file that has changed would make the run depend on when it changed.
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(changed()) }
    }

    fn walk(&mut self, host: &dyn HostMemory) -> Result<()> {
        let root = &self.root.clone();
        for entry in WalkDir::new(root)
            .follow_links(true)
            .into_iter()
            .filter_entry(|entry| entry.depth() == 0 || !is_left_out(entry))
        {
            match entry {
                Ok(entry)
                    if entry.file_type().is_file()
                        && is_image(entry.path(), || File::open(entry.path())) =>
                {
                    self.push(entry.path().strip_prefix(root)?, entry.metadata()?.len(), host)?
                }
                Ok(_) => {}
                Err(error) if error.loop_ancestor().is_some() => {}
                Err(error) => match error.path() {
                    Some(path) if is_hidden(path.file_name().unwrap_or_default()) => {}
                    Some(path) if is_dead_link(path) && has_image_extension(path) => {
                        self.push(path.strip_prefix(root)?, 0, host)?
                    }
                    // Without an extension, it may have led to a folder of images.
                    Some(path)
                        if is_dead_link(path)
                            && (path.extension().is_some() || !is_missing(&error)) => {}
                    path => {
                        let cause = error.io_error().map(ToString::to_string).unwrap_or_default();
                        return Err(bad_input!(
                            "cannot read {}: {cause}; mend or remove it",
                            path.unwrap_or(root).display()
                        ));
                    }
                },
            }
        }
        Ok(())
    }

    fn list_archive(&mut self, host: &dyn HostMemory) -> Result<()> {
        let archive = Archive::open_file(&self.root)?;
        let mut members = Vec::new();
        archive.for_each(|name, member, len| {
            // This also leaves out `..`, so no name leads out of the folder that it is dumped in.
            if !name.iter().any(|part| is_hidden(part) || part == "__MACOSX")
                && is_image(name, || archive.open(member))
            {
                self.push(name, len, host)?;
                members.push(member);
            }
            Ok(())
        })?;
        self.archive = Some((archive, members));
        Ok(())
    }
}

/// A file with an image's name counts whatever it holds, so that a damaged one is reported.
fn is_image<R: Read>(name: &Path, open: impl FnOnce() -> io::Result<R>) -> bool {
    let mut start = Vec::new();
    has_image_extension(name)
        || is_array(name)
        || (open().and_then(|file| file.take(16).read_to_end(&mut start)).is_ok()
            && starts_like_an_image(&start))
}

fn is_array(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

fn changed() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "it has changed since the run began")
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

/// Hidden files, and the images of a run that was started inside the data.
fn is_left_out(entry: &DirEntry) -> bool {
    is_hidden(entry.file_name())
        || (entry.file_type().is_dir()
            && ["events.jsonl", "lock"].iter().all(|file| entry.path().join(file).exists()))
}

fn is_dead_link(path: &Path) -> bool {
    path.is_symlink() && fs::metadata(path).is_err()
}

fn is_missing(error: &walkdir::Error) -> bool {
    error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}
