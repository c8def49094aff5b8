//! The GPU's [`Kernels`].

use std::ops::Range;

use burn::backend::Cube;
use burn::tensor::{Bytes, DType, Tensor};
use burn_cubecl::tensor::CubeTensor;
use gantrain_host::size::MIB;
use gantrain_kernels::{AdamRule, ConvShape, warp_output};

use super::buffers::Buffer;
use super::cube::copy::{self, Columns};
use super::cube::fused::{self, Reduction};
use super::cube::lines::Kind;
use super::cube::{filter, half, matmul, random, warp};
use super::expr::{Expr, Op, Window};
use super::memory::{Gpu, cube_device};
use super::operands::{ENOUGH_BLOCKS, value};
use crate::backend::{AdamTensors, Centered, ConvPass, Kernels};
use crate::gpu_memory::SMALL;
use crate::{
    Activation, Affine, Axis, BiasAct, BiasActGradient, Dims, Draw, Fir, Half, MatmulArg,
    RawTensor, Resampling, UnaryOp,
};

/// cubecl waits for the GPU after an upload of over 10 MiB.
const LARGEST_UPLOAD: usize = 8 * MIB as usize;

fn dense_strides([_, channels, height, width]: Dims) -> Dims {
    [channels * height * width, height * width, width, 1]
}

fn pool2x([.., height, width]: Dims) -> Resampling {
    Resampling { size: [height / 2, width / 2], stride: 2, taps: 2, margin: 0 }
}

impl Kernels for Gpu {
    fn upload(&self, host: RawTensor) -> RawTensor {
        self.queue.settle();
        let handle = self.queue.client.create(host.host_to_burn().into_data().into_bytes());
        RawTensor::on_gpu(Buffer::adopt(handle, host.elements()).into(), host.dims())
    }

    fn to_burn(&self, x: &RawTensor) -> Tensor<4> {
        let handle = self.queue.buffer(x).handle.clone();
        self.queue.settle();
        let (client, device) = (self.queue.client.clone(), cube_device(&self.device));
        let tensor =
            CubeTensor::new_contiguous(client, device, x.dims().into(), handle, DType::F32);
        Tensor::from_primitive::<Cube>(tensor)
    }

    /// burn's result may be strided, a view of something larger, or one of our own buffers.
    fn wrap(&self, tensor: Tensor<4>) -> RawTensor {
        let dims = tensor.dims();
        let tensor = tensor.try_into_primitive::<Cube>().expect("a custom op stays on its device");
        let strides: Dims = std::array::from_fn(|axis| tensor.meta.strides()[axis]);
        let is_dense =
            (0..4).all(|axis| dims[axis] == 1 || strides[axis] == dense_strides(dims)[axis]);
        let is_own = tensor.can_mut() && tensor.handle.size() <= crate::gpu_memory::footprint(dims);
        let len = dims.iter().product();
        let held = tensor.handle.size_in_used() as usize / 4;
        if is_dense && is_own {
            let handle = tensor.handle.offset_end(4 * (held - len) as u64);
            return RawTensor::on_gpu(Buffer::adopt(handle, len).into(), dims);
        }
        self.gathered(&Buffer::adopt(tensor.handle, held), dims, strides)
    }

    fn draw(&self, dims: Dims, first_sample: usize, draw: Draw) -> Option<RawTensor> {
        let launch =
            |client: &_, output: &_| random::draw(client, draw, first_sample, dims[0], output);
        self.abilities.draws.then(|| self.queue.produce(dims, launch))
    }

    fn upload_bytes(&self, dims: Dims, samples: &[&[u8]]) -> RawTensor {
        self.queue.settle();
        let len = dims.iter().product();
        let words = Buffer::adopt(self.queue.client.empty(4 * len), len);
        for start in (0..4 * len).step_by(LARGEST_UPLOAD) {
            let end = (4 * len).min(start + LARGEST_UPLOAD);
            let mut piece = Vec::with_capacity(end - start);
            for (number, sample) in samples.iter().enumerate() {
                let within =
                    |place: usize| place.saturating_sub(number * sample.len()).min(sample.len());
                piece.extend_from_slice(&sample[within(start)..within(end)]);
            }
            piece.resize(end - start, 0);
            let part =
                words.handle.clone().offset_start(start as u64).offset_end((4 * len - end) as u64);
            self.queue.client.write(&part, Bytes::from_bytes_vec(piece));
        }
        RawTensor::on_gpu(words.into(), dims)
    }

    fn pixels(&self, dims: Dims, _: &[&[u8]], uploaded: Option<&RawTensor>) -> RawTensor {
        let words = self.queue.buffer(uploaded.expect("a GPU is sent the bytes first"));
        self.queue.produce(dims, |client, output| copy::pixels(client, &words, output))
    }

    fn full(&self, dims: Dims, value: f64) -> RawTensor {
        self.queue.define(dims, value.into())
    }

    fn conv(
        &self,
        shape: ConvShape,
        x: &RawTensor,
        weight: &RawTensor,
        bias: Option<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        let y = self.scale(self.convolve(ConvPass::Forward, shape, [x, weight]), scale);
        match bias {
            Some(bias) => self.affine(y, Affine::shift(bias)),
            None => y,
        }
    }

    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        self.scale(self.convolve(ConvPass::InputGradient, shape, [weight, upstream]), scale)
    }

    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: RawTensor,
        x: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        let term = self.convolve(ConvPass::WeightGradient, shape, [x, upstream]);
        match value(&total).constant() {
            Some(0.0) => self.scale(term, scale),
            _ => self.add(total, &term, scale),
        }
    }

    fn channel_sums(&self, x: &RawTensor) -> RawTensor {
        let [samples, sums, height, width] = x.dims();
        if height * width == 1 && x.elements() <= SMALL && samples <= ENOUGH_BLOCKS {
            return self.sum_of_rows(x, [1, sums, 1, 1]);
        }
        let reduction = Reduction { sums, run: height * width, factor: 1.0 };
        self.reduce(&[(value(x), x.elements())], reduction, [1, sums, 1, 1])
    }

    fn sum(&self, x: &RawTensor) -> RawTensor {
        self.total(&[(value(x), x.elements())])
    }

    fn sum_of_squares(&self, parts: &[&RawTensor]) -> RawTensor {
        let squares = self.queue.buffers(parts).into_iter();
        let squares =
            Vec::from_iter(squares.map(|own| (Expr::from(own.clone()).square(), own.len)));
        let groups = squares.chunks(fused::MOST_JOBS.min(self.queue.bindings - 1));
        groups.fold(self.full([1; 4], 0.0), |sum, group| self.add(sum, &self.total(group), 1.0))
    }

    fn spatial_sums(&self, a: Centered, b: Option<Centered>, factor: f64) -> RawTensor {
        let terms = b.into_iter().fold(self.centered(a), |a, b| a * self.centered(b));
        self.plane_sums(terms, a.0.dims(), factor)
    }

    fn affine(&self, x: RawTensor, affine: Affine<&RawTensor>) -> RawTensor {
        let Affine { center, scale, shift } = affine.map(|part| self.per_plane(part, x.dims()));
        self.queue.rewrite(x, |x| {
            let x = center.into_iter().fold(x, |x, center| x - center);
            shift.into_iter().fold(scale.into_iter().fold(x, |x, scale| x * scale), Expr::plus)
        })
    }

    fn add_scaled_maps(&self, total: RawTensor, x: Centered, scale: &RawTensor) -> RawTensor {
        let scale = self.per_plane(scale, x.0.dims());
        let term = self.centered(x) * scale;
        self.queue.rewrite(total, |total| total.plus(term))
    }

    fn leaky_relu_backward(
        &self,
        x: RawTensor,
        signs: Option<&RawTensor>,
        slope: f64,
    ) -> RawTensor {
        self.queue.rewrite(x, |x| {
            signs.map_or_else(|| x.clone(), value).if_greater(0.0, x.clone(), x * slope)
        })
    }

    fn unary(&self, x: RawTensor, op: UnaryOp) -> RawTensor {
        self.queue.rewrite(x, |x| x.unary(op))
    }

    fn unary_backward(&self, upstream: RawTensor, x: &RawTensor, op: UnaryOp) -> RawTensor {
        self.queue.rewrite(upstream, |upstream| upstream * value(x).slope(op))
    }

    fn add(&self, total: RawTensor, x: &RawTensor, factor: f64) -> RawTensor {
        self.queue.rewrite(total, |total| total.plus(value(x).scaled(factor)))
    }

    fn mul(&self, x: RawTensor, other: &RawTensor) -> RawTensor {
        self.queue.rewrite(x, |x| x * value(other))
    }

    fn resample(&self, x: &RawTensor, resampling: Resampling) -> RawTensor {
        self.resampled(x, (x.dims(), resampling), (resampling.factor(), false))
    }

    fn resample_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        resampling: Resampling,
    ) -> RawTensor {
        self.resampled(upstream, (input, resampling), (resampling.factor(), true))
    }

    fn filter(&self, x: &RawTensor, fir: &Fir) -> RawTensor {
        let (input, x) = (x.dims(), self.queue.buffer(x));
        self.queue.produce(fir.output(input), |client, y| filter::filter(client, &x, input, fir, y))
    }

    fn warp(
        &self,
        x: &RawTensor,
        matrices: &RawTensor,
        input: Dims,
        is_adjoint: bool,
    ) -> RawTensor {
        let buffers = self.queue.buffers(&[x, matrices]);
        self.queue.produce(if is_adjoint { input } else { warp_output(input) }, |client, output| {
            warp::warp(client, [&buffers[0], &buffers[1]], input, is_adjoint, output)
        })
    }

    fn bias_act(
        &self,
        x: RawTensor,
        parts: BiasAct<&RawTensor>,
        activation: Activation,
    ) -> RawTensor {
        let dims = x.dims();
        // As buffers, these leave the kernel room for what made `x`.
        let waiting = [parts.noise, parts.scale].into_iter().flatten();
        let waiting = Vec::from_iter(waiting.filter(|part| value(part).buffer().is_none()));
        if !waiting.is_empty() {
            self.queue.buffers(&waiting);
        }
        let [scale, strength, bias] =
            [parts.scale, parts.strength, parts.bias].map(|part| Some(self.per_plane(part?, dims)));
        let noise = parts
            .noise
            .and_then(|noise| Some(Expr::maps(value(noise).buffer()?.clone(), dims) * strength?));
        self.queue.rewrite(x, |x| {
            let x = scale.into_iter().fold(x, |x, scale| x * scale);
            noise.into_iter().chain(bias).fold(x, Expr::plus).activate(activation)
        })
    }

    fn bias_act_gradient(
        &self,
        upstream: RawTensor,
        saved: BiasActGradient<&RawTensor>,
        activation: Activation,
    ) -> (RawTensor, [Option<RawTensor>; 3]) {
        let dims = upstream.dims();
        let noise = saved.noise.map(|noise| Expr::maps(self.queue.buffer(noise), dims));
        let scale = saved.scale.map(|scale| self.per_plane(scale, dims));
        let slope = value(saved.output).activation_slope(activation);
        let sum =
            |factor: Expr| self.plane_sums(value(&upstream) * slope.clone() * factor, dims, 1.0);
        let sums =
            [saved.has_bias.then(|| 1.0.into()), saved.x.map(value), noise].map(|own| own.map(sum));
        let slope = scale.into_iter().fold(slope, |slope, scale| slope * scale);
        (self.queue.rewrite(upstream, |upstream| upstream * slope), sums)
    }

    fn matmul(
        &self,
        left: MatmulArg<&RawTensor>,
        right: MatmulArg<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        let [samples, channels, rows, depth] = left.dims();
        let columns = right.dims()[3];
        let factors = self.queue.buffers(&[left.planes, right.planes]);
        let (factors, flips) = ([&*factors[0], &*factors[1]], [left.transposed, right.transposed]);
        self.queue.produce([samples, channels, rows, columns], |client, output| {
            matmul::multiply(client, factors, flips, [rows, depth, columns], scale, output)
        })
    }

    fn softmax(&self, x: RawTensor, axis: Axis) -> RawTensor {
        self.along_lines((Kind::Softmax, 0.0), &[&x], axis)
    }

    fn softmax_gradient(&self, upstream: RawTensor, y: &RawTensor, axis: Axis) -> RawTensor {
        self.along_lines((Kind::SoftmaxGradient, 0.0), &[y, &upstream], axis)
    }

    fn round(&self, x: RawTensor, format: Half) -> RawTensor {
        self.queue.rewrite(x, |x| x.map(Op::Round(format)))
    }

    fn pack(&self, x: &RawTensor, dims: Dims, format: Half) -> RawTensor {
        let x = self.queue.buffer(x);
        self.queue.produce(dims, |client, words| half::pack(client, &x, words, format))
    }

    fn unpack(&self, packed: &RawTensor, dims: Dims, format: Half) -> RawTensor {
        let words = self.queue.buffer(packed);
        self.queue.produce(dims, |client, values| half::unpack(client, &words, values, format))
    }

    fn weighted_sum(&self, a: (&RawTensor, f64), b: (&RawTensor, f64)) -> RawTensor {
        self.queue.define(a.0.dims(), value(a.0) * a.1 + value(b.0) * b.1)
    }

    fn scale(&self, x: RawTensor, factor: f64) -> RawTensor {
        if factor == 1.0 { x } else { self.queue.rewrite(x, |x| x * factor) }
    }

    fn upsample2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        let [samples, channels, height, width] = x.dims();
        let dims = [samples, channels, 2 * height, 2 * width];
        self.resampled(x, (dims, pool2x(dims)), (factor, true))
    }

    fn sum_pool2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        self.resampled(x, (x.dims(), pool2x(x.dims())), (factor, false))
    }

    fn pixel_norm(&self, x: &RawTensor, upstream: Option<&RawTensor>, epsilon: f64) -> RawTensor {
        let kind = if upstream.is_some() { Kind::PixelNormGradient } else { Kind::PixelNorm };
        let inputs = Vec::from_iter([x].into_iter().chain(upstream));
        self.along_lines((kind, epsilon), &inputs, Axis::Channels)
    }

    fn cat(&self, axis: Axis, parts: &[(&RawTensor, Range<usize>)], dims: Dims) -> RawTensor {
        let axis = axis as usize;
        let inner: usize = dims[axis + 1..].iter().product();
        let parts = Vec::from_iter(parts.iter().map(|(part, range)| Columns {
            matrix: (value(part).constant() != Some(0.0)).then(|| self.queue.buffer(part)),
            row: part.dims()[axis] * inner,
            first: range.start * inner,
            count: range.len() * inner,
        }));
        if let [Columns { matrix: Some(matrix), row, first, count }] = &parts[..]
            && !matrix.is_large()
        {
            let window = Window { row: *row, first: *first, columns: *count, terms: 1 };
            return self.queue.define(dims, Expr::window(window, matrix.clone()));
        }
        let at_once = fused::MOST_JOBS.min(self.queue.bindings - 1);
        self.queue.produce(dims, |client, output| copy::join(client, &parts, at_once, output))
    }

    fn adam_step(&self, tensors: AdamTensors, gradient: &RawTensor, rule: AdamRule) -> AdamTensors {
        let AdamRule { gradient_scale, weight_decay, beta1, beta2, step } = rule;
        let weight = value(&tensors.weight);
        let mut gradient = value(gradient) * gradient_scale;
        if weight_decay > 0.0 {
            gradient = gradient + weight.clone() * weight_decay;
        }
        let second =
            value(&tensors.second) * beta2 + gradient.clone() * (1.0 - beta2) * gradient.clone();
        let first = tensors.first.as_ref();
        let first = first.map(|first| value(first) * beta1 + gradient.clone() * (1.0 - beta1));
        let direction = first.clone().unwrap_or(gradient);
        let weight = weight - direction * step.rate / (second.clone().map(Op::Sqrt) + step.epsilon);
        let values = Vec::from_iter([weight, second].into_iter().chain(first));
        let mut next = self.queue.define_together(tensors.weight.dims(), &values).into_iter();
        let [weight, second] = [(); 2].map(|()| next.next().expect("there is one for each value"));
        AdamTensors { weight, first: next.next(), second }
    }

    fn expand(&self, x: &RawTensor, dims: Dims) -> RawTensor {
        let own = x.dims();
        let kept = Vec::from_iter((0..4).filter(|&axis| own[axis] > 1));
        let axes = kept.first().zip(kept.last()).map_or(0..0, |(&first, &last)| first..last + 1);
        if own[axes.clone()] == dims[axes.clone()] {
            return self.queue.define(dims, self.repeated(x, dims[axes.end..].iter().product()));
        }
        let strides =
            std::array::from_fn(|axis| dense_strides(own)[axis] * usize::from(own[axis] > 1));
        self.gathered(&self.queue.buffer(x), dims, strides)
    }

    fn transpose(&self, x: &RawTensor) -> RawTensor {
        let [mut dims, mut strides] = [x.dims(), dense_strides(x.dims())];
        dims.swap(2, 3);
        strides.swap(2, 3);
        self.gathered(&self.queue.buffer(x), dims, strides)
    }
}
