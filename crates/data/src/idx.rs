//! IDX files of 8-bit images, as in MNIST, gzipped or not. They are held in memory.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read as _};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::bufread::MultiGzDecoder;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::size::{GIB, Size};
use gantrain_image::{DecodedImage, MOST_PIXELS, Read, Values, Visitor, Workspace};

use super::source::Source;

const BUILTIN_NAME: &str = "the built-in images";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTE: u8 = 0x08;
const LARGEST: u64 = 64 * GIB;
/// The size in the header is only trusted this far ahead of the bytes that have arrived.
const PIECE: usize = 4 << 20;

pub struct Idx {
    path: PathBuf,
    images: usize,
    width: u32,
    height: u32,
    channels: usize,
    /// Whole images, about [`PIECE`] bytes to a piece.
    pieces: Vec<Vec<u8>>,
}

/// The images of an MNIST-style folder, preferring the training set.
pub fn find_in(folder: &Path) -> Option<PathBuf> {
    let names =
        fs::read_dir(folder).ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let candidates = names.filter(|name| {
        ["idx3-ubyte", "idx3-ubyte.gz"].iter().any(|end| name.ends_with(end))
            && !name.starts_with('.')
    });
    candidates
        .min_by_key(|name| (!name.contains("train"), name.clone()))
        .map(|name| folder.join(name))
}

impl Idx {
    pub fn built_in(host: &dyn HostMemory) -> Result<Self> {
        Self::read(gantrain_datasets::FASHION_MNIST_IMAGES, Path::new(BUILTIN_NAME), host)
    }

    pub fn open(path: &Path, host: &dyn HostMemory) -> Result<Self> {
        let file = File::open(path)
            .map_err(|error| bad_input!("cannot read {}: {error}", path.display()))?;
        Self::read(BufReader::new(file), path, host)
    }

    pub fn read(source: impl BufRead, path: &Path, host: &dyn HostMemory) -> Result<Self> {
        let name = path.display();
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                bad_input!("{name} ends too early; copy or download it again")
            }
            _ => bad_input!("cannot read {name}: {error}; copy or download it again"),
        };
        let mut source = inflated(source).map_err(unreadable)?;
        let mut word = || {
            let mut bytes = [0; 4];
            source.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
        };
        let rank = match word()? {
            [0, 0, UNSIGNED_BYTE, rank @ (3 | 4)] => rank,
            [0, 0, UNSIGNED_BYTE, 1] => {
                return Err(bad_input!("{name} holds labels; give the images file instead"));
            }
            _ => {
                return Err(bad_input!(
                    "{name} is not an IDX file of 8-bit images; for ordinary image files, give their folder"
                ));
            }
        };
        let mut dims = [1; 4];
        for dim in &mut dims[..rank.into()] {
            *dim = u32::from_be_bytes(word()?);
        }
        let [images, height, width, channels] = dims;
        let bytes = dims.iter().fold(1, |bytes: u64, &dim| bytes.saturating_mul(dim.into()));
        if !(1..=LARGEST).contains(&bytes)
            || u64::from(width) * u64::from(height) > MOST_PIXELS
            || !matches!(channels, 1 | 3)
        {
            return Err(bad_input!(
                "{name} claims {images} images of {width}x{height} with {channels} channels; gantrain reads 1 or 3 channels, and from one image up to {}",
                Size(LARGEST)
            ));
        }

        let mut idx = Self {
            path: path.to_owned(),
            images: images as usize,
            width,
            height,
            channels: channels as usize,
            pieces: Vec::new(),
        };
        let mut remaining = bytes as usize;
        while remaining > 0 {
            let len = remaining.min(idx.images_per_piece() * idx.image_bytes());
            host.reserve_on_host(len as u64)
                .with_context(|| format!("holding the {} of {name}", Size(bytes)))?;
            let mut piece = vec![0; len];
            source.read_exact(&mut piece).map_err(unreadable)?;
            idx.pieces.push(piece);
            remaining -= len;
        }
        // gzip checks its checksum only at the end of the stream.
        io::copy(&mut source.take(1), &mut io::sink()).map_err(unreadable)?;
        Ok(idx)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads the labels from the file beside this one that has `labels-idx1` in place of
    /// `images-idx3` in its name.
    pub fn labels(&self) -> Result<Vec<u8>> {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let path =
            self.path.with_file_name(name.replace("images", "labels").replace("idx3", "idx1"));
        let read = || {
            let source = match self.path == Path::new(BUILTIN_NAME) {
                true => inflated(gantrain_datasets::FASHION_MNIST_LABELS)?,
                false => inflated(BufReader::new(File::open(&path)?))?,
            };
            let mut bytes = Vec::new();
            source.take(self.images as u64 + 9).read_to_end(&mut bytes).map(|_| bytes)
        };
        match read().as_deref() {
            Ok([0, 0, UNSIGNED_BYTE, 1, _, _, _, _, labels @ ..])
                if labels.len() == self.images =>
            {
                Ok(labels.to_vec())
            }
            _ => Err(bad_input!(
                "this recipe needs classes, so {} must hold a label for each image of {}",
                path.display(),
                self.path.display()
            )),
        }
    }

    fn image_bytes(&self) -> usize {
        self.width as usize * self.height as usize * self.channels
    }

    fn images_per_piece(&self) -> usize {
        (PIECE / self.image_bytes()).max(1)
    }
}

impl Source for Idx {
    fn len(&self) -> usize {
        self.images
    }

    fn checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        self.pieces.iter().for_each(|piece| crc.update(piece));
        crc.sum()
    }

    fn name(&self, index: usize) -> String {
        format!("image {index} of {}", self.path.display())
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        workspace(self.width, self.height).min(most)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        let need = workspace(self.width, self.height);
        if need > allowance {
            return Ok(Read::Needs(need));
        }
        let piece = index / self.images_per_piece();
        let place = index % self.images_per_piece();
        let values = &self.pieces[piece][place * self.image_bytes()..][..self.image_bytes()];
        let size = [self.width, self.height];
        visit(DecodedImage::new(size, self.channels, Values::Bytes(values), "IDX"))
    }
}

fn inflated<'s>(mut source: impl BufRead + 's) -> io::Result<Box<dyn io::Read + 's>> {
    Ok(match source.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(source)),
        false => Box::new(source),
    })
}
