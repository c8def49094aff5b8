//! A folder of image files, at any depth.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use image::ImageFormat;
use walkdir::{DirEntry, WalkDir};

use super::decode;
use super::source::{Read, Source, Visitor, Workspace};
use crate::device::Device;
use crate::error::bad_input;
use crate::size::KIB;

/// How many files' headers stand for the whole folder when the loader's allowance is chosen.
const SURVEYED: usize = 32;

pub struct Folder {
    root: PathBuf,
    /// Sorted, so that the order is the same on every file system.
    files: Vec<PathBuf>,
    checksum: u32,
}

impl Folder {
    pub fn scan(root: &Path, device: &Device) -> Result<Self> {
        let (mut files, mut crc) = (Vec::new(), flate2::Crc::new());
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_left_out(entry)) {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error)
                    if error.loop_ancestor().is_some()
                        || error.path().is_some_and(is_stray_link) =>
                {
                    continue;
                }
                Err(error) => {
                    let cause = error.io_error().map(ToString::to_string).unwrap_or_default();
                    return Err(bad_input!(
                        "cannot read {}: {cause}; mend or remove it",
                        error.path().unwrap_or(root).display()
                    ));
                }
            };
            if entry.file_type().is_file() && is_image_name(entry.path()) {
                // The list doubles when it grows.
                device.reserve_on_host(2 * size_of_val(&files[..]) as u64 + 64 * KIB)?;
                let relative = entry.path().strip_prefix(root)?;
                crc.update(relative.as_os_str().as_encoded_bytes());
                crc.update(&entry.metadata()?.len().to_le_bytes());
                files.push(relative.to_owned());
            }
        }
        if files.is_empty() {
            return Err(bad_input!(
                "{} holds no images; gantrain reads PNG, JPEG, WebP, BMP, TIFF, GIF, PNM and IDX files",
                root.display()
            ));
        }
        Ok(Self { root: root.to_owned(), files, checksum: crc.sum() })
    }

    /// These files, in this order. The checksum leaves out their folders, which may be absolute.
    pub fn of(root: &Path, files: impl Iterator<Item = PathBuf>) -> Result<Self> {
        let (files, mut crc) = (Vec::from_iter(files), flate2::Crc::new());
        for file in &files {
            crc.update(file.file_name().unwrap_or_default().as_encoded_bytes());
            crc.update(&root.join(file).metadata()?.len().to_le_bytes());
        }
        Ok(Self { root: root.to_owned(), files, checksum: crc.sum() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The relative path without its extension.
    pub fn stem(&self, index: usize) -> PathBuf {
        self.files[index].with_extension("")
    }

    pub fn ordered_by_stem(&self) -> Vec<u32> {
        let mut order = Vec::from_iter(0..self.len() as u32);
        order.sort_by_key(|&index| self.stem(index as usize));
        order
    }

    /// The folders directly inside, each with its files.
    pub fn subfolders(&self) -> Vec<(String, Range<usize>)> {
        let (mut found, mut end) = (Vec::new(), 0);
        for files in self.files.chunk_by(|a, b| a.iter().next() == b.iter().next()) {
            end += files.len();
            let name = files[0].parent().and_then(|parent| parent.iter().next());
            found.extend(name.map(|name| (name.display().to_string(), end - files.len()..end)));
        }
        found
    }

    pub fn path(&self, index: usize) -> PathBuf {
        self.root.join(&self.files[index])
    }
}

impl Source for Folder {
    fn len(&self) -> usize {
        self.files.len()
    }

    fn checksum(&self) -> u32 {
        self.checksum
    }

    fn name(&self, index: usize) -> String {
        self.path(index).display().to_string()
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        let need =
            |index| decode::need(&self.path(index), workspace, most).filter(|&need| need <= most);
        let surveyed = (0..self.len()).step_by(self.len().div_ceil(SURVEYED));
        let usual = surveyed.filter_map(need).max().unwrap_or(0);
        most.min(usual + usual / 8)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        let path = self.path(index);
        decode::read(&path, workspace, allowance, visit).map_err(|error| {
            bad_input!(
                "cannot read the image {}: {error}; make it readable, and run again",
                path.display()
            )
        })
    }
}

fn is_image_name(path: &Path) -> bool {
    ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
}

/// Hidden files, and the previews of a run that was started inside the data.
fn is_left_out(entry: &DirEntry) -> bool {
    let is_previews =
        || entry.file_name() == "samples" && entry.path().with_file_name("events.jsonl").exists();
    entry.file_name().as_encoded_bytes().starts_with(b".") || is_previews()
}

/// A link to nothing, with a name that is neither an image's nor, lacking an extension, a folder's.
fn is_stray_link(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    is_hidden
        || (path.is_symlink()
            && !path.exists()
            && path.extension().is_some()
            && !is_image_name(path))
}
