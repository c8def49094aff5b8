//! Every operation but convolution.

use burn::tensor::activation::{gelu, leaky_relu};
use burn::tensor::module::avg_pool2d;
use burn::tensor::ops::{AvgPoolOptions, PadMode};

use super::*;
use crate::{
    AdamRule, AdamStep, AdamTensors, Affine, Axis, Function, MatmulArg, Resampling, UnaryOp,
};

#[test]
fn pointwise_operations_and_their_gradients_match_burn() {
    for case in cases("pointwise", 12) {
        let size = |name, most| 1 + case.key.named(name).below(most) as usize;
        let dims = [
            1 + size("samples", 3),
            2 + size("channels", 20),
            2 * size("height", 20),
            2 * size("width", 20),
        ];
        let check =
            |name,
             output: Dims,
             custom_op: &dyn Fn([Tensor<4>; 1]) -> Tensor<4>,
             forward: &dyn Fn(&Device, &RawTensor) -> Result<RawTensor>,
             backward: &dyn Fn(&Device, &RawTensor, &RawTensor) -> Result<RawTensor>| {
                case.compare(
                    name,
                    [dims],
                    |cpu, x| cpu.evaluate(&custom_op, x, output),
                    |device, [x]| forward(device, x),
                );
                case.compare(
                    name,
                    [dims, output],
                    |cpu, [x, upstream]| gradient(cpu, &custom_op, [x], 0, upstream),
                    |device, [x, upstream]| backward(device, x, upstream),
                );
            };
        check(
            "leaky ReLU",
            dims,
            &|[x]| leaky_relu(x, 0.25),
            &|device, x| device.leaky_relu(x.clone(), 0.25),
            &|device, x, upstream| device.leaky_relu_backward(upstream.clone(), x, 0.25),
        );
        let halved = [dims[0], dims[1], dims[2] / 2, dims[3] / 2];
        let pool = |[x]: [Tensor<4>; 1]| avg_pool2d(x, AvgPoolOptions::new([2; 2]));
        check(
            "pool",
            halved,
            &pool,
            &|device, x| device.sum_pool2x(x, 0.25),
            &|device, _, upstream| device.upsample2x(upstream, 0.25),
        );
        let normalize = |[x]: [Tensor<4>; 1]| x.clone() / (x.square().mean_dim(1) + 0.125).sqrt();
        check(
            "pixel norm",
            dims,
            &normalize,
            &|device, x| device.pixel_norm(x, 0.125),
            &|device, x, upstream| device.pixel_norm_gradient(x, upstream, 0.125),
        );

        for (unary, custom_op) in [
            (UnaryOp::Tanh, Tensor::tanh as fn(Tensor<4>) -> Tensor<4>),
            (UnaryOp::Abs, Tensor::abs),
            (UnaryOp::Square, |x| x.square()),
            (UnaryOp::Silu, |x| x.clone() / ((-x).exp() + 1.0)),
            (UnaryOp::Function(Function::Gelu), gelu),
            (UnaryOp::Function(Function::Softplus), |x| (x.exp() + 1.0).log()),
            (UnaryOp::Function(Function::Rsqrt(9.0)), |x| (x + 9.0).sqrt().recip()),
            (UnaryOp::Function(Function::Exp), Tensor::exp),
            (UnaryOp::Function(Function::Clamp(-0.5, 1.0)), |x| x.clamp(-0.5, 1.0)),
        ] {
            check(
                "unary",
                dims,
                &|[x]| custom_op(x),
                &|device, x| device.unary(x.clone(), unary),
                &|device, x, upstream| device.unary_backward(upstream.clone(), x, unary),
            );
        }
        for (function, custom_op) in [
            (Function::Sqrt, Tensor::sqrt as fn(Tensor<4>) -> Tensor<4>),
            (Function::Log, Tensor::log),
            (Function::Reciprocal, Tensor::recip),
        ] {
            let exp = |device: &Device, x: &RawTensor| {
                device.unary(x.clone(), UnaryOp::Function(Function::Exp))
            };
            let op = UnaryOp::Function(function);
            check(
                "function of positive numbers",
                dims,
                &|[x]| custom_op(x.exp()),
                &|device, x| device.unary(exp(device, x)?, op),
                &|device, x, upstream| {
                    let y = exp(device, x)?;
                    device.mul(device.unary_backward(upstream.clone(), &y, op)?, &y)
                },
            );
        }
        check(
            "transpose",
            [dims[0], dims[1], dims[3], dims[2]],
            &|[x]| x.swap_dims(2, 3) * 1.0,
            &|device, x| device.transpose(x),
            &|device, _, upstream| device.transpose(upstream),
        );
        let sigmoid = |device: &Device, x: &RawTensor| device.unary(x.clone(), UnaryOp::Sigmoid);
        check(
            "sigmoid",
            dims,
            &|[x]| ((-x).exp() + 1.0).recip(),
            &sigmoid,
            &|device, x, upstream| {
                device.unary_backward(upstream.clone(), &sigmoid(device, x)?, UnaryOp::Sigmoid)
            },
        );
        case.compare(
            "elementwise product",
            [dims; 2],
            |cpu, inputs| cpu.evaluate(&|[a, b]: [Tensor<4>; 2]| a * b, inputs, dims),
            |device, [a, b]| device.mul(a.clone(), b),
        );
        for axis in [Axis::Rows, Axis::Columns] {
            let softmax = |[x]: [Tensor<4>; 1]| x.clone().exp() / x.exp().sum_dim(axis as usize);
            check(
                "softmax",
                dims,
                &softmax,
                &|device, x| device.softmax(x.clone(), axis),
                &|device, x, upstream| {
                    device.softmax_gradient(
                        upstream.clone(),
                        &device.softmax(x.clone(), axis)?,
                        axis,
                    )
                },
            );
        }
        let square = [dims[0], dims[1], dims[2], dims[2]];
        case.compare(
            "product",
            [dims; 2],
            |cpu, inputs| {
                cpu.evaluate(
                    &|[a, b]: [Tensor<4>; 2]| a.matmul(b.swap_dims(2, 3)) * 0.5,
                    inputs,
                    square,
                )
            },
            |device, [a, b]| device.matmul(MatmulArg::plain(a), MatmulArg::transposed(b), 0.5),
        );
        let smooth = |[x]: [Tensor<4>; 1]| {
            avg_pool2d(
                x.pad([(1, 1); 2], PadMode::Reflect),
                AvgPoolOptions::new([3; 2]).with_stride([2; 2]),
            )
        };
        let extend = |[x]: [Tensor<4>; 1]| {
            x.pad([(0, 1), (0, 0)], PadMode::Reflect).narrow(3, 0, dims[3] - 1)
        };
        for (custom_op, resampling) in [
            (
                &smooth as &dyn Fn([Tensor<4>; 1]) -> Tensor<4>,
                Resampling { size: [halved[2], halved[3]], stride: 2, taps: 3, margin: 1 },
            ),
            (
                &extend,
                Resampling { size: [dims[2] + 1, dims[3] - 1], stride: 1, taps: 1, margin: 0 },
            ),
        ] {
            check(
                "resampling",
                resampling.output(dims),
                custom_op,
                &|device, x| device.resample(x, resampling),
                &|device, _, upstream| device.resample_gradient(dims, upstream, resampling),
            );
        }

        let adam = |[weight, gradient, first, root]: [Tensor<4>; 4]| {
            let gradient = gradient * 0.5 + weight.clone() * 0.125;
            let second = root.square() * 0.75 + gradient.clone().square() * 0.25;
            let first = first * 0.5 + gradient * 0.5;
            let weight = weight - first.clone() * 0.5 / (second.clone().sqrt() + 0.0625);
            Tensor::cat(vec![weight, first, second], 0)
        };
        case.compare(
            "Adam",
            [dims; 4],
            |cpu, inputs| cpu.evaluate(&adam, inputs, [3 * dims[0], dims[1], dims[2], dims[3]]),
            |device, [weight, gradient, first, root]| {
                let second = device.unary(root.clone(), UnaryOp::Square)?;
                let old =
                    AdamTensors { weight: weight.clone(), first: Some(first.clone()), second };
                let step = AdamStep { rate: 0.5, epsilon: 0.0625 };
                let rule = AdamRule {
                    gradient_scale: 0.5,
                    weight_decay: 0.125,
                    beta1: 0.5,
                    beta2: 0.75,
                    step,
                };
                let new = device.adam_step(old, gradient, rule)?;
                let parts = [&new.weight, new.first.as_ref().unwrap(), &new.second];
                device.cat(Axis::Samples, &parts.map(|part| (part, 0..dims[0])))
            },
        );
        let join = |[a, b]: [Tensor<4>; 2]| {
            Tensor::cat(vec![a.narrow(0, 1, dims[0] - 1), b.narrow(0, 0, 1)], 0)
        };
        case.compare(
            "join",
            [dims; 2],
            |cpu, inputs| cpu.evaluate(&join, inputs, dims),
            |device, [a, b]| device.cat(Axis::Samples, &[(a, 1..dims[0]), (b, 0..1)]),
        );
        let sums = |[x]: [Tensor<4>; 1]| (x.clone().square() + x).sum().reshape([1; 4]);
        case.compare(
            "sums",
            [dims],
            |cpu, x| cpu.evaluate(&sums, x, [1; 4]),
            |device, [x]| {
                device.weighted_sum((&device.sum_of_squares(&[x, x])?, 0.5), (&device.sum(x)?, 1.0))
            },
        );
    }
}

#[test]
fn operations_on_planes_match_burn() {
    for case in cases("planes", 12) {
        let dims = [
            case.pick("samples", &[1, 3]),
            case.pick("channels", &[2, 17]),
            case.pick("height", &[1, 9, 80]),
            case.pick("width", &[2, 33]),
        ];
        let planes = [dims[0], dims[1], 1, 1];
        let shared = [1, dims[1], 1, 1];
        let inputs = [dims, dims, planes, shared];
        let check =
            |name,
             output,
             custom_op: &dyn Fn([Tensor<4>; 4]) -> Tensor<4>,
             actual: &dyn Fn(&Device, &[RawTensor; 4]) -> Result<RawTensor>| {
                case.compare(
                    name,
                    inputs,
                    |cpu, inputs| cpu.evaluate(&custom_op, inputs, output),
                    actual,
                );
            };
        check(
            "affine",
            dims,
            &|[x, _, own, shared]| (x - shared.clone()) * own + shared,
            &|device, [x, _, own, shared]| {
                device.affine(
                    x.clone(),
                    Affine { center: Some(shared), scale: Some(own), shift: Some(shared) },
                )
            },
        );
        check(
            "covariances",
            planes,
            &|[x, y, own, shared]| ((x - own) * (y - shared)).sum_dims(&[2, 3]) * 0.5,
            &|device, [x, y, own, shared]| {
                device.spatial_sums((x, Some(own)), Some((y, Some(shared))), 0.5)
            },
        );
        // The sum is a fresh tensor, so it is overwritten in place.
        check(
            "scaled planes",
            dims,
            &|[x, y, own, shared]| x.clone() + y * 0.5 + (x - shared) * own,
            &|device, [x, y, own, shared]| {
                device.add_scaled_maps(device.add(x.clone(), y, 0.5)?, (x, Some(shared)), own)
            },
        );
        check(
            "join",
            dims,
            &|[x, y, ..]| Tensor::cat(vec![x.narrow(1, 1, dims[1] - 1), y.narrow(1, 0, 1)], 1),
            &|device, [x, y, ..]| device.cat(Axis::Channels, &[(x, 1..dims[1]), (y, 0..1)]),
        );
    }
}
