//! Convolutions in burn's kernels, with a workspace that is bounded whichever one autotune picks.
//!
//! Autotune runs every candidate, and some unfold the whole input into a matrix nine times its
//! size. So the input gradient is a forward convolution, which has no such candidate, and the
//! weight gradient is summed over pieces.
//!
//! Operands are always f32: some of burn's kernels would sum 16-bit ones in 16 bits.

use std::ops::Range;

use burn::backend::Cube;
use burn::tensor::Tensor;
use burn::tensor::module::conv2d_weight_backward;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn_cubecl::kernel::conv::{
    ConvStrategy, ConvTranspose2dStrategy, conv_forward, conv_transpose2d,
};
use burn_cubecl::tensor::CubeTensor;
use gantrain_kernels::{ConvConfig, ConvShape};

use super::memory::Gpu;
use crate::backend::{ConvPass, Kernels};
use crate::gpu_memory::ALIGNMENT;
use crate::{Dims, RawTensor};

/// burn pads rows to a power of two from this to the alignment.
const SHORTEST_ROW: usize = 16;
/// Tensor-core kernels pad the channels to a multiple of at most this.
const CHANNEL_STEP: usize = 8;
/// burn sums a weight gradient in up to this many parts, of at least this many rows.
const MOST_PARTS: usize = 64;
const ROWS_PER_PART: usize = 2048;

fn options(ConvConfig { stride, padding, .. }: ConvConfig) -> ConvOptions<2> {
    ConvOptions::new([stride; 2], [padding; 2], [1; 2], 1)
}

fn primitive(tensor: Tensor<4>) -> CubeTensor {
    tensor.try_into_primitive::<Cube>().expect("the tensor is on a GPU")
}

/// The memory of one of burn's tensors. A row is either the width or the channels.
fn footprint(dims @ [_, channels, _, width]: Dims) -> u64 {
    let elements = dims.iter().fold(1, |elements: u64, &dim| elements.saturating_mul(dim as u64));
    let with_rows_of = |row: usize| {
        let padded = (4 * row).next_power_of_two().clamp(SHORTEST_ROW, ALIGNMENT as usize);
        let alignment = if row == 1 { 4 } else { padded };
        (elements / row as u64).saturating_mul((4 * row).next_multiple_of(alignment) as u64)
    };
    with_rows_of(channels).max(with_rows_of(width)).saturating_add(ALIGNMENT)
}

fn forward(x: Tensor<4>, weight: Tensor<4>, options: ConvOptions<2>, is_direct: bool) -> Tensor<4> {
    let strategy = if is_direct { ConvStrategy::Direct } else { ConvStrategy::Autotune };
    let y = conv_forward(primitive(x), primitive(weight), None, options, strategy);
    Tensor::from_primitive::<Cube>(y.expect("burn's direct kernel takes any shape"))
}

/// The convolution that gives the input's gradient, if there is one.
fn mirrored(shape: ConvShape) -> Option<ConvShape> {
    let [outputs, inputs, kernel, _] = shape.weight;
    let padding =
        (kernel - 1).checked_sub(shape.config.padding).filter(|_| shape.config.stride == 1)?;
    Some(ConvShape {
        input: shape.output(),
        weight: [inputs, outputs, kernel, kernel],
        config: ConvConfig { padding, ..shape.config },
    })
}

fn input_gradient(
    shape: ConvShape,
    [weight, upstream]: [Tensor<4>; 2],
    is_direct: bool,
) -> Tensor<4> {
    if let Some(mirrored) = mirrored(shape) {
        let weight = weight.flip([2, 3]).swap_dims(0, 1);
        return forward(upstream, weight, options(mirrored.config), is_direct);
    }
    let ConvConfig { stride, padding, .. } = shape.config;
    let uncovered =
        [2, 3].map(|axis| (shape.input[axis] + 2 * padding - shape.weight[axis]) % stride);
    let options = ConvTransposeOptions::new([stride; 2], [padding; 2], uncovered, [1; 2], 1);
    let strategy =
        if is_direct { ConvTranspose2dStrategy::Direct } else { ConvTranspose2dStrategy::Autotune };
    let gradient =
        conv_transpose2d(primitive(upstream), primitive(weight), None, options, strategy);
    Tensor::from_primitive::<Cube>(gradient.expect("burn's direct kernel takes any shape"))
}

/// The weight gradient as a convolution over samples, whose kernel is the output's gradient.
fn direct_weight_gradient(
    [.., height, width]: Dims,
    [x, upstream]: [Tensor<4>; 2],
    options: ConvOptions<2>,
) -> Tensor<4> {
    let options = ConvOptions::new_with_padding([1; 2], options.padding, options.stride, 1);
    let sums = forward(x.swap_dims(0, 1), upstream.swap_dims(0, 1), options, true);
    sums.swap_dims(0, 1).narrow(2, 0, height).narrow(3, 0, width)
}

fn forward_workspace(shape: ConvShape) -> u64 {
    let reordered = |mut dims: Dims| {
        let padded = dims[1].next_multiple_of(CHANNEL_STEP);
        let copies = if padded == dims[1] { 1 } else { 2 };
        dims[1] = padded;
        copies * footprint(dims)
    };
    // The result is made dense afterwards, and a 1×1 convolution's is a matrix product first.
    let results = if shape.weight[2] == 1 { 2 } else { 1 };
    reordered(shape.input) + 3 * reordered(shape.weight) + results * footprint(shape.output())
}

impl Gpu {
    /// The direct kernels are slow, but need no tuning and never use TF32.
    pub(super) fn convolve_in_burn(
        &self,
        pass: ConvPass,
        shape: ConvShape,
        operands: [&RawTensor; 2],
        is_direct: bool,
    ) -> RawTensor {
        let [a, b] = operands.map(|operand| self.to_burn(operand));
        self.wrap(match pass {
            ConvPass::Forward => forward(a, b, options(shape.config), is_direct),
            ConvPass::InputGradient => input_gradient(shape, [a, b], is_direct),
            ConvPass::WeightGradient => self.weight_gradient(shape, [a, b], is_direct),
        })
    }

    pub(super) fn burn_workspace(&self, pass: ConvPass, shape: ConvShape) -> u64 {
        match (pass, mirrored(shape)) {
            (ConvPass::Forward, _) => forward_workspace(shape),
            (ConvPass::InputGradient, Some(mirrored)) => forward_workspace(mirrored),
            (ConvPass::InputGradient, None) => {
                2 * unfolded_bytes(shape) + forward_workspace(shape) + footprint(shape.input)
            }
            (ConvPass::WeightGradient, _) => self.weight_gradient_workspace(shape),
        }
    }

    fn weight_gradient_workspace(&self, shape: ConvShape) -> u64 {
        let (samples, rows) = self.piece_size(shape);
        let [_, inputs, _, width] = shape.input;
        let ConvConfig { stride, padding, .. } = shape.config;
        let height = (rows - 1) * stride + shape.weight[2];
        let piece = ConvShape {
            input: [samples, inputs, height, width + 2 * padding],
            config: ConvConfig::zeros(stride, 0),
            ..shape
        };
        let parts = (samples * rows * shape.output()[3] / ROWS_PER_PART).min(MOST_PARTS) as u64;
        2 * unfolded_bytes(piece)
            + 3 * (footprint(piece.input) + footprint(piece.output()))
            + (parts + 3) * footprint(shape.weight)
    }

    fn weight_gradient(
        &self,
        shape: ConvShape,
        [x, upstream]: [Tensor<4>; 2],
        is_direct: bool,
    ) -> Tensor<4> {
        let [batch, _, height, _] = shape.output();
        let (samples, rows) = self.piece_size(shape);
        let places = runs(batch, samples)
            .flat_map(|own| runs(height, rows).map(move |rows| (own.clone(), rows)));
        let pieces = places.map(|(samples, rows)| {
            let (input_rows, options) = rows_read(shape, &rows);
            let x = part(&x, &samples, &input_rows);
            let upstream = part(&upstream, &samples, &rows);
            if is_direct {
                return direct_weight_gradient(shape.weight, [x, upstream], options);
            }
            // The weight is passed only for its shape.
            conv2d_weight_backward(x, Tensor::empty(shape.weight, &self.device), upstream, options)
        });
        pieces.reduce(|total, piece| total + piece).expect("a batch is not empty")
    }

    /// The number of samples and of output rows in a piece. Powers of two limit the number of
    /// shapes to autotune.
    fn piece_size(&self, shape: ConvShape) -> (usize, usize) {
        let [samples, _, height, _] = shape.output();
        let row_bytes = unfolded_bytes(shape) / (samples * height) as u64;
        let rows = (self.largest_unfolded() / row_bytes).max(1) as usize;
        // A band of rows must reach past the padding.
        let can_band = shape.config.padding < shape.weight[2].min(shape.input[2]);
        match rows / height {
            whole if whole >= samples => (samples, height),
            0 if can_band => (1, 1 << rows.ilog2()),
            whole => (1 << whole.max(1).ilog2(), height),
        }
    }
}

fn unfolded_bytes(shape: ConvShape) -> u64 {
    let [samples, _, height, width] = shape.output();
    let [_, inputs, kernel, _] = shape.weight;
    4 * (samples * height * width) as u64
        * (inputs * kernel * kernel).next_multiple_of(CHANNEL_STEP) as u64
}

fn runs(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |start| start..total.min(start + size))
}

/// The input rows that some output rows read, and the padding that they still need.
fn rows_read(shape: ConvShape, rows: &Range<usize>) -> (Range<usize>, ConvOptions<2>) {
    let ConvConfig { stride, padding, .. } = shape.config;
    let height = shape.input[2];
    if rows.len() == shape.output()[2] {
        return (0..height, options(shape.config));
    }
    let start = rows.start * stride;
    let end = (rows.end - 1) * stride + shape.weight[2];
    let above = padding.saturating_sub(start);
    let below = end.saturating_sub(height + padding);
    let options =
        ConvOptions::new_with_padding([stride; 2], [(above, below), (padding, padding)], [1; 2], 1);
    (start + above - padding..end - below - padding, options)
}

fn part(tensor: &Tensor<4>, samples: &Range<usize>, rows: &Range<usize>) -> Tensor<4> {
    let [all_samples, channels, all_rows, width] = tensor.dims();
    if (samples.len(), rows.len()) == (all_samples, all_rows) {
        return tensor.clone();
    }
    tensor.clone().slice([samples.clone(), 0..channels, rows.clone(), 0..width])
}
