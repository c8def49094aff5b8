//! Filters, warps and bias with activation, against their definitions written out in loops.

use gantrain_kernels::{reflect, warp_filter, warp_output};

use super::*;
use crate::{Activation, Axis, BiasAct, BiasActGradient, Fir};

/// An output pixel, an input pixel of the same feature map, and the weight between them.
type Term = (usize, usize, f64);

/// Applies the sparse matrix of each sample to its feature maps, or else its transpose.
fn linear(
    cpu: &Device,
    x: &RawTensor,
    output: Dims,
    is_adjoint: bool,
    terms: &dyn Fn(usize) -> Vec<Term>,
) -> Result<RawTensor> {
    let (values, [samples, channels, height, width]) = (cpu.to_vec(x), output);
    let (from, to) = (values.len() / samples / channels, height * width);
    let mut sums = vec![0.0; samples * channels * to];
    for sample in 0..samples {
        for (a, b, weight) in terms(sample) {
            let (target, source) = if is_adjoint { (b, a) } else { (a, b) };
            for plane in sample * channels..(sample + 1) * channels {
                sums[plane * to + target] += weight * values[plane * from + source];
            }
        }
    }
    cpu.tensor_from_fn(output, |sample, index| sums[sample * channels * to + index])
}

fn product(rows: &[Term], columns: &[Term], [output_width, width]: [usize; 2]) -> Vec<Term> {
    let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
    Vec::from_iter(pairs.map(|(y, x)| (y.0 * output_width + x.0, y.1 * width + x.1, y.2 * x.2)))
}

#[test]
fn a_filter_and_its_adjoint_match_their_definition() {
    for case in cases("filter", 60) {
        let [height, width] = ["height", "width"].map(|side| case.pick(side, &[1, 4, 9, 70, 130]));
        let dims = [case.pick("samples", &[1, 3]), case.pick("channels", &[1, 2]), height, width];
        let len = case.pick("taps", &[1, 3, 4, 4, 6, 12]);
        let [up, down] = ["up", "down"].map(|rate| case.pick(rate, &[1, 1, 2, 2, 3]));
        let fir = Fir {
            taps: std::array::from_fn(
                |at| if at < len { case.key.at(at).uniform() - 0.3 } else { 0.0 },
            ),
            len,
            up,
            down,
            padding: ["top", "left"].map(|side| case.pick(side, &[0, 1, 2, 3, 4, 17]) as isize - 2),
            size: [height, width]
                .map(|side| (side * up / down + case.pick("more", &[0, 1, 5])).max(1)),
        };
        let [rows, columns] = [0, 1].map(|axis| {
            let all = (0..fir.size[axis]).flat_map(|place| (0..len).map(move |tap| (place, tap)));
            Vec::from_iter(all.filter_map(|(place, tap)| {
                let at = (place * down + tap).checked_add_signed(-fir.padding[axis])?;
                (at % up == 0 && at / up < dims[2 + axis]).then_some((
                    place,
                    at / up,
                    fir.taps[tap],
                ))
            }))
        });
        let terms = |_| product(&rows, &columns, [fir.size[1], width]);
        let output = fir.output(dims);
        case.compare(
            "filter",
            [dims],
            |cpu, [x]| linear(cpu, x, output, false, &terms),
            |device, [x]| device.filter(x, &fir),
        );
        case.compare(
            "adjoint filter",
            [output],
            |cpu, [x]| linear(cpu, x, dims, true, &terms),
            |device, [x]| device.filter(x, &fir.adjoint(dims)),
        );
    }
}

/// Pads by `len − 1` on each side, doubles, and reads that linearly at a distance from the centre.
fn warp_weights(place: usize, len: usize, distance: f64) -> Vec<Term> {
    let (margin, filter) = (len - 1, warp_filter());
    let position = 2.0 * (distance + 1.5 * margin as f64);
    let mut terms = Vec::new();
    for doubled in (0..2 * (len + 2 * margin)).filter(|&own| (own as f64 - position).abs() < 1.0) {
        for pixel in 0..len + 2 * margin {
            let Some(tap) = filter.get((doubled + 5).wrapping_sub(2 * pixel)) else { continue };
            let weight = 2.0 * tap * (1.0 - (doubled as f64 - position).abs());
            terms.push((place, reflect(pixel as isize - margin as isize, len), weight));
        }
    }
    terms
}

#[test]
fn a_warp_and_its_adjoint_match_their_definition() {
    for case in cases("warp", 16) {
        let [height, width] = ["height", "width"].map(|side| case.pick(side, &[1, 4, 11, 16]));
        let dims = [3, case.pick("channels", &[1, 3]), height, width];
        // The first sample's matrix has no inverse.
        let entry = |sample: usize, at: usize| match (sample, at) {
            (0, 0 | 1) => 0.0,
            _ => {
                (case.key.at(sample).at(at).normal() * if at % 3 == 2 { 512.0 } else { 64.0 })
                    .round()
                    / 64.0
            }
        };
        let output @ [.., rows, columns] = warp_output(dims);
        let terms = |sample| {
            let of_pixel = |place: usize| {
                let x = ((place % columns) as f64 - width as f64 - 5.0) / 2.0;
                let y = ((place / columns) as f64 - height as f64 - 5.0) / 2.0;
                let along =
                    |at| entry(sample, at) * x + entry(sample, at + 1) * y + entry(sample, at + 2);
                let down = warp_weights(place / columns, height, along(3));
                product(&down, &warp_weights(place % columns, width, along(0)), [columns, width])
            };
            (0..rows * columns).flat_map(of_pixel).collect()
        };
        let matrices = |device: &Device| device.tensor_from_fn([3, 1, 2, 3], entry);
        case.compare(
            "warp",
            [dims],
            |cpu, [x]| linear(cpu, x, output, false, &terms),
            |device, [x]| device.warp(x, &matrices(device)?),
        );
        case.compare(
            "adjoint warp",
            [output],
            |cpu, [x]| linear(cpu, x, dims, true, &terms),
            |device, [x]| device.warp_gradient(dims, x, &matrices(device)?),
        );
    }
}

#[test]
fn bias_with_activation_and_its_gradients_match_burn() {
    let activation = Activation { slope: 0.25, gain: 1.5, limit: 2.0 };
    let whole = |[x, scale, noise, strength, bias]: [Tensor<4>; 5]| {
        let sum = x * scale + noise * strength + bias;
        (burn::tensor::activation::leaky_relu(sum, 0.25) * 1.5).clamp(-2.0, 2.0)
    };
    for case in cases("bias_act", 12) {
        let [height, width] = ["height", "width"].map(|side| case.pick(side, &[1, 4, 7, 150]));
        let (samples, channels) = (case.pick("samples", &[1, 3]), case.pick("channels", &[2, 5]));
        let (dims, planes) = ([samples, channels, height, width], [samples, channels, 1, 1]);
        let inputs = [dims, planes, [samples, 1, height, width], [1; 4], [1, channels, 1, 1], dims];
        let forward = |device: &Device, [x, rest @ .., _]: &[RawTensor; 6]| {
            let [scale, noise, strength, bias] = rest.each_ref().map(Some);
            device.bias_act(x.clone(), BiasAct { scale, noise, strength, bias }, activation)
        };
        case.compare(
            "bias_act",
            inputs,
            |cpu, [own @ .., _]| cpu.evaluate(&whole, own, dims),
            forward,
        );

        let join = |device: &Device, parts: [RawTensor; 4]| {
            let parts = parts.map(|part| part.clone().reshape([part.elements(), 1, 1, 1]));
            device.cat(Axis::Samples, &parts.each_ref().map(|part| (part, 0..part.samples())))
        };
        let expected = |cpu: &Device, [own @ .., upstream]: &[RawTensor; 6]| {
            join(
                cpu,
                [0, 1, 3, 4].map(|of| gradient(cpu, &whole, own.each_ref(), of, upstream).unwrap()),
            )
        };
        case.compare(
            "bias_act's gradients",
            inputs,
            expected,
            |device, all @ [x, scale, noise, .., upstream]| {
                let [scale, x, noise] = [scale, x, noise].map(Some);
                let saved = BiasActGradient {
                    output: &forward(device, all)?,
                    scale,
                    has_bias: true,
                    x,
                    noise,
                };
                let (of_x, sums) = device.bias_act_gradient(upstream.clone(), saved, activation)?;
                let [bias, scale, noise] = sums.map(Option::unwrap);
                join(device, [of_x, scale, device.sum(&noise)?, device.channel_sums(&bias)?])
            },
        );
    }
}
