//! The seeds of the images to generate from one input.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Result;
use gantrain_config::MOST_IMAGES;
use gantrain_host::error::bad_input;
use gantrain_recipe::Seed;

/// `7`, or `10-19`.
#[derive(Clone)]
pub struct SeedRange(pub RangeInclusive<u64>);

impl FromStr for SeedRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err("write whole numbers and rising ranges, such as 3,7,10-19"),
        }
    }
}

pub struct Seeds {
    numbers: Vec<u64>,
    /// The number of images from one seed up to the next, when interpolating.
    frames: Option<usize>,
    /// The seeds that give styles to each of the others. The images then form a table, row by row,
    /// under and beside those of the seeds themselves.
    columns: Vec<u64>,
}

impl Seeds {
    pub fn new(ranges: &[SeedRange], frames: Option<usize>, mixed: &[SeedRange]) -> Result<Self> {
        let [numbers, columns] = [ranges, mixed].map(|ranges| {
            ranges.iter().flat_map(|range| range.0.clone()).take(MOST_IMAGES + 1).collect()
        });
        let seeds = Self { numbers, frames, columns };
        match seeds.len() {
            _ if frames.is_some() && seeds.numbers.len() < 2 => {
                Err(bad_input!("--interpolate needs at least 2 seeds, such as --seeds 0,1"))
            }
            1..=MOST_IMAGES => Ok(seeds),
            _ => {
                Err(bad_input!("that is more than {MOST_IMAGES} pictures; ask for fewer at a time"))
            }
        }
    }

    /// The width of a style-mixing table.
    pub(super) fn table_columns(&self) -> Option<usize> {
        (!self.columns.is_empty()).then_some(self.columns.len() + 1)
    }

    /// In a table, the seeds of an image's row and its column. A heading has only one.
    fn cell(&self, index: usize) -> Option<Vec<u64>> {
        let width = self.table_columns()?;
        let places = [(&self.numbers, (index + 1) / width), (&self.columns, (index + 1) % width)];
        Some(places.into_iter().filter_map(|(seeds, at)| Some(seeds[at.checked_sub(1)?])).collect())
    }

    pub fn len(&self) -> usize {
        if let Some(width) = self.table_columns() {
            return (self.numbers.len() + 1).saturating_mul(width) - 1;
        }
        self.numbers
            .len()
            .saturating_sub(1)
            .saturating_mul(self.frames.unwrap_or(1))
            .saturating_add(1)
    }

    pub fn at(&self, index: usize) -> Seed {
        match self.cell(index).as_deref() {
            Some(&[row, column]) => return Seed::between([row, column], 1.0),
            Some(&[heading]) => return Seed::new(heading),
            _ => {}
        }
        let frames = self.frames.unwrap_or(1);
        match (index / frames, index % frames) {
            (place, 0) => Seed::new(self.numbers[place]),
            (place, frame) => Seed::between(
                [self.numbers[place], self.numbers[place + 1]],
                frame as f64 / frames as f64,
            ),
        }
    }

    /// The names of the frames that a longer interpolation would have too.
    pub(super) fn later_names(&self) -> impl Iterator<Item = String> {
        (self.len()..).take_while(|_| self.frames.is_some()).map(|index| self.name(index))
    }

    /// An image's part of its file name.
    pub(super) fn name(&self, index: usize) -> String {
        match (self.frames, self.cell(index).as_deref()) {
            (Some(_), _) => format!("frame-{index:06}"),
            (_, Some([row, column])) => format!("seed-{row:06}-styles-{column:06}"),
            (_, Some([heading])) => format!("seed-{heading:06}"),
            _ => format!("seed-{:06}", self.numbers[index]),
        }
    }
}
