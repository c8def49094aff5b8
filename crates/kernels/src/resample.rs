//! A [`Resampling`] and its adjoint, one row at a time.

use std::ops::Range;

use super::Real;
use super::threads::{each_run, filled};
use crate::{Dims, Resampling};

/// The input column of each tap of each output column.
fn columns(resampling: Resampling, width: usize) -> Vec<usize> {
    let taps = resampling.taps;
    (0..resampling.size[1] * taps)
        .map(|index| resampling.source(index / taps, index % taps, width))
        .collect()
}

/// The output columns that are plain copies of the first input ones, and the others.
fn copied(resampling: Resampling, width: usize) -> (Range<usize>, impl Iterator<Item = usize>) {
    let Resampling { size: [_, row_len], stride, taps, margin } = resampling;
    let end = if stride == 1 && taps == 1 { row_len.min(margin + width) } else { 0 };
    let start = margin.min(end);
    (start..end, (0..start).chain(end..row_len))
}

/// The most elements that either direction allocates besides its result.
pub fn workspace(resampling: Resampling, [.., width]: Dims) -> usize {
    2 * resampling.size[1] * resampling.taps + rayon::current_num_threads() * width
}

pub fn forward<T: Real>(
    x: &[T],
    input @ [.., height, width]: Dims,
    resampling: Resampling,
) -> Vec<T> {
    let Resampling { size: [rows, row_len], taps, .. } = resampling;
    let columns = columns(resampling, width);
    let factor = T::of(resampling.factor());
    let mut y = filled(resampling.output(input).iter().product(), T::zero());
    each_run(&mut y, [rows * row_len, height * width], |plane, y| {
        let (x, mut sums) = (&x[plane * height * width..], vec![T::zero(); width]);
        for (row, y) in y.chunks_exact_mut(row_len).enumerate() {
            sums.fill(T::zero());
            for tap in 0..taps {
                let source = &x[resampling.source(row, tap, height) * width..];
                sums.iter_mut().zip(source).for_each(|(sum, &x)| *sum += x);
            }
            let (copied, others) = copied(resampling, width);
            y[copied.clone()].copy_from_slice(&sums[..copied.len()]);
            for place in others {
                let columns = columns[place * taps..][..taps].iter();
                y[place] = factor * columns.fold(T::zero(), |sum, &column| sum + sums[column]);
            }
        }
    });
    y
}

pub fn gradient<T: Real>(
    upstream: &[T],
    input @ [.., height, width]: Dims,
    resampling: Resampling,
) -> Vec<T> {
    let Resampling { size: [rows, row_len], taps, .. } = resampling;
    let columns = columns(resampling, width);
    let factor = T::of(resampling.factor());
    let mut gradient = filled(input.iter().product(), T::zero());
    each_run(&mut gradient, [height * width; 2], |plane, gradient| {
        let upstream = &upstream[plane * rows * row_len..][..rows * row_len];
        let mut sums = vec![T::zero(); width];
        for (row, upstream) in upstream.chunks_exact(row_len).enumerate() {
            sums.fill(T::zero());
            let (copied, others) = copied(resampling, width);
            sums[..copied.len()].copy_from_slice(&upstream[copied]);
            for place in others {
                let columns = columns[place * taps..][..taps].iter();
                columns.for_each(|&column| sums[column] += factor * upstream[place]);
            }
            for tap in 0..taps {
                let target = &mut gradient[resampling.source(row, tap, height) * width..];
                target.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += sum);
            }
        }
    });
    gradient
}
