//! Which of the data's values become the network's −1 and 1.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Alpha, DecodedImage, SampleType};

/// Data fills little of its range if it spans less than this share of it.
const LITTLE: f64 = 0.125;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueRange {
    pub black: f64,
    pub white: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodata: Option<f64>,
    /// The deepest type in the data.
    pub stored_as: SampleType,
}

impl ValueRange {
    pub const BYTES: Self =
        Self { black: 0.0, white: 255.0, nodata: None, stored_as: SampleType::Uint8 };

    /// An 8-bit picture among deeper ones has no units in common with them.
    pub(crate) fn for_image(self, image: &DecodedImage) -> Self {
        match image.usual_range {
            _ if image.stored_as > SampleType::Uint8 || self.stored_as == SampleType::Uint8 => self,
            Some([black, white]) => {
                Self { black: black.into(), white: white.into(), ..Self::BYTES }
            }
            None => Self::BYTES,
        }
    }

    /// A network's value in the data's units.
    pub fn to_units(self, value: f64) -> f64 {
        self.black + (value + 1.0) / 2.0 * (self.white - self.black)
    }
}

impl fmt::Display for ValueRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}, {}]", self.black, self.white)
    }
}

/// The values that some images were seen to have.
#[derive(Clone, Copy, Default)]
pub struct Survey {
    /// The least and the most.
    pub extremes: Option<[f32; 2]>,
    /// The next different value after each of those, or the same where there is no other.
    next_to_extremes: Option<[f32; 2]>,
    /// The shallowest and the deepest.
    pub types: Option<[SampleType; 2]>,
    pub values: u64,
    pub missing: u64,
    /// How many values are outside the range that they were compared with.
    pub outside: u64,
}

/// The two least different values, and the same of their negatives.
struct Ends([[f32; 2]; 2]);

impl Ends {
    const NONE: Self = Self([[f32::INFINITY; 2]; 2]);

    fn note(&mut self, value: f32) {
        for (two, value) in self.0.iter_mut().zip([value, -value]) {
            if value < two[1] && value != two[0] {
                *two = [value.min(two[0]), value.max(two[0])];
            }
        }
    }
}

impl Survey {
    /// Looks at some columns of an image. Alpha is not data, unless the network takes every band.
    pub fn of(
        image: &DecodedImage,
        columns: Range<u32>,
        channels: usize,
        range: Option<ValueRange>,
    ) -> Self {
        let is_picture = image.alpha != Alpha::None && channels != image.bands;
        let bands = if is_picture { image.colours } else { image.bands };
        let nodata = range.and_then(|range| range.nodata).map(|value| value as f32);
        let bounds = range.map_or([f32::MIN, f32::MAX], |range| {
            let ValueRange { black, white, .. } = range.for_image(image);
            [black as f32, white as f32]
        });
        let mut survey = Self { types: Some([image.stored_as; 2]), ..Self::default() };
        let mut ends = Ends::NONE;
        for row in 0..image.height as usize {
            for column in columns.clone() {
                let first = (row * image.width as usize + column as usize) * image.bands;
                for index in first..first + bands {
                    let Some(value) = image.value(index, nodata) else {
                        survey.missing += 1;
                        continue;
                    };
                    ends.note(value);
                    survey.values += 1;
                    survey.outside += u64::from(value < bounds[0] || value > bounds[1]);
                }
            }
        }
        survey.set_ends(ends);
        survey
    }

    fn set_ends(&mut self, Ends([[least, above], [most, below]]): Ends) {
        let [most, below] = [-most, -below];
        self.extremes = (least <= most).then_some([least, most]);
        self.next_to_extremes = Some([above.min(most), below.max(least)]);
    }

    /// Joins the values of 8-bit images and of deeper ones, among which the first have their own range.
    pub fn of_both([bytes, mut deep]: [Self; 2]) -> Self {
        deep.add(if deep.types.is_some() { Self { extremes: None, ..bytes } } else { bytes });
        deep
    }

    pub fn add(&mut self, other: Self) {
        let mut ends = Ends::NONE;
        let known = [*self, other].map(|own| own.extremes.zip(own.next_to_extremes));
        for (extremes, next) in known.into_iter().flatten() {
            extremes.into_iter().chain(next).for_each(|value| ends.note(value));
        }
        self.set_ends(ends);
        let types = self.types.into_iter().chain(other.types);
        self.types = types.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        self.values += other.values;
        self.missing += other.missing;
        self.outside += other.outside;
    }

    pub fn deepest(&self) -> SampleType {
        self.types.map_or(SampleType::Uint8, |[_, deepest]| deepest)
    }

    /// The range to take when the config gives none: a usual one that holds the values, or else
    /// their own.
    pub fn default_range(&self) -> [f64; 2] {
        let [least, most] = self.extremes.unwrap_or([0.0, 1.0]).map(f64::from);
        let holds = |&[black, white]: &[f64; 2]| black <= least && most <= white;
        let depths = (8..=16).map(|bits| [0.0, f64::from((1 << bits) - 1)]);
        let usual = match self.types {
            // Photos of both depths, whose 16 bits are all in use.
            Some([SampleType::Uint8, SampleType::Uint16]) => Some([0.0, 65535.0]),
            Some([_, SampleType::Uint8 | SampleType::Uint16]) => { depths }.find(holds),
            _ => [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0], [0.0, 65535.0]]
                .into_iter()
                .find(|range| holds(range) && most - least >= (range[1] - range[0]) / 2.0),
        };
        usual.unwrap_or_else(|| self.tight_range())
    }

    /// The extremes, rounded outwards to two digits of their distance.
    pub fn tight_range(&self) -> [f64; 2] {
        let [least, most] = self.extremes.unwrap_or([0.0, 1.0]).map(f64::from);
        let least = if (0.0..=most / 4.0).contains(&least) { 0.0 } else { least };
        let most = if most > least { most } else { least + least.abs().max(1.0) };
        let digits = 1 - (most - least).log10().floor() as i32;
        let power = 10f64.powi(digits.abs());
        // Multiplying by 0.1 would leave digits such as 0.30000000000000004.
        let rounded = |value: f64, round: fn(f64) -> f64| match digits > 0 {
            true => round(value * power) / power,
            false => round(value / power) * power,
        };
        [rounded(least, f64::floor), rounded(most, f64::ceil)]
    }

    /// A least or greatest value without which the data would fill little of the range.
    pub fn outlier(&self, ValueRange { black, white, .. }: ValueRange) -> Option<f32> {
        let ([least, most], [above, below]) = self.extremes.zip(self.next_to_extremes)?;
        let is_little = |from: f32, to: f32| {
            from < to && f64::from(to) - f64::from(from) < LITTLE * (white - black)
        };
        is_little(above, most).then_some(least).or(is_little(least, below).then_some(most))
    }

    pub fn fills_little_of(&self, ValueRange { black, white, stored_as, .. }: ValueRange) -> bool {
        self.extremes.map(|own| own.map(f64::from)).is_some_and(|[least, most]| {
            // A flat picture says nothing, unless it is also dark.
            let from = if stored_as == SampleType::Uint8 || least == most { black } else { least };
            most - from < LITTLE * (white - black)
        })
    }
}

/// The values of black and white in a run on 8-bit data: the first usual pair that holds these
/// extremes, give or take the overshoot of resizing.
pub fn usual_range(least: f64, most: f64, are_floats: bool) -> [f32; 2] {
    let (signed, slack) = if are_floats { ([-1.0, 1.0], 0.2) } else { ([-128.0, 127.0], 0.0) };
    // Values that were normalised by their deviation only look like very dark bytes.
    let is_standardised = are_floats && least < 0.0 && most < 16.0;
    let usual = [[0.0, 1.0], signed, [0.0, 255.0], [0.0, 65535.0]];
    let mut usual = usual.into_iter().filter(|&[black, white]| {
        (black >= 0.0 || least < 0.0) && (white <= 1.0 || !is_standardised)
    });
    usual
        .find(|&[black, white]| least >= black - slack * white && most <= white + slack * white)
        .unwrap_or([least, most])
        .map(|value| value as f32)
}

#[test]
fn the_default_range_holds_the_values_and_wastes_little() {
    use SampleType::*;
    for (types, extremes, expected) in [
        ([Uint16; 2], [3.0, 4001.0], [0.0, 4095.0]),
        ([Uint16; 2], [0.0, 40000.0], [0.0, 65535.0]),
        ([Uint8, Uint16], [0.0, 9000.0], [0.0, 65535.0]),
        ([Int16; 2], [-1024.0, 3071.0], [-1100.0, 3100.0]),
        ([Float; 2], [0.02, 0.97], [0.0, 1.0]),
        ([Float; 2], [-0.9, 0.97], [-1.0, 1.0]),
        ([Float; 2], [0.001, 0.289], [0.0, 0.29]),
        ([Float; 2], [1.0, 290.0], [0.0, 290.0]),
        ([Float; 2], [1203.5, 1377.0], [1200.0, 1380.0]),
        ([Float; 2], [0.0, 0.0], [0.0, 1.0]),
    ] {
        let survey = Survey { types: Some(types), extremes: Some(extremes), ..Survey::default() };
        assert_eq!(survey.default_range(), expected, "{extremes:?}");
    }
}
