//! Operations on one another's outputs, which a GPU defers, fuses and computes in place.

use super::*;
use crate::{Affine, Axis, UnaryOp};

/// A seeded program that takes, shares and drops tensors at random, so that some are overwritten
/// while queued work still reads them. Its results are joined into one tensor.
fn tangle(device: &Device, key: RngKey, inputs: &[RawTensor; 4]) -> Result<RawTensor> {
    let dims = inputs[0].dims();
    let mut large = inputs[..2].to_vec();
    let mut small = inputs[2..].to_vec();
    for step in 0..24 {
        let pick = |name, count: usize| key.at(step).named(name).below(count as u64) as usize;
        let x = match pick("takes", 4) {
            0 => large[pick("x", large.len())].clone(),
            1 if large.len() > 2 => large.remove(pick("x", large.len())),
            _ if large.len() > 2 => large.pop().unwrap(),
            _ => large[1].clone(),
        };
        let other = &large[pick("other", large.len())];
        let part = small[pick("part", small.len())].clone();
        let y = match pick("op", 8) {
            0 => device.add(x, other, -0.5)?,
            1 => device.unary_backward(x, other, UnaryOp::Tanh)?,
            2 => device.affine(x, Affine::shift(&part))?,
            3 => device.weighted_sum((&x, 0.5), (other, 0.25))?,
            4 => device.add(device.expand(&part, dims)?, &x, 1.0)?,
            5 => {
                let share = ((dims[2] * dims[3]) as f64).recip();
                let means = device.spatial_sums((&x, Some(&part)), None, share)?;
                small.push(device.affine(means, Affine::shift(&small[1]))?);
                x
            }
            6 => {
                small.push(device.unary(device.scale(part, 0.75)?, UnaryOp::Sigmoid)?);
                device.affine(x, Affine::scale(&small[small.len() - 1]))?
            }
            _ => device.unary(x, UnaryOp::Silu)?,
        };
        large.push(y);
    }
    let flat = Vec::from_iter(
        large.iter().chain(&small).map(|x| x.clone().reshape([x.elements(), 1, 1, 1])),
    );
    device.cat(Axis::Samples, &Vec::from_iter(flat.iter().map(|x| (x, 0..x.elements()))))
}

#[test]
fn tangled_programs_match_the_cpus_in_f64() {
    for (number, case) in cases("tangle", 4).enumerate() {
        // Large with and without whole vectors, and small.
        let dims = [[2, 5, 64, 60], [3, 7, 41, 39], [2, 3, 4, 4]][number % 3];
        let inputs = [dims, dims, [dims[0], dims[1], 1, 1], [1, dims[1], 1, 1]];
        let run = |device: &Device, inputs: &_| tangle(device, case.key, inputs);
        case.compare("tangle", inputs, run, run);
    }
}

#[test]
fn expanding_and_its_gradient_match_burn() {
    let dims = [3, 4, 5, 8];
    for case in cases("expand", 1).take(1) {
        for own in [[1; 4], [3, 1, 1, 1], [1, 4, 1, 1], [1, 4, 5, 8], [3, 1, 5, 8], [1, 1, 5, 1]] {
            let expand = |[x]: [Tensor<4>; 1]| x.expand(dims) * 1.0;
            let expected = |cpu: &Device, x: &_| cpu.evaluate(&expand, x, dims);
            case.compare("expand", [own], expected, |device, [x]| device.expand(x, dims));
            case.compare(
                "its gradient",
                [own, dims],
                |cpu, [x, upstream]| gradient(cpu, &expand, [x], 0, upstream),
                |device, [_, upstream]| device.sum_to(upstream, own),
            );
        }
    }
}

/// A GPU shares each of these sums among several blocks.
#[test]
fn long_sums_and_lines_match_the_cpus_in_f64() {
    for case in cases("long", 1).take(1) {
        let dims = [2, 2, 150, 600];
        let sums = |device: &Device, [x]: &[RawTensor; 1]| {
            let squares = device.unary(x.clone(), UnaryOp::Square)?;
            let total = device.sum_of_squares(&[x, &squares, &device.channel_sums(x)?])?;
            let sums = device.spatial_sums((x, None), Some((x, None)), 1.0)?;
            let sums = device.affine(sums, Affine::shift(&device.channel_sums(&squares)?))?;
            device.affine(sums, Affine::shift(&total))
        };
        case.compare("sums", [dims], sums, sums);
        let rows = |device: &Device, [x]: &[RawTensor; 1]| device.softmax(x.clone(), Axis::Columns);
        case.compare("softmax", [[1, 2, 3, 700]], rows, rows);
    }
}

/// The stand-in computes nothing. `scripts/test-gpu` assembles what this compiles, for each card.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs the stand-in driver"]
fn the_stand_in_compiles_every_kernel() {
    use crate::{Draw, Fir, Function, Half, SavedTensor};

    let gpu = Device::gpu_for_tests().unwrap();
    assert_eq!(gpu.error_against_f64().unwrap(), 1.0);
    let mut x = gpu.pixels([1, 2, 160, 120], &[&[0; 38400]], &mut None).unwrap();
    for function in [Function::Gelu, Function::Softplus, Function::Clamp(0.0, 1.0)] {
        let op = UnaryOp::Function(function);
        x = gpu.unary_backward(gpu.unary(x.clone(), op).unwrap(), &x, op).unwrap();
    }
    let mask = gpu.draw(x.dims(), 0, Draw::AtLeast(RngKey::new(0), 0.5)).unwrap();
    x = gpu.transpose(&gpu.cat(Axis::Channels, &[(&x, 0..1), (&mask, 0..1)]).unwrap()).unwrap();
    x = gpu.pixel_norm_gradient(&x, &gpu.unary(x.clone(), UnaryOp::Tanh).unwrap(), 1.0).unwrap();
    let fir = Fir { taps: [0.25; 12], len: 4, up: 2, down: 1, padding: [2; 2], size: [240, 320] };
    x = gpu.filter(&gpu.filter(&x, &fir).unwrap(), &fir.adjoint(x.dims())).unwrap();
    let matrices = gpu.tensor_from_fn([1, 1, 2, 3], |_, at| f64::from(at % 4 == 0)).unwrap();
    x = gpu.warp_gradient(x.dims(), &gpu.warp(&x, &matrices).unwrap(), &matrices).unwrap();
    for half in [Half::Bf16, Half::Fp16] {
        let saved = SavedTensor::from(gpu.round(x.clone(), Some(half)).unwrap());
        saved.pack(&gpu).unwrap();
        assert_eq!(saved.to_vec(&gpu), [0.0; 38400]);
    }
}
