//! The GPU's [`Kernels`], written in burn's operations. burn fuses chains of elementwise ones.

use std::ops::Range;

use burn::tensor::module::{avg_pool2d, interpolate};
use burn::tensor::ops::{AvgPoolOptions, InterpolateMode, InterpolateOptions};
use burn::tensor::{DType, Tensor, activation};
use gantrain_kernels::{AdamStep, ConvShape};

use super::memory::{Gpu, inspect};
use super::{conv, resample};
use crate::backend::{Backend, Centered, Kernels, OpCost};
use crate::{Affine, Axis, Dims, MatmulArg, RawTensor, Resampling, UnaryOp};

fn centered((x, center): Centered) -> Tensor<4> {
    center.map_or_else(|| x.to_burn(), |center| x.to_burn() - center.to_burn())
}

impl Kernels for Gpu {
    fn workspace(&self, cost: OpCost) -> u64 {
        match cost {
            OpCost::Conv(shape) => self.with_padding(shape, Self::forward_workspace),
            OpCost::ConvInputGradient(shape) => {
                self.with_padding(shape, Self::input_gradient_workspace)
            }
            OpCost::ConvWeightGradient(shape) => {
                self.with_padding(shape, Self::weight_gradient_workspace)
            }
            OpCost::Matmul(left, right) => {
                self.footprint(left)
                    + self.footprint(right)
                    + self.footprint([left[0], left[1], left[2], right[3]])
            }
            OpCost::Resample(resampling, input) => {
                2 * (self.footprint(input) + self.footprint(resampling.output(input)))
            }
            OpCost::Passes(copies, dims) => copies * self.footprint(dims),
        }
    }

    /// A failed upload makes the kernels that read it skip, which cubecl does not log.
    fn upload(&self, host: RawTensor) -> RawTensor {
        let tensor = Tensor::from_data(host.to_burn().into_data(), &self.device);
        inspect(&tensor);
        RawTensor::on_gpu(tensor)
    }

    fn wrap(&self, tensor: Tensor<4>) -> RawTensor {
        RawTensor::on_gpu(tensor)
    }

    fn full(&self, dims: Dims, value: f64) -> RawTensor {
        RawTensor::on_gpu(Tensor::full(dims, value, &self.device))
    }

    fn conv(
        &self,
        shape: ConvShape,
        x: &RawTensor,
        weight: &RawTensor,
        bias: Option<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        RawTensor::on_gpu(conv::forward(
            shape,
            x.to_burn(),
            weight.to_burn(),
            bias.map(RawTensor::to_burn),
            scale,
        ))
    }

    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        RawTensor::on_gpu(conv::input_gradient(shape, weight.to_burn(), upstream.to_burn(), scale))
    }

    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: RawTensor,
        x: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        RawTensor::on_gpu(self.weight_gradient(
            shape,
            total.to_burn(),
            x.to_burn(),
            upstream.to_burn(),
            scale,
        ))
    }

    fn channel_sums(&self, x: &RawTensor) -> RawTensor {
        RawTensor::on_gpu(x.to_burn().sum_dim(2).sum_dim(3).sum_dim(0))
    }

    fn sum(&self, x: &RawTensor) -> RawTensor {
        RawTensor::on_gpu(x.to_burn().sum().reshape([1; 4]))
    }

    fn sum_of_squares(&self, x: &RawTensor) -> RawTensor {
        RawTensor::on_gpu(x.to_burn().square().sum().reshape([1; 4]))
    }

    fn spatial_sums(&self, a: Centered, b: Option<Centered>, factor: f64) -> RawTensor {
        let terms = b.map_or_else(|| centered(a), |b| centered(a) * centered(b));
        RawTensor::on_gpu(terms.sum_dim(2).sum_dim(3) * factor)
    }

    fn affine(
        &self,
        x: RawTensor,
        Affine { center, scale, shift }: Affine<&RawTensor>,
    ) -> RawTensor {
        let x = scale.into_iter().fold(centered((&x, center)), |x, scale| x * scale.to_burn());
        RawTensor::on_gpu(shift.into_iter().fold(x, |x, shift| x + shift.to_burn()))
    }

    fn add_scaled_maps(&self, total: RawTensor, x: Centered, scale: &RawTensor) -> RawTensor {
        RawTensor::on_gpu(total.to_burn() + centered(x) * scale.to_burn())
    }

    fn leaky_relu_backward(
        &self,
        x: RawTensor,
        signs: Option<&RawTensor>,
        slope: f64,
    ) -> RawTensor {
        let is_positive = signs.unwrap_or(&x).to_burn().greater_elem(0.0);
        RawTensor::on_gpu((x.to_burn() * slope).mask_where(is_positive, x.to_burn()))
    }

    fn unary(&self, x: RawTensor, unary: UnaryOp) -> RawTensor {
        RawTensor::on_gpu(match unary {
            UnaryOp::Abs => x.to_burn().abs(),
            UnaryOp::Silu => x.to_burn() * activation::sigmoid(x.to_burn()),
            UnaryOp::Sigmoid => activation::sigmoid(x.to_burn()),
            UnaryOp::Square => x.to_burn().square(),
            UnaryOp::Tanh => x.to_burn().tanh(),
        })
    }

    fn unary_backward(&self, upstream: RawTensor, x: &RawTensor, unary: UnaryOp) -> RawTensor {
        let slope = match unary {
            UnaryOp::Abs => x.to_burn().sign(),
            UnaryOp::Silu => {
                let share = activation::sigmoid(x.to_burn());
                share.clone() * (x.to_burn() * (-share + 1.0) + 1.0)
            }
            UnaryOp::Sigmoid => x.to_burn() * (1.0 - x.to_burn()),
            UnaryOp::Square => x.to_burn() * 2.0,
            UnaryOp::Tanh => 1.0 - x.to_burn().tanh().square(),
        };
        RawTensor::on_gpu(upstream.to_burn() * slope)
    }

    fn add(&self, total: RawTensor, x: &RawTensor, factor: f64) -> RawTensor {
        RawTensor::on_gpu(total.to_burn() + x.to_burn() * factor)
    }

    fn mul(&self, x: RawTensor, other: &RawTensor) -> RawTensor {
        RawTensor::on_gpu(x.to_burn() * other.to_burn())
    }

    fn resample(&self, x: &RawTensor, resampling: Resampling) -> RawTensor {
        RawTensor::on_gpu(resample::forward(x.to_burn(), resampling))
    }

    fn resample_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        resampling: Resampling,
    ) -> RawTensor {
        RawTensor::on_gpu(resample::gradient(input, upstream.to_burn(), resampling))
    }

    fn matmul(
        &self,
        left: MatmulArg<&RawTensor>,
        right: MatmulArg<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        let [left, right] = [left, right].map(|MatmulArg { planes, transposed }| {
            if transposed { planes.to_burn().swap_dims(2, 3) } else { planes.to_burn() }
        });
        RawTensor::on_gpu(left.matmul(right) * scale)
    }

    fn softmax(&self, x: RawTensor, axis: Axis) -> RawTensor {
        let powers = (x.to_burn() - x.to_burn().max_dim(axis as usize)).exp();
        RawTensor::on_gpu(powers.clone() / powers.sum_dim(axis as usize))
    }

    fn softmax_gradient(&self, upstream: RawTensor, y: &RawTensor, axis: Axis) -> RawTensor {
        let mean = (upstream.to_burn() * y.to_burn()).sum_dim(axis as usize);
        RawTensor::on_gpu((upstream.to_burn() - mean) * y.to_burn())
    }

    fn round(&self, x: RawTensor) -> RawTensor {
        RawTensor::on_gpu(x.to_burn().cast(DType::BF16).cast(DType::F32))
    }

    fn pack(&self, x: &RawTensor, dims: Dims) -> RawTensor {
        RawTensor::packed_on_gpu(x.to_burn().cast(DType::BF16), dims)
    }

    fn unpack(&self, packed: &RawTensor, dims: Dims) -> RawTensor {
        RawTensor::on_gpu(packed.as_stored_on_gpu().cast(DType::F32).reshape(dims))
    }

    fn weighted_sum(
        &self,
        (a, a_weight): (&RawTensor, f64),
        (b, b_weight): (&RawTensor, f64),
    ) -> RawTensor {
        RawTensor::on_gpu(a.to_burn() * a_weight + b.to_burn() * b_weight)
    }

    fn scale(&self, x: RawTensor, factor: f64) -> RawTensor {
        RawTensor::on_gpu(x.to_burn() * factor)
    }

    fn upsample2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        let [.., height, width] = x.dims();
        let nearest = InterpolateOptions::new(InterpolateMode::Nearest)
            .with_output_size([2 * height, 2 * width]);
        RawTensor::on_gpu(interpolate(x.to_burn() * factor, nearest))
    }

    fn sum_pool2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        RawTensor::on_gpu(avg_pool2d(x.to_burn(), AvgPoolOptions::new([2; 2])) * (4.0 * factor))
    }

    fn pixel_norm(&self, x: &RawTensor, upstream: Option<&RawTensor>, epsilon: f64) -> RawTensor {
        let scale = (x.to_burn().square().mean_dim(1) + epsilon).sqrt().recip();
        let Some(upstream) = upstream else { return RawTensor::on_gpu(x.to_burn() * scale) };
        let alignment = (x.to_burn() * upstream.to_burn()).mean_dim(1) * scale.clone();
        RawTensor::on_gpu((upstream.to_burn() - x.to_burn() * scale.clone() * alignment) * scale)
    }

    fn cat(&self, axis: Axis, parts: &[(&RawTensor, Range<usize>)], _: Dims) -> RawTensor {
        let pieces: Vec<_> = parts
            .iter()
            .map(|(part, range)| part.to_burn().narrow(axis as usize, range.start, range.len()))
            .collect();
        if pieces.len() > 1 {
            pieces.iter().for_each(inspect);
        }
        // The product makes a copy: a slice of one part could pin all of it.
        RawTensor::on_gpu(Tensor::cat(pieces, axis as usize) * 1.0)
    }

    fn second_moment(&self, moment: &RawTensor, gradient: &RawTensor, decay: f64) -> RawTensor {
        RawTensor::on_gpu(moment.to_burn() * decay + gradient.to_burn().square() * (1.0 - decay))
    }

    fn adam_step(
        &self,
        weight: &RawTensor,
        first: &RawTensor,
        second: &RawTensor,
        step: AdamStep,
    ) -> RawTensor {
        RawTensor::on_gpu(
            weight.to_burn()
                - first.to_burn() * step.rate / (second.to_burn().sqrt() + step.epsilon),
        )
    }
}
