//! The operations that touch large tensors. Each reserves its output and its kernel's workspace.

use std::ops::Range;

use burn::tensor::Tensor;
use gantrain_kernels::{AdamRule, Affine, Axis, ConvConfig, ConvShape, Cpu, Resampling, UnaryOp};

use super::backend::{AdamTensors, Centered, ConvPass, Kernels, MatmulArg, OpCost};
use super::tensor::with_element;
use super::{Device, Dims, Half, RawTensor, Result, SavedTensor};

const SCALAR: Dims = [1; 4];

impl Device {
    pub fn full(&self, dims: Dims, value: f64) -> Result<RawTensor> {
        self.produce(dims, 0, |backend| backend.full(dims, value))
    }

    /// `scale · (x ∗ weight) + bias`.
    pub fn conv(
        &self,
        x: &RawTensor,
        weight: &RawTensor,
        bias: Option<&RawTensor>,
        config: ConvConfig,
        scale: f64,
    ) -> Result<RawTensor> {
        let shape = ConvShape { input: x.dims(), weight: weight.dims(), config };
        let x = &self.round(x.clone(), config.half)?;
        let weight = &self.round(weight.clone(), config.half)?;
        self.run(shape.output(), self.conv_cost(ConvPass::Forward, shape)?, |backend| {
            backend.conv(shape, x, weight, bias, scale)
        })
    }

    pub fn conv_input_gradient(
        &self,
        input: Dims,
        weight: &RawTensor,
        upstream: &RawTensor,
        config: ConvConfig,
        scale: f64,
    ) -> Result<RawTensor> {
        let shape = ConvShape { input, weight: weight.dims(), config };
        let weight = &self.round(weight.clone(), config.half)?;
        let upstream = &self.round(upstream.clone(), config.half)?;
        self.run(input, self.conv_cost(ConvPass::InputGradient, shape)?, |backend| {
            backend.conv_input_gradient(shape, weight, upstream, scale)
        })
    }

    pub fn add_conv_weight_gradient(
        &self,
        total: RawTensor,
        x: &RawTensor,
        upstream: &RawTensor,
        config: ConvConfig,
        scale: f64,
    ) -> Result<RawTensor> {
        let shape = ConvShape { input: x.dims(), weight: total.dims(), config };
        let x = &self.round(x.clone(), config.half)?;
        let upstream = &self.round(upstream.clone(), config.half)?;
        let cost = self.conv_cost(ConvPass::WeightGradient, shape)?;
        self.overwrite(total, cost, |backend, total| {
            backend.add_conv_weight_gradient(shape, total, x, upstream, scale)
        })
    }

    fn conv_cost(&self, pass: ConvPass, shape: ConvShape) -> Result<OpCost<'static>> {
        #[cfg(any(test, feature = "testing"))]
        self.on_conv.iter().for_each(|hook| hook(pass, shape));
        if !self.is_dry_run() {
            self.backend.choose_kernel(pass, shape)?;
        }
        Ok(OpCost::Conv(pass, shape))
    }

    /// The sum over samples and pixels, as `[1, channels, 1, 1]`.
    pub fn channel_sums(&self, x: &RawTensor) -> Result<RawTensor> {
        let dims = [1, x.dims()[1], 1, 1];
        if x.dims() == dims {
            return Ok(x.clone());
        }
        self.run(dims, OpCost::Nothing, |backend| backend.channel_sums(x))
    }

    /// The sum of all elements, as a one-element tensor.
    pub fn sum(&self, x: &RawTensor) -> Result<RawTensor> {
        self.run(SCALAR, OpCost::Nothing, |backend| backend.sum(x))
    }

    pub fn sum_of_squares(&self, parts: &[&RawTensor]) -> Result<RawTensor> {
        self.run(SCALAR, OpCost::Nothing, |backend| backend.sum_of_squares(parts))
    }

    /// `factor` times each feature map's sum of `a`, or of the products of `a` and `b`.
    pub fn spatial_sums(&self, a: Centered, b: Option<Centered>, factor: f64) -> Result<RawTensor> {
        let [samples, channels, ..] = a.0.dims();
        self.run([samples, channels, 1, 1], OpCost::Nothing, |backend| {
            backend.spatial_sums(a, b, factor)
        })
    }

    pub fn affine(&self, x: RawTensor, affine: Affine<&RawTensor>) -> Result<RawTensor> {
        self.rewrite(x, |backend, x| backend.affine(x, affine))
    }

    /// `total + x · scale`, with a scale for each feature map.
    pub fn add_scaled_maps(
        &self,
        total: RawTensor,
        x: Centered,
        scale: &RawTensor,
    ) -> Result<RawTensor> {
        self.rewrite(total, |backend, total| backend.add_scaled_maps(total, x, scale))
    }

    pub fn leaky_relu(&self, x: RawTensor, slope: f64) -> Result<RawTensor> {
        self.rewrite(x, |backend, x| backend.leaky_relu_backward(x, None, slope))
    }

    /// `x` where `signs` is positive, and `slope · x` elsewhere.
    pub fn leaky_relu_backward(
        &self,
        x: RawTensor,
        signs: &RawTensor,
        slope: f64,
    ) -> Result<RawTensor> {
        self.rewrite(x, |backend, x| backend.leaky_relu_backward(x, Some(signs), slope))
    }

    pub fn unary(&self, x: RawTensor, unary: UnaryOp) -> Result<RawTensor> {
        self.rewrite(x, |backend, x| backend.unary(x, unary))
    }

    /// `upstream` times the op's derivative at `x`.
    pub fn unary_backward(
        &self,
        upstream: RawTensor,
        x: &RawTensor,
        unary: UnaryOp,
    ) -> Result<RawTensor> {
        self.rewrite(upstream, |backend, upstream| backend.unary_backward(upstream, x, unary))
    }

    /// `total + factor · x`.
    pub fn add(&self, total: RawTensor, x: &RawTensor, factor: f64) -> Result<RawTensor> {
        assert_eq!(total.dims(), x.dims());
        self.rewrite(total, |backend, total| backend.add(total, x, factor))
    }

    pub fn mul(&self, x: RawTensor, other: &RawTensor) -> Result<RawTensor> {
        assert_eq!(x.dims(), other.dims());
        self.rewrite(x, |backend, x| backend.mul(x, other))
    }

    pub fn resample(&self, x: &RawTensor, resampling: Resampling) -> Result<RawTensor> {
        let cost = OpCost::Resample(resampling, x.dims());
        self.run(resampling.output(x.dims()), cost, |backend| backend.resample(x, resampling))
    }

    pub fn resample_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        resampling: Resampling,
    ) -> Result<RawTensor> {
        self.run(input, OpCost::Resample(resampling, input), |backend| {
            backend.resample_gradient(input, upstream, resampling)
        })
    }

    /// `scale · left · right`, with each feature map as a matrix.
    pub fn matmul(
        &self,
        left: MatmulArg<&RawTensor>,
        right: MatmulArg<&RawTensor>,
        scale: f64,
    ) -> Result<RawTensor> {
        let [samples, channels, rows, depth] = left.dims();
        let [.., columns] = right.dims();
        assert_eq!(right.dims(), [samples, channels, depth, columns]);
        self.run([samples, channels, rows, columns], OpCost::Nothing, |backend| {
            backend.matmul(left, right, scale)
        })
    }

    /// Softmax along the rows or the columns of each feature map.
    pub fn softmax(&self, x: RawTensor, axis: Axis) -> Result<RawTensor> {
        let cost = OpCost::Copy(x.dims());
        self.overwrite(x, cost, |backend, x| backend.softmax(x, axis))
    }

    /// `y` is the softmax's output.
    pub fn softmax_gradient(
        &self,
        upstream: RawTensor,
        y: &RawTensor,
        axis: Axis,
    ) -> Result<RawTensor> {
        self.overwrite(upstream, OpCost::Copy(y.dims()), |backend, upstream| {
            backend.softmax_gradient(upstream, y, axis)
        })
    }

    /// Rounds each element to the nearest value of a 16-bit format, if one is given.
    pub fn round(&self, x: RawTensor, half: Option<Half>) -> Result<RawTensor> {
        let Some(format) = half.filter(|_| x.contents.rounded_to.get() != half) else {
            return Ok(x);
        };
        let rounded = self.rewrite(x, |backend, x| backend.round(x, format))?;
        rounded.contents.rounded_to.set(half);
        Ok(rounded)
    }

    /// Repeats `x` along its sides of length one.
    pub fn expand(&self, x: &RawTensor, dims: Dims) -> Result<RawTensor> {
        if x.dims() == dims {
            return Ok(x.clone());
        }
        self.run(dims, OpCost::Nothing, |backend| backend.expand(x, dims))
    }

    /// The adjoint of [`Self::expand`].
    pub fn sum_to(&self, x: &RawTensor, dims: Dims) -> Result<RawTensor> {
        let [samples, channels, height, width] = x.dims();
        if dims == [1, channels, height, width] {
            let flat = x.clone().reshape([samples, channels * height * width, 1, 1]);
            return Ok(self.channel_sums(&flat)?.reshape(dims));
        }
        let summed = (0..4).filter(|&axis| dims[axis] != x.dims()[axis]);
        let sum = |[x]: [Tensor<4>; 1]| summed.clone().fold(x, Tensor::sum_dim) * 1.0;
        self.evaluate(&sum, std::array::from_ref(x), dims)
    }

    /// Swaps rows and columns.
    pub fn transpose(&self, x: &RawTensor) -> Result<RawTensor> {
        let [samples, channels, height, width] = x.dims();
        self.run([samples, channels, width, height], OpCost::Nothing, |backend| {
            backend.transpose(x)
        })
    }

    /// The weighted sum of two tensors of equal dimensions.
    pub fn weighted_sum(&self, a: (&RawTensor, f64), b: (&RawTensor, f64)) -> Result<RawTensor> {
        let dims = a.0.dims();
        assert_eq!(dims, b.0.dims());
        self.run(dims, OpCost::Nothing, |backend| backend.weighted_sum(a, b))
    }

    pub fn scale(&self, x: RawTensor, factor: f64) -> Result<RawTensor> {
        if factor == 1.0 {
            return Ok(x);
        }
        self.rewrite(x, |backend, x| backend.scale(x, factor))
    }

    /// Repeats each pixel, times `factor`, as a 2×2 square.
    pub fn upsample2x(&self, x: &RawTensor, factor: f64) -> Result<RawTensor> {
        let [samples, channels, height, width] = x.dims();
        self.run([samples, channels, 2 * height, 2 * width], OpCost::Nothing, |backend| {
            backend.upsample2x(x, factor)
        })
    }

    /// Sums each 2×2 square, times `factor`. It is the adjoint of [`Self::upsample2x`].
    pub fn sum_pool2x(&self, x: &RawTensor, factor: f64) -> Result<RawTensor> {
        let [samples, channels, height, width] = x.dims();
        assert!(height % 2 == 0 && width % 2 == 0, "pooling {height}x{width} pixels");
        self.run([samples, channels, height / 2, width / 2], OpCost::Nothing, |backend| {
            backend.sum_pool2x(x, factor)
        })
    }

    /// Divides each pixel by the root of (its mean square over channels + `epsilon`).
    pub fn pixel_norm(&self, x: &RawTensor, epsilon: f64) -> Result<RawTensor> {
        self.run(x.dims(), OpCost::Nothing, |backend| backend.pixel_norm(x, None, epsilon))
    }

    pub fn pixel_norm_gradient(
        &self,
        x: &RawTensor,
        upstream: &RawTensor,
        epsilon: f64,
    ) -> Result<RawTensor> {
        self.run(x.dims(), OpCost::Nothing, |backend| {
            backend.pixel_norm(x, Some(upstream), epsilon)
        })
    }

    /// Copies the given samples, or channels, of each part into one tensor.
    pub fn cat(&self, axis: Axis, parts: &[(&RawTensor, Range<usize>)]) -> Result<RawTensor> {
        let mut dims = parts[0].0.dims();
        dims[axis as usize] = parts.iter().map(|(_, range)| range.len()).sum();
        self.run(dims, OpCost::Nothing, |backend| backend.cat(axis, parts, dims))
    }

    /// The next weight and moments. The CPU overwrites those that nothing else holds.
    pub fn adam_step(
        &self,
        tensors: AdamTensors,
        gradient: &RawTensor,
        rule: AdamRule,
    ) -> Result<AdamTensors> {
        let (dims, has_first) = (tensors.weight.dims(), tensors.first.is_some());
        let mut copies = 0;
        let tensors = tensors.map(|mut tensor| {
            copies += u64::from(self.is_on_gpu() || !tensor.claim());
            tensor
        });
        self.reserve_on_device(copies * self.footprint(dims))?;
        let next = self.launch(|backend| backend.adam_step(tensors, gradient, rule))?;
        let meta = || RawTensor::meta(dims);
        let next = next.unwrap_or_else(|| AdamTensors {
            weight: meta(),
            first: has_first.then(meta),
            second: meta(),
        });
        Ok(next.map(|tensor| self.count(tensor)))
    }

    /// Adam's whole step, in place. That is safe only where it cannot fail half way: on the CPU,
    /// with tensors that nothing else holds. Elsewhere it gives `None` and changes nothing.
    pub fn adam_step_in_place(
        &self,
        (weight, first, second): (&mut SavedTensor, Option<&mut SavedTensor>, &mut SavedTensor),
        gradient: &RawTensor,
        rule: AdamRule,
    ) -> Option<()> {
        if self.is_on_gpu() || self.is_dry_run() {
            return None;
        }
        let first = match first {
            Some(first) => Some(first.claimed()?),
            None => None,
        };
        let weight = weight.claimed()?;
        let second = second.claimed()?;
        with_element!(self.precision, T => {
            let first = first.map(RawTensor::slice_mut);
            Cpu::<T>::adam_in_place(weight.slice_mut(), first, second.slice_mut(), gradient.slice(), rule)
        });
        Some(())
    }

    pub(super) fn run(
        &self,
        dims: Dims,
        cost: OpCost,
        compute: impl FnOnce(&dyn Kernels) -> RawTensor,
    ) -> Result<RawTensor> {
        self.produce(dims, self.backend.workspace(cost), compute)
    }

    /// An elementwise [`Self::overwrite`].
    pub(super) fn rewrite(
        &self,
        x: RawTensor,
        compute: impl FnOnce(&dyn Kernels, RawTensor) -> RawTensor,
    ) -> Result<RawTensor> {
        self.overwrite(x, OpCost::Nothing, compute)
    }

    /// Reuses the memory of a tensor that nothing else holds.
    fn overwrite(
        &self,
        mut x: RawTensor,
        cost: OpCost,
        compute: impl FnOnce(&dyn Kernels, RawTensor) -> RawTensor,
    ) -> Result<RawTensor> {
        if !x.claim() {
            return self.run(x.dims(), cost, |backend| compute(backend, x));
        }
        self.reserve_on_device(self.backend.workspace(cost))?;
        if self.is_dry_run() {
            return Ok(x);
        }
        let result = self.launch(|backend| compute(backend, x))?;
        Ok(self.count(result.expect("this is no dry run")))
    }

    /// Reserves the output and `workspace`, and then computes the output.
    pub(super) fn produce(
        &self,
        dims: Dims,
        workspace: u64,
        compute: impl FnOnce(&dyn Kernels) -> RawTensor,
    ) -> Result<RawTensor> {
        self.reserve_tensor(dims, workspace)?;
        let output = self.launch(compute)?.unwrap_or_else(|| RawTensor::meta(dims));
        assert_eq!(output.dims(), dims, "an operation must declare its output's dimensions");
        Ok(self.count(output))
    }

    /// Runs `compute` on the backend, or returns `None` on a dry run.
    pub(super) fn launch<T>(&self, compute: impl FnOnce(&dyn Kernels) -> T) -> Result<Option<T>> {
        let mut compute = Some(compute);
        let mut result = None;
        if !self.is_dry_run() {
            self.launches.set(self.launches.get() + 1);
            self.backend.guard(&mut || {
                result = compute.take().map(|compute| compute(self.backend.kernels()))
            })?;
        }
        Ok(result)
    }

    pub(super) fn count(&self, tensor: RawTensor) -> RawTensor {
        let bytes = self.footprint(tensor.dims());
        match self.meta.as_ref().or(self.backend.counter()) {
            Some(counter) => counter.charge(tensor, bytes),
            None => tensor,
        }
    }
}
