//! Where pictures go: on one sheet, or each into a file of its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::{Seeds, Subject};
use crate::data::Bitmap;
use crate::error::bad_input;
use crate::studio::Studio;
use crate::train::Grid;

pub struct Output {
    path: PathBuf,
    is_sheet: bool,
    subjects: usize,
    /// For each subject.
    pictures: usize,
    sheet: Option<Grid>,
    /// In the strip of the subject in hand. Pictures from noise have no strips.
    next_place: Option<usize>,
    /// Of the subject in hand, and of all so far.
    stem: PathBuf,
    stems: BTreeSet<PathBuf>,
}

impl Output {
    /// It must not be able to replace any of `inputs`.
    pub fn new(path: PathBuf, inputs: &[PathBuf]) -> Result<Self> {
        let (name, extension) =
            (path.display(), path.extension().unwrap_or_default().to_string_lossy().to_lowercase());
        let is_sheet = extension == "png" && !path.is_dir();
        if !is_sheet
            && (path.is_file()
                || (!path.is_dir()
                    && ["jpg", "jpeg", "gif", "webp", "bmp", "tif", "tiff", "mp4"]
                        .contains(&extension.as_str())))
        {
            return Err(bad_input!("--out {name} must be a .png file or a folder"));
        }
        let target = real_path(&path);
        let clashes = |input: &&PathBuf| {
            let input = real_path(input);
            (input.is_dir() && !is_sheet && input.starts_with(&target))
                || (target.starts_with(&input) && (target.exists() || !is_sheet))
                || input.parent() == Some(&target)
        };
        if let Some(input) = inputs.iter().find(clashes) {
            return Err(bad_input!(
                "--out {name} would put pictures over or among the inputs in {}; choose another place",
                input.display()
            ));
        }
        Ok(Self {
            path,
            is_sheet,
            subjects: 1,
            pictures: 1,
            sheet: None,
            next_place: None,
            stem: PathBuf::new(),
            stems: BTreeSet::new(),
        })
    }

    pub(super) fn expect(&mut self, subjects: usize, seeds: &Seeds) {
        (self.subjects, self.pictures) = (subjects, seeds.len());
    }

    /// One picture alone is written as it is.
    fn has_grid(&self) -> bool {
        self.is_sheet && self.subjects * self.pictures > 1
    }

    pub(super) fn begin(
        &mut self,
        studio: &mut Studio,
        Subject { name, inputs }: &Subject,
    ) -> Result<()> {
        self.stem = self.claim(name);
        if !self.has_grid() {
            return Ok(());
        }
        let (size, channels) = (
            inputs.first().map_or_else(|| studio.stage.request(0).shape.size, Bitmap::size),
            studio.generation.channels,
        );
        let (samples, across) =
            if inputs.is_empty() { (self.pictures, 1) } else { (self.subjects, self.pictures) };
        let strip = Vec::from_iter(
            inputs.iter().map(|input| input.dims[0]).chain(std::iter::repeat_n(channels, across)),
        );
        let sheet = match self.sheet.take() {
            Some(sheet) => sheet,
            None => studio.persist(
                "holding one sheet of all the pictures (--out FOLDER needs none)",
                |device| Ok(Grid::new(samples, size, &strip, device)?),
            )?,
        };
        let sheet = self.sheet.insert(sheet);
        if sheet.size() != size {
            return Err(bad_input!(
                "{} has another size than the images before it, so they cannot share a sheet; give --out a folder",
                name.display()
            ));
        }
        inputs.iter().enumerate().for_each(|(place, input)| sheet.put(place, input));
        self.next_place = Some(inputs.len()).filter(|&place| place > 0);
        Ok(())
    }

    pub(super) fn put(&mut self, studio: &mut Studio, seed: &str, picture: Bitmap) -> Result<()> {
        if let Some(sheet) = &mut self.sheet {
            sheet.put(self.next_place.unwrap_or(0), &picture);
            self.next_place = self.next_place.map(|place| place + 1);
            return Ok(());
        }
        let mut name = self.stem.clone().into_os_string();
        name.push(match self.pictures {
            _ if name.is_empty() => format!("{seed}.png"),
            1 => ".png".to_owned(),
            _ => format!("-{seed}.png"),
        });
        write(
            studio,
            &Grid::of(picture),
            &if self.is_sheet { self.path.clone() } else { self.path.join(name) },
        )
    }

    pub(super) fn finish(&self, studio: &mut Studio) -> Result<()> {
        self.sheet.as_ref().map_or(Ok(()), |sheet| write(studio, sheet, &self.path))
    }

    /// Inputs may differ only in their extension or their folder, and an archive's names may point anywhere.
    fn claim(&mut self, name: &Path) -> PathBuf {
        let plain = PathBuf::from_iter(
            name.components().filter(|part| matches!(part, Component::Normal(_))),
        )
        .with_extension("");
        let numbered = (2..).map(|number| {
            let mut stem = plain.clone().into_os_string();
            stem.push(format!("-{number}"));
            stem.into()
        });
        let stem = std::iter::once(plain.clone())
            .chain(numbered)
            .find(|stem| !self.stems.contains(stem))
            .expect("the numbers do not end");
        self.stems.insert(stem.clone());
        stem
    }
}

fn write(studio: &mut Studio, grid: &Grid, path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder).map_err(|error| {
        bad_input!("cannot create {}: {error}; choose another place with --out", folder.display())
    })?;
    studio.persist("writing a picture", |device| grid.write(path, device))
}

/// With links followed, as far as it exists.
fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = path
        .ancestors()
        .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    real.map_or(path, |real| real.components().collect())
}
