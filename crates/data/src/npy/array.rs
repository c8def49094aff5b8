//! The header and the values of a `.npy` file.

use std::io::{self, BufReader, Read as _, Seek, SeekFrom};

use gantrain_host::size::KIB;
use gantrain_image::tiff::Seekable;
use gantrain_image::{DecodedImage, MOST_BANDS, MOST_PIXELS, SampleType, Values, usual_range};
use half::f16;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

/// A plain array's header has two, and a record type's a few more.
const MOST_BRACKETS: usize = 6;
const LARGEST_HEADER: u32 = 1 << 16;
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
pub const BUFFER: usize = 64 * KIB as usize;

pub struct Array {
    pub shape: Vec<u64>,
    start: u64,
    element: Element,
    /// The axes for class, image, row, column and band.
    pub axes: [Axis; 5],
    pub has_classes: bool,
}

/// What a file is expected to hold.
#[derive(Clone, Copy)]
pub enum Contents {
    OneImage,
    /// Many, for a model of so many channels.
    Images(usize),
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: u64,
    stride: u64,
}

#[derive(Clone, Copy)]
struct Element {
    kind: TypeChar,
    bytes: usize,
    big_endian: bool,
}

impl Array {
    /// The error continues a sentence about the file.
    pub fn open(file: &mut dyn Seekable, contents: Contents) -> Result<Self, String> {
        let (header, start, file_len) = read_header(file).map_err(|error| {
            format!("has a header that gantrain cannot read: {error}; copy or save it again")
        })?;
        let element = Element::of(&header.dtype()).ok_or_else(|| {
            let kind = header.dtype().descr();
            format!("holds {kind}, which are not pixels. Save one array of numbers, such as uint8")
        })?;
        let shape = header.shape();
        let bytes =
            shape.iter().fold(element.bytes as u64, |bytes, &len| bytes.saturating_mul(len));
        if bytes > file_len - start {
            return Err("ends too early; copy or download it again".to_owned());
        }
        let fitting = |(axes, _): &([Axis; 5], bool)| axes[2].len * axes[3].len <= MOST_PIXELS;
        let found = (bytes > 0).then(|| read_axes(shape, header.order(), contents)).flatten();
        let (axes, has_classes) = found.filter(fitting).ok_or_else(|| match contents {
            Contents::OneImage => format!("has the shape {shape:?}. In a folder, an array is one image: [height, width], with up to {MOST_BANDS} bands first or last"),
            Contents::Images(_) => format!("has the shape {shape:?}. Images are [classes, images, height, width, bands], with up to {MOST_BANDS} bands; the classes and the bands may be left out"),
        })?;
        Ok(Self { shape: shape.to_vec(), start, element, axes, has_classes })
    }

    pub fn stored_as(&self) -> SampleType {
        match (self.element.kind, self.element.bytes) {
            (TypeChar::Float, _) => SampleType::Float,
            (TypeChar::Uint | TypeChar::Bool, 1) => SampleType::Uint8,
            (TypeChar::Uint, 2) => SampleType::Uint16,
            (_, 1 | 2) => SampleType::Int16,
            _ => SampleType::Int32,
        }
    }

    /// Black and white in a run on 8-bit data, given the extremes.
    pub fn usual_range(&self, [least, most]: [f64; 2]) -> [f32; 2] {
        usual_range(least, most, self.element.kind == TypeChar::Float)
    }

    pub fn is_boolean(&self) -> bool {
        self.element.kind == TypeChar::Bool
    }

    fn is_plain_bytes(&self, range: Option<[f32; 2]>) -> bool {
        self.stored_as() == SampleType::Uint8 && range.is_none_or(|range| range == [0.0, 255.0])
    }

    pub fn size(&self) -> [u32; 2] {
        [self.axes[3].len as u32, self.axes[2].len as u32]
    }

    /// The memory for one image, and for its picture in shades.
    pub fn need(&self, range: Option<[f32; 2]>) -> u64 {
        let [.., height, width, bands] = self.axes.map(|axis| axis.len);
        let each = match self.is_plain_bytes(range) {
            true if matches!(bands, 1 | 3) => bands,
            true => bands + 3,
            false => 4 * bands + 3,
        };
        height * width * each + BUFFER as u64
    }

    /// Reads one image, and passes it to `visit` with its checksum. It passes `None` if no value is a
    /// number.
    pub fn read<T>(
        &self,
        file: &mut dyn Seekable,
        index: usize,
        usual_range: Option<[f32; 2]>,
        visit: impl FnOnce(Option<DecodedImage>, u32) -> T,
    ) -> io::Result<T> {
        let [.., height, width, bands] = self.axes.map(|axis| axis.len as usize);
        let (mut bytes, mut floats) = (Vec::new(), Vec::new());
        let (checksum, values) = if self.is_plain_bytes(usual_range) {
            bytes.resize(height * width * bands, 0);
            let store = |place: usize, value| bytes[place] = value as u8;
            (self.for_each_value(file, index, store)?, Values::Bytes(&bytes))
        } else {
            floats.resize(height * width * bands, 0.0);
            let store = |place: usize, value| floats[place] = value as f32;
            (self.for_each_value(file, index, store)?, Values::Floats(&floats))
        };
        let plain = DecodedImage::new(self.size(), bands, values, "NumPy");
        let mut image = DecodedImage { stored_as: self.stored_as(), usual_range, ..plain };
        if bands == 2 {
            (image.colours, image.alpha) = (0, gantrain_image::Alpha::None);
        }
        let has_numbers = floats.is_empty() || floats.iter().any(|value| value.is_finite());
        Ok(visit(has_numbers.then_some(image), checksum))
    }

    /// Visits an image in the file's order, with each value's place among rows, columns and channels.
    /// It gives a checksum of the values.
    pub fn for_each_value(
        &self,
        file: &mut dyn Seekable,
        index: usize,
        mut visit: impl FnMut(usize, f64),
    ) -> io::Result<u32> {
        let [class, image, rows, columns, channels] = self.axes;
        let first =
            index as u64 / image.len * class.stride + index as u64 % image.len * image.stride;
        let mut axes = [(rows, columns.len * channels.len), (columns, channels.len), (channels, 1)];
        axes.sort_by_key(|(axis, _)| std::cmp::Reverse(axis.stride));
        let [(outer, outer_step), (middle, middle_step), (inner, inner_step)] = axes;
        // In Fortran's order, an image is scattered over the whole file.
        let is_scattered = (1..rows.stride).contains(&image.stride);
        let mut file = BufReader::with_capacity(if is_scattered { 8 } else { BUFFER }, file);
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
fn read_header(mut file: &mut dyn Seekable) -> io::Result<(NpyHeader, u64, u64)> {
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
    (&mut file)
        .take(u64::from(len) + if version > 1 { 12 } else { 10 })
        .read_to_end(&mut header)?;
    if header.iter().skip(10).filter(|byte| b"([{".contains(byte)).count() > MOST_BRACKETS {
        return Err(io::Error::other("its header is not that of one plain array"));
    }
    file.rewind()?;
    Ok((NpyHeader::from_reader(&mut file)?, file.stream_position()?, file.seek(SeekFrom::End(0))?))
}

/// The axes in the order of [`Array::axes`], and whether there are classes.
fn read_axes(shape: &[u64], order: Order, contents: Contents) -> Option<([Axis; 5], bool)> {
    let axis = |place: usize| {
        let faster = if order == Order::C { &shape[place + 1..] } else { &shape[..place] };
        Axis { len: shape[place], stride: faster.iter().product() }
    };
    let mut axes = Vec::from_iter((0..shape.len()).map(axis));
    let absent = Axis { len: 1, stride: 0 };
    let places = [1, 3].into_iter().filter_map(|back| shape.len().checked_sub(back));
    let find = |is_bands: &dyn Fn(u64) -> bool| places.clone().find(|&own| is_bands(shape[own]));
    let shorter = || {
        places.clone().min_by_key(|&own| shape[own]).filter(|&own| shape[own] <= MOST_BANDS as u64)
    };
    let bands = match (contents, shape.len()) {
        (Contents::OneImage, 3) => Some(shorter()?),
        (Contents::OneImage, _) | (_, ..=3) => None,
        // Four axes may also be classes of grey images, so other counts must be the model's.
        (Contents::Images(channels), axes) => find(&|len| len == channels as u64 && len > 1)
            .filter(|_| channels != 3)
            .or_else(|| find(&|len| matches!(len, 1 | 3 | 4)))
            .or_else(|| shorter().filter(|_| axes == 5)),
    };
    let bands = bands.map_or(absent, |place| axes.remove(place));
    match (contents, &axes[..]) {
        (Contents::OneImage, &[rows, columns]) => {
            Some(([absent, absent, rows, columns, bands], false))
        }
        (Contents::OneImage, _) => None,
        // This shape is more likely one colour image than many that are three pixels wide.
        (_, [_, _, columns]) if shape.len() == 3 && matches!(columns.len, 3 | 4) => None,
        (_, &[image, rows, columns]) => Some(([absent, image, rows, columns, bands], false)),
        (_, &[class, image, rows, columns]) => Some(([class, image, rows, columns, bands], true)),
        _ => None,
    }
}
