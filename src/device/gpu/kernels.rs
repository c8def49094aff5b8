//! The engine's operations in burn's, which fuses the chains of elementwise ones.

use std::ops::Range;

use burn::tensor::module::{avg_pool2d, interpolate};
use burn::tensor::ops::{AvgPoolOptions, InterpolateMode, InterpolateOptions};
use burn::tensor::{DType, Tensor, activation};

use super::card::{Card, inspect};
use super::{conv, resample};
use crate::device::backend::{AdamStep, Backend, Centred, ConvShape, Kernels, Work};
use crate::device::{Affine, Array, Axis, Curve, Dims, Factor, Resampling};

fn centred((x, centre): Centred) -> Tensor<4> {
    centre.map_or_else(|| x.to_burn(), |centre| x.to_burn() - centre.to_burn())
}

impl Kernels for Card {
    fn workspace(&self, work: Work) -> u64 {
        match work {
            Work::Conv(shape) => self.with_padding(shape, Self::forward_workspace),
            Work::ConvInputGradient(shape) => {
                self.with_padding(shape, Self::input_gradient_workspace)
            }
            Work::ConvWeightGradient(shape) => {
                self.with_padding(shape, Self::weight_gradient_workspace)
            }
            Work::Matmul(left, right) => {
                self.footprint(left)
                    + self.footprint(right)
                    + self.footprint([left[0], left[1], left[2], right[3]])
            }
            Work::Resample(resampling, input) => {
                2 * (self.footprint(input) + self.footprint(resampling.output(input)))
            }
            Work::Passes(copies, dims) => copies * self.footprint(dims),
        }
    }

    /// A failed upload makes the kernels that read it skip, which cubecl does not log.
    fn upload(&self, host: Array) -> Array {
        let tensor = Tensor::from_data(host.to_burn().into_data(), &self.device);
        inspect(&tensor);
        Array::on_card(tensor)
    }

    fn wrap(&self, tensor: Tensor<4>) -> Array {
        Array::on_card(tensor)
    }

    fn full(&self, dims: Dims, value: f64) -> Array {
        Array::on_card(Tensor::full(dims, value, &self.device))
    }

    fn conv(
        &self,
        shape: ConvShape,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        scale: f64,
    ) -> Array {
        Array::on_card(conv::forward(
            shape,
            x.to_burn(),
            weight.to_burn(),
            bias.map(Array::to_burn),
            scale,
        ))
    }

    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array {
        Array::on_card(conv::input_gradient(shape, weight.to_burn(), upstream.to_burn(), scale))
    }

    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: Array,
        x: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array {
        Array::on_card(self.weight_gradient(
            shape,
            total.to_burn(),
            x.to_burn(),
            upstream.to_burn(),
            scale,
        ))
    }

    fn channel_sums(&self, x: &Array) -> Array {
        Array::on_card(x.to_burn().sum_dim(2).sum_dim(3).sum_dim(0))
    }

    fn sum(&self, x: &Array) -> Array {
        Array::on_card(x.to_burn().sum().reshape([1; 4]))
    }

    fn sum_of_squares(&self, x: &Array) -> Array {
        Array::on_card(x.to_burn().square().sum().reshape([1; 4]))
    }

    fn plane_sums(&self, a: Centred, b: Option<Centred>, factor: f64) -> Array {
        let terms = b.map_or_else(|| centred(a), |b| centred(a) * centred(b));
        Array::on_card(terms.sum_dim(2).sum_dim(3) * factor)
    }

    fn affine(&self, x: Array, Affine { centre, scale, shift }: Affine<&Array>) -> Array {
        let x = scale.into_iter().fold(centred((&x, centre)), |x, scale| x * scale.to_burn());
        Array::on_card(shift.into_iter().fold(x, |x, shift| x + shift.to_burn()))
    }

    fn add_scaled_planes(&self, total: Array, x: Centred, scale: &Array) -> Array {
        Array::on_card(total.to_burn() + centred(x) * scale.to_burn())
    }

    fn gate(&self, x: Array, gate: Option<&Array>, slope: f64) -> Array {
        let is_open = gate.unwrap_or(&x).to_burn().greater_elem(0.0);
        Array::on_card((x.to_burn() * slope).mask_where(is_open, x.to_burn()))
    }

    fn curve(&self, x: Array, curve: Curve) -> Array {
        Array::on_card(match curve {
            Curve::Abs => x.to_burn().abs(),
            Curve::Silu => x.to_burn() * activation::sigmoid(x.to_burn()),
            Curve::Square => x.to_burn().square(),
            Curve::Tanh => x.to_burn().tanh(),
        })
    }

    fn curve_gradient(&self, upstream: Array, x: &Array, curve: Curve) -> Array {
        let slope = match curve {
            Curve::Abs => x.to_burn().sign(),
            Curve::Silu => {
                let share = activation::sigmoid(x.to_burn());
                share.clone() * (x.to_burn() * (-share + 1.0) + 1.0)
            }
            Curve::Square => x.to_burn() * 2.0,
            Curve::Tanh => 1.0 - x.to_burn().tanh().square(),
        };
        Array::on_card(upstream.to_burn() * slope)
    }

    fn add(&self, total: Array, x: &Array, factor: f64) -> Array {
        Array::on_card(total.to_burn() + x.to_burn() * factor)
    }

    fn resample(&self, x: &Array, resampling: Resampling) -> Array {
        Array::on_card(resample::forward(x.to_burn(), resampling))
    }

    fn resample_gradient(&self, input: Dims, upstream: &Array, resampling: Resampling) -> Array {
        Array::on_card(resample::gradient(input, upstream.to_burn(), resampling))
    }

    fn matmul(&self, left: Factor<&Array>, right: Factor<&Array>, scale: f64) -> Array {
        let [left, right] = [left, right].map(|Factor { planes, transposed }| {
            if transposed { planes.to_burn().swap_dims(2, 3) } else { planes.to_burn() }
        });
        Array::on_card(left.matmul(right) * scale)
    }

    fn softmax(&self, x: Array, axis: Axis) -> Array {
        let powers = (x.to_burn() - x.to_burn().max_dim(axis as usize)).exp();
        Array::on_card(powers.clone() / powers.sum_dim(axis as usize))
    }

    fn softmax_gradient(&self, upstream: Array, y: &Array, axis: Axis) -> Array {
        let mean = (upstream.to_burn() * y.to_burn()).sum_dim(axis as usize);
        Array::on_card((upstream.to_burn() - mean) * y.to_burn())
    }

    fn round(&self, x: Array) -> Array {
        Array::on_card(x.to_burn().cast(DType::BF16).cast(DType::F32))
    }

    fn pack(&self, x: &Array, dims: Dims) -> Array {
        Array::packed_on_card(x.to_burn().cast(DType::BF16), dims)
    }

    fn unpack(&self, packed: &Array, dims: Dims) -> Array {
        Array::on_card(packed.as_stored_on_card().cast(DType::F32).reshape(dims))
    }

    fn blend(&self, (a, a_weight): (&Array, f64), (b, b_weight): (&Array, f64)) -> Array {
        Array::on_card(a.to_burn() * a_weight + b.to_burn() * b_weight)
    }

    fn scale(&self, x: Array, factor: f64) -> Array {
        Array::on_card(x.to_burn() * factor)
    }

    fn spread(&self, x: &Array, factor: f64) -> Array {
        let [.., height, width] = x.dims();
        let nearest = InterpolateOptions::new(InterpolateMode::Nearest)
            .with_output_size([2 * height, 2 * width]);
        Array::on_card(interpolate(x.to_burn() * factor, nearest))
    }

    fn pool(&self, x: &Array, factor: f64) -> Array {
        Array::on_card(avg_pool2d(x.to_burn(), AvgPoolOptions::new([2; 2])) * (4.0 * factor))
    }

    fn pixel_norm(&self, x: &Array, upstream: Option<&Array>, epsilon: f64) -> Array {
        let scale = (x.to_burn().square().mean_dim(1) + epsilon).sqrt().recip();
        let Some(upstream) = upstream else { return Array::on_card(x.to_burn() * scale) };
        let alignment = (x.to_burn() * upstream.to_burn()).mean_dim(1) * scale.clone();
        Array::on_card((upstream.to_burn() - x.to_burn() * scale.clone() * alignment) * scale)
    }

    fn join(&self, axis: Axis, parts: &[(&Array, Range<usize>)], _: Dims) -> Array {
        let pieces: Vec<_> = parts
            .iter()
            .map(|(part, range)| part.to_burn().narrow(axis as usize, range.start, range.len()))
            .collect();
        if pieces.len() > 1 {
            pieces.iter().for_each(inspect);
        }
        // The product makes a copy: a slice of one part could pin all of it.
        Array::on_card(Tensor::cat(pieces, axis as usize) * 1.0)
    }

    fn second_moment(&self, moment: &Array, gradient: &Array, decay: f64) -> Array {
        Array::on_card(moment.to_burn() * decay + gradient.to_burn().square() * (1.0 - decay))
    }

    fn descend(&self, weight: &Array, first: &Array, second: &Array, step: AdamStep) -> Array {
        Array::on_card(
            weight.to_burn()
                - first.to_burn() * step.rate / (second.to_burn().sqrt() + step.epsilon),
        )
    }
}
