//! The config's keys that say how to read the data.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DataOptions {
    /// The values that become −1 and 1.
    pub range: Option<[f64; 2]>,
    /// The same for one side of a pair, or one domain.
    pub range_a: Option<[f64; 2]>,
    pub range_b: Option<[f64; 2]>,
    pub nodata: Option<f64>,
    pub layout: Option<Layout>,
    /// The names of the two folders, or the two suffixes.
    pub sides: Option<[String; 2]>,
    /// One band or three, counted from 1.
    pub preview_bands: Option<Vec<usize>>,
    /// The channels that the model takes from each part of a sample, or zeros if there is no model.
    #[serde(skip)]
    pub channels: [usize; 2],
    /// Finds files and pairs as the first release did, so that its runs go on with the same data.
    #[serde(skip)]
    pub as_released: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    SideBySide,
    Folders,
    Suffixes,
}
