//! NumPy arrays of images. They stay on disk, and each image is read when it is needed.

use std::fs::File;
use std::io::{self, BufReader, Read as _, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::size::KIB;
use gantrain_image::{DecodedImage, MOST_PIXELS, Read, Visitor, Workspace, usual_range};
use half::f16;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::checksums::{Checksums, OnDisk};
use super::source::Source;

const MAGIC: &[u8] = b"\x93NUMPY";
/// A plain array's header has two, and a record type's a few more.
const MOST_BRACKETS: usize = 6;
const LARGEST_HEADER: u32 = 1 << 16;

/// The range of the values, and the checksum, come from this many images.
const SAMPLED: usize = 64;
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
const BUFFER: usize = 64 * KIB as usize;

pub struct Npy {
    path: PathBuf,
    start: u64,
    element: Element,
    /// The axes for class, image, row, column and channel.
    axes: [Axis; 5],
    has_classes: bool,
    /// The values of black and of white.
    range: [f64; 2],
    checksum: u32,
    checksums: Checksums,
}

#[derive(Clone, Copy)]
struct Axis {
    len: u64,
    stride: u64,
}

#[derive(Clone, Copy)]
struct Element {
    kind: TypeChar,
    bytes: usize,
    big_endian: bool,
}

pub fn is_npy(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok_and(|()| magic == MAGIC)
}

impl Npy {
    pub fn open(path: &Path, host: &dyn HostMemory) -> Result<Self> {
        let name = path.display();
        let unreadable = |error| bad_input!("cannot read {name}: {error}; copy or save it again");
        let (header, start, file_len) = read_header(path).map_err(unreadable)?;
        let element = Element::of(&header.dtype()).ok_or_else(|| {
            bad_input!(
                "{name} holds {}, which are not pixels. Save one array of numbers, such as uint8",
                header.dtype().descr()
            )
        })?;
        let shape = header.shape();
        let bytes =
            shape.iter().fold(element.bytes as u64, |bytes, &len| bytes.saturating_mul(len));
        if bytes > file_len - start {
            return Err(bad_input!("{name} ends too early; copy or download it again"));
        }
        let fitting = |(axes, _): &([Axis; 5], bool)| axes[2].len * axes[3].len <= MOST_PIXELS;
        let found = (bytes > 0).then(|| read_axes(shape, header.order())).flatten();
        let (axes, has_classes) = found.filter(fitting).ok_or_else(|| {
            bad_input!("{name} has the shape {shape:?}. Images are [classes, images, height, width, channels], with 1, 3 or 4 channels; the classes and the channels may be left out")
        })?;

        let mut npy = Self {
            path: path.to_owned(),
            start,
            element,
            axes,
            has_classes,
            range: [0.0; 2],
            checksum: 0,
            checksums: Checksums::default(),
        };
        host.reserve_on_host(BUFFER as u64)?;
        let mut crc = flate2::Crc::new();
        let mut least = 0.0;
        let mut most = 0.0;
        shape.iter().for_each(|len| crc.update(&len.to_le_bytes()));
        for index in (0..npy.len()).step_by(npy.len().div_ceil(SAMPLED)) {
            let report = |_, value: f64| {
                crc.update(&value.to_le_bytes());
                if value.is_finite() {
                    (least, most) = (value.min(least), value.max(most));
                }
            };
            npy.for_each_value(index, report).map_err(unreadable)?;
        }
        npy.checksum = crc.sum();
        npy.range = usual_range(least, most, element.kind == TypeChar::Float).ok_or_else(|| {
            bad_input!("{name} has values from {least} to {most}. Scale them to [0, 1], [−1, 1] or [0, 255]")
        })?;
        Ok(npy)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn classes(&self) -> Result<Vec<(String, Range<usize>)>> {
        if !self.has_classes {
            return Err(bad_input!(
                "{} has no axis of classes; save it as [classes, images, height, width, 3]",
                self.path.display()
            ));
        }
        let [classes, size] = [0, 1].map(|axis| self.axes[axis].len as usize);
        Ok((0..classes)
            .map(|class| (class.to_string(), class * size..(class + 1) * size))
            .collect())
    }

    /// Visits an image in the file's order, with each value's place among rows, columns and channels.
    /// It gives a checksum of the values.
    fn for_each_value(&self, index: usize, mut visit: impl FnMut(usize, f64)) -> io::Result<u32> {
        let [class, image, rows, columns, channels] = self.axes;
        let first =
            index as u64 / image.len * class.stride + index as u64 % image.len * image.stride;
        let mut axes = [(rows, columns.len * channels.len), (columns, channels.len), (channels, 1)];
        axes.sort_by_key(|(axis, _)| std::cmp::Reverse(axis.stride));
        let [(outer, outer_step), (middle, middle_step), (inner, inner_step)] = axes;
        // In Fortran's order, an image is scattered over the whole file.
        let is_scattered = image.stride < rows.stride;
        let mut file = BufReader::with_capacity(
            if is_scattered { 8 } else { BUFFER },
            File::open(&self.path)?,
        );
        let mut next = None;
        let mut raw = [0; 8];
        let mut hash = 0u64;
        for (a, b) in (0..outer.len).flat_map(|a| (0..middle.len).map(move |b| (a, b))) {
            for c in 0..inner.len {
                let offset = first + a * outer.stride + b * middle.stride + c * inner.stride;
                if next.replace(offset + 1) != Some(offset) {
                    file.seek(SeekFrom::Start(self.start + offset * self.element.bytes as u64))?;
                }
                file.read_exact(&mut raw[..self.element.bytes])?;
                // A CRC of each value by itself would be slower than reading it.
                hash = (hash.rotate_left(29) ^ u64::from_le_bytes(raw)).wrapping_mul(MIXER);
                visit(
                    (a * outer_step + b * middle_step + c * inner_step) as usize,
                    self.element.decode(raw),
                );
            }
        }
        Ok((hash ^ hash >> 32) as u32)
    }
}

impl OnDisk for Npy {
    fn checksums(&self) -> &Checksums {
        &self.checksums
    }

    fn checksum_of(&self, index: usize) -> io::Result<u32> {
        self.for_each_value(index, |_, _| ())
    }
}

impl Source for Npy {
    fn on_disk(&self) -> Option<&dyn OnDisk> {
        Some(self)
    }

    fn len(&self) -> usize {
        (self.axes[0].len * self.axes[1].len) as usize
    }

    fn checksum(&self) -> u32 {
        self.checksum
    }

    fn name(&self, index: usize) -> String {
        format!("image {index} of {}", self.path.display())
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        let [.., height, width, channels] = self.axes.map(|axis| axis.len);
        most.min(height * width * channels + BUFFER as u64 + workspace(width as u32, height as u32))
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
        let [.., height, width, channels] = self.axes.map(|axis| axis.len as usize);
        let [black, white] = self.range;
        let mut values = vec![0; height * width * channels];
        let mut is_finite = true;
        let store = |place: usize, value: f64| {
            is_finite &= value.is_finite();
            values[place] = ((value - black) * (255.0 / (white - black)) + 0.5) as u8;
        };
        let checksum = self
            .for_each_value(index, store)
            .map_err(|error| bad_input!("cannot read {}: {error}", self.name(index)))?;
        self.checksums.check(self, index, || checksum)?;
        if !is_finite {
            return Ok(Read::Damaged(
                self.name(index),
                "some of its values are not numbers".to_owned(),
            ));
        }
        if channels == 4 {
            gantrain_image::decode::composite_on_white(&mut values);
        }
        visit(DecodedImage {
            width: width as u32,
            height: height as u32,
            channels: channels.min(3),
            values: &values,
            format: "NumPy",
        })
    }
}

impl Element {
    fn of(dtype: &DType) -> Option<Self> {
        let DType::Plain(plain) = dtype else { return None };
        let kind = plain.type_char();
        let bytes = plain.size_field() as usize;
        matches!(
            (kind, bytes),
            (TypeChar::Bool, 1)
                | (TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8)
                | (TypeChar::Float, 2 | 4 | 8)
        )
        .then_some(Self { kind, bytes, big_endian: plain.endianness() == Endianness::Big })
    }

    /// Decodes the first [`Self::bytes`] of `raw`. The rest are zero.
    fn decode(self, raw: [u8; 8]) -> f64 {
        let unused = 64 - 8 * self.bytes;
        let bits = if self.big_endian {
            u64::from_be_bytes(raw) >> unused
        } else {
            u64::from_le_bytes(raw)
        };
        match (self.kind, self.bytes) {
            (TypeChar::Float, 2) => f16::from_bits(bits as u16).to_f64(),
            (TypeChar::Float, 4) => f32::from_bits(bits as u32).into(),
            (TypeChar::Float, _) => f64::from_bits(bits),
            (TypeChar::Int, _) => ((bits << unused) as i64 >> unused) as f64,
            _ => bits as f64,
        }
    }
}

/// Returns the header, where the values start, and the file's length.
fn read_header(path: &Path) -> io::Result<(NpyHeader, u64, u64)> {
    let mut file = File::open(path)?;
    let mut start = [0; 12];
    file.read_exact(&mut start)?;
    let [.., version, _, a, b, c, d] = start;
    let len = u32::from_le_bytes(if version > 1 { [a, b, c, d] } else { [a, b, 0, 0] });
    // The parser allocates whatever length the file claims, and its time multiplies with each
    // bracket.
    if len > LARGEST_HEADER {
        return Err(io::Error::other("its header is too long"));
    }
    let mut header = Vec::new();
    file.rewind()?;
    (&file).take(u64::from(len) + if version > 1 { 12 } else { 10 }).read_to_end(&mut header)?;
    if header.iter().skip(10).filter(|byte| b"([{".contains(byte)).count() > MOST_BRACKETS {
        return Err(io::Error::other("its header is not that of one plain array"));
    }
    file.rewind()?;
    Ok((NpyHeader::from_reader(&mut file)?, file.stream_position()?, file.metadata()?.len()))
}

/// The axes in the order of [`Npy::axes`], and whether there are classes.
fn read_axes(shape: &[u64], order: Order) -> Option<([Axis; 5], bool)> {
    let axis = |place: usize| {
        let faster = if order == Order::C { &shape[place + 1..] } else { &shape[..place] };
        Axis { len: shape[place], stride: faster.iter().product() }
    };
    let mut axes = Vec::from_iter((0..shape.len()).map(axis));
    let absent = Axis { len: 1, stride: 0 };
    let places = [1, 3].into_iter().filter(|_| shape.len() > 3).map(|back| shape.len() - back);
    let channels = places
        .into_iter()
        .find(|&place| matches!(shape[place], 1 | 3 | 4))
        .map_or(absent, |place| axes.remove(place));
    match axes[..] {
        // This shape is more likely one colour image than many that are three pixels wide.
        [_, _, columns] if shape.len() == 3 && matches!(columns.len, 3 | 4) => None,
        [image, rows, columns] => Some(([absent, image, rows, columns, channels], false)),
        [class, image, rows, columns] => Some(([class, image, rows, columns, channels], true)),
        _ => None,
    }
}
