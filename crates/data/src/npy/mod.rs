//! NumPy arrays of images. They stay on disk, and each image is read when it is needed.

mod array;

use std::fs::File;
use std::io::{self, Cursor, Read as _};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_image::{Read, SampleType, Visitor, Workspace};

use super::checksums::{Checksums, OnDisk};
use super::source::Source;
use array::{Array, BUFFER, Contents};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The extremes of the values, and the checksum, come from this many images.
const SAMPLED: usize = 64;
const NO_NUMBERS: &str = "its values are not numbers";

pub struct Npy {
    path: PathBuf,
    array: Array,
    usual_range: [f32; 2],
    checksum: u32,
    checksums: Checksums,
}

pub fn is_npy(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok_and(|()| magic == MAGIC)
}

/// Decodes a file of a folder, which holds one image.
pub fn read_one(
    name: &dyn Fn() -> String,
    bytes: &[u8],
    workspace: Workspace,
    allowance: u64,
    visit: Visitor,
) -> Result<Read> {
    let file = &mut Cursor::new(bytes);
    let array = match Array::open(file, Contents::OneImage) {
        Ok(array) => array,
        Err(fault) => return Ok(Read::Damaged(name(), format!("it {fault}"))),
    };
    let range = array.is_boolean().then_some([0.0, 1.0]);
    let [width, height] = array.size();
    let need = array.need(range) + workspace(width, height);
    if need > allowance {
        return Ok(Read::Needs(need));
    }
    array.read(file, 0, range, |image, _| {
        image.map_or_else(|| Ok(Read::Damaged(name(), NO_NUMBERS.to_owned())), visit)
    })?
}

impl Npy {
    /// `channels` are the model's, which tell bands from other axes.
    pub fn open(path: &Path, channels: usize, host: &dyn HostMemory) -> Result<Self> {
        let name = path.display();
        let unreadable = |error| bad_input!("cannot read {name}: {error}; copy or save it again");
        let file = &mut File::open(path).map_err(unreadable)?;
        let array = Array::open(file, Contents::Images(channels))
            .map_err(|fault| bad_input!("{name} {fault}"))?;
        host.reserve_on_host(BUFFER as u64)?;
        let mut crc = flate2::Crc::new();
        let mut extremes = [0.0; 2];
        array.shape.iter().for_each(|len| crc.update(&len.to_le_bytes()));
        let len = (array.axes[0].len * array.axes[1].len) as usize;
        for index in (0..len).step_by(len.div_ceil(SAMPLED)) {
            let report = |_, value: f64| {
                crc.update(&value.to_le_bytes());
                if value.is_finite() {
                    extremes = [value.min(extremes[0]), value.max(extremes[1])];
                }
            };
            array.for_each_value(file, index, report).map_err(unreadable)?;
        }
        let (usual_range, checksums) = (array.usual_range(extremes), Checksums::default());
        Ok(Self { path: path.to_owned(), array, usual_range, checksum: crc.sum(), checksums })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn classes(&self) -> Result<Vec<(String, Range<usize>)>> {
        if !self.array.has_classes {
            return Err(bad_input!(
                "{} has no axis of classes; save it as [classes, images, height, width, 3]",
                self.path.display()
            ));
        }
        let [classes, size] = [0, 1].map(|axis| self.array.axes[axis].len as usize);
        Ok((0..classes)
            .map(|class| (class.to_string(), class * size..(class + 1) * size))
            .collect())
    }
}

impl OnDisk for Npy {
    fn checksums(&self) -> &Checksums {
        &self.checksums
    }

    fn checksum_of(&self, index: usize) -> io::Result<u32> {
        self.array.for_each_value(&mut File::open(&self.path)?, index, |_, _| ())
    }
}

impl Source for Npy {
    fn on_disk(&self) -> Option<&dyn OnDisk> {
        Some(self)
    }

    fn len(&self) -> usize {
        (self.array.axes[0].len * self.array.axes[1].len) as usize
    }

    fn checksum(&self) -> u32 {
        self.checksum
    }

    fn name(&self, index: usize) -> String {
        format!("image {index} of {}", self.path.display())
    }

    fn may_be_deep(&self, _: usize) -> bool {
        self.array.stored_as() > SampleType::Uint8
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        let [width, height] = self.array.size();
        most.min(self.array.need(Some(self.usual_range)) + workspace(width, height))
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        let need = self.usual_need(workspace, u64::MAX);
        if need > allowance {
            return Ok(Read::Needs(need));
        }
        let read = File::open(&self.path).and_then(|mut file| {
            self.array.read(&mut file, index, Some(self.usual_range), |image, checksum| {
                self.checksums.check(self, index, || checksum)?;
                let damaged = || Ok(Read::Damaged(self.name(index), NO_NUMBERS.to_owned()));
                image.map_or_else(damaged, visit)
            })
        });
        read.map_err(|error| bad_input!("cannot read {}: {error}", self.name(index)))?
    }
}
