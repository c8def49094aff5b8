//! A folder of image files, on disk or in an archive.

use std::io::{self, Read as _};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::size::{GIB, Size};
use gantrain_image::decode::{self, Encoded};
use gantrain_image::{Read, Visitor, Workspace, tiff};

use super::checksums::{self, Checksums, OnDisk};
use super::listing::Listing;
use super::npy;
use super::source::Source;
use super::stacks::Page;

/// How many files are sampled to choose the loader's memory allowance.
const SAMPLED: usize = 32;
/// The readers' allowance ignores images that need more than this many times the median.
const OUTLIER: u64 = 4;
const LARGEST_FILE: u64 = 4 * GIB;

#[derive(Clone)]
pub struct Folder {
    listing: Arc<Listing>,
    /// Where this folder is in the listing, and its files there.
    inner: PathBuf,
    files: Range<usize>,
    checksums: Arc<Checksums>,
}

impl From<Listing> for Folder {
    fn from(listing: Listing) -> Self {
        Self {
            files: 0..listing.files.len(),
            inner: PathBuf::new(),
            listing: listing.into(),
            checksums: Arc::default(),
        }
    }
}

impl Folder {
    pub fn scan(root: &Path, as_released: bool, host: &dyn HostMemory) -> Result<Self> {
        let folder = Self::from(Listing::scan(root, as_released, host)?);
        if folder.files.is_empty() {
            return Err(bad_input!(
                "{} holds no images; gantrain reads PNG, JPEG, WebP, BMP, TIFF, GIF, PNM and .npy files",
                root.display()
            ));
        }
        // An archive usually holds the one folder that was packed.
        let only = folder
            .subfolders()
            .pop()
            .filter(|(_, files)| folder.listing.is_archive() && files.len() == folder.len());
        Ok(only.and_then(|(name, _)| folder.within(name.as_ref())).unwrap_or(folder))
    }

    pub fn root(&self) -> PathBuf {
        if self.inner.as_os_str().is_empty() {
            self.listing.root.clone()
        } else {
            self.listing.root.join(&self.inner)
        }
    }

    /// Opens a file that is no image, in this folder or else at the top of its archive. Also returns the
    /// folder that it is in, and its length.
    pub fn find_beside(&self, name: &str) -> Result<Option<(PathBuf, u64, impl io::Read)>> {
        for folder in self.inner.ancestors() {
            if let Some((len, file)) = self.listing.open_other(&folder.join(name))? {
                return Ok(Some((self.listing.root.join(folder), len, file)));
            }
        }
        Ok(None)
    }

    /// The folder at a relative path, if it has images.
    pub fn within(&self, path: &Path) -> Option<Self> {
        let inner = self.inner.join(path);
        let mut inside = self.files.clone().filter(|&index| {
            self.listing.relative(index).parent().is_some_and(|parent| parent.starts_with(&inner))
        });
        let first = inside.next()?;
        let files = first..inside.next_back().unwrap_or(first) + 1;
        Some(Self { listing: self.listing.clone(), inner, files, checksums: Arc::default() })
    }

    /// Adds the image's page number to a name, if it is in a stack.
    pub fn with_page(&self, index: usize, name: PathBuf) -> PathBuf {
        let mut name = name.into_os_string();
        name.push(self.page(index).map_or(String::new(), |page| format!("-{:05}", page.number)));
        name.into()
    }

    /// The folders directly inside, each with its files.
    pub fn subfolders(&self) -> Vec<(String, Range<usize>)> {
        let top = |index| self.local(index).parent()?.iter().next();
        let mut found: Vec<(String, Range<usize>)> = Vec::new();
        for (index, name) in (0..self.len()).filter_map(|index| Some((index, top(index)?))) {
            match found.last_mut().filter(|(_, files)| top(files.start) == Some(name)) {
                Some((_, files)) => files.end = index + 1,
                None => found.push((name.display().to_string(), index..index + 1)),
            }
        }
        found
    }

    pub fn path(&self, index: usize) -> PathBuf {
        self.listing.root.join(self.listing.relative(self.files.start + index))
    }

    /// The path inside the folder.
    pub fn local(&self, index: usize) -> &Path {
        let path = self.listing.relative(self.files.start + index);
        if self.inner.as_os_str().is_empty() {
            path
        } else {
            path.strip_prefix(&self.inner).unwrap_or(path)
        }
    }

    fn file_len(&self, index: usize) -> u64 {
        self.listing.files[self.files.start + index].len
    }

    /// The memory that reading takes before the image's header is known.
    fn file_need(&self, index: usize) -> u64 {
        match self.page(index) {
            Some(_) => self.listing.seeking_need(self.files.start + index),
            None => decode::file_need(self.file_len(index)),
        }
    }

    fn page(&self, index: usize) -> Option<Page> {
        self.listing.page(self.files.start + index)
    }
}

impl OnDisk for Folder {
    fn checksums(&self) -> &Checksums {
        &self.checksums
    }

    fn checksum_of(&self, index: usize) -> io::Result<u32> {
        if let Some(page) = self.page(index) {
            let mut file = self.listing.open_seekable(self.files.start + index)?;
            return tiff::page_checksum(&mut *file, page.offset);
        }
        let mut file = flate2::CrcReader::new(self.listing.open(self.files.start + index)?);
        io::copy(&mut file, &mut io::sink()).map(|_| file.crc().sum())
    }
}

impl Source for Folder {
    fn len(&self) -> usize {
        self.files.len()
    }

    /// A list may name its files by absolute paths, of which only the last part counts. Paths are
    /// hashed with forward slashes, so that a run can move between systems.
    fn checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        for index in 0..self.len() {
            let path = self.local(index);
            let name = path.file_name().filter(|_| path.has_root()).unwrap_or(path.as_os_str());
            let parts = name.as_encoded_bytes().split(|&byte| std::path::is_separator(byte.into()));
            crc.update(&Vec::from_iter(parts).join(&b'/'));
            crc.update(&self.file_len(index).to_le_bytes());
        }
        crc.sum()
    }

    fn name(&self, index: usize) -> String {
        let page = self.page(index).map(|page| format!(", page {}", page.number));
        format!("{}{}", self.path(index).display(), page.unwrap_or_default())
    }

    fn relative(&self, index: usize) -> PathBuf {
        let parts = self.listing.relative(self.files.start + index).components();
        let path = PathBuf::from_iter(parts.filter(|own| matches!(own, Component::Normal(_))));
        match self.page(index).and(path.extension()) {
            Some(end) => self.with_page(index, path.with_extension("")).with_added_extension(end),
            None => path,
        }
    }

    fn may_be_deep(&self, index: usize) -> bool {
        let mut start = Vec::new();
        let file = self.listing.open(self.files.start + index);
        file.and_then(|file| file.take(32).read_to_end(&mut start)).is_ok()
            && (decode::may_be_deep(&start) || start.starts_with(npy::MAGIC))
    }

    fn on_disk(&self) -> Option<&dyn OnDisk> {
        Some(self)
    }

    fn warning(&self) -> Option<String> {
        self.listing.warning.clone()
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        // With only enough for the file itself, reading stops at its header.
        let need =
            |index| match self
                .read(index, workspace, self.file_need(index).min(most), &mut |_| Ok(Read::Done))
            {
                Ok(Read::Needs(need)) => Some(need).filter(|&need| need <= most),
                _ => None,
            };
        let sampled = (0..self.len()).step_by(self.len().div_ceil(SAMPLED));
        let mut needs = Vec::from_iter(sampled.filter_map(need));
        needs.sort_unstable();
        let usual = needs.iter().rfind(|&&need| need / OUTLIER <= needs[needs.len() / 2]);
        let usual = usual.copied().unwrap_or(0);
        most.min(usual + usual / 8)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        let name = || self.name(index);
        let page = self.page(index);
        if self.file_len(index) > LARGEST_FILE && (page.is_none() || self.listing.is_archive()) {
            return Ok(Read::Damaged(name(), format!("it is over {}", Size(LARGEST_FILE))));
        }
        let for_file = self.file_need(index);
        let Some(rest) = allowance.checked_sub(for_file) else { return Ok(Read::Needs(for_file)) };
        let mut read = || -> io::Result<Result<Read>> {
            if let Some(Page { offset, .. }) = page {
                let file = &mut *self.listing.open_seekable(self.files.start + index)?;
                let checksum = tiff::page_checksum(file, offset)?;
                return Ok(self.checksums.check(self, index, || checksum).and_then(|()| {
                    decode::read(&name, Encoded::Page(file, offset), workspace, rest, visit)
                }));
            }
            let bytes = self.listing.contents(self.files.start + index)?;
            let checked = self.checksums.check(self, index, || {
                let mut crc = flate2::Crc::new();
                crc.update(&bytes);
                crc.sum()
            });
            Ok(checked.and_then(|()| match bytes.starts_with(npy::MAGIC) {
                true => npy::read_one(&name, &bytes, workspace, rest, visit),
                false => decode::read(&name, Encoded::Whole(&bytes), workspace, rest, visit),
            }))
        };
        match read() {
            Ok(Ok(Read::Needs(need))) => Ok(Read::Needs(for_file.saturating_add(need))),
            Ok(read) => read,
            Err(error) if checksums::is_transient(&error) => Err(bad_input!(
                "cannot read the image {}: {error}; restore it, and run again",
                name()
            )),
            Err(error) => {
                self.checksums.check(self, index, || checksums::UNREADABLE)?;
                Ok(Read::Damaged(name(), error.to_string()))
            }
        }
    }
}
