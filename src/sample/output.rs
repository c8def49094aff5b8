//! Where generated images go: into one grid, or each into a file of its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use gantrain_data::{ChwImage, DataOptions};
use gantrain_eval::pipeline::Pipeline;
use gantrain_host::error::bad_input;
use gantrain_host::files::resolved_path;
use gantrain_train::Grid;

use super::{Encoding, Format, Seeds, Subject, format};

const OTHER_FORMATS: [&str; 8] = ["jpg", "jpeg", "gif", "webp", "bmp", "mp4", "pdf", "zip"];

pub struct Output {
    path: PathBuf,
    /// The canonical paths of the inputs that lie under `path`.
    inputs: BTreeSet<PathBuf>,
    /// Whether `path` is one file.
    is_grid: bool,
    encoding: Encoding,
    options: DataOptions,
    subjects: usize,
    /// The number of images for each subject.
    pictures: usize,
    table_columns: Option<usize>,
    grid: Option<Grid>,
    /// The next position in the current subject's strip. Images from noise have no strips.
    next_place: Option<usize>,
    /// The current subject's file stem. `stems` has every one used so far, in lower case where
    /// the system ignores case.
    stem: PathBuf,
    stems: BTreeSet<PathBuf>,
}

impl Output {
    /// `named` are the inputs as the user gave them, and `inputs` every image that they lead to.
    pub fn new(
        path: PathBuf,
        named: &[PathBuf],
        inputs: impl Iterator<Item = PathBuf>,
        encoding_for: &dyn Fn(Option<&str>) -> Result<Encoding>,
        options: &DataOptions,
    ) -> Result<Self> {
        let name = path.display();
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_grid = ["png", "tif", "tiff"].contains(&extension.as_str()) && !path.is_dir();
        if !is_grid
            && !path.is_dir()
            && (path.exists() || path == *"-" || OTHER_FORMATS.contains(&extension.as_str()))
        {
            return Err(bad_input!("--out {name} must be a .png or .tif file, or a folder"));
        }
        let target = resolved_path(&path);
        if let Some(input) =
            named.iter().find(|input| !is_grid && target.starts_with(resolved_path(input)))
        {
            return Err(bad_input!(
                "--out {name} would put pictures among the inputs in {}; choose another place",
                input.display()
            ));
        }
        let inputs = inputs
            .map(|input| resolved_path(&input))
            .filter(|input| input.starts_with(&target))
            .collect();
        let output = Self {
            path,
            inputs,
            is_grid,
            encoding: encoding_for(is_grid.then_some(&extension))?,
            options: options.clone(),
            subjects: 1,
            pictures: 1,
            table_columns: None,
            grid: None,
            next_place: None,
            stem: PathBuf::new(),
            stems: BTreeSet::new(),
        };
        if is_grid {
            output.check_replaceable(&output.path)?;
        }
        Ok(output)
    }

    pub(super) fn expect(&mut self, subjects: usize, seeds: &Seeds) -> Result<()> {
        (self.subjects, self.pictures) = (subjects, seeds.len());
        self.table_columns = seeds.table_columns();
        if self.has_grid() && self.needs_floats() {
            return Err(bad_input!(
                "a grid of several pictures is an 8-bit PNG; for another format, give --out a folder"
            ));
        }
        Ok(())
    }

    pub(super) fn needs_floats(&self) -> bool {
        self.encoding.format != Format::Png
    }

    /// A single image is written as it is, without a grid.
    fn has_grid(&self) -> bool {
        self.is_grid && self.subjects * self.pictures > 1
    }

    pub(super) fn begin(
        &mut self,
        pipeline: &mut Pipeline,
        Subject { name, inputs, .. }: &Subject,
    ) -> Result<()> {
        self.stem = self.claim(name);
        // A subject's images share a folder.
        gantrain_host::files::prepare_parent(&self.file_for(""))?;
        if !self.has_grid() {
            return Ok(());
        }
        let size =
            inputs.first().map_or_else(|| pipeline.stage.request().shape.size, ChwImage::size);
        let channels = pipeline.generator.channels;
        let (samples, across) =
            if inputs.is_empty() { (self.pictures, 1) } else { (self.subjects, self.pictures) };
        let strip = Vec::from_iter(
            inputs.iter().map(|input| input.dims[0]).chain(std::iter::repeat_n(channels, across)),
        );
        let grid = match self.grid.take() {
            Some(grid) => grid,
            None => pipeline.retry(
                "holding one grid of all the pictures (--out FOLDER needs none)",
                |device| {
                    let cells = samples + usize::from(self.table_columns.is_some());
                    let grid = Grid::new(cells, size, &strip, device)?.showing(&self.options);
                    Ok(self.table_columns.into_iter().fold(grid, Grid::into_table))
                },
            )?,
        };
        let grid = self.grid.insert(grid);
        if grid.size() != size {
            return Err(bad_input!(
                "{} has another size than the images before it, so they cannot share a grid; give --out a folder",
                name.display()
            ));
        }
        let device = pipeline.executor.device();
        (0..).zip(inputs).try_for_each(|(place, input)| grid.put(place, input, device))?;
        self.next_place = Some(inputs.len()).filter(|&place| place > 0);
        Ok(())
    }

    pub(super) fn put(
        &mut self,
        pipeline: &mut Pipeline,
        seed: &str,
        image: ChwImage,
    ) -> Result<()> {
        if let Some(grid) = &mut self.grid {
            grid.put(self.next_place.unwrap_or(0), &image, pipeline.executor.device())?;
            self.next_place = self.next_place.map(|place| place + 1);
            return Ok(());
        }
        let path = self.file_for(seed);
        if !self.needs_floats() {
            let grid =
                pipeline.retry("writing a picture", |device| Ok(Grid::of(&image, device)?))?;
            return self.write(pipeline, &grid.showing(&self.options), &path);
        }
        self.check_replaceable(&path)?;
        pipeline.retry("writing a picture", |device| self.encoding.write(&image, &path, device))
    }

    /// Removes frames left by a longer interpolation, which would be taken for the rest of this
    /// one.
    pub(super) fn remove_stale(&self, seeds: impl Iterator<Item = String>) {
        let files = seeds.map(|seed| self.file_for(&seed)).take_while(|_| !self.is_grid);
        for file in files {
            if self.check_replaceable(&file).is_err() || fs::remove_file(&file).is_err() {
                break;
            }
        }
    }

    pub(super) fn finish(&self, pipeline: &mut Pipeline) -> Result<()> {
        self.grid.as_ref().map_or(Ok(()), |grid| self.write(pipeline, grid, &self.path))
    }

    fn file_for(&self, seed: &str) -> PathBuf {
        let mut name = self.stem.clone().into_os_string();
        let extension = self.encoding.format.extension();
        name.push(match self.pictures {
            _ if self.is_grid => return self.path.clone(),
            _ if name.is_empty() => format!("{seed}.{extension}"),
            1 => format!(".{extension}"),
            _ => format!("-{seed}.{extension}"),
        });
        self.path.join(name)
    }

    fn check_replaceable(&self, path: &Path) -> Result<()> {
        let problem = match path.canonicalize() {
            Ok(real) if self.inputs.contains(&real) => "is among the inputs",
            Ok(real) if !Grid::wrote(&real) && !format::wrote_tiff(&real) => {
                "is not a picture of gantrain's"
            }
            _ => return Ok(()),
        };
        Err(bad_input!(
            "{} {problem}, and would be overwritten; choose another place with --out",
            path.display()
        ))
    }

    fn write(&self, pipeline: &mut Pipeline, grid: &Grid, path: &Path) -> Result<()> {
        self.check_replaceable(path)?;

        pipeline.retry("writing a picture", |device| grid.write(path, device))
    }

    /// Picks a unique stem inside the output folder. Inputs may differ only in their extension or
    /// their folder, and an archive's names may point anywhere.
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
        let key = |stem: &PathBuf| match gantrain_host::os::IGNORES_CASE {
            true => stem.to_string_lossy().to_lowercase().into(),
            false => stem.clone(),
        };
        std::iter::once(plain.clone())
            .chain(numbered)
            .find(|stem: &PathBuf| self.stems.insert(key(stem)))
            .expect("the numbers do not end")
    }
}
