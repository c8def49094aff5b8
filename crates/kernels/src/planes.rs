//! Kernels that have a scalar for each plane, which is an H×W feature map: one channel of one
//! sample. Norms are made of these.

use super::Real;
use super::pointwise::{LANES, rewrite, sum_pairs};
use super::threads::{collected, vectorised};
use crate::{Affine, Buffer};

/// Values, minus an optional scalar for each feature map.
pub type Centered<'a, T> = (&'a [T], Option<&'a [T]>);

/// Looks up a feature map's scalar. Those that all samples share repeat, and absent ones are
/// `neutral`.
pub fn numbers<T: Real>(values: Option<&[T]>, neutral: T) -> impl Fn(usize) -> T + Sync {
    // Dividing would take longer than a small feature map does.
    move |plane| match values {
        None => neutral,
        Some(&[value]) => value,
        Some(values) => values.get(plane).copied().unwrap_or_else(|| values[plane % values.len()]),
    }
}

pub fn sums<T: Real>(a: Centered<T>, b: Option<Centered<T>>, pixels: usize, factor: f64) -> Vec<T> {
    let a_center = numbers(a.1, T::zero());
    let b = b.map(|(b, center)| (b, numbers(center, T::zero())));
    let sum = |plane: usize| {
        let a = &a.0[plane * pixels..][..pixels];
        let a_center = a_center(plane);
        let sum = match &b {
            None if pixels < LANES => a.iter().fold(0.0, |sum, &a| sum + (a - a_center).widen()),
            Some((b, center)) if pixels < LANES => {
                let (pairs, b_center) = (a.iter().zip(&b[plane * pixels..]), center(plane));
                pairs.fold(0.0, |sum, (&a, &b)| sum + ((a - a_center) * (b - b_center)).widen())
            }
            None => sum_pairs(a, a, |a, _| a - a_center),
            Some((b, center)) => {
                let b_center = center(plane);
                sum_pairs(a, &b[plane * pixels..][..pixels], |a, b| (a - a_center) * (b - b_center))
            }
        };
        T::of(factor * sum)
    };
    collected(a.0.len() / pixels, pixels, sum)
}

pub fn affine<T: Real>(
    x: Buffer<T>,
    pixels: usize,
    Affine { center, scale, shift }: Affine<&[T]>,
) -> Option<Vec<T>> {
    let center = numbers(center, T::zero());
    let scale = numbers(scale, T::one());
    let shift = numbers(shift, T::zero());
    rewrite_planes(
        x,
        pixels,
        #[inline(always)]
        |plane, _, part: &mut [T]| {
            let center = center(plane);
            let scale = scale(plane);
            let shift = shift(plane);
            part.iter_mut().for_each(|x| *x = (*x - center) * scale + shift);
        },
    )
}

pub fn add_scaled<T: Real>(
    total: Buffer<T>,
    pixels: usize,
    (x, center): Centered<T>,
    scale: &[T],
) -> Option<Vec<T>> {
    let center = numbers(center, T::zero());
    let scale = numbers(Some(scale), T::one());
    rewrite_planes(
        total,
        pixels,
        #[inline(always)]
        |plane, start, part: &mut [T]| {
            let center = center(plane);
            let scale = scale(plane);
            part.iter_mut().zip(&x[start..]).for_each(|(total, &x)| *total += (x - center) * scale);
        },
    )
}

/// `change` gets a part of one feature map, with that feature map's index and the index where the
/// part starts.
pub fn rewrite_planes<T: Real>(
    x: Buffer<T>,
    pixels: usize,
    change: impl Fn(usize, usize, &mut [T]) + Sync,
) -> Option<Vec<T>> {
    rewrite(x, |mut start, mut run: &mut [T]| {
        vectorised(
            #[inline(always)]
            || {
                let mut plane = start / pixels;
                while !run.is_empty() {
                    let len = run.len().min((plane + 1) * pixels - start);
                    change(plane, start, run.split_off_mut(..len).expect("it is there"));
                    (plane, start) = (plane + 1, start + len);
                }
            },
        )
    })
}
