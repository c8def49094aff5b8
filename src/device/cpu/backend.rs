//! The CPU as a device: its arrays are the host's, and the allocator counts them.

use std::ops::Range;
use std::rc::Rc;

use burn::backend::Flex;
use burn::tensor::Tensor;

use super::pointwise::{
    self, channel_sums, descend, map, map_with, pixel_norm, pool, rewrite, spread, sum_by, zip,
};
use super::threads::filled;
use super::winograd::with_convolution;
use super::{Real, attention, half, planes, resample};
use crate::device::array::with_element;
use crate::device::backend::{AdamStep, Backend, Centred, ConvShape, Kernels, Work};
use crate::device::host_budget::HostBudget;
use crate::device::{
    Affine, Array, Axis, Curve, Dims, Factor, Limit, Precision, Resampling, meter,
};

pub struct Cpu {
    precision: Precision,
    budget: Rc<HostBudget>,
}

/// An array of `$dims`, from the vector that `$values` gives for the element type `$T`.
macro_rules! array {
    ($cpu:expr, $dims:expr, $T:ident => $values:expr) => {
        with_element!($cpu.precision, $T => Array::from_vec::<$T>($values, $dims))
    };
}

impl Cpu {
    pub fn new(precision: Precision, budget: Rc<HostBudget>) -> Self {
        warm_up();
        Self { precision, budget }
    }
}

/// Allocates the permanent buffer of burn's matrix product now, where the budget sees it.
fn warm_up() {
    let square = Array::from_vec(vec![0f32; 32 * 32], [1, 1, 32, 32]).to_burn();
    drop(square.clone().matmul(square));
}

impl Backend for Cpu {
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

impl Kernels for Cpu {
    fn workspace(&self, work: Work) -> u64 {
        let elements = match work {
            Work::Conv(shape) => with_convolution!(shape, conv => conv.forward_workspace()),
            Work::ConvInputGradient(shape) => {
                with_convolution!(shape, conv => conv.input_gradient_workspace())
            }
            Work::ConvWeightGradient(shape) => {
                with_convolution!(shape, conv => conv.weight_gradient_workspace())
            }

            Work::Resample(resampling, input) => resample::workspace(resampling, input),
            Work::Matmul(..) | Work::Passes(..) => 0,
        };
        self.precision.bytes([elements, 1, 1, 1]) as u64
    }

    fn upload(&self, host: Array) -> Array {
        host
    }

    fn wrap(&self, tensor: Tensor<4>) -> Array {
        let dims = tensor.dims();
        Array::on_host(
            tensor.try_into_primitive::<Flex>().expect("a formula stays on its device"),
            dims,
        )
    }

    fn full(&self, dims: Dims, value: f64) -> Array {
        array!(self, dims, T => filled(dims.iter().product(), T::of(value)))
    }

    fn conv(
        &self,
        shape: ConvShape,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        scale: f64,
    ) -> Array {
        array!(self, shape.output(), T => with_convolution!(shape, conv => {
            conv.forward(x.slice(), weight.slice(), bias.map(Array::slice), T::of(scale))
        }))
    }

    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array {
        array!(self, shape.input, T => with_convolution!(shape, conv => {
            conv.input_gradient(weight.slice(), upstream.slice(), T::of(scale))
        }))
    }

    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        mut total: Array,
        x: &Array,
        upstream: &Array,
        scale: f64,
    ) -> Array {
        with_element!(self.precision, T => {
            if !total.claim() {
                total = rewrite(total, |_, _: &mut [T]| ());
            }
            with_convolution!(shape, conv => {
                conv.add_weight_gradient(total.slice_mut(), x.slice(), upstream.slice(), T::of(scale))
            });
        });
        total
    }

    fn channel_sums(&self, x: &Array) -> Array {
        array!(self, [1, x.dims()[1], 1, 1], T => channel_sums(x.slice(), x.dims()))
    }

    fn sum(&self, x: &Array) -> Array {
        array!(self, [1; 4], T => vec![T::of(sum_by::<T>(x.slice(), |value| value))])
    }

    fn sum_of_squares(&self, x: &Array) -> Array {
        array!(self, [1; 4], T => vec![T::of(sum_by::<T>(x.slice(), |value| value * value))])
    }

    fn plane_sums(&self, a: Centred, b: Option<Centred>, factor: f64) -> Array {
        let [samples, channels, ..] = a.0.dims();
        array!(self, [samples, channels, 1, 1], T => planes::sums(a, b, factor))
    }

    fn affine(&self, x: Array, affine: Affine<&Array>) -> Array {
        with_element!(self.precision, T => planes::affine::<T>(x, affine))
    }

    fn add_scaled_planes(&self, total: Array, x: Centred, scale: &Array) -> Array {
        with_element!(self.precision, T => planes::add_scaled::<T>(total, x, scale))
    }

    fn gate(&self, x: Array, gate: Option<&Array>, slope: f64) -> Array {
        with_element!(self.precision, T => {
            let slope = T::of(slope);
            let gated = move |x: T, gate: T| x * if gate > 0.0 { 1.0 } else { slope };
            match gate {
                Some(gate) => map_with(x, gate.slice(), gated),
                None => map(x, move |x| gated(x, x)),
            }
        })
    }

    fn curve(&self, x: Array, curve: Curve) -> Array {
        with_element!(self.precision, T => pointwise::curve::<T>(x, curve))
    }

    fn curve_gradient(&self, upstream: Array, x: &Array, curve: Curve) -> Array {
        with_element!(self.precision, T => pointwise::curve_gradient::<T>(upstream, x.slice(), curve))
    }

    fn add(&self, total: Array, x: &Array, factor: f64) -> Array {
        with_element!(self.precision, T => {
            let factor = T::of(factor);
            map_with(total, x.slice(), move |total: T, x: T| total + factor * x)
        })
    }

    fn resample(&self, x: &Array, resampling: Resampling) -> Array {
        array!(self, resampling.output(x.dims()), T => resample::forward(x.slice(), x.dims(), resampling))
    }

    fn resample_gradient(&self, input: Dims, upstream: &Array, resampling: Resampling) -> Array {
        array!(self, input, T => resample::gradient(upstream.slice(), input, resampling))
    }

    fn matmul(&self, left: Factor<&Array>, right: Factor<&Array>, scale: f64) -> Array {
        let [samples, channels, rows, _] = left.dims();
        array!(self, [samples, channels, rows, right.dims()[3]], T => attention::matmul(left, right, T::of(scale)))
    }

    fn softmax(&self, x: Array, axis: Axis) -> Array {
        with_element!(self.precision, T => attention::softmax::<T>(x, axis))
    }

    fn softmax_gradient(&self, upstream: Array, y: &Array, axis: Axis) -> Array {
        with_element!(self.precision, T => attention::softmax_gradient::<T>(upstream, y.slice(), axis))
    }

    fn round(&self, x: Array) -> Array {
        map(x, half::round)
    }

    fn pack(&self, x: &Array, dims: Dims) -> Array {
        Array::from_vec(half::pack(x.slice()), dims)
    }

    fn unpack(&self, packed: &Array, dims: Dims) -> Array {
        Array::from_vec(half::unpack(packed.slice(), dims.iter().product()), dims)
    }

    fn blend(&self, (a, a_weight): (&Array, f64), (b, b_weight): (&Array, f64)) -> Array {
        array!(self, a.dims(), T => {
            let (a_weight, b_weight) = (T::of(a_weight), T::of(b_weight));
            zip(a.slice(), b.slice(), move |a: T, b: T| a_weight * a + b_weight * b)
        })
    }

    fn scale(&self, x: Array, factor: f64) -> Array {
        with_element!(self.precision, T => {
            let factor = T::of(factor);
            map(x, move |x: T| factor * x)
        })
    }

    fn spread(&self, x: &Array, factor: f64) -> Array {
        let [samples, channels, height, width] = x.dims();
        array!(self, [samples, channels, 2 * height, 2 * width], T => spread(x.slice(), width, T::of(factor)))
    }

    fn pool(&self, x: &Array, factor: f64) -> Array {
        let [samples, channels, height, width] = x.dims();
        array!(self, [samples, channels, height / 2, width / 2], T => pool(x.slice(), width, T::of(factor)))
    }

    fn pixel_norm(&self, x: &Array, upstream: Option<&Array>, epsilon: f64) -> Array {
        array!(self, x.dims(), T => pixel_norm(x.slice(), upstream.map(Array::slice), x.dims(), T::of(epsilon)))
    }

    fn join(&self, axis: Axis, parts: &[(&Array, Range<usize>)], dims: Dims) -> Array {
        let axis = axis as usize;
        let (outer, inner): (usize, usize) =
            (dims[..axis].iter().product(), dims[axis + 1..].iter().product());
        array!(self, dims, T => {
            let parts = Vec::from_iter(parts.iter().map(|(part, range)| {
                (&part.slice()[range.start * inner..], range.len() * inner, part.dims()[axis] * inner)
            }));
            pointwise::join::<T>(&parts, outer)
        })
    }

    fn second_moment(&self, moment: &Array, gradient: &Array, decay: f64) -> Array {
        array!(self, moment.dims(), T => {
            let (kept, taken) = (T::of(decay), T::of(1.0 - decay));
            zip(moment.slice(), gradient.slice(), move |moment: T, gradient: T| kept * moment + taken * gradient * gradient)
        })
    }

    fn descend(&self, weight: &Array, first: &Array, second: &Array, step: AdamStep) -> Array {
        array!(self, weight.dims(), T => descend(weight.slice(), first.slice(), second.slice(), step))
    }
}
