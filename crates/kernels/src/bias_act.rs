//! A layer's scale, noise, bias and activation in one pass, and their gradients in another.

use super::Real;
use super::matrix::SharedOutput;
use super::planes::{numbers, rewrite_planes};
use super::pointwise::rewrite_in;
use super::threads::{GRAIN, vectorised};
use crate::Buffer;

const LANES: usize = 16;
/// Sums are taken over this many pixels in the elements' own precision, and further in f64.
const BLOCK: usize = 1024;

/// A leaky ReLU, times `gain`, and clamped to ±`limit`.
#[derive(Clone, Copy, Debug)]
pub struct Activation {
    pub slope: f64,
    pub gain: f64,
    pub limit: f64,
}

/// What comes before an activation: `x · scale + noise · strength + bias`.
#[derive(Clone, Copy)]
pub struct BiasAct<T> {
    /// One number for each feature map.
    pub scale: Option<T>,
    /// One map for each sample, which its channels share.
    pub noise: Option<T>,
    /// One number. It comes with the noise.
    pub strength: Option<T>,
    pub bias: Option<T>,
}

impl<T> BiasAct<T> {
    pub fn map<'s, U>(&'s self, mut change: impl FnMut(&'s T) -> U) -> BiasAct<U> {
        let parts = [&self.scale, &self.noise, &self.strength, &self.bias];
        let [scale, noise, strength, bias] = parts.map(|part| part.as_ref().map(&mut change));
        BiasAct { scale, noise, strength, bias }
    }
}

/// What backward needs besides the output's gradient. With g as the gradient before the activation,
/// it gives `g · scale`, and each feature map's sums of `g`, `g · x` and `g · noise`.
#[derive(Clone, Copy)]
pub struct BiasActGradient<T> {
    pub output: T,
    pub scale: Option<T>,
    pub has_bias: bool,
    pub x: Option<T>,
    pub noise: Option<T>,
}

impl<T> BiasActGradient<T> {
    pub fn map<'s, U>(&'s self, mut change: impl FnMut(&'s T) -> U) -> BiasActGradient<U> {
        let parts = [&self.scale, &self.x, &self.noise];
        let [scale, x, noise] = parts.map(|part| part.as_ref().map(&mut change));
        BiasActGradient { output: change(&self.output), scale, has_bias: self.has_bias, x, noise }
    }

    /// Which of the three sums there are.
    pub fn sums(&self) -> [bool; 3] {
        [self.has_bias, self.x.is_some(), self.noise.is_some()]
    }
}

impl Activation {
    /// The slopes above and below 0, and the limit.
    fn numbers<T: Real>(self) -> [T; 3] {
        [self.gain, self.gain * self.slope, self.limit].map(T::of)
    }
}

pub fn forward<T: Real>(
    x: Buffer<T>,
    [channels, pixels]: [usize; 2],
    BiasAct { scale, noise, strength, bias }: BiasAct<&[T]>,
    activation: Activation,
) -> Option<Vec<T>> {
    let (scale, bias) = (numbers(scale, T::one()), numbers(bias, T::zero()));
    let strength = numbers(strength, T::zero())(0);
    let [above, below, limit] = activation.numbers::<T>();
    // These comparisons keep a NaN, which `min` and `max` would hide.
    let activate = move |x: T| {
        let y = x * if x > T::zero() { above } else { below };
        let y = if y > limit { limit } else { y };
        if y < -limit { -limit } else { y }
    };
    rewrite_planes(
        x,
        pixels,
        #[inline(always)]
        |plane, start, part: &mut [T]| {
            let (scale, bias) = (scale(plane), bias(plane));
            let Some(noise) = noise else {
                return part.iter_mut().for_each(|x| *x = activate(*x * scale + bias));
            };
            let noise = &noise[plane / channels * pixels + start - plane * pixels..];
            for (x, &noise) in part.iter_mut().zip(noise) {
                *x = activate(*x * scale + noise * strength + bias);
            }
        },
    )
}

/// The sums that are not asked for are empty.
pub fn backward<T: Real>(
    upstream: Buffer<T>,
    [channels, pixels]: [usize; 2],
    saved: BiasActGradient<&[T]>,
    activation: Activation,
) -> (Option<Vec<T>>, [Vec<T>; 3]) {
    let BiasActGradient { output, scale, x, noise, .. } = saved;
    let scale = numbers(scale, T::one());
    let [above, below, limit] = activation.numbers::<T>();
    let wanted = saved.sums();
    let mut sums = wanted.map(|own| vec![T::zero(); if own { output.len() / pixels } else { 0 }]);
    let targets = sums.each_mut().map(|own| SharedOutput::new(own));

    let of_plane = |plane: usize, gradient: &mut [T]| {
        let y = &output[plane * pixels..][..pixels];
        // Where a sum is not wanted, any values in cache will do.
        let x = x.map_or(y, |x| &x[plane * pixels..][..pixels]);
        let noise = noise.map_or(y, |noise| &noise[plane / channels * pixels..][..pixels]);
        let scale = scale(plane);
        let one = move |upstream: &mut T, y: T| {
            let slope = if y > T::zero() { above } else { below };
            let g = if y.abs() >= limit { T::zero() } else { *upstream * slope };
            *upstream = g * scale;
            g
        };
        let totals = vectorised(
            #[inline(always)]
            || sweep(gradient, [y, x, noise], one),
        );
        for ((target, total), _) in targets.iter().zip(totals).zip(wanted).filter(|own| own.1) {
            // SAFETY: each feature map is in one run.
            (unsafe { target.part(plane, 1) })[0] = T::of(total);
        }
    };
    let gradient = rewrite_in(upstream, GRAIN.next_multiple_of(pixels), &|start, run: &mut [T]| {
        (start / pixels..).zip(run.chunks_exact_mut(pixels)).for_each(|(at, own)| of_plane(at, own))
    });
    (gradient, sums)
}

#[inline(always)]
fn sweep<T: Real>(gradient: &mut [T], parts: [&[T]; 3], one: impl Fn(&mut T, T) -> T) -> [f64; 3] {
    let mut totals = [0.0; 3];
    let (runs, rest) = gradient.as_chunks_mut::<LANES>();
    let [(y, y_rest), (x, x_rest), (noise, noise_rest)] = parts.map(<[T]>::as_chunks::<LANES>);
    for (index, runs) in runs.chunks_mut(BLOCK / LANES).enumerate() {
        let first = index * (BLOCK / LANES);
        let mut sums = [[T::zero(); LANES]; 3];
        for (run, ((y, x), noise)) in
            runs.iter_mut().zip(y[first..].iter().zip(&x[first..]).zip(&noise[first..]))
        {
            let (mut own, y, x, noise) = (*run, *y, *x, *noise);
            for lane in 0..LANES {
                let g = one(&mut own[lane], y[lane]);
                sums[0][lane] += g;
                sums[1][lane] += g * x[lane];
                sums[2][lane] += g * noise[lane];
            }
            *run = own;
        }
        for (total, mut sums) in totals.iter_mut().zip(sums) {
            for half in [8, 4, 2, 1] {
                (0..half).for_each(|lane| sums[lane] += sums[lane + half]);
            }
            *total += sums[0].widen();
        }
    }
    for (at, upstream) in rest.iter_mut().enumerate() {
        let g = one(upstream, y_rest[at]);
        let terms = [g, g * x_rest[at], g * noise_rest[at]];
        totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term.widen());
    }
    totals
}
