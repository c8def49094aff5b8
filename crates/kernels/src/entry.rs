//! The kernels' entry points. None is generic, so all the arithmetic is compiled in this crate,
//! once, and optimised in test builds too.

use std::marker::PhantomData;

use crate::planes::{self, Centered};
use crate::pointwise::{self, map, map_with, sum_by, zip};
use crate::winograd::with_convolution;
use crate::{
    Activation, AdamRule, Affine, Axis, BiasAct, BiasActGradient, Buffer, ConvShape, Dims, Fir,
    Matrices, Real, Resampling, UnaryOp, adam, attention, bias_act, filter, resample, threads,
    warp,
};

/// The kernels for `f32` or `f64`. Workspaces are counted in elements.
pub struct Cpu<T>(PhantomData<T>);

impl Cpu<f32> {
    pub fn conv_workspace(shape: ConvShape) -> usize {
        with_convolution!(shape, conv => conv.forward_workspace())
    }

    pub fn conv_input_gradient_workspace(shape: ConvShape) -> usize {
        with_convolution!(shape, conv => conv.input_gradient_workspace())
    }

    pub fn conv_weight_gradient_workspace(shape: ConvShape) -> usize {
        with_convolution!(shape, conv => conv.weight_gradient_workspace())
    }

    pub fn resample_workspace(resampling: Resampling, input: Dims) -> usize {
        resample::workspace(resampling, input)
    }

    pub fn filter_workspace(fir: &Fir, input: Dims) -> usize {
        filter::workspace(fir, input)
    }

    pub fn warp_workspace(input: Dims, is_adjoint: bool) -> usize {
        warp::workspace(input, is_adjoint)
    }
}

macro_rules! entry_points {
    ($T:ident) => {
        impl Cpu<$T> {
            pub fn full(len: usize, value: f64) -> Vec<$T> {
                threads::filled(len, $T::of(value))
            }

            /// `element` takes a sample and a place in it, and is as slow as a random draw.
            pub fn from_fn([samples, len]: [usize; 2], element: &(dyn Fn(usize, usize) -> f64 + Sync)) -> Vec<$T> {
                threads::collected(samples * len, 32, |at| $T::of(element(at / len, at % len)))
            }

            pub fn copy(x: Buffer<$T>) -> Option<Vec<$T>> {
                pointwise::rewrite(x, |_, _| ())
            }

            pub fn conv(shape: ConvShape, x: &[$T], weight: &[$T], bias: Option<&[$T]>, scale: f64) -> Vec<$T> {
                with_convolution!(shape, conv => conv.forward(x, weight, bias, $T::of(scale)))
            }

            pub fn conv_input_gradient(shape: ConvShape, weight: &[$T], upstream: &[$T], scale: f64) -> Vec<$T> {
                with_convolution!(shape, conv => conv.input_gradient(weight, upstream, $T::of(scale)))
            }

            pub fn add_conv_weight_gradient(shape: ConvShape, total: &mut [$T], x: &[$T], upstream: &[$T], scale: f64) {
                with_convolution!(shape, conv => {
                    conv.add_weight_gradient(total, x, upstream, $T::of(scale))
                })
            }

            pub fn channel_sums(x: &[$T], dims: Dims) -> Vec<$T> {
                pointwise::channel_sums(x, dims)
            }

            pub fn sum(x: &[$T]) -> Vec<$T> {
                vec![$T::of(sum_by(x, |value| value))]
            }

            pub fn sum_of_squares(x: &[$T]) -> Vec<$T> {
                vec![$T::of(sum_by(x, |value| value * value))]
            }

            pub fn spatial_sums(a: Centered<$T>, b: Option<Centered<$T>>, pixels: usize, factor: f64) -> Vec<$T> {
                planes::sums(a, b, pixels, factor)
            }

            pub fn affine(x: Buffer<$T>, pixels: usize, parts: Affine<&[$T]>) -> Option<Vec<$T>> {
                planes::affine(x, pixels, parts)
            }

            pub fn add_scaled_maps(total: Buffer<$T>, pixels: usize, x: Centered<$T>, scale: &[$T]) -> Option<Vec<$T>> {
                planes::add_scaled(total, pixels, x, scale)
            }

            /// Scales `x` by `slope` where the sign is not positive. The signs are those of
            /// `output`, or else of `x` itself.
            pub fn leaky_relu(x: Buffer<$T>, output: Option<&[$T]>, slope: f64) -> Option<Vec<$T>> {
                let slope = $T::of(slope);
                let masked = move |x: $T, sign: $T| x * if sign > 0.0 { 1.0 } else { slope };
                match output {
                    Some(output) => map_with(x, output, masked),
                    None => map(x, move |x| masked(x, x)),
                }
            }

            pub fn unary(x: Buffer<$T>, op: UnaryOp) -> Option<Vec<$T>> {
                pointwise::unary(x, op)
            }

            pub fn unary_backward(upstream: Buffer<$T>, x: &[$T], op: UnaryOp) -> Option<Vec<$T>> {
                pointwise::unary_backward(upstream, x, op)
            }

            pub fn add(total: Buffer<$T>, x: &[$T], factor: f64) -> Option<Vec<$T>> {
                let factor = $T::of(factor);
                map_with(total, x, move |total, x| total + factor * x)
            }

            pub fn mul(x: Buffer<$T>, other: &[$T]) -> Option<Vec<$T>> {
                map_with(x, other, |x, other| x * other)
            }

            pub fn scale(x: Buffer<$T>, factor: f64) -> Option<Vec<$T>> {
                let factor = $T::of(factor);
                map(x, move |x| factor * x)
            }

            pub fn weighted_sum(a: (&[$T], f64), b: (&[$T], f64)) -> Vec<$T> {
                let a_weight = $T::of(a.1);
                let b_weight = $T::of(b.1);
                zip(a.0, b.0, move |a, b| a_weight * a + b_weight * b)
            }

            pub fn resample(x: &[$T], input: Dims, resampling: Resampling) -> Vec<$T> {
                resample::forward(x, input, resampling)
            }

            pub fn resample_gradient(upstream: &[$T], input: Dims, resampling: Resampling) -> Vec<$T> {
                resample::gradient(upstream, input, resampling)
            }

            pub fn filter(x: &[$T], input: Dims, fir: &Fir) -> Vec<$T> {
                filter::apply(x, input, fir)
            }

            pub fn warp(x: &[$T], matrices: &[$T], input: Dims, is_adjoint: bool) -> Vec<$T> {
                if is_adjoint { warp::gradient(x, input, matrices) } else { warp::forward(x, input, matrices) }
            }

            /// `sizes` are the channels, and the pixels of each.
            pub fn bias_act(x: Buffer<$T>, sizes: [usize; 2], parts: BiasAct<&[$T]>, activation: Activation) -> Option<Vec<$T>> {
                bias_act::forward(x, sizes, parts, activation)
            }

            pub fn bias_act_gradient(upstream: Buffer<$T>, sizes: [usize; 2], saved: BiasActGradient<&[$T]>, activation: Activation) -> (Option<Vec<$T>>, [Vec<$T>; 3]) {
                bias_act::backward(upstream, sizes, saved, activation)
            }

            pub fn transpose(x: &[$T], dims: Dims) -> Vec<$T> {
                attention::transpose(x, dims)
            }

            pub fn matmul(factors: [Matrices<$T>; 2], output: Dims, scale: f64) -> Vec<$T> {
                attention::matmul(factors, output, $T::of(scale))
            }

            pub fn softmax(x: &mut [$T], dims: Dims, axis: Axis) {
                attention::softmax(x, dims, axis)
            }

            pub fn softmax_gradient(upstream: &mut [$T], y: &[$T], dims: Dims, axis: Axis) {
                attention::softmax_gradient(upstream, y, dims, axis)
            }

            pub fn upsample2x(x: &[$T], width: usize, factor: f64) -> Vec<$T> {
                pointwise::upsample2x(x, width, $T::of(factor))
            }

            pub fn sum_pool2x(x: &[$T], width: usize, factor: f64) -> Vec<$T> {
                pointwise::sum_pool2x(x, width, $T::of(factor))
            }

            pub fn pixel_norm(x: &[$T], upstream: Option<&[$T]>, dims: Dims, epsilon: f64) -> Vec<$T> {
                pointwise::pixel_norm(x, upstream, dims, $T::of(epsilon))
            }

            /// Each part is its values, how many to take at a time, and the stride between takes.
            pub fn cat(parts: &[(&[$T], usize, usize)], takes: usize) -> Vec<$T> {
                pointwise::cat(parts, takes)
            }

            pub fn adam_in_place(weight: &mut [$T], first: Option<&mut [$T]>, second: &mut [$T], gradient: &[$T], rule: AdamRule) {
                adam::advance(weight, first, second, gradient, rule)
            }
        }
    };
}

entry_points!(f32);
entry_points!(f64);
