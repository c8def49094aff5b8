//! The config's keys that say how to read the data.

use std::fmt;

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
    /// The most single or labeled images to use.
    #[serde(skip)]
    pub subset: Option<usize>,
    /// Finds files and pairs as the first release did, so that its runs go on with the same data.
    #[serde(skip)]
    pub as_released: bool,
    /// The pairs or domains that take the place of the held-out ones.
    #[serde(skip)]
    pub split: Option<Split>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    SideBySide,
    Folders,
    Suffixes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Train,
    Val,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
