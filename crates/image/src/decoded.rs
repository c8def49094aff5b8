//! An image as its file has it: every band, in the data's own units.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most pixels in one image: 16,384 squared.
pub const MOST_PIXELS: u64 = 1 << 28;
pub const MOST_BANDS: usize = 16;
/// GIS programs mark missing data with the largest float, and do not always declare it exactly.
const LARGEST_VALUE: f32 = 1e37;

/// How a file stores its values. Later types hold more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SampleType {
    Uint8,
    Uint16,
    Int16,
    /// Any wider integer.
    Int32,
    Float,
}

/// Values in HWC order.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    Bytes(&'a [u8]),
    Floats(&'a [f32]),
}

/// What the band after the colours is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alpha {
    None,
    Straight,
    Premultiplied,
}

#[derive(Clone, Copy)]
pub struct DecodedImage<'a> {
    pub width: u32,
    pub height: u32,
    pub bands: usize,
    /// How many of the first bands make a grey or colour picture: 1, 3, or 0 if the file does not say.
    pub colours: usize,
    pub alpha: Alpha,
    pub values: Values<'a>,
    pub stored_as: SampleType,
    /// The value that the file declares to mean no data.
    pub nodata: Option<f32>,
    /// Black and white in a run on 8-bit data, where neither the type nor this image decides.
    pub usual_range: Option<[f32; 2]>,
    /// The file format that it was stored in.
    pub format: &'static str,
}

impl<'a> DecodedImage<'a> {
    /// Grey or RGB, either perhaps with alpha; or else bands of no stated meaning.
    pub fn new(
        [width, height]: [u32; 2],
        bands: usize,
        values: Values<'a>,
        format: &'static str,
    ) -> Self {
        let (colours, alpha) = match bands {
            1 | 3 => (bands, Alpha::None),
            2 | 4 => (bands - 1, Alpha::Straight),
            _ => (0, Alpha::None),
        };
        let stored_as = match values {
            Values::Bytes(_) => SampleType::Uint8,
            Values::Floats(_) => SampleType::Float,
        };
        let (nodata, usual_range) = (None, None);
        Self {
            width,
            height,
            bands,
            colours,
            alpha,
            values,
            stored_as,
            nodata,
            usual_range,
            format,
        }
    }

    /// A value, unless it stands for no data. `nodata` is the data set's own mark for that.
    #[inline]
    pub fn value(&self, index: usize, nodata: Option<f32>) -> Option<f32> {
        let value = match self.values {
            Values::Bytes(values) => values[index].into(),
            Values::Floats(values) => values[index],
        };
        let is_marked = Some(value) == self.nodata || Some(value) == nodata;
        (value.abs() < LARGEST_VALUE && !is_marked).then_some(value)
    }

    pub fn describe_bands(&self) -> String {
        match self.alpha {
            Alpha::None => self.bands.to_string(),
            _ => format!("{} and alpha", self.bands - 1),
        }
    }
}

impl fmt::Display for SampleType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Uint8 => "8-bit",
            Self::Uint16 => "16-bit",
            Self::Int16 => "signed 16-bit",
            Self::Int32 => "wide integer",
            Self::Float => "float",
        })
    }
}
