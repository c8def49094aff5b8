//! The ranges that recipes' settings share.

use std::ops::RangeInclusive;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::MOST_BANDS;

pub const LARGEST_COUNT: usize = 1 << 16;
pub const LARGEST_SIDE: usize = 1 << 14;
pub const MOST_STEPS: usize = 1_000_000_000;

pub fn within(
    document: &Document,
    range: RangeInclusive<usize>,
    values: &[(&str, usize)],
) -> Result<()> {
    let requirement = format!("from {} to {}", range.start(), range.end());
    values
        .iter()
        .try_for_each(|(key, value)| document.require(key, range.contains(value), &requirement))
}

pub fn counts(document: &Document, values: &[(&str, usize)]) -> Result<()> {
    within(document, 1..=LARGEST_COUNT, values)
}

pub fn channels(document: &Document, key: &str, channels: usize) -> Result<()> {
    let requirement = format!("1 (grey), 3 (colour), or the number of bands, up to {MOST_BANDS}");
    document.require(key, (1..=MOST_BANDS).contains(&channels), requirement)
}

pub fn positive(document: &Document, values: &[(&str, f64)]) -> Result<()> {
    values.iter().try_for_each(|&(key, value)| {
        document.require(key, value > 0.0 && value.is_finite(), "above 0")
    })
}

pub fn weights(document: &Document, values: &[(&str, f64)]) -> Result<()> {
    values.iter().try_for_each(|&(key, value)| {
        document.require(key, value >= 0.0 && value.is_finite(), "at least 0")
    })
}

pub fn fractions(document: &Document, values: &[(&str, f64)]) -> Result<()> {
    values.iter().try_for_each(|(key, value)| {
        document.require(key, (0.0..1.0).contains(value), "at least 0 and below 1")
    })
}
