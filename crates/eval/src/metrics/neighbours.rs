//! Precision and recall by nearest neighbours (Kynkäänniemi et al., 2019).

use std::ops::Range;

use anyhow::Result;
use gantrain_host::{DeviceError, HostMemory};
use nalgebra::DMatrix;

use crate::disk_buffer::DiskBuffer;

const BLOCK: usize = 512;

type Features = DiskBuffer<f32>;
type Visitor<'v> = &'v mut dyn FnMut(usize, usize, f64);

/// The most bytes that [`coverage`] holds.
pub fn workspace([first, second]: [&Features; 2]) -> u64 {
    let rows = first.rows.max(second.rows).min(BLOCK);
    (8 * (4 * first.width * rows + 2 * rows * rows) + 9 * (first.rows + second.rows)) as u64
}

/// For each set, the share that lies within the other's manifold: as near to one of its members as
/// that is to its `k`th neighbour. That is the recall for the real set, and the precision for the
/// generated one.
pub fn coverage(sets: [&Features; 2], k: usize, host: &dyn HostMemory) -> Result<[f64; 2]> {
    let radii = [squared_radii(sets[0], k, host)?, squared_radii(sets[1], k, host)?];
    let mut is_covered = sets.map(|set| vec![false; set.rows]);
    for rows in sets[0].blocks(BLOCK) {
        for_each_distance(sets[0], rows, sets[1], host, &mut |first, second, distance| {
            is_covered[0][first] |= distance <= radii[1][second];
            is_covered[1][second] |= distance <= radii[0][first];
        })?;
    }
    Ok(is_covered.map(|set| set.iter().filter(|&&own| own).count() as f64 / set.len() as f64))
}

fn squared_radii(set: &Features, k: usize, host: &dyn HostMemory) -> Result<Vec<f64>> {
    let mut radii = Vec::with_capacity(set.rows);
    for rows in set.blocks(BLOCK) {
        let mut nearest = vec![vec![f64::INFINITY; k]; rows.len()];
        for_each_distance(set, rows.clone(), set, host, &mut |own, other, distance| {
            let nearest = &mut nearest[own - rows.start];
            if own != other && distance < nearest[k - 1] {
                nearest[k - 1] = distance;
                nearest.sort_by(f64::total_cmp);
            }
        })?;
        radii.extend(nearest.iter().map(|nearest| nearest[k - 1]));
    }
    Ok(radii)
}

/// Visits the squared distance from each of these rows to each row of `others`.
fn for_each_distance(
    set: &Features,
    rows: Range<usize>,
    others: &Features,
    host: &dyn HostMemory,
    visit: Visitor,
) -> Result<()> {
    let squares =
        |block: &DMatrix<f64>| Vec::from_iter(block.column_iter().map(|own| own.norm_squared()));
    let block = set.read(rows.clone())?.map(f64::from);
    let (own_squares, block) = (squares(&block), { block }.transpose());
    for columns in others.blocks(BLOCK) {
        if host.stop_requested() {
            return Err(DeviceError::Stopped.into());
        }
        let other = others.read(columns.clone())?.map(f64::from);
        let products = &block * &other;
        for ((column, square), products) in columns.zip(squares(&other)).zip(products.column_iter())
        {
            for ((row, own), product) in rows.clone().zip(&own_squares).zip(products) {
                // Copies of one image must be at no distance, whatever the rounding.
                let distance = own + square - 2.0 * product;
                visit(row, column, if distance < 1e-12 * square { 0.0 } else { distance });
            }
        }
    }
    Ok(())
}
