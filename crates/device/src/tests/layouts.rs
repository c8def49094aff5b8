//! Operations on one another's outputs, whose layouts a GPU chooses and whose memory it reuses.
//!
//! burn's fused kernels go wrong on some of these, without `gpu::fusion`.

use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;

use super::*;
use crate::{ConvConfig, UnaryOp};

const SHAPES: [Dims; 6] =
    [[3, 1, 4, 4], [3, 4, 1, 1], [1, 4, 4, 4], [3, 4, 1, 4], [3, 4, 4, 1], [1, 1, 4, 4]];

fn pointwise(device: &Device, x: &RawTensor, weight: &RawTensor) -> Result<RawTensor> {
    device.conv(x, weight, None, ConvConfig::zeros(1, 0), 1.0)
}

fn burns(x: Tensor<4>, weight: Tensor<4>) -> Tensor<4> {
    conv2d(x, weight, None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1))
}

#[test]
fn a_convolutions_output_with_sides_of_one_can_be_overwritten_in_place() {
    for case in cases("in place", 1).take(1) {
        for output @ [samples, channels, height, width] in SHAPES {
            let dims = [[samples, 4, height, width], [channels, 4, 1, 1], output];
            let difference = |device: &Device, [x, weight, other]: &[RawTensor; 3]| {
                let y = pointwise(device, x, weight)?;
                device.verify(&[x])?;
                let subtract = |[y, other]: [Tensor<4>; 2]| y - other;
                device.evaluate(&subtract, &[y, other.clone()], output)
            };
            let expected = |cpu: &Device, inputs: &[RawTensor; 3]| {
                cpu.evaluate(
                    &|[x, weight, other]: [Tensor<4>; 3]| burns(x, weight) - other,
                    inputs,
                    output,
                )
            };
            case.compare("difference", dims, expected, difference);
        }
    }
}

/// As in HiSD's L1 loss on grey images: burn negates the target in the kernel that blends the
/// features, so it takes on their layout.
#[test]
fn a_tensor_that_shared_a_kernel_with_a_wider_one_can_be_overwritten_in_place() {
    for case in cases("shared kernel", 1).take(1) {
        let dims = [[2, 8, 8, 8], [8, 8, 1, 1], [2, 1, 8, 8], [2, 1, 8, 8]];
        let errors = |device: &Device, [x, hidden, image, target]: &[RawTensor; 4]| {
            let [a, b] = [pointwise(device, x, hidden)?, pointwise(device, x, hidden)?];
            device.verify(&[&a, &b])?;
            let features = device.weighted_sum((&a, 0.5), (&b, 0.25))?;
            let negated = device.scale(target.clone(), -1.0)?;
            device.verify(&[&features])?;
            let add = |[image, negated]: [Tensor<4>; 2]| (image + negated).abs();
            device.evaluate(&add, &[image.clone(), negated], dims[3])
        };
        let expected = |cpu: &Device, [.., image, target]: &[RawTensor; 4]| {
            cpu.unary(cpu.add(image.clone(), target, -1.0)?, UnaryOp::Abs)
        };
        case.compare("errors", dims, expected, errors);
    }
}
