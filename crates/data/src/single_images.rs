//! Images outside a batch: those that a user gives to a generator, and those that it makes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, meter};
use gantrain_image::{Augmentation, DecodedImage, Part, Read};

use super::folder::Folder;
use super::listing::Listing;
use super::source::Source;
use super::{Resize, ResizeTo, Shape, archive};

pub struct ChwImage {
    /// Channels, rows and columns.
    pub dims: [usize; 3],
    pub pixels: Vec<u8>,
}

impl ChwImage {
    pub fn blank(dims: [usize; 3], host: &dyn HostMemory) -> Result<Self, DeviceError> {
        let len = dims.iter().product();
        host.reserve_on_host(meter::footprint(len))?;
        Ok(Self { dims, pixels: vec![0; len] })
    }

    /// Converts 8-bit RGB in HWC order.
    pub fn from_rgb(
        values: &[u8],
        size: [usize; 2],
        channels: usize,
        host: &dyn HostMemory,
    ) -> Result<Self> {
        let [height, width] = size.map(|side| side as u32);
        let shape = Shape { channels, size, resize: Resize::Whole(ResizeTo::Original) };
        host.reserve_on_host(2 * meter::footprint(shape.bytes()))?;
        let mut part = Part { pixels: Vec::with_capacity(shape.bytes()), ..Part::default() };
        shape.render(
            DecodedImage { width, height, channels: 3, values, format: "raw" },
            0..width,
            plain(),
            &mut part,
        )?;
        Ok(Self::of(part, channels))
    }

    /// The inverse of [`Self::from_rgb`].
    pub fn write_rgb(&self, values: &mut [u8]) {
        let plane = self.dims[1] * self.dims[2];
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.pixels[index % 3 % self.dims[0] * plane + index / 3];
        }
    }

    pub fn size(&self) -> [usize; 2] {
        [self.dims[1], self.dims[2]]
    }

    pub fn value(&self, index: usize) -> f64 {
        Self::value_of(self.pixels[index])
    }

    /// Maps a byte to [−1, 1].
    pub fn value_of(shade: u8) -> f64 {
        gantrain_host::pixel_value(shade)
    }

    /// The inverse of [`Self::value_of`].
    pub fn shade(value: f64) -> u8 {
        ((value + 1.0) * 127.5).round() as u8
    }

    fn of(Part { size: [height, width], pixels, .. }: Part, channels: usize) -> Self {
        Self { dims: [channels, height, width], pixels }
    }
}

fn plain() -> Augmentation {
    Augmentation { key: RngKey::new(0), flipped: false, jitter: 0.0 }
}

/// The images in the files, folders and archives that a user named.
pub struct Files(Vec<Folder>);

#[derive(Clone, Copy)]
pub struct ImageFile<'f> {
    folder: &'f Folder,
    index: usize,
}

impl Files {
    pub fn open(paths: &[PathBuf], host: &dyn HostMemory) -> Result<Self> {
        let open = |path: &PathBuf| {
            if path.is_dir() || archive::is_zip(path) {
                return Folder::scan(path, host);
            }
            let found = path
                .metadata()
                .map_err(|error| bad_input!("cannot read the image {}: {error}", path.display()))?;
            let mut listing = Listing::new(path.parent().unwrap_or(Path::new("")));
            listing.push(path.file_name().unwrap_or_default().as_ref(), found.len(), host)?;
            Ok(listing.into())
        };
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = ImageFile<'_>> {
        self.0
            .iter()
            .flat_map(|folder| (0..folder.len()).map(move |index| ImageFile { folder, index }))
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
    pub fn read(self, shape: Shape, host: &dyn HostMemory) -> Result<Result<ChwImage, String>> {
        let mut part = Part::default();
        let mut allowance = 0;
        loop {
            let mut render =
                |image: DecodedImage| shape.render(image, 0..image.width, plain(), &mut part);
            match self.folder.read(
                self.index,
                &|width, height| shape.workspace(width, height),
                allowance,
                &mut render,
            )? {
                Read::Done => return Ok(Ok(ChwImage::of(part, shape.channels))),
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
    pub fn read_required(self, shape: Shape, host: &dyn HostMemory) -> Result<ChwImage> {
        self.read(shape, host)?.map_err(|problem| bad_input!("{problem}; give another image"))
    }
}
