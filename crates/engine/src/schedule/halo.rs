//! Which operations can be computed on some rows of a picture, and which rows they read for that.
//!
//! A tile with its halo goes through the same kernel as a whole picture, padding included. The rows
//! that this pads at a cut are wrong, and are cropped.

use std::ops::Range;

use gantrain_graph::ir::{Axis, Node, Op, node};

/// How many of the first inputs the operation takes tile by tile, or `None` if it runs whole.
pub fn tiled_inputs(own: &Node) -> Option<usize> {
    Some(match own.op {
        Op::Input(_) => 0,
        Op::Broadcast => usize::from(node(&own.inputs[0]).dims[2] == own.dims[2]),
        Op::WeightedSum(..) | Op::Mul | Op::Cat(Axis::Channels | Axis::Columns) => 2,
        Op::BiasAct { has_noise, .. } => 1 + usize::from(has_noise),
        Op::Conv { .. }
        | Op::Filter(_)
        | Op::LeakyRelu(_)
        | Op::Unary(_)
        | Op::Scale(_)
        | Op::Shift(_)
        | Op::ScaleShift { .. }
        | Op::Dropout { .. }
        | Op::Narrow(Axis::Channels | Axis::Columns, _)
        | Op::Upsample2x
        | Op::AvgPool2x
        | Op::Resample(_)
        | Op::Softmax(Axis::Columns)
        | Op::Normalize { .. }
        | Op::AdaIn
        | Op::PixelNorm { .. }
        | Op::Detach => 1,
        _ if is_reduction(&own.op) => 1,
        _ => return None,
    })
}

/// Whether the result is a sum over the pixels, to which each tile adds its share.
pub fn is_reduction(op: &Op) -> bool {
    matches!(op, Op::SpatialMean | Op::SpatialVariance | Op::SquaredNorm)
}

/// The rows that an operation reads, and those that it makes of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach {
    pub reads: Range<usize>,
    pub makes: Range<usize>,
}

/// What it takes to get the `wanted` rows of the result right.
pub fn reach(own: &Node, wanted: Range<usize>) -> Reach {
    let input = |index: usize| node(&own.inputs[index]).dims;
    match own.op {
        Op::Conv { config, is_transposed: true, .. } => {
            let (height, kernel, stride) = (input(0)[2], input(1)[2], config.stride);
            let first = (wanted.start + config.padding + 1).saturating_sub(kernel).div_ceil(stride);
            let start = first.min(wanted.start / stride).min(height - 1);
            let end = (wanted.end - 1 + config.padding) / stride + 1;
            let end = end.max(height.saturating_sub((own.dims[2] - wanted.end) / stride));
            let end = end.clamp(start + 1, height);
            Reach {
                reads: start..end,
                makes: start * stride..own.dims[2] - (height - end) * stride,
            }
        }
        Op::Conv { config, .. } => {
            let (kernel, stride) = (input(1)[2], config.stride);
            let reads = window(&wanted, [kernel, stride, config.padding], input(0)[2]);
            let count = (reads.len() + 2 * config.padding - kernel) / stride + 1;
            Reach { makes: reads.start / stride..reads.start / stride + count, reads }
        }
        Op::Resample(own) => {
            let reads = window(&wanted, [own.taps, own.stride, own.margin], input(0)[2]);
            Reach { makes: reads.start / own.stride..wanted.end, reads }
        }
        Op::Filter(ref fir) => {
            let first_from =
                |position: usize| position.saturating_add_signed(-fir.padding[0]).div_ceil(fir.up);
            let start = first_from(wanted.start * fir.down).min(input(0)[2] - 1);
            let end = first_from((wanted.end - 1) * fir.down + fir.len);
            Reach { reads: start..end.clamp(start + 1, input(0)[2]), makes: wanted }
        }
        Op::Upsample2x => {
            let reads = wanted.start / 2..wanted.end.div_ceil(2);
            Reach { makes: 2 * reads.start..2 * reads.end, reads }
        }
        Op::AvgPool2x => Reach { reads: 2 * wanted.start..2 * wanted.end, makes: wanted },
        _ => Reach { reads: wanted.clone(), makes: wanted },
    }
}

/// The rows that a sliding window reads, with those that the edges reflect. They start at a
/// multiple of the stride, so that the window stops where it does in the whole picture.
fn window(wanted: &Range<usize>, sizes: [usize; 3], height: usize) -> Range<usize> {
    let [taps, stride, padding] = sizes.map(|size| size as isize);
    let last_row = height as isize - 1;
    let top = wanted.start as isize * stride - padding;
    let bottom = (wanted.end as isize - 1) * stride - padding + taps - 1;
    let first = top.min(2 * last_row - bottom).max(0) / stride * stride;
    first as usize..bottom.max(-top).min(last_row) as usize + 1
}
