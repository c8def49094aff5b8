//! The transforms of a tile, on [`LANES`] channels at once.
//!
//! A convolution is a product of polynomials, so it can be done on their values at six points:
//! 0, ±A, ±B and ∞. These A and B round far less than the usual 1 and 2, and are exact in binary.

use std::mem::MaybeUninit;
use std::ops::{Add, Mul, Sub};

use crate::Real;
use crate::matmul::LANES;

pub const SIDE: usize = 6;
pub const POINTS: usize = SIDE * SIDE;
const A: f64 = 0.625;
const B: f64 = 1.5;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Lanes<T>([T; LANES]);

impl<T: Real> Lanes<T> {
    #[inline(always)]
    pub fn zero() -> Self {
        Self([T::zero(); LANES])
    }

    /// Pads `values` with zeros.
    pub fn of(values: &[T]) -> Self {
        let mut lanes = Self::zero();
        lanes.0[..values.len()].copy_from_slice(values);
        lanes
    }

    #[inline(always)]
    pub fn flat(lanes: &[Self]) -> &[T] {
        const { assert!(size_of::<Self>() == LANES * size_of::<T>()) };
        // SAFETY: `Lanes` is an array of `T` without padding.
        unsafe { std::slice::from_raw_parts(lanes.as_ptr().cast(), lanes.len() * LANES) }
    }

    #[inline(always)]
    pub fn flat_mut(lanes: &mut [Self]) -> &mut [T] {
        // SAFETY: as in `flat`.
        unsafe { std::slice::from_raw_parts_mut(lanes.as_mut_ptr().cast(), lanes.len() * LANES) }
    }

    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(T, T) -> T) -> Self {
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl<T: Real> Add for Lanes<T> {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, T::add)
    }
}

impl<T: Real> Sub for Lanes<T> {
    type Output = Self;
    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, T::sub)
    }
}

impl<T: Real> Mul<f64> for Lanes<T> {
    type Output = Self;
    #[inline(always)]
    fn mul(self, factor: f64) -> Self {
        self.zip(Self([T::of(factor); LANES]), T::mul)
    }
}

/// The reciprocal of what interpolation divides the product at a point by. The matrix products
/// apply it for free.
pub fn share_of(point: usize) -> f64 {
    let at_a = 2.0 * A * A * (A * A - B * B);
    let at_b = 2.0 * B * B * (B * B - A * A);
    let divisors = [A * A * B * B, at_a, at_a, at_b, at_b, 1.0];
    (divisors[point / SIDE] * divisors[point % SIDE]).recip()
}

/// A linear map along one axis, between [`Self::LEN`] pixels or taps and the six points.
pub trait Transform {
    const LEN: usize;
    fn apply<T: Real>(from: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE];
    fn adjoint<T: Real>(from: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE];
}

/// The values of a polynomial with `N` coefficients. It serves filters and the output's tiles.
pub struct Evaluate<const N: usize>;

impl<const N: usize> Transform for Evaluate<N> {
    const LEN: usize = N;

    #[inline(always)]
    fn apply<T: Real>(c: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE] {
        let mut even = [c[0]; 2];
        let mut odd = [c[1] * A, c[1] * B];
        if N > 2 {
            even = [even[0] + c[2] * (A * A), even[1] + c[2] * (B * B)];
        }
        if N > 3 {
            odd = [odd[0] + c[3] * (A * A * A), odd[1] + c[3] * (B * B * B)];
        }
        if N > 4 {
            even = [even[0] + c[4] * (A * A * A * A), even[1] + c[4] * (B * B * B * B)];
        }
        [c[0], even[0] + odd[0], even[0] - odd[0], even[1] + odd[1], even[1] - odd[1], c[N - 1]]
    }

    #[inline(always)]
    fn adjoint<T: Real>(v: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE] {
        let even = [v[1] + v[2], v[3] + v[4]];
        let odd = [v[1] - v[2], v[3] - v[4]];
        let mut c = [
            v[0] + even[0] + even[1],
            odd[0] * A + odd[1] * B,
            even[0] * (A * A) + even[1] * (B * B),
            odd[0] * (A * A * A) + odd[1] * (B * B * B),
            even[0] * (A * A * A * A) + even[1] * (B * B * B * B),
            v[5],
        ];
        c[N - 1] = c[N - 1] + v[5];
        c
    }
}

/// The transpose of interpolation, for the input's tiles. Each row holds the coefficients of the
/// polynomial that is zero at all the other finite points.
pub struct Correlate;

impl Transform for Correlate {
    const LEN: usize = SIDE;

    #[inline(always)]
    fn apply<T: Real>(d: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE] {
        let even_a = d[4] - d[2] * (B * B);
        let odd_a = (d[3] - d[1] * (B * B)) * A;
        let even_b = d[4] - d[2] * (A * A);
        let odd_b = (d[3] - d[1] * (A * A)) * B;
        [
            d[0] * (A * A * B * B) - d[2] * (A * A + B * B) + d[4],
            even_a + odd_a,
            even_a - odd_a,
            even_b + odd_b,
            even_b - odd_b,
            d[1] * (A * A * B * B) - d[3] * (A * A + B * B) + d[5],
        ]
    }

    #[inline(always)]
    fn adjoint<T: Real>(v: [Lanes<T>; SIDE]) -> [Lanes<T>; SIDE] {
        let even_a = v[1] + v[2];
        let odd_a = (v[1] - v[2]) * A;
        let even_b = v[3] + v[4];
        let odd_b = (v[3] - v[4]) * B;
        [
            v[0] * (A * A * B * B),
            v[5] * (A * A * B * B) - odd_a * (B * B) - odd_b * (A * A),
            (v[0] + even_a) * -(B * B) - (v[0] + even_b) * (A * A),
            odd_a + odd_b - v[5] * (A * A + B * B),
            v[0] + even_a + even_b,
            v[5],
        ]
    }
}

/// Transforms a tile, which `read` gives by row and column, to its value at each point.
#[inline(always)]
pub fn to_points<F: Transform, T: Real>(
    read: impl Fn(usize, usize) -> Lanes<T>,
    mut write: impl FnMut(usize, Lanes<T>),
) {
    both_ways(
        [F::LEN, SIDE],
        #[inline(always)]
        |line| F::apply(line),
        read,
        #[inline(always)]
        |row, column, value| write(row * SIDE + column, value),
    )
}

/// The adjoint of [`to_points`].
#[inline(always)]
pub fn from_points<F: Transform, T: Real>(
    read: impl Fn(usize) -> Lanes<T>,
    write: impl FnMut(usize, usize, Lanes<T>),
) {
    both_ways(
        [SIDE, F::LEN],
        #[inline(always)]
        |line| F::adjoint(line),
        #[inline(always)]
        |row, column| read(row * SIDE + column),
        write,
    )
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops of fixed length unroll into registers")]
fn both_ways<T: Real>(
    [from, to]: [usize; 2],
    along: impl Fn([Lanes<T>; SIDE]) -> [Lanes<T>; SIDE],
    read: impl Fn(usize, usize) -> Lanes<T>,
    mut write: impl FnMut(usize, usize, Lanes<T>),
) {
    // Every entry that is read has been written, so filling this first would be wasted.
    let mut rows = [MaybeUninit::<[Lanes<T>; SIDE]>::uninit(); SIDE];
    let mut line = [Lanes::zero(); SIDE];
    for row in 0..from {
        for column in 0..from {
            line[column] = read(row, column);
        }
        rows[row].write(along(line));
    }
    for column in 0..to {
        for row in 0..from {
            // SAFETY: the loop above wrote the first `from` rows.
            line[row] = unsafe { rows[row].assume_init_ref()[column] };
        }
        let line = along(line);
        for row in 0..to {
            write(row, column, line[row]);
        }
    }
}
