//! What a CPU or a card has to provide. [`Device`](super::Device) adds the budget checks.

use std::ops::Range;

use burn::tensor::Tensor;

use super::array::Ledger;
use super::{Array, Dims, Limit, Result};

/// How a square kernel moves over a padded image.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub stride: usize,
    pub padding: usize,
    /// Pads by reflection instead of with zeros.
    pub reflects: bool,
    /// Multiplies in bf16.
    pub in_half: bool,
}

impl Window {
    pub const fn zeros(stride: usize, padding: usize) -> Self {
        Self { stride, padding, reflects: false, in_half: false }
    }

    pub const fn reflecting(stride: usize, padding: usize) -> Self {
        Self { stride, padding, reflects: true, in_half: false }
    }
}

/// Where a place beyond the ends of `0..len` lands when it is reflected, without repeating the edge.
pub fn reflect(place: isize, len: usize) -> usize {
    let (period, place) = ((2 * len - 2).max(1), place.unsigned_abs());
    // Dividing is slow, and seldom needed.
    let place = if place < period { place } else { place % period };
    place.min(period - place)
}

/// Makes each pixel of an image of `size` the mean of a square of the input, reflecting at the
/// edges. That covers padding, cropping, subsampling and overlapping pools.
#[derive(Clone, Copy, Debug)]
pub struct Resampling {
    pub size: [usize; 2],
    pub stride: usize,
    /// The side of the square.
    pub taps: usize,
    /// How far above and to the left of the input the first square starts.
    pub margin: usize,
}

impl Resampling {
    pub fn output(self, [samples, channels, ..]: Dims) -> Dims {
        [samples, channels, self.size[0], self.size[1]]
    }

    /// The input row or column, out of `len`, that a tap of an output one reads.
    pub fn source(self, place: usize, tap: usize, len: usize) -> usize {
        reflect((place * self.stride + tap) as isize - self.margin as isize, len)
    }

    pub fn factor(self) -> f64 {
        ((self.taps * self.taps) as f64).recip()
    }
}

/// A function of each element.
#[derive(Clone, Copy, Debug)]
pub enum Curve {
    Abs,
    Silu,
    Square,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Samples = 0,
    Channels = 1,
    Rows = 2,
    Columns = 3,
}

/// An array less an optional number for each plane. A plane is one channel of one sample, and such
/// numbers are shaped `[samples, channels, 1, 1]`, `[1, channels, 1, 1]` if all samples share them, or `[1; 4]`.
pub type Centred<'a> = (&'a Array, Option<&'a Array>);

/// `(x − centre) · scale + shift`, with a number for each plane.
#[derive(Clone, Copy)]
pub struct Affine<T> {
    pub centre: Option<T>,
    pub scale: Option<T>,
    pub shift: Option<T>,
}

impl<T> Affine<T> {
    pub fn scale(scale: T) -> Self {
        Self { centre: None, scale: Some(scale), shift: None }
    }

    pub fn shift(shift: T) -> Self {
        Self { centre: None, scale: None, shift: Some(shift) }
    }

    pub fn map<'s, U>(&'s self, mut change: impl FnMut(&'s T) -> U) -> Affine<U> {
        let [centre, scale, shift] =
            [&self.centre, &self.scale, &self.shift].map(|part| part.as_ref().map(&mut change));
        Affine { centre, scale, shift }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    pub input: Dims,
    pub weight: Dims,
    pub window: Window,
}

impl ConvShape {
    pub fn output(self) -> Dims {
        let ([samples, inputs, height, width], [outputs, expected, kernel, kernel_width]) =
            (self.input, self.weight);
        assert_eq!((inputs, kernel), (expected, kernel_width), "{self:?}");
        let output =
            |side: usize| (side + 2 * self.window.padding - kernel) / self.window.stride + 1;
        [samples, outputs, output(height), output(width)]
    }
}

/// Each plane of an array as a matrix.
#[derive(Clone, Copy)]
pub struct Factor<T> {
    pub planes: T,
    pub transposed: bool,
}

impl<T> Factor<T> {
    pub fn plain(planes: T) -> Self {
        Self { planes, transposed: false }
    }

    pub fn transposed(planes: T) -> Self {
        Self { planes, transposed: true }
    }
}

impl Factor<&Array> {
    pub fn dims(&self) -> Dims {
        let [samples, channels, rows, columns] = self.planes.dims();
        if self.transposed {
            [samples, channels, columns, rows]
        } else {
            [samples, channels, rows, columns]
        }
    }
}

/// The two numbers that an Adam step comes down to, after bias correction.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub rate: f64,
    pub epsilon: f64,
}

/// Everything that Adam does to a weight and its moments, given the gradient.
#[derive(Clone, Copy, Debug)]
pub struct AdamRule {
    pub gradient_scale: f64,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub step: AdamStep,
}

/// An operation, as far as its workspace depends on it.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the CPU's passes need no workspace"))]
pub enum Work {
    Conv(ConvShape),
    ConvInputGradient(ConvShape),
    ConvWeightGradient(ConvShape),
    /// Of factors of these dimensions.
    Matmul(Dims, Dims),
    /// Of an input of these dimensions, or the adjoint.
    Resample(Resampling, Dims),
    /// Built from whole-array operations, this takes so many temporaries of these dimensions.
    Passes(u64, Dims),
}

/// The arithmetic. Each method is documented on its namesake in `ops.rs`. One that takes an array by
/// value may overwrite it, if it can [claim](Array::claim) it.
pub trait Kernels {
    /// The most bytes that an operation allocates besides its result.
    fn workspace(&self, work: Work) -> u64;

    fn upload(&self, host: Array) -> Array;
    fn wrap(&self, tensor: Tensor<4>) -> Array;

    fn full(&self, dims: Dims, value: f64) -> Array;
    fn conv(
        &self,
        shape: ConvShape,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        scale: f64,
    ) -> Array;
    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array;
    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: Array,
        x: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array;
    fn channel_sums(&self, x: &Array) -> Array;
    fn sum(&self, x: &Array) -> Array;
    fn sum_of_squares(&self, x: &Array) -> Array;
    fn plane_sums(&self, a: Centred, b: Option<Centred>, factor: f64) -> Array;
    fn affine(&self, x: Array, affine: Affine<&Array>) -> Array;
    fn add_scaled_planes(&self, total: Array, x: Centred, scale: &Array) -> Array;
    /// Without a gate, `x` is its own.
    fn gate(&self, x: Array, gate: Option<&Array>, slope: f64) -> Array;
    fn curve(&self, x: Array, curve: Curve) -> Array;
    fn curve_gradient(&self, upstream: Array, x: &Array, curve: Curve) -> Array;
    fn add(&self, total: Array, x: &Array, factor: f64) -> Array;
    fn resample(&self, x: &Array, resampling: Resampling) -> Array;
    fn resample_gradient(&self, input: Dims, upstream: &Array, resampling: Resampling) -> Array;
    fn matmul(&self, left: Factor<&Array>, right: Factor<&Array>, scale: f64) -> Array;
    fn softmax(&self, x: Array, axis: Axis) -> Array;
    fn softmax_gradient(&self, upstream: Array, y: &Array, axis: Axis) -> Array;
    fn round(&self, x: Array) -> Array;
    /// To bf16, as an array of `dims` that only `unpack` can read.
    fn pack(&self, x: &Array, dims: Dims) -> Array;
    fn unpack(&self, packed: &Array, dims: Dims) -> Array;
    fn blend(&self, a: (&Array, f64), b: (&Array, f64)) -> Array;
    fn scale(&self, x: Array, factor: f64) -> Array;
    fn spread(&self, x: &Array, factor: f64) -> Array;
    fn pool(&self, x: &Array, factor: f64) -> Array;
    /// With `upstream`, the gradient.
    fn pixel_norm(&self, x: &Array, upstream: Option<&Array>, epsilon: f64) -> Array;
    fn join(&self, axis: Axis, parts: &[(&Array, Range<usize>)], dims: Dims) -> Array;
    fn second_moment(&self, moment: &Array, gradient: &Array, decay: f64) -> Array;
    fn descend(&self, weight: &Array, first: &Array, second: &Array, step: AdamStep) -> Array;
}

/// The memory and the failures. The defaults suit a device that computes at once and cannot fail.
pub trait Backend: Kernels {
    /// As `--device` takes it.
    fn name(&self) -> String;
    fn describe(&self) -> String;

    fn has_bf16(&self) -> bool {
        true
    }

    fn limit(&self) -> Limit;
    /// The memory that an array of these dimensions occupies.
    fn footprint(&self, dims: Dims) -> u64;
    /// What would be occupied with `more` bytes allocated.
    fn occupied_with(&self, more: u64) -> u64;
    fn admits(&self, occupied: u64) -> bool;

    /// Where arrays are counted, unless the allocator does that.
    fn ledger(&self) -> Option<&Ledger> {
        None
    }

    /// How many bytes of results may wait for one [`Self::verify`].
    fn unverified_allowance(&self) -> u64 {
        0
    }

    /// Runs kernels, and reports a failure that is already known.
    fn guard(&self, launch: &mut dyn FnMut()) -> Result<()> {
        launch();
        Ok(())
    }

    /// Waits, and succeeds only if these arrays and everything computed since the last
    /// [`Self::discard_failures`] are sound.
    fn verify(&self, _arrays: &[&Array]) -> Result<()> {
        Ok(())
    }

    /// Copies to the host, with the same guarantee as [`Self::verify`].
    fn download(&self, arrays: &[&Array]) -> Result<Vec<Array>> {
        Ok(arrays.iter().copied().cloned().collect())
    }

    /// Forgets failures. Every array that has not been verified must have been dropped.
    fn discard_failures(&self) {}

    /// Brings the limit up to date.
    fn reconcile(&self) {}
}
