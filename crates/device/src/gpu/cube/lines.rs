//! Softmax and pixel norm, which scale each line along an axis by sums over that line.

use cubecl::prelude::*;

use super::{BLOCK, addressing, block_for, grid, over_block};
use crate::gpu::buffers::Buffer;
use crate::{Axis, Dims};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Softmax,
    /// Takes the output, and then the gradient.
    SoftmaxGradient,
    PixelNorm,
    /// Takes the input, and then the gradient.
    PixelNormGradient,
}

#[cube]
fn over_line(value: f32, #[comptime] threads: usize, #[comptime] is_maximum: bool) -> f32 {
    if comptime![threads == 1] { value } else { over_block(value, threads, is_maximum) }
}

/// So many `threads` share a line, whose elements are `step` apart.
#[cube(launch_unchecked, address_type = "dynamic")]
fn normalising(
    inputs: &Sequence<Box<[f32]>>,
    output: &mut [f32],
    lines: usize,
    len: usize,
    step: usize,
    epsilon: f32,
    #[comptime] kind: Kind,
    #[comptime] threads: usize,
) {
    let x = &inputs[0usize];
    let upstream = &inputs[comptime![inputs.len() - 1]];
    let line = ABSOLUTE_POS / threads;
    let origin = line / step * len * step + line % step;
    let start = origin + ABSOLUTE_POS % threads * step;
    let end = select(line < lines, origin + len * step, 0usize);
    let stride = threads * step;

    let mut largest = f32::min_value();
    if comptime![kind == Kind::Softmax] {
        for at in range_stepped(start, end, stride) {
            largest = largest.max(x[at]);
        }
        largest = over_line(largest, threads, true);
    }
    let mut own = 0f32;
    let mut mixed = 0f32;
    for at in range_stepped(start, end, stride) {
        if comptime![kind == Kind::Softmax] {
            own += (x[at] - largest).exp();
        } else {
            own += x[at] * x[at];
            mixed += x[at] * upstream[at];
        }
    }
    if comptime![kind != Kind::SoftmaxGradient] {
        own = over_line(own, threads, false);
    }
    if comptime![inputs.len() == 2] {
        mixed = over_line(mixed, threads, false);
    }
    let count = f32::cast_from(len);
    let scale = 1.0 / (own / count + epsilon).sqrt();
    for at in range_stepped(start, end, stride) {
        output[at] = match comptime![kind] {
            Kind::Softmax => (x[at] - largest).exp() / own,
            Kind::SoftmaxGradient => (upstream[at] - mixed) * x[at],
            Kind::PixelNorm => x[at] * scale,
            Kind::PixelNormGradient => {
                (upstream[at] - x[at] * scale * (mixed / count * scale)) * scale
            }
        };
    }
}

pub fn normalise(
    client: &Client,
    (kind, epsilon): (Kind, f64),
    inputs: &[&Buffer],
    (dims, axis): (Dims, Axis),
    output: &Buffer,
) {
    assert!(inputs.iter().all(|input| input.len == output.len));
    let len = dims[axis as usize];
    let step: usize = dims[axis as usize + 1..].iter().product();
    // Neighbouring threads must read neighbouring elements.
    let (threads, block) = if step == 1 { (block_for(len), block_for(len)) } else { (1, BLOCK) };
    let lines = output.len / len;
    let (count, dim) = grid(client, lines * threads, block);
    // SAFETY: all buffers have `lines` lines of `len` elements, and spare threads have empty ranges.
    unsafe {
        normalising::launch_unchecked(
            client,
            count,
            dim,
            addressing([output]).max(AddressType::from_len(2 * lines * threads)),
            inputs.iter().map(|input| input.arg()).collect(),
            output.arg(),
            lines,
            len,
            step,
            epsilon as f32,
            kind,
            threads,
        )
    }
}
