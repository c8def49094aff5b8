//! Convolutions on a GPU, with a workspace that is bounded whichever kernel autotune picks.
//!
//! Autotune runs every candidate, and some unfold the whole input into a matrix nine times its
//! size. So the input gradient is a forward convolution, which has no such candidate, and the
//! weight gradient is summed over pieces.

use std::ops::Range;

use burn::tensor::module::{conv_transpose2d, conv2d, conv2d_weight_backward};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, Tensor};
use gantrain_kernels::{ConvConfig, ConvShape, Resampling};

use super::memory::Gpu;
use super::resample;
use crate::backend::Backend;

/// Tensor-core kernels pad the channels to a multiple of at most this.
const CHANNEL_STEP: usize = 8;
/// burn sums a weight gradient in up to this many parts, of at least this many rows.
const MOST_PARTS: usize = 64;
const ROWS_PER_PART: usize = 2048;

fn options(ConvConfig { stride, padding, .. }: ConvConfig) -> ConvOptions<2> {
    ConvOptions::new([stride; 2], [padding; 2], [1; 2], 1)
}

/// Runs `convolve` in bf16 if `config.in_bf16` is set.
fn in_precision(
    config: ConvConfig,
    operands: [Tensor<4>; 2],
    convolve: impl FnOnce([Tensor<4>; 2]) -> Tensor<4>,
) -> Tensor<4> {
    if config.in_bf16 {
        convolve(operands.map(|operand| operand.cast(DType::BF16))).cast(DType::F32)
    } else {
        convolve(operands)
    }
}

/// burn pads only with zeros, so a reflecting convolution is this padding and then a plain one.
fn reflection(shape: ConvShape) -> Option<(Resampling, ConvShape)> {
    let [.., height, width] = shape.input;
    let ConvConfig { stride, padding, reflects, .. } = shape.config;
    let size = [height, width].map(|side| side + 2 * padding);
    let padding = Resampling { size, stride: 1, taps: 1, margin: padding };
    reflects.then(|| {
        (
            padding,
            ConvShape {
                input: padding.output(shape.input),
                config: ConvConfig { stride, padding: 0, reflects: false, ..shape.config },
                ..shape
            },
        )
    })
}

pub fn forward(
    shape: ConvShape,
    x: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<4>>,
    scale: f64,
) -> Tensor<4> {
    if let Some((padding, plain)) = reflection(shape) {
        return forward(plain, resample::forward(x, padding), weight, bias, scale);
    }
    in_precision(shape.config, [x, weight * scale], |[x, weight]| {
        let bias = bias.map(|bias| bias.reshape([shape.weight[0]]).cast(x.dtype()));
        conv2d(x, weight, bias, options(shape.config))
    })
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

pub fn input_gradient(
    shape: ConvShape,
    weight: Tensor<4>,
    upstream: Tensor<4>,
    scale: f64,
) -> Tensor<4> {
    if let Some((padding, plain)) = reflection(shape) {
        return resample::gradient(
            shape.input,
            input_gradient(plain, weight, upstream, scale),
            padding,
        );
    }
    if let Some(mirrored) = mirrored(shape) {
        return forward(mirrored, upstream, weight.flip([2, 3]).swap_dims(0, 1), None, scale);
    }
    let ConvConfig { stride, padding, .. } = shape.config;
    let uncovered =
        [2, 3].map(|axis| (shape.input[axis] + 2 * padding - shape.weight[axis]) % stride);
    let options = ConvTransposeOptions::new([stride; 2], [padding; 2], uncovered, [1; 2], 1);
    in_precision(shape.config, [upstream, weight * scale], |[upstream, weight]| {
        conv_transpose2d(upstream, weight, None, options)
    })
}

impl Gpu {
    /// The `workspace` of a convolution that pads with zeros, extended to one that reflects.
    pub(super) fn with_padding(
        &self,
        shape: ConvShape,
        workspace: fn(&Self, ConvShape) -> u64,
    ) -> u64 {
        // The bf16 copies of the operands and the result come on top, though the kernel's own shrink.
        let casts = u64::from(shape.config.in_bf16)
            * (self.footprint(shape.input) + self.footprint(shape.output()))
            / 2;
        casts
            + match reflection(shape) {
                Some((_, plain)) => workspace(self, plain) + 2 * self.footprint(plain.input),
                None => workspace(self, shape),
            }
    }

    pub(super) fn forward_workspace(&self, shape: ConvShape) -> u64 {
        let reordered = |mut dims: [usize; 4]| {
            let padded = dims[1].next_multiple_of(CHANNEL_STEP);
            let copies = if padded == dims[1] { 1 } else { 2 };
            dims[1] = padded;
            copies * self.footprint(dims)
        };
        // A 1×1 convolution is a matrix product, whose bias is added afterwards.
        let product = if shape.weight[2] == 1 { self.footprint(shape.output()) } else { 0 };
        reordered(shape.input) + 3 * reordered(shape.weight) + product
    }

    pub(super) fn input_gradient_workspace(&self, shape: ConvShape) -> u64 {
        match mirrored(shape) {
            Some(mirrored) => self.forward_workspace(mirrored),
            None => {
                2 * unfolded_bytes(shape)
                    + self.forward_workspace(shape)
                    + self.footprint(shape.output())
            }
        }
    }

    pub(super) fn weight_gradient_workspace(&self, shape: ConvShape) -> u64 {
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
            + 3 * (self.footprint(piece.input) + self.footprint(piece.output()))
            + (parts + 2) * self.footprint(shape.weight)
    }

    pub(super) fn weight_gradient(
        &self,
        shape: ConvShape,
        mut total: Tensor<4>,
        x: Tensor<4>,
        upstream: Tensor<4>,
        scale: f64,
    ) -> Tensor<4> {
        if let Some((padding, plain)) = reflection(shape) {
            return self.weight_gradient(
                plain,
                total,
                resample::forward(x, padding),
                upstream,
                scale,
            );
        }
        let [batch, _, height, _] = shape.output();
        let (samples, rows) = self.piece_size(shape);
        for samples in runs(batch, samples) {
            for rows in runs(height, rows) {
                let (input_rows, options) = rows_read(shape, &rows);
                let x = part(&x, &samples, &input_rows);
                let upstream = part(&upstream, &samples, &rows);
                // The weight is passed only for its shape.
                let piece = in_precision(shape.config, [x, upstream], |[x, upstream]| {
                    conv2d_weight_backward(
                        x.clone(),
                        total.clone().cast(x.dtype()),
                        upstream,
                        options,
                    )
                });
                total = total + piece * scale;
            }
        }
        total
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
