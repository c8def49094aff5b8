//! The CPU as a device: its tensors are the host's, and the allocator counts them.

use std::ops::Range;
use std::rc::Rc;

use burn::backend::Flex;
use burn::tensor::Tensor;
use gantrain_host::{HostBudget, meter, pixel_value};
use gantrain_kernels::{AdamRule, Buffer, ConvShape, Cpu as Slices, half, warp_output};

use crate::backend::{AdamTensors, Backend, Centered, ConvPass, Draw, Kernels, OpCost};
use crate::tensor::{Element, with_element};
use crate::{
    Activation, Affine, Axis, BiasAct, BiasActGradient, Dims, Fir, Half, Limit, MatmulArg,
    Precision, RawTensor, Resampling, UnaryOp,
};

pub struct Cpu {
    precision: Precision,
    budget: Rc<HostBudget>,
}

/// A tensor of `$dims`, from the vector that `$values` gives for the element type `$T`.
macro_rules! tensor {
    ($cpu:expr, $dims:expr, $T:ident => $values:expr) => {
        with_element!($cpu.precision, $T => RawTensor::from_vec::<$T>($values, $dims))
    };
}

impl Cpu {
    pub fn new(precision: Precision, budget: Rc<HostBudget>) -> Self {
        Self { precision, budget }
    }

    /// `x`, or a copy if something else holds it.
    fn unique(&self, mut x: RawTensor) -> RawTensor {
        if x.claim() {
            x
        } else {
            with_element!(self.precision, T => rewritten(x, Slices::<T>::copy))
        }
    }
}

impl Backend for Cpu {
    fn kernels(&self) -> &dyn Kernels {
        self
    }

    fn workspace(&self, cost: OpCost) -> u64 {
        let elements = match cost {
            OpCost::Conv(pass, shape) => match pass {
                ConvPass::Forward => Slices::conv_workspace(shape),
                ConvPass::InputGradient => Slices::conv_input_gradient_workspace(shape),
                ConvPass::WeightGradient => Slices::conv_weight_gradient_workspace(shape),
            },
            OpCost::Resample(resampling, input) => Slices::resample_workspace(resampling, input),
            OpCost::Filter(fir, input) => Slices::filter_workspace(fir, input),
            OpCost::Warp { input, is_adjoint } => Slices::warp_workspace(input, is_adjoint),
            OpCost::Nothing | OpCost::Copy(_) => 0,
        };
        self.precision.bytes([elements, 1, 1, 1]) as u64
    }

    fn name(&self) -> String {
        "cpu".to_owned()
    }

    fn describe(&self) -> String {
        format!("cpu with {} threads", rayon::current_num_threads())
    }

    fn limit(&self) -> Limit {
        self.budget.limit()
    }

    fn footprint(&self, dims: Dims) -> u64 {
        meter::footprint(self.precision.bytes(dims))
    }

    fn occupied_with(&self, more: u64) -> u64 {
        self.budget.occupied_with(more)
    }

    fn admits(&self, occupied: u64) -> bool {
        self.budget.admits(occupied)
    }
}

/// Runs a kernel that overwrites `x` if nothing else holds it.
fn rewritten<T: Element>(
    mut x: RawTensor,
    kernel: impl FnOnce(Buffer<T>) -> Option<Vec<T>>,
) -> RawTensor {
    let dims = x.dims();
    let buffer = if x.claim() { Buffer::Unique(x.slice_mut()) } else { Buffer::Shared(x.slice()) };
    kernel(buffer).map_or(x, |values| RawTensor::from_vec(values, dims))
}

fn pixels(x: &RawTensor) -> usize {
    x.dims()[2] * x.dims()[3]
}

fn slices<'a, T: Element>((x, center): Centered<'a>) -> (&'a [T], Option<&'a [T]>) {
    (x.slice(), center.map(RawTensor::slice))
}

impl Kernels for Cpu {
    fn upload(&self, host: RawTensor) -> RawTensor {
        host
    }

    fn to_burn(&self, x: &RawTensor) -> Tensor<4> {
        x.host_to_burn()
    }

    fn draw(&self, dims: Dims, first_sample: usize, draw: Draw) -> Option<RawTensor> {
        let element = |sample, index| draw.element(first_sample + sample, index);
        let sizes = [dims[0], dims[1..].iter().product()];
        Some(tensor!(self, dims, T => Slices::<T>::from_fn(sizes, &element)))
    }

    fn pixels(&self, dims: Dims, samples: &[&[u8]], _: Option<&RawTensor>) -> RawTensor {
        tensor!(self, dims, T => {
            let shades: [T; 256] = std::array::from_fn(|shade| pixel_value(shade as u8) as T);
            let mut values = Vec::with_capacity(dims.iter().product());
            for sample in samples {
                values.extend(sample.iter().map(|&shade| shades[usize::from(shade)]));
            }
            values
        })
    }

    fn wrap(&self, tensor: Tensor<4>) -> RawTensor {
        let dims = tensor.dims();
        let primitive = tensor.try_into_primitive::<Flex>();
        RawTensor::on_host(primitive.expect("a custom op stays on its device"), dims)
    }

    fn full(&self, dims: Dims, value: f64) -> RawTensor {
        tensor!(self, dims, T => Slices::<T>::full(dims.iter().product(), value))
    }

    fn conv(
        &self,
        shape: ConvShape,
        x: &RawTensor,
        weight: &RawTensor,
        bias: Option<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        tensor!(self, shape.output(), T => {
            Slices::<T>::conv(shape, x.slice(), weight.slice(), bias.map(RawTensor::slice), scale)
        })
    }

    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        tensor!(self, shape.input, T => {
            Slices::<T>::conv_input_gradient(shape, weight.slice(), upstream.slice(), scale)
        })
    }

    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: RawTensor,
        x: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor {
        with_element!(self.precision, T => {
            let mut total = self.unique(total);
            let sums = total.slice_mut();
            Slices::<T>::add_conv_weight_gradient(shape, sums, x.slice(), upstream.slice(), scale);
            total
        })
    }

    fn channel_sums(&self, x: &RawTensor) -> RawTensor {
        tensor!(self, [1, x.dims()[1], 1, 1], T => Slices::<T>::channel_sums(x.slice(), x.dims()))
    }

    fn sum(&self, x: &RawTensor) -> RawTensor {
        tensor!(self, [1; 4], T => Slices::<T>::sum(x.slice()))
    }

    fn sum_of_squares(&self, parts: &[&RawTensor]) -> RawTensor {
        tensor!(self, [1; 4], T => {
            vec![parts.iter().fold(0.0, |sum, x| sum + Slices::<T>::sum_of_squares(x.slice())[0])]
        })
    }

    fn spatial_sums(&self, a: Centered, b: Option<Centered>, factor: f64) -> RawTensor {
        let [samples, channels, ..] = a.0.dims();
        tensor!(self, [samples, channels, 1, 1], T => {
            Slices::<T>::spatial_sums(slices(a), b.map(slices), pixels(a.0), factor)
        })
    }

    fn affine(&self, x: RawTensor, affine: Affine<&RawTensor>) -> RawTensor {
        let pixels = pixels(&x);
        with_element!(self.precision, T => {
            rewritten(x, |x| Slices::<T>::affine(x, pixels, affine.map(|part| part.slice())))
        })
    }

    fn add_scaled_maps(&self, total: RawTensor, x: Centered, scale: &RawTensor) -> RawTensor {
        with_element!(self.precision, T => rewritten(total, |total| {
            Slices::<T>::add_scaled_maps(total, pixels(x.0), slices(x), scale.slice())
        }))
    }

    fn leaky_relu_backward(
        &self,
        x: RawTensor,
        output: Option<&RawTensor>,
        slope: f64,
    ) -> RawTensor {
        assert!(output.is_none_or(|output| output.elements() == x.elements()));
        with_element!(self.precision, T => {
            rewritten(x, |x| Slices::<T>::leaky_relu(x, output.map(RawTensor::slice), slope))
        })
    }

    fn unary(&self, x: RawTensor, op: UnaryOp) -> RawTensor {
        with_element!(self.precision, T => rewritten(x, |x| Slices::<T>::unary(x, op)))
    }

    fn unary_backward(&self, upstream: RawTensor, x: &RawTensor, op: UnaryOp) -> RawTensor {
        assert_eq!(upstream.elements(), x.elements());
        with_element!(self.precision, T => {
            rewritten(upstream, |upstream| Slices::<T>::unary_backward(upstream, x.slice(), op))
        })
    }

    fn add(&self, total: RawTensor, x: &RawTensor, factor: f64) -> RawTensor {
        with_element!(self.precision, T => {
            rewritten(total, |total| Slices::<T>::add(total, x.slice(), factor))
        })
    }

    fn mul(&self, x: RawTensor, other: &RawTensor) -> RawTensor {
        with_element!(self.precision, T => rewritten(x, |x| Slices::<T>::mul(x, other.slice())))
    }

    fn resample(&self, x: &RawTensor, resampling: Resampling) -> RawTensor {
        tensor!(self, resampling.output(x.dims()), T => {
            Slices::<T>::resample(x.slice(), x.dims(), resampling)
        })
    }

    fn resample_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        resampling: Resampling,
    ) -> RawTensor {
        tensor!(self, input, T => Slices::<T>::resample_gradient(upstream.slice(), input, resampling))
    }

    fn filter(&self, x: &RawTensor, fir: &Fir) -> RawTensor {
        tensor!(self, fir.output(x.dims()), T => Slices::<T>::filter(x.slice(), x.dims(), fir))
    }

    fn warp(
        &self,
        x: &RawTensor,
        matrices: &RawTensor,
        input: Dims,
        is_adjoint: bool,
    ) -> RawTensor {
        let dims = if is_adjoint { input } else { warp_output(input) };
        tensor!(self, dims, T => Slices::<T>::warp(x.slice(), matrices.slice(), input, is_adjoint))
    }

    fn bias_act(
        &self,
        x: RawTensor,
        parts: BiasAct<&RawTensor>,
        activation: Activation,
    ) -> RawTensor {
        let sizes = [x.dims()[1], pixels(&x)];
        with_element!(self.precision, T => rewritten(x, |x| {
            Slices::<T>::bias_act(x, sizes, parts.map(|part| part.slice()), activation)
        }))
    }

    fn bias_act_gradient(
        &self,
        upstream: RawTensor,
        saved: BiasActGradient<&RawTensor>,
        activation: Activation,
    ) -> (RawTensor, [Option<RawTensor>; 3]) {
        let [samples, channels, ..] = upstream.dims();
        let (sizes, planes) = ([channels, pixels(&upstream)], [samples, channels, 1, 1]);
        let mut sums = Default::default();
        with_element!(self.precision, T => {
            let saved = saved.map(|part| part.slice());
            let gradient = rewritten(upstream, |upstream| {
                let (copy, found) = Slices::<T>::bias_act_gradient(upstream, sizes, saved, activation);
                sums = found.map(|own| (!own.is_empty()).then(|| RawTensor::from_vec(own, planes)));
                copy
            });
            (gradient, sums)
        })
    }

    fn transpose(&self, x: &RawTensor) -> RawTensor {
        let dims @ [samples, channels, height, width] = x.dims();
        tensor!(self, [samples, channels, width, height], T => Slices::<T>::transpose(x.slice(), dims))
    }

    fn matmul(
        &self,
        left: MatmulArg<&RawTensor>,
        right: MatmulArg<&RawTensor>,
        scale: f64,
    ) -> RawTensor {
        let [samples, channels, rows, _] = left.dims();
        let dims = [samples, channels, rows, right.dims()[3]];
        tensor!(self, dims, T => {
            let factors = [left, right].map(|arg| (arg.planes.slice(), arg.planes.dims(), arg.transposed));
            Slices::<T>::matmul(factors, dims, scale)
        })
    }

    fn softmax(&self, x: RawTensor, axis: Axis) -> RawTensor {
        let dims = x.dims();
        let mut x = self.unique(x);
        with_element!(self.precision, T => Slices::<T>::softmax(x.slice_mut(), dims, axis));
        x
    }

    fn softmax_gradient(&self, upstream: RawTensor, y: &RawTensor, axis: Axis) -> RawTensor {
        let mut upstream = self.unique(upstream);
        with_element!(self.precision, T => {
            Slices::<T>::softmax_gradient(upstream.slice_mut(), y.slice(), y.dims(), axis)
        });
        upstream
    }

    fn round(&self, x: RawTensor, format: Half) -> RawTensor {
        rewritten(x, |x| half::round(x, format))
    }

    fn pack(&self, x: &RawTensor, dims: Dims, format: Half) -> RawTensor {
        RawTensor::from_vec(half::pack(x.slice(), format), dims)
    }

    fn unpack(&self, packed: &RawTensor, dims: Dims, format: Half) -> RawTensor {
        RawTensor::from_vec(half::unpack(packed.slice(), dims.iter().product(), format), dims)
    }

    fn weighted_sum(&self, a: (&RawTensor, f64), b: (&RawTensor, f64)) -> RawTensor {
        tensor!(self, a.0.dims(), T => Slices::<T>::weighted_sum((a.0.slice(), a.1), (b.0.slice(), b.1)))
    }

    fn scale(&self, x: RawTensor, factor: f64) -> RawTensor {
        with_element!(self.precision, T => rewritten(x, |x| Slices::<T>::scale(x, factor)))
    }

    fn upsample2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        let [samples, channels, height, width] = x.dims();
        let dims = [samples, channels, 2 * height, 2 * width];
        tensor!(self, dims, T => Slices::<T>::upsample2x(x.slice(), width, factor))
    }

    fn sum_pool2x(&self, x: &RawTensor, factor: f64) -> RawTensor {
        let [samples, channels, height, width] = x.dims();
        let dims = [samples, channels, height / 2, width / 2];
        tensor!(self, dims, T => Slices::<T>::sum_pool2x(x.slice(), width, factor))
    }

    fn pixel_norm(&self, x: &RawTensor, upstream: Option<&RawTensor>, epsilon: f64) -> RawTensor {
        tensor!(self, x.dims(), T => {
            Slices::<T>::pixel_norm(x.slice(), upstream.map(RawTensor::slice), x.dims(), epsilon)
        })
    }

    fn cat(&self, axis: Axis, parts: &[(&RawTensor, Range<usize>)], dims: Dims) -> RawTensor {
        let axis = axis as usize;
        let outer: usize = dims[..axis].iter().product();
        let inner: usize = dims[axis + 1..].iter().product();
        tensor!(self, dims, T => {
            let parts = Vec::from_iter(parts.iter().map(|(part, range)| {
                (&part.slice()[range.start * inner..], range.len() * inner, part.dims()[axis] * inner)
            }));
            Slices::<T>::cat(&parts, outer)
        })
    }

    fn adam_step(&self, tensors: AdamTensors, gradient: &RawTensor, rule: AdamRule) -> AdamTensors {
        let mut tensors = tensors.map(|tensor| self.unique(tensor));
        let AdamTensors { weight, first, second } = &mut tensors;
        with_element!(self.precision, T => {
            let first = first.as_mut().map(RawTensor::slice_mut);
            let (weight, second) = (weight.slice_mut(), second.slice_mut());
            Slices::<T>::adam_in_place(weight, first, second, gradient.slice(), rule)
        });
        tensors
    }
}
