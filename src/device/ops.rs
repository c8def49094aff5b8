//! The operations that touch large arrays. Each reserves its output and its kernel's workspace.

use std::ops::Range;

use super::array::with_element;
use super::backend::{
    AdamRule, AdamStep, Affine, Axis, Backend, Centred, ConvShape, Curve, Factor, Resampling,
    Window, Work,
};
use super::{Array, Device, Dims, Result, Stored, cpu};

const SCALAR: Dims = [1; 4];

impl Device {
    pub fn full(&self, dims: Dims, value: f64) -> Result<Array> {
        self.produce(dims, 0, |backend| backend.full(dims, value))
    }

    /// `scale · (x ∗ weight) + bias`.
    pub fn conv(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        window: Window,
        scale: f64,
    ) -> Result<Array> {
        let shape = ConvShape { input: x.dims(), weight: weight.dims(), window };
        let (x, weight) = (&self.operand(x, window)?, &self.operand(weight, window)?);
        self.run(shape.output(), Work::Conv(shape), |backend| {
            backend.conv(shape, x, weight, bias, scale)
        })
    }

    pub fn conv_input_gradient(
        &self,
        input: Dims,
        weight: &Array,
        upstream: &Array,
        window: Window,
        scale: f64,
    ) -> Result<Array> {
        let shape = ConvShape { input, weight: weight.dims(), window };
        let (weight, upstream) = (&self.operand(weight, window)?, &self.operand(upstream, window)?);
        self.run(input, Work::ConvInputGradient(shape), |backend| {
            backend.conv_input_gradient(shape, weight, upstream, scale)
        })
    }

    pub fn add_conv_weight_gradient(
        &self,
        total: Array,
        x: &Array,
        upstream: &Array,
        window: Window,
        scale: f64,
    ) -> Result<Array> {
        let shape = ConvShape { input: x.dims(), weight: total.dims(), window };
        let (x, upstream) = (&self.operand(x, window)?, &self.operand(upstream, window)?);
        self.overwrite(total, Work::ConvWeightGradient(shape), |backend, total| {
            backend.add_conv_weight_gradient(shape, total, x, upstream, scale)
        })
    }

    /// The sum over samples and pixels, as `[1, channels, 1, 1]`.
    pub fn channel_sums(&self, x: &Array) -> Result<Array> {
        self.run([1, x.dims()[1], 1, 1], Work::Passes(1, x.dims()), |backend| {
            backend.channel_sums(x)
        })
    }

    /// The sum of all elements, as one.
    pub fn sum(&self, x: &Array) -> Result<Array> {
        self.run(SCALAR, Work::Passes(1, x.dims()), |backend| backend.sum(x))
    }

    pub fn sum_of_squares(&self, x: &Array) -> Result<Array> {
        self.run(SCALAR, Work::Passes(2, x.dims()), |backend| backend.sum_of_squares(x))
    }

    /// `factor` times each plane's sum of `a`, or of the products of `a` and `b`.
    pub fn plane_sums(&self, a: Centred, b: Option<Centred>, factor: f64) -> Result<Array> {
        let dims @ [samples, channels, ..] = a.0.dims();
        self.run([samples, channels, 1, 1], Work::Passes(2, dims), |backend| {
            backend.plane_sums(a, b, factor)
        })
    }

    pub fn affine(&self, x: Array, affine: Affine<&Array>) -> Result<Array> {
        self.rewrite(x, |backend, x| backend.affine(x, affine))
    }

    /// `total + x · scale`, with a scale for each plane.
    pub fn add_scaled_planes(&self, total: Array, x: Centred, scale: &Array) -> Result<Array> {
        self.rewrite(total, |backend, total| backend.add_scaled_planes(total, x, scale))
    }

    pub fn leaky_relu(&self, x: Array, slope: f64) -> Result<Array> {
        self.rewrite(x, |backend, x| backend.gate(x, None, slope))
    }

    /// `x` where `gate` is positive, and `slope · x` elsewhere.
    pub fn gate(&self, x: Array, gate: &Array, slope: f64) -> Result<Array> {
        self.rewrite(x, |backend, x| backend.gate(x, Some(gate), slope))
    }

    pub fn curve(&self, x: Array, curve: Curve) -> Result<Array> {
        self.rewrite(x, |backend, x| backend.curve(x, curve))
    }

    /// `upstream` times the curve's slope at `x`.
    pub fn curve_gradient(&self, upstream: Array, x: &Array, curve: Curve) -> Result<Array> {
        self.rewrite(upstream, |backend, upstream| backend.curve_gradient(upstream, x, curve))
    }

    /// `total + factor · x`.
    pub fn add(&self, total: Array, x: &Array, factor: f64) -> Result<Array> {
        assert_eq!(total.dims(), x.dims());
        self.rewrite(total, |backend, total| backend.add(total, x, factor))
    }

    pub fn resample(&self, x: &Array, resampling: Resampling) -> Result<Array> {
        let work = Work::Resample(resampling, x.dims());
        self.run(resampling.output(x.dims()), work, |backend| backend.resample(x, resampling))
    }

    pub fn resample_gradient(
        &self,
        input: Dims,
        upstream: &Array,
        resampling: Resampling,
    ) -> Result<Array> {
        self.run(input, Work::Resample(resampling, input), |backend| {
            backend.resample_gradient(input, upstream, resampling)
        })
    }

    /// `scale · left · right`, plane by plane.
    pub fn matmul(&self, left: Factor<&Array>, right: Factor<&Array>, scale: f64) -> Result<Array> {
        let ([samples, channels, rows, depth], [.., columns]) = (left.dims(), right.dims());
        assert_eq!(right.dims(), [samples, channels, depth, columns]);
        self.run(
            [samples, channels, rows, columns],
            Work::Matmul(left.dims(), right.dims()),
            |backend| backend.matmul(left, right, scale),
        )
    }

    /// Along the rows or the columns of each plane.
    pub fn softmax(&self, x: Array, axis: Axis) -> Result<Array> {
        let work = Work::Passes(2, x.dims());
        self.overwrite(x, work, |backend, x| backend.softmax(x, axis))
    }

    /// `y` is the softmax's output.
    pub fn softmax_gradient(&self, upstream: Array, y: &Array, axis: Axis) -> Result<Array> {
        self.overwrite(upstream, Work::Passes(2, y.dims()), |backend, upstream| {
            backend.softmax_gradient(upstream, y, axis)
        })
    }

    /// To the nearest values that bf16 has.
    pub fn round(&self, x: Array) -> Result<Array> {
        if x.contents.is_rounded.get() {
            return Ok(x);
        }
        self.rewrite(x, |backend, x| backend.round(x)).inspect(|y| y.contents.is_rounded.set(true))
    }

    /// A card casts the operands of a convolution in bf16 by itself. The CPU needs them rounded.
    fn operand(&self, x: &Array, window: Window) -> Result<Array> {
        if window.in_half && !self.is_on_card() { self.round(x.clone()) } else { Ok(x.clone()) }
    }

    /// The weighted sum of two arrays of equal dimensions.
    pub fn blend(&self, a: (&Array, f64), b: (&Array, f64)) -> Result<Array> {
        let dims = a.0.dims();
        assert_eq!(dims, b.0.dims());
        self.run(dims, Work::Passes(1, dims), |backend| backend.blend(a, b))
    }

    pub fn scale(&self, x: Array, factor: f64) -> Result<Array> {
        if factor == 1.0 {
            return Ok(x);
        }
        self.overwrite(x, Work::Passes(0, SCALAR), |backend, x| backend.scale(x, factor))
    }

    /// Repeats each pixel, times `factor`, as a 2×2 square.
    pub fn spread(&self, x: &Array, factor: f64) -> Result<Array> {
        let [samples, channels, height, width] = x.dims();
        self.run([samples, channels, 2 * height, 2 * width], Work::Passes(2, x.dims()), |backend| {
            backend.spread(x, factor)
        })
    }

    /// Sums each 2×2 square, times `factor`. It is the adjoint of [`Self::spread`].
    pub fn pool(&self, x: &Array, factor: f64) -> Result<Array> {
        let [samples, channels, height, width] = x.dims();
        assert!(height % 2 == 0 && width % 2 == 0, "pooling {height}x{width} pixels");
        self.run([samples, channels, height / 2, width / 2], Work::Passes(1, x.dims()), |backend| {
            backend.pool(x, factor)
        })
    }

    /// Divides each pixel by the root of (its mean square over channels + `epsilon`).
    pub fn pixel_norm(&self, x: &Array, epsilon: f64) -> Result<Array> {
        self.run(x.dims(), Work::Passes(1, x.dims()), |backend| {
            backend.pixel_norm(x, None, epsilon)
        })
    }

    pub fn pixel_norm_gradient(&self, x: &Array, upstream: &Array, epsilon: f64) -> Result<Array> {
        self.run(x.dims(), Work::Passes(2, x.dims()), |backend| {
            backend.pixel_norm(x, Some(upstream), epsilon)
        })
    }

    /// Copies the given samples, or channels, of each part into one array.
    pub fn join(&self, axis: Axis, parts: &[(&Array, Range<usize>)]) -> Result<Array> {
        let mut dims = parts[0].0.dims();
        dims[axis as usize] = parts.iter().map(|(_, range)| range.len()).sum();
        self.run(dims, Work::Passes(1, dims), |backend| backend.join(axis, parts, dims))
    }

    /// Adam's running mean of the squared gradient.
    pub fn second_moment(&self, moment: &Array, gradient: &Array, decay: f64) -> Result<Array> {
        self.run(moment.dims(), Work::Passes(2, moment.dims()), |backend| {
            backend.second_moment(moment, gradient, decay)
        })
    }

    /// `weight − rate · first / (√second + epsilon)`.
    pub fn descend(
        &self,
        weight: &Array,
        first: &Array,
        second: &Array,
        step: AdamStep,
    ) -> Result<Array> {
        self.run(weight.dims(), Work::Passes(2, weight.dims()), |backend| {
            backend.descend(weight, first, second, step)
        })
    }

    /// Adam's whole step, over the old values. That is safe only where it cannot fail half way: on
    /// the CPU, with arrays that nothing else holds. Elsewhere it gives `None` and changes nothing.
    pub fn advance_in_place(
        &self,
        (weight, first, second): (&mut Stored, Option<&mut Stored>, &mut Stored),
        gradient: &Array,
        rule: AdamRule,
    ) -> Option<()> {
        if self.is_on_card() || self.is_dry_run() {
            return None;
        }
        let first = match first {
            Some(first) => Some(first.claimed()?),
            None => None,
        };
        let (weight, second) = (weight.claimed()?, second.claimed()?);
        with_element!(self.precision, T => {
            let first = first.map(Array::slice_mut);
            cpu::adam::advance::<T>(weight.slice_mut(), first, second.slice_mut(), gradient.slice(), rule)
        });
        Some(())
    }

    fn run(
        &self,
        dims: Dims,
        work: Work,
        compute: impl FnOnce(&dyn Backend) -> Array,
    ) -> Result<Array> {
        self.produce(dims, self.backend.workspace(work), compute)
    }

    /// An elementwise [`Self::overwrite`].
    fn rewrite(
        &self,
        x: Array,
        compute: impl FnOnce(&dyn Backend, Array) -> Array,
    ) -> Result<Array> {
        let work = Work::Passes(1, x.dims());
        self.overwrite(x, work, compute)
    }

    /// The CPU reuses an array that nothing else holds. A card may too, but does not promise to.
    fn overwrite(
        &self,
        mut x: Array,
        work: Work,
        compute: impl FnOnce(&dyn Backend, Array) -> Array,
    ) -> Result<Array> {
        if self.is_on_card() || !x.claim() {
            return self.run(x.dims(), work, |backend| compute(backend, x));
        }
        self.reserve_on_device(self.backend.workspace(work))?;
        Ok(if self.is_dry_run() { x } else { compute(&*self.backend, x) })
    }

    /// Reserves the output and `workspace`, and then computes the output.
    pub(super) fn produce(
        &self,
        dims: Dims,
        workspace: u64,
        compute: impl FnOnce(&dyn Backend) -> Array,
    ) -> Result<Array> {
        self.reserve_array(dims, workspace)?;
        let output = self.launch(compute)?.unwrap_or_else(|| Array::pretended(dims));
        assert_eq!(output.dims(), dims, "an operation must declare its output's dimensions");
        Ok(self.count(output))
    }

    /// `None` on a dry run.
    pub(super) fn launch<T>(&self, compute: impl FnOnce(&dyn Backend) -> T) -> Result<Option<T>> {
        let (mut compute, mut result) = (Some(compute), None);
        if !self.is_dry_run() {
            self.launches.set(self.launches.get() + 1);
            self.backend
                .guard(&mut || result = compute.take().map(|compute| compute(&*self.backend)))?;
        }
        Ok(result)
    }

    pub(super) fn count(&self, array: Array) -> Array {
        let bytes = self.footprint(array.dims());
        match self.pretended.as_ref().or(self.backend.ledger()) {
            Some(ledger) => ledger.charge(array, bytes),
            None => array,
        }
    }
}
