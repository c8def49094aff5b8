//! Convolutions and their three gradients.

use burn::tensor::module::conv2d;
use burn::tensor::ops::{ConvOptions, PadMode};

use super::*;
use crate::ConvConfig;

#[test]
fn convolution_and_its_gradients_match_burn() {
    for case in cases("conv", 60) {
        let kernel = case.pick("kernel", &[1, 3, 3, 4, 5]);
        let padding = case.pick("padding", &[0, kernel / 2, kernel / 2, kernel - 1]);
        let config = ConvConfig {
            stride: case.pick("stride", &[1, 1, 2]),
            padding,
            reflects: case.pick("reflects", &[0, 1]) == 1,
            half: None,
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
fn convolutions_from_many_channels_to_a_few_match_burn() {
    for case in cases("narrowing", 1).filter(|case| !case.device.is_on_gpu()) {
        check_convolution(&case, [2, 20, 13, 17], [3, 20, 7, 7], ConvConfig::reflecting(1, 3));
        check_convolution(&case, [3, 33, 9, 7], [1, 33, 4, 4], ConvConfig::zeros(1, 1));
        check_convolution(&case, [1, 16, 40, 31], [4, 16, 3, 3], ConvConfig::zeros(1, 1));
        check_convolution(&case, [2, 16, 8, 8], [2, 16, 2, 2], ConvConfig::zeros(1, 0));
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
        device: crate::gpu::testing::gpu_with_budget(128 * gantrain_host::size::MIB),
        key: RngKey::new(1),
    };
    check_convolution(&case, [5, 16, 64, 48], [2, 16, 3, 3], ConvConfig::zeros(1, 1));
    check_convolution(&case, [1, 16, 150, 96], [2, 16, 3, 3], ConvConfig::zeros(1, 1));
}

/// These serve a card without cuDNN when TF32 is off, and they are what cuDNN is checked against.
#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs wgpu; see scripts/test-gpu"]
fn burns_direct_kernels_match_its_cpu_ones() {
    let case =
        Case { device: crate::gpu::testing::wgpu_with_direct_kernels(), key: RngKey::new(1) };
    check_convolution(&case, [2, 8, 10, 12], [16, 8, 4, 4], ConvConfig::zeros(2, 1));
    check_convolution(&case, [3, 2, 9, 7], [5, 2, 3, 3], ConvConfig::reflecting(1, 1));
    check_convolution(&case, [1, 3, 8, 10], [2, 3, 3, 3], ConvConfig::zeros(2, 1));
}
