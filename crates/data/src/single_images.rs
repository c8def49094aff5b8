//! The images that a user gives to a generator.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_image::{DecodedImage, Part, Read, Remark, Rendering};

use super::chw_image::{ChwImage, plain};
use super::folder::Folder;
use super::listing::Listing;
use super::pairs::Pairing;
use super::source::Source;
use super::{Dataset, DatasetKind, archive};

/// The images in the files, folders and archives that a user named.
pub struct Files(Vec<(Folder, Option<InputRule>)>);

/// How to tell the inputs among a data set's own pairs.
#[derive(Clone)]
pub struct InputRule {
    pairing: Pairing,
    side: usize,
}

#[derive(Clone, Copy)]
pub struct ImageFile<'f> {
    folder: &'f Folder,
    index: usize,
    /// The half that is the input, if the file holds a pair.
    half: Option<u32>,
}

/// An image as a generator takes it, and what was lost of it.
pub struct InputImage {
    pub image: ChwImage,
    pub remark: Option<Remark>,
    /// Whether all of a file was taken that has the shape of two squares side by side.
    pub looks_like_a_pair: bool,
}

impl InputRule {
    pub fn side_by_side(kind: &DatasetKind) -> Option<Self> {
        let &DatasetKind::Paired { swapped, .. } = kind else { return None };
        Some(Self { pairing: Pairing::SideBySide, side: swapped.into() })
    }

    pub fn of(dataset: &Dataset) -> Option<Self> {
        let pairing = dataset.pairing.clone()?;
        Some(Self { pairing, ..Self::side_by_side(&dataset.dataset_kind)? })
    }
}

impl Files {
    /// `rule_for` says which of the paths hold pairs.
    pub fn open(
        paths: &[PathBuf],
        rule_for: &dyn Fn(&Path) -> Option<InputRule>,
        host: &dyn HostMemory,
    ) -> Result<Self> {
        let open = |path: &PathBuf| {
            if path.is_dir() || archive::is_zip(path) {
                return Folder::scan(path, false, host);
            }
            let found = path
                .metadata()
                .map_err(|error| bad_input!("cannot read the image {}: {error}", path.display()))?;
            let mut listing = Listing::new(path.parent().unwrap_or(Path::new("")));
            listing.push(path.file_name().unwrap_or_default().as_ref(), found.len(), host)?;
            listing.list_pages(host)?;
            Ok(listing.into())
        };
        paths.iter().map(|path| Ok((open(path)?, rule_for(path)))).collect::<Result<_>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = ImageFile<'_>> {
        self.0.iter().flat_map(|(folder, rule)| {
            let is_joined = |rule: &&InputRule| rule.pairing == Pairing::SideBySide;
            let half = rule.as_ref().filter(is_joined).map(|rule| rule.side as u32);
            let is_target = move |index: usize| {
                rule.as_ref().filter(|_| folder.len() > 1).is_some_and(
                    |InputRule { pairing, side }| {
                        pairing.classify(folder.local(index)).is_some_and(|(own, _)| own != *side)
                    },
                )
            };
            let inputs = (0..folder.len()).filter(move |&index| !is_target(index));
            inputs.map(move |index| ImageFile { folder, index, half })
        })
    }
}

impl ImageFile<'_> {
    pub fn path(self) -> PathBuf {
        self.folder.path(self.index)
    }

    /// The file's path inside the folder that was named, or else its file name.
    pub fn relative(self) -> PathBuf {
        self.folder.relative(self.index)
    }

    /// The inner error says why the file cannot be decoded.
    pub fn read(
        self,
        rendering: Rendering,
        host: &dyn HostMemory,
    ) -> Result<Result<InputImage, String>> {
        let mut part = Part::default();
        let mut allowance = 0;
        let mut looks_like_a_pair = false;
        let name = || self.folder.name(self.index);
        loop {
            let mut render = |image: DecodedImage| {
                let columns = match (self.half, image.width / 2) {
                    (Some(half), width @ 1..) => half * width..(half + 1) * width,
                    _ => 0..image.width,
                };
                looks_like_a_pair =
                    columns.len() == 2 * image.height as usize && self.half.is_none();
                rendering.render(&name, image, columns, plain(), &mut part)
            };
            let workspace = |width, height| rendering.workspace(width, height, self.half.is_some());
            match self.folder.read(self.index, &workspace, allowance, &mut render)? {
                Read::Done => {
                    let remark = part.remark;
                    let image = ChwImage::of(part, rendering.shape.channels, host)?;
                    return Ok(Ok(InputImage { image, remark, looks_like_a_pair }));
                }
                Read::Damaged(name, cause) => {
                    return Ok(Err(format!("{name} cannot be decoded: {cause}")));
                }
                lack => lack
                    .reserve(&mut allowance, std::slice::from_mut(&mut part), host)
                    .with_context(|| format!("decoding {}", self.path().display()))?,
            }
        }
    }

    /// Like [`Self::read`], but a file that cannot be decoded is an error.
    pub fn read_required(self, rendering: Rendering, host: &dyn HostMemory) -> Result<ChwImage> {
        let read = self.read(rendering, host)?;
        read.map(|input| input.image).map_err(|problem| bad_input!("{problem}; give another image"))
    }
}
