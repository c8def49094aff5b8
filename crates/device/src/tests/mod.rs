//! Each operation against burn's own operation and gradient on the CPU, on seeded shapes.

mod layouts;

use burn::tensor::Tensor;
use burn::tensor::activation::leaky_relu;
use burn::tensor::module::{avg_pool2d, conv2d};
use burn::tensor::ops::{AvgPoolOptions, ConvOptions, PadMode};
use gantrain_host::random::RngKey;

use super::{
    AdamStep, Affine, Axis, ConvConfig, CustomOp, Device, Dims, MatmulArg, Precision, RawTensor,
    Resampling, Result, UnaryOp,
};

/// A GPU compiles kernels for each new shape, which is slow.
const CASES_ON_GPU: usize = 3;

struct Case {
    device: Device,
    key: RngKey,
}

fn cases(name: &str, count: usize) -> impl Iterator<Item = Case> {
    let key = RngKey::new(7).named(name);
    Device::all_for_tests().into_iter().flat_map(move |device| {
        let count = if device.is_on_gpu() { CASES_ON_GPU } else { count };
        (0..count).map(move |case| Case { device: device.clone(), key: key.at(case) })
    })
}

impl Case {
    fn pick(&self, name: &str, options: &[usize]) -> usize {
        options[self.key.named(name).below(options.len() as u64) as usize]
    }

    /// The same values in either precision.
    fn inputs<const N: usize>(&self, device: &Device, dims: [Dims; N]) -> Result<[RawTensor; N]> {
        let draw = |input: usize, sample, index| {
            f64::from(self.key.at(input).at(sample).at(index).normal() as f32)
        };
        let tensors = (0..N)
            .map(|input| device.generate(dims[input], |sample, index| draw(input, sample, index)));
        Ok(tensors.collect::<Result<Vec<_>>>()?.try_into().ok().unwrap())
    }

    /// `expected` runs on the CPU in f64, and `actual` on the device.
    #[track_caller]
    fn compare<const N: usize>(
        &self,
        name: &str,
        dims: [Dims; N],
        expected: impl Fn(&Device, &[RawTensor; N]) -> Result<RawTensor>,
        actual: impl Fn(&Device, &[RawTensor; N]) -> Result<RawTensor>,
    ) {
        let cpu = Device::for_tests(Precision::F64);
        let device = &self.device;
        let expected = cpu.to_vec(&expected(&cpu, &self.inputs(&cpu, dims).unwrap()).unwrap());
        let fetched = device.retry_autotune(|| {
            Ok(device.fetch_one(&actual(device, &self.inputs(device, dims)?)?)?)
        });
        let mut actual = Vec::new();
        fetched.unwrap().for_each(|value| actual.push(value));
        assert_eq!(actual.len(), expected.len(), "{name}");

        let squared_error: f64 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (squared_error
            / expected.iter().map(|value| value * value).sum::<f64>().max(1e-30))
        .sqrt();
        let bound = match device.precision() {
            Precision::F64 => 1e-13,
            Precision::F32 if device.name().starts_with("cuda") => 2e-3, // TF32
            _ => 1e-5,
        };
        assert!(error < bound, "{name} of {dims:?}: relative error {error:e}");
    }
}

fn gradient<const N: usize>(
    cpu: &Device,
    custom_op: &impl CustomOp<N>,
    inputs: [&RawTensor; N],
    of: usize,
    upstream: &RawTensor,
) -> Result<RawTensor> {
    let gradients =
        cpu.differentiate(custom_op, &inputs.map(RawTensor::clone), [true; N], upstream)?;
    Ok(gradients[of].clone().unwrap())
}

#[test]
fn convolution_and_its_gradients_match_burn() {
    for case in cases("conv", 60) {
        let kernel = case.pick("kernel", &[1, 3, 3, 4, 5]);
        let padding = case.pick("padding", &[0, kernel / 2, kernel / 2, kernel - 1]);
        let config = ConvConfig {
            stride: case.pick("stride", &[1, 1, 2]),
            padding,
            reflects: case.pick("reflects", &[0, 1]) == 1,
            in_half: false,
        };
        let side = |name| {
            case.pick(name, &[1, 2, 4, 7, 23])
                .max(kernel.saturating_sub(2 * padding))
                .max(usize::from(config.reflects) * (padding + 1))
        };
        let input = [
            case.pick("samples", &[1, 2, 7]),
            case.pick("inputs", &[1, 3, 37]),
            side("height"),
            side("width"),
        ];
        check_convolution(
            &case,
            input,
            [case.pick("outputs", &[1, 5, 18]), input[1], kernel, kernel],
            config,
        );
    }
}

fn check_convolution(case: &Case, input: Dims, weight: Dims, config: ConvConfig) {
    let output = gantrain_kernels::ConvShape { input, weight, config }.output();
    let dims = [input, weight, [1, weight[0], 1, 1], output];
    let options = ConvOptions::new([config.stride; 2], [0; 2], [1; 2], 1);
    let mode = if config.reflects { PadMode::Reflect } else { PadMode::Constant(0.0) };
    let conv = |[x, weight, bias]: [Tensor<4>; 3]| {
        conv2d(x.pad([(config.padding, config.padding); 2], mode), weight, None, options.clone())
            * 0.5
            + bias
    };
    let gradient_of = |of| {
        move |cpu: &Device, [x, weight, bias, upstream]: &[RawTensor; 4]| {
            gradient(cpu, &conv, [x, weight, bias], of, upstream)
        }
    };
    case.compare(
        &format!("convolution by {config:?}"),
        dims,
        |cpu, [x, weight, bias, _]| {
            cpu.evaluate(&conv, &[x, weight, bias].map(RawTensor::clone), output)
        },
        |device, [x, weight, bias, _]| device.conv(x, weight, Some(bias), config, 0.5),
    );
    case.compare("input gradient", dims, gradient_of(0), |device, [_, weight, _, upstream]| {
        device.conv_input_gradient(input, weight, upstream, config, 0.5)
    });
    case.compare(
        "weight gradient",
        dims,
        |cpu, inputs| cpu.weighted_sum((&gradient_of(1)(cpu, inputs)?, 1.0), (&inputs[1], 1.0)),
        |device, [x, weight, _, upstream]| {
            device.add_conv_weight_gradient(weight.clone(), x, upstream, config, 0.5)
        },
    );
    case.compare("bias gradient", dims, gradient_of(2), |device, [.., upstream]| {
        device.channel_sums(upstream)
    });
}

/// Ragged channels and edges, several slabs and bands, and each size of tile.
#[test]
fn wide_convolutions_match_burn() {
    let layers = [
        ([3, 37, 23, 23], 50, 3, ConvConfig::reflecting(1, 1)),
        ([1, 24, 37, 201], 31, 3, ConvConfig::reflecting(1, 1)),
        ([2, 300, 13, 17], 210, 3, ConvConfig::zeros(1, 1)),
        ([5, 64, 10, 13], 64, 3, ConvConfig::zeros(1, 0)),
        ([1, 40, 43, 25], 33, 4, ConvConfig::zeros(1, 1)),
        ([2, 32, 29, 30], 48, 4, ConvConfig::reflecting(1, 1)),
        ([1, 30, 90, 71], 80, 4, ConvConfig::zeros(2, 1)),
        ([3, 32, 40, 40], 64, 4, ConvConfig::reflecting(2, 1)),
    ];
    for case in cases("wide", 1).filter(|case| !case.device.is_on_gpu()) {
        for (input, outputs, kernel, config) in layers {
            let weight = [outputs, input[1], kernel, kernel];
            let shape = gantrain_kernels::ConvShape { input, weight, config };
            assert!(gantrain_kernels::tile_side(shape).is_some(), "{shape:?}");
            check_convolution(&case, input, weight, config);
        }
    }
}

#[test]
fn convolutions_of_a_few_pixels_with_a_large_weight_match_burn() {
    for case in cases("few", 1).filter(|case| !case.device.is_on_gpu()) {
        check_convolution(&case, [1, 288, 4, 4], [40, 288, 4, 4], ConvConfig::zeros(2, 1));
        check_convolution(&case, [3, 70, 16, 20], [300, 70, 1, 1], ConvConfig::zeros(1, 0));
    }
}

#[test]
fn the_convolutions_of_dense_layers_match_burn() {
    for case in cases("dense", 1).take(2) {
        check_convolution(&case, [4, 8, 4, 4], [8, 8, 4, 4], ConvConfig::zeros(1, 0));
        check_convolution(&case, [4, 8, 1, 1], [1, 8, 1, 1], ConvConfig::zeros(1, 0));
        check_convolution(&case, [4, 1, 4, 4], [8, 1, 1, 1], ConvConfig::zeros(1, 0));
    }
}

/// With this budget a GPU takes the weight gradient in groups of samples, and in bands of rows.
#[cfg(feature = "gpu")]
#[test]
#[ignore = "needs a card; see scripts/test-gpu"]
fn a_weight_gradient_in_pieces_matches_burn() {
    let case = Case {
        device: super::gpu::testing::gpu_with_budget(128 * gantrain_host::size::MIB),
        key: RngKey::new(1),
    };
    check_convolution(&case, [5, 16, 64, 48], [2, 16, 3, 3], ConvConfig::zeros(1, 1));
    check_convolution(&case, [1, 16, 150, 96], [2, 16, 3, 3], ConvConfig::zeros(1, 1));
}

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
            "gate",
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
        ] {
            check(
                "curve",
                dims,
                &|[x]| custom_op(x),
                &|device, x| device.unary(x.clone(), unary),
                &|device, x, upstream| device.unary_backward(upstream.clone(), x, unary),
            );
        }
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

        let adam = |[weight, gradient]: [Tensor<4>; 2]| {
            let second =
                weight.clone().square().square() * 0.125 + gradient.clone().square() * 0.25;
            weight - gradient * 0.5 / (second.sqrt() + 0.0625)
        };
        case.compare(
            "Adam",
            [dims; 2],
            |cpu, inputs| cpu.evaluate(&adam, inputs, dims),
            |device, [weight, gradient]| {
                let zeros = device.full(dims, 0.0)?;
                let squared = device.second_moment(&zeros, weight, 0.0)?;
                let second = device.second_moment(
                    &device.second_moment(&zeros, &squared, 5.0 / 6.0)?,
                    gradient,
                    0.75,
                )?;
                device.adam_step(weight, gradient, &second, AdamStep { rate: 0.5, epsilon: 0.0625 })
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
                device.weighted_sum((&device.sum_of_squares(x)?, 1.0), (&device.sum(x)?, 1.0))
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
                device.plane_sums((x, Some(own)), Some((y, Some(shared))), 0.5)
            },
        );
        // The sum is a fresh tensor, so it is overwritten in place.
        check(
            "scaled planes",
            dims,
            &|[x, y, own, shared]| x.clone() + y * 0.5 + (x - shared) * own,
            &|device, [x, y, own, shared]| {
                device.add_scaled_planes(device.add(x.clone(), y, 0.5)?, (x, Some(shared)), own)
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
