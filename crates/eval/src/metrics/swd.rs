//! The sliced Wasserstein distance between patches of Laplacian pyramids (Karras et al., 2018, section 5).

use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_device::{Device, Ranks, meter};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;
use gantrain_host::size::MIB;
use nalgebra::DMatrix;

use super::pyramid::{Plane, mirror};
use crate::disk_buffer::DiskBuffer;

const SMALLEST_LEVEL: usize = 16;
const PATCHES: usize = 128;
const SIDE: usize = 7;
const AREA: usize = SIDE * SIDE;
/// Patches are stored in fixed point, with this many steps to one 8-bit level.
const STEPS_IN_A_SHADE: f32 = 64.0;
const ROUNDS: usize = 4;
const DIRECTIONS: usize = 128;
/// Projections are counted in a histogram, since sorting would need them all at once.
const BINS: usize = 2048;
const BINS_IN_A_UNIT: f32 = 64.0;
const BLOCK: usize = 1024;
/// Bytes for the histograms of one round, and for a block as read, normalised and projected.
pub const WORKSPACE: u64 = 5 * MIB;

pub struct Patches {
    /// The pyramid's levels, finest first, with the shorter side of each.
    levels: Vec<(usize, DiskBuffer<i16>)>,
    key: RngKey,
    /// The images that come before these, on other ranks.
    skipped: usize,
}

impl Patches {
    /// `size` is the usual image size, which sets the number of levels.
    pub fn new(size: [usize; 2], channels: usize, key: RngKey, device: &Device) -> Result<Self> {
        let sides = std::iter::successors(Some(size[0].min(size[1])), |side| {
            Some(side / 2).filter(|&half| half >= SMALLEST_LEVEL)
        });
        let levels = sides.map(|side| Ok((side, DiskBuffer::new(channels * AREA, device)?)));
        Ok(Self { levels: levels.collect::<Result<_>>()?, key, skipped: 0 })
    }

    pub fn after(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }

    pub fn gather(&mut self, ranks: &Ranks) -> Result<()> {
        self.levels.iter_mut().try_for_each(|(_, level)| level.gather(ranks))
    }

    pub fn add(&mut self, image: &ChwImage, device: &Device) -> Result<()> {
        let size = image.size();
        let channels = image.dims[0];
        let depth = self.levels.len();
        let area = size[0] * size[1];
        let len = PATCHES * channels * AREA;
        device
            .reserve_on_host(3 * meter::footprint(4 * area) + meter::footprint(2 * depth * len))?;
        let mut rows = vec![0; depth * len];
        let key = self.key.at(self.skipped * PATCHES + self.levels[0].1.rows);
        for channel in 0..channels {
            let own = image.read(channel * area..(channel + 1) * area, device)?;
            let shade = |index: usize| match own.is_float {
                true => (own.at(index) as f32 + 1.0) * 127.5,
                false => own.bytes[index].into(),
            };
            let values = (0..area).map(shade).collect();
            drop(own);
            let mut plane = Plane { size, values };
            for (level, rows) in rows.chunks_exact_mut(len).enumerate() {
                let coarse = (level + 1 < depth).then(|| plane.split());
                for (patch, row) in rows.chunks_exact_mut(channels * AREA).enumerate() {
                    cut(&plane, key.at(level).at(patch), &mut row[channel * AREA..][..AREA]);
                }
                plane = coarse.unwrap_or(plane);
            }
        }
        self.levels
            .iter_mut()
            .zip(rows.chunks_exact(len))
            .try_for_each(|((_, disk_buffer), rows)| disk_buffer.append(rows))
    }
}

fn cut(Plane { size, values }: &Plane, key: RngKey, patch: &mut [i16]) {
    let [rows, columns] = [0, 1].map(|axis| {
        let start = key.at(axis).below(size[axis].saturating_sub(SIDE) as u64 + 1) as usize;
        std::array::from_fn::<_, SIDE, _>(|offset| mirror((start + offset) as isize, size[axis]))
    });
    for (index, value) in patch.iter_mut().enumerate() {
        *value = (values[rows[index / SIDE] * size[1] + columns[index % SIDE]] * STEPS_IN_A_SHADE)
            .round() as i16;
    }
}

/// SWD for each level, times 1000 as papers give it.
pub fn by_level([first, second]: [&Patches; 2]) -> Result<BTreeMap<usize, f64>> {
    let levels = first.levels.iter().zip(&second.levels);
    levels
        .map(|((side, first), (_, second))| Ok((*side, 1e3 * distance([first, second])?)))
        .collect()
}

pub(crate) fn distance(sets: [&DiskBuffer<i16>; 2]) -> Result<f64> {
    let norms = [channel_norms(sets[0])?, channel_norms(sets[1])?];
    let mut total = 0.0;
    for round in 0..ROUNDS {
        let directions = directions(round, sets[0].width);
        let mut surplus = vec![0.0; DIRECTIONS * BINS];
        for ((set, norms), sign) in sets.into_iter().zip(&norms).zip([1.0, -1.0]) {
            for rows in set.blocks(BLOCK) {
                let block = set.read(rows)?;
                let patches = DMatrix::from_fn(block.ncols(), set.width, |patch, index| {
                    let (mean, scale) = norms[index / AREA];
                    (f32::from(block[(index, patch)]) - mean) * scale
                });
                let projections = &patches * &directions;
                for (bins, values) in surplus
                    .chunks_exact_mut(BINS)
                    .zip(projections.as_slice().chunks_exact(patches.nrows()))
                {
                    count(bins, values, sign / set.rows as f64);
                }
            }
        }
        // In one dimension the distance is the area between the two cumulative distributions.
        for bins in surplus.chunks_exact(BINS) {
            let mut gap: f64 = 0.0;
            for share in bins {
                gap += share;
                total += gap.abs();
            }
        }
    }
    Ok(total / f64::from(BINS_IN_A_UNIT) / (ROUNDS * DIRECTIONS) as f64)
}

/// Random projection directions, a unit vector in each column.
pub(crate) fn directions(round: usize, width: usize) -> DMatrix<f32> {
    let key = RngKey::new(0).named("directions").at(round);
    let mut directions = DMatrix::from_fn(width, DIRECTIONS, |index, direction| {
        key.at(direction).at(index).normal() as f32
    });
    for mut direction in directions.column_iter_mut() {
        direction.normalize_mut();
    }
    directions
}

/// Adds values to a histogram. Each is shared between two bins so as to keep its mean, even beyond
/// the last bin at either end.
fn count(bins: &mut [f64], values: &[f32], weight: f64) {
    for value in values {
        let place = value * BINS_IN_A_UNIT + (BINS / 2) as f32;
        let bin = (place as usize).min(BINS - 2);
        let upper = weight * f64::from(place - bin as f32);
        bins[bin] += weight - upper;
        bins[bin + 1] += upper;
    }
}

/// The mean of each channel, and the reciprocal of its standard deviation.
fn channel_norms(set: &DiskBuffer<i16>) -> Result<Vec<(f32, f32)>> {
    let mut sums = vec![(0.0, 0.0); set.width / AREA];
    for rows in set.blocks(BLOCK) {
        for (patch, channel) in
            set.read(rows)?.as_slice().chunks_exact(AREA).zip((0..sums.len()).cycle())
        {
            sums[channel].0 += patch.iter().map(|&value| i64::from(value)).sum::<i64>() as f64;
            sums[channel].1 +=
                patch.iter().map(|&value| i64::from(value).pow(2)).sum::<i64>() as f64;
        }
    }
    let norm = |(sum, squares): (f64, f64)| {
        let [mean, square] = [sum, squares].map(|sum| sum / (set.rows * AREA) as f64);
        // A constant channel has no standard deviation to divide by.
        (mean as f32, (square - mean * mean).max(1.0).sqrt().recip() as f32)
    };
    Ok(sums.into_iter().map(norm).collect())
}
