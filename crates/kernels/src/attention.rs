//! Matrix products, transposes and softmax, on each feature map of a tensor.

use super::Real;
use super::copy::copy;
use super::matmul::Packing;
use super::matrix::{Matrix, SharedOutput, written_by};
use super::pointwise::sum_pairs;
use super::threads::{GRAIN, block, each_run, each_task, share, vectorised};
use crate::{Axis, Dims};

/// Columns whose running values are held on the stack together.
const BAND: usize = 128;

/// Values, their dimensions, and whether each feature map is to be transposed.
pub type Matrices<'a, T> = (&'a [T], Dims, bool);

pub fn matmul<T: Real>(factors: [Matrices<T>; 2], output: Dims, scale: T) -> Vec<T> {
    let [samples, channels, rows, columns] = output;
    let write = |y: &SharedOutput<T>| {
        share(samples * channels, Packing::new, |packing, plane| {
            let [left, right] = factors.map(|(values, [.., rows, columns], transposed)| {
                let matrix = Matrix::new(&values[plane * rows * columns..], rows, columns, columns);
                if transposed { matrix.transposed() } else { matrix }
            });
            // SAFETY: each task has its own feature map.
            let product = unsafe { y.block(plane * rows * columns, rows, columns, columns) };
            packing.multiply(product, false, scale, left, right);
        })
    };
    // SAFETY: each feature map is written whole, and not added to.
    unsafe { written_by(samples * channels * rows * columns, write) }
}

pub fn transpose<T: Real>(x: &[T], [samples, channels, rows, columns]: Dims) -> Vec<T> {
    let band = GRAIN.div_ceil(rows).next_multiple_of(16).min(columns);
    let bands = columns.div_ceil(band);
    let write = |y: &SharedOutput<T>| {
        each_task(samples * channels * bands, band * rows, |task| {
            let (start, own) = (task / bands * rows * columns, block(task % bands, band, columns));
            let from = Matrix::new(&x[start..], rows, columns, columns).part(0..rows, own.clone());
            // SAFETY: each task has its own rows of one feature map of the result.
            let to = unsafe { y.block(start + own.start * rows, own.len(), rows, rows) };
            copy(from.transposed(), to, false)
        })
    };
    // SAFETY: the bands cover every feature map.
    unsafe { written_by(x.len(), write) }
}

pub fn softmax<T: Real>(x: &mut [T], dims: Dims, axis: Axis) {
    let width = dims[3];
    rewrite_groups(x, dims, axis, |_, values: &mut [T]| {
        if axis == Axis::Columns {
            let higher = |top: T, x: T| if x > top { x } else { top };
            let (runs, rest) = values.as_chunks::<16>();
            let tops = runs.iter().fold([T::neg_infinity(); 16], |tops, run| {
                std::array::from_fn(|lane| higher(tops[lane], run[lane]))
            });
            let top = tops.iter().chain(rest).copied().fold(T::neg_infinity(), higher);
            vectorised(
                #[inline(always)]
                || values.iter_mut().for_each(|x| *x = (*x - top).quick_exp()),
            );
            let share = T::of(sum_pairs(values, values, |x, _| x).recip());
            return values.iter_mut().for_each(|x| *x = *x * share);
        }
        for start in (0..width).step_by(BAND) {
            let mut tops = [T::neg_infinity(); BAND];
            let mut sums = [T::zero(); BAND];
            vectorised(
                #[inline(always)]
                || {
                    for row in values.chunks_exact(width) {
                        tops.iter_mut()
                            .zip(&row[start..])
                            .for_each(|(top, &x)| *top = if x > *top { x } else { *top });
                    }
                    for row in values.chunks_exact_mut(width) {
                        for ((sum, &top), x) in sums.iter_mut().zip(&tops).zip(&mut row[start..]) {
                            *x = (*x - top).quick_exp();
                            *sum += *x;
                        }
                    }
                    for row in values.chunks_exact_mut(width) {
                        sums.iter().zip(&mut row[start..]).for_each(|(&sum, x)| *x = *x / sum);
                    }
                },
            );
        }
    })
}

/// Replaces the upstream gradient u with y·(u − Σ u·y).
pub fn softmax_gradient<T: Real>(upstream: &mut [T], y: &[T], dims: Dims, axis: Axis) {
    let width = dims[3];
    rewrite_groups(upstream, dims, axis, |offset, values: &mut [T]| {
        let y = &y[offset..][..values.len()];
        if axis == Axis::Columns {
            let mean = T::of(sum_pairs(values, y, |u, y| u * y));
            return values.iter_mut().zip(y).for_each(|(u, &y)| *u = y * (*u - mean));
        }
        for start in (0..width).step_by(BAND) {
            let mut means = [T::zero(); BAND];
            for (row, y) in values.chunks_exact(width).zip(y.chunks_exact(width)) {
                means
                    .iter_mut()
                    .zip(&row[start..])
                    .zip(&y[start..])
                    .for_each(|((mean, &u), &y)| *mean += u * y);
            }
            for (row, y) in values.chunks_exact_mut(width).zip(y.chunks_exact(width)) {
                means
                    .iter()
                    .zip(&mut row[start..])
                    .zip(&y[start..])
                    .for_each(|((&mean, u), &y)| *u = y * (*u - mean));
            }
        }
    })
}

/// `change` gets each row, or each feature map if the softmax runs down it, and where that starts.
fn rewrite_groups<T: Real>(
    x: &mut [T],
    dims: Dims,
    axis: Axis,
    change: impl Fn(usize, &mut [T]) + Sync,
) {
    assert!(matches!(axis, Axis::Rows | Axis::Columns));
    let len = dims[axis as usize..].iter().product();
    each_run(x, [len; 2], |index, group| change(index * len, group));
}
