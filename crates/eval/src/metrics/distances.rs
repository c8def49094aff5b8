//! FID and KID between two sets of features.

use std::ops::Range;

use anyhow::Result;
use gantrain_host::size::MIB;
use nalgebra::{DMatrix, DVector};

use crate::disk_buffer::DiskBuffer;

const BLOCK: usize = 128;
/// KID's subset size, as in published figures.
const KERNEL_BLOCK: usize = 1000;
/// A variance below this share of the largest is rounding.
const NEGLIGIBLE: f64 = 1e-13;

type Features = DiskBuffer<f32>;

/// The most bytes that either distance holds.
pub fn workspace([first, second]: [&Features; 2]) -> u64 {
    let width = first.width;
    let rows = first.rows.max(second.rows).min(KERNEL_BLOCK);
    let doubles = (2 * width * width + 4 * width * BLOCK).max(3 * width * rows + rows * rows);
    8 * doubles as u64 + 2 * MIB
}

/// FID: `|μ₁ − μ₂|² + tr Σ₁ + tr Σ₂ − 2 tr √(Σ₁Σ₂)`.
///
/// With `Σ₁ = LLᵀ`, the product has the eigenvalues of the symmetric `LᵀΣ₂L`. So no complex root
/// is needed, and there may be fewer images than features.
pub fn frechet([first, second]: [&Features; 2]) -> Result<f64> {
    let means = [mean(first)?, mean(second)?];
    let (covariance, first_trace) = covariance_along(first, &means[0], None)?;
    let factor = factorise(covariance);
    let (product, second_trace) = covariance_along(second, &means[1], Some(&factor))?;
    drop(factor);
    let root_trace: f64 = match product.is_empty() {
        true => 0.0,
        false => product.symmetric_eigenvalues().iter().map(|value| value.max(0.0).sqrt()).sum(),
    };
    Ok(((&means[0] - &means[1]).norm_squared() + first_trace + second_trace - 2.0 * root_trace)
        .max(0.0))
}

/// KID: the unbiased estimate of the squared maximum mean discrepancy with the kernel `(x·y / d +
/// 1)³`, averaged over blocks.
pub fn kernel([first, second]: [&Features; 2]) -> Result<f64> {
    let [ours, theirs] = [first, second].map(|set| set.blocks(KERNEL_BLOCK));
    let pairs = ours.len().max(theirs.len());
    let mut total = 0.0;
    for (ours, theirs) in ours.cycle().zip(theirs.cycle()).take(pairs) {
        let x = read(first, ours)?;
        let y = read(second, theirs)?;
        let gram = |a: &DMatrix<f64>, b: &DMatrix<f64>| {
            (a.transpose() * b).apply_into(|dot| *dot = (*dot / first.width as f64 + 1.0).powi(3))
        };
        let within = |a: &DMatrix<f64>| {
            let gram = gram(a, a);
            (gram.sum() - gram.trace()) / (a.ncols() * (a.ncols() - 1)) as f64
        };
        total += within(&x) + within(&y) - 2.0 * gram(&x, &y).mean();
    }
    Ok(total / pairs as f64)
}

fn read(set: &Features, rows: Range<usize>) -> Result<DMatrix<f64>> {
    Ok(set.read(rows)?.map(f64::from))
}

fn mean(set: &Features) -> Result<DVector<f64>> {
    set.blocks(BLOCK).try_fold(DVector::zeros(set.width), |mean, rows| {
        Ok(mean + read(set, rows)?.column_sum() / set.rows as f64)
    })
}

/// The covariance of the features projected on the columns of `axes`, and the trace of their
/// covariance before projection.
fn covariance_along(
    set: &Features,
    mean: &DVector<f64>,
    axes: Option<&DMatrix<f64>>,
) -> Result<(DMatrix<f64>, f64)> {
    let side = axes.map_or(set.width, DMatrix::ncols);
    let share = 1.0 / (set.rows - 1) as f64;
    let mut covariance = DMatrix::zeros(side, side);
    let mut trace = 0.0;
    for rows in set.blocks(BLOCK) {
        let mut block = read(set, rows)?;
        block.column_iter_mut().for_each(|mut features| features -= mean);
        trace += share * block.norm_squared();
        let samples = axes.map_or_else(|| block.transpose(), |axes| block.transpose() * axes);
        covariance.gemm(share, &samples.transpose(), &samples, 1.0);
    }
    Ok((covariance, trace))
}

/// Cholesky's factor with pivoting, which has as many columns as the rank.
fn factorise(covariance: DMatrix<f64>) -> DMatrix<f64> {
    let side = covariance.nrows();
    let mut factor = DMatrix::zeros(side, side);
    let mut left = covariance.diagonal();
    let floor = NEGLIGIBLE * left.max();
    let mut rank = 0;
    while let (pivot, variance) = left.argmax()
        && variance > floor
        && rank < side
    {
        let mut column = covariance.column(pivot).into_owned();
        let known = factor.columns(0, rank);
        column.gemv(-1.0, &known, &known.row(pivot).transpose(), 1.0);
        column /= variance.sqrt();
        left -= column.component_mul(&column);
        factor.set_column(rank, &column);
        rank += 1;
    }
    drop(covariance);
    factor.columns(0, rank).into_owned()
}
