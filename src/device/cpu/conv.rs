//! Convolution and its two gradients, as matrix products over cache-sized tiles of columns.

use std::ops::Range;

use super::Real;
use super::columns::{Tap, segments};
use super::matmul::{Matrix, multiply, packing_space};
use super::threads::{SharedOutput, block, share, workers_for};
use crate::device::backend::{ConvShape, Window};

/// A tile of this many elements stays in a core's second-level cache.
const TILE_ELEMENTS: usize = 48 << 10;
/// Tiles are whole multiples of the widest `gemm` micro-kernel.
const TILE_STEP: usize = 48;
/// The gradients work on blocks of input channels with about this many matrix rows.
const BLOCK_ROWS: usize = 288;

#[derive(Clone, Copy)]
pub struct Convolution {
    samples: usize,
    inputs: usize,
    outputs: usize,
    pub(super) height: usize,
    pub(super) width: usize,
    output_height: usize,
    pub(super) output_width: usize,
    pub(super) kernel: usize,
    pub(super) window: Window,
}

/// How one kernel divides its work: blocks of channels by tiles of columns.
struct Tiling {
    channels: usize,
    blocks: usize,
    columns: usize,
}

impl Convolution {
    pub fn new(shape: ConvShape) -> Self {
        let ConvShape { input: [samples, inputs, height, width], weight: [.., kernel], window } =
            shape;
        let [_, outputs, output_height, output_width] = shape.output();
        Self {
            samples,
            inputs,
            outputs,
            height,
            width,
            output_height,
            output_width,
            kernel,
            window,
        }
    }

    pub fn forward<T: Real>(&self, x: &[T], weight: &[T], bias: Option<&[T]>, scale: T) -> Vec<T> {
        let (tiling, tiles) = self.forward_tiling();
        let (rows, pixels) = (self.inputs * self.taps(), self.output_pixels());
        let mut y = vec![T::zero(); self.columns() * self.outputs];
        let output = SharedOutput::new(&mut y);
        let scratch = || [rows, tiling.channels].map(|rows| vec![T::zero(); rows * tiling.columns]);
        share(tiles * tiling.blocks, scratch, |[patches, product], task| {
            let columns = block(task / tiling.blocks, tiling.columns, self.columns());
            let channels = block(task % tiling.blocks, tiling.channels, self.outputs);
            let filters = Matrix::new(&weight[channels.start * rows..], channels.len(), rows, rows);
            multiply(
                product,
                false,
                scale,
                filters,
                self.unfold(x, 0..self.inputs, columns.clone(), patches),
            );
            for segment in segments(columns.clone(), pixels) {
                for (channel, row) in channels.clone().zip(product.chunks(columns.len())) {
                    let start =
                        (segment.sample * self.outputs + channel) * pixels + segment.pixels.start;
                    // SAFETY: each task has its own pair of channel block and tile of columns.
                    let target = unsafe { output.part(start, segment.pixels.len()) };
                    let bias = bias.map_or(T::zero(), |bias| bias[channel]);
                    target
                        .iter_mut()
                        .zip(&row[segment.offset..])
                        .for_each(|(y, &sum)| *y = sum + bias);
                }
            }
        });
        y
    }

    pub fn input_gradient<T: Real>(&self, weight: &[T], upstream: &[T], scale: T) -> Vec<T> {
        let (tiling, group_size) = self.input_gradient_tiling();
        let (taps, pixels, plane) = (self.taps(), self.output_pixels(), self.height * self.width);
        let mut gradient = vec![T::zero(); self.samples * self.inputs * plane];
        let output = SharedOutput::new(&mut gradient);
        let scratch = || {
            [tiling.channels * taps, self.outputs]
                .map(|rows| vec![T::zero(); rows * tiling.columns])
        };
        share(
            self.samples.div_ceil(group_size) * tiling.blocks,
            scratch,
            |[patches, gathered], task| {
                let samples = block(task / tiling.blocks, group_size, self.samples);
                let channels = block(task % tiling.blocks, tiling.channels, self.inputs);
                let filters = &weight[channels.start * taps..];
                let filters =
                    Matrix::new(filters, self.outputs, channels.len() * taps, self.inputs * taps);
                for columns in tiles(samples.start * pixels..samples.end * pixels, tiling.columns) {
                    multiply(
                        patches,
                        false,
                        scale,
                        filters.transposed(),
                        self.gather(upstream, columns.clone(), gathered),
                    );
                    for segment in segments(columns.clone(), pixels) {
                        let start = (segment.sample * self.inputs + channels.start) * plane;
                        // SAFETY: each task has its own pair of channel block and group of samples.
                        let planes = unsafe { output.part(start, channels.len() * plane) };
                        for (index, tap) in Tap::all(self, segment.pixels.clone()).enumerate() {
                            for (channel, plane) in planes.chunks_exact_mut(plane).enumerate() {
                                let start =
                                    (channel * taps + index) * columns.len() + segment.offset;
                                tap.fold(&mut patches[start..][..segment.pixels.len()], plane);
                            }
                        }
                    }
                }
            },
        );
        gradient
    }

    pub fn add_weight_gradient<T: Real>(&self, total: &mut [T], x: &[T], upstream: &[T], scale: T) {
        let (tiling, taps) = (self.input_blocks(1), self.taps());
        let output = SharedOutput::new(total);
        let rows = tiling.channels * taps;
        let lengths = [rows * tiling.columns, self.outputs * tiling.columns, rows * self.outputs];
        let scratch = || lengths.map(|len| vec![T::zero(); len]);
        share(tiling.blocks, scratch, |[patches, gathered, sums], task| {
            let channels = block(task, tiling.channels, self.inputs);
            // The product is formed transposed, so that `gemm` repacks the smaller operand.
            for columns in tiles(0..self.columns(), tiling.columns) {
                let patches = self.unfold(x, channels.clone(), columns.clone(), patches);
                let upstream = self.gather(upstream, columns.clone(), gathered);
                multiply(sums, columns.start > 0, scale, patches, upstream.transposed());
            }
            for filter in 0..self.outputs {
                // SAFETY: each task has its own block of input channels.
                let target = unsafe {
                    output
                        .part((filter * self.inputs + channels.start) * taps, channels.len() * taps)
                };
                let sums = sums[filter..].iter().step_by(self.outputs);
                target.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
            }
        });
    }

    /// The elements that [`Self::forward`] allocates besides its result.
    pub fn forward_workspace(&self) -> usize {
        let (Tiling { channels, blocks, columns }, tiles) = self.forward_tiling();
        let rows = self.inputs * self.taps();
        workers_for(tiles * blocks)
            * ((rows + channels) * columns + packing_space(channels, rows, columns))
    }

    pub fn input_gradient_workspace(&self) -> usize {
        let (Tiling { channels, blocks, columns }, group_size) = self.input_gradient_tiling();
        let rows = channels * self.taps();
        let each = (rows + self.outputs) * columns + packing_space(rows, self.outputs, columns);
        workers_for(self.samples.div_ceil(group_size) * blocks) * each
    }

    pub fn weight_gradient_workspace(&self) -> usize {
        let Tiling { channels, blocks, columns } = self.input_blocks(1);
        let rows = channels * self.taps();
        let buffers = (rows + self.outputs) * columns + rows * self.outputs;
        workers_for(blocks) * (buffers + packing_space(rows, columns, self.outputs))
    }

    /// Whether each tap sees the whole image shifted, with zeros coming in.
    pub(super) fn only_shifts(&self) -> bool {
        let Window { stride, padding, reflects, .. } = self.window;
        stride == 1 && self.kernel == 2 * padding + 1 && !reflects
    }

    fn taps(&self) -> usize {
        self.kernel * self.kernel
    }

    fn output_pixels(&self) -> usize {
        self.output_height * self.output_width
    }

    fn columns(&self) -> usize {
        self.samples * self.output_pixels()
    }

    fn tile_columns(&self, rows: usize) -> usize {
        ((TILE_ELEMENTS / rows / TILE_STEP).clamp(2, 20) * TILE_STEP).min(self.columns())
    }

    /// Output channels are split only when there are too few tiles for the threads.
    fn forward_tiling(&self) -> (Tiling, usize) {
        let columns = self.tile_columns(self.inputs * self.taps());
        let tiles = self.columns().div_ceil(columns);
        let channels = self.outputs.div_ceil(rayon::current_num_threads().div_ceil(tiles));
        (Tiling { channels, blocks: self.outputs.div_ceil(channels), columns }, tiles)
    }

    /// Also gives the samples in a task: enough to fill a tile.
    fn input_gradient_tiling(&self) -> (Tiling, usize) {
        let group_size = (self.input_blocks(1).columns / self.output_pixels()).max(1);
        (self.input_blocks(self.samples.div_ceil(group_size)), group_size)
    }

    /// Blocks of input channels, enough to busy every thread if each block makes `tasks_each` tasks.
    fn input_blocks(&self, tasks_each: usize) -> Tiling {
        let for_threads = rayon::current_num_threads().div_ceil(tasks_each);
        let blocks = (self.inputs * self.taps()).div_ceil(BLOCK_ROWS).next_multiple_of(for_threads);
        let channels = self.inputs.div_ceil(blocks);
        Tiling {
            channels,
            blocks: self.inputs.div_ceil(channels),
            columns: self.tile_columns(channels * self.taps()),
        }
    }

    fn unfold<'a, T: Real>(
        &self,
        x: &[T],
        channels: Range<usize>,
        columns: Range<usize>,
        patches: &'a mut [T],
    ) -> Matrix<'a, T> {
        let (taps, plane) = (self.taps(), self.height * self.width);
        for segment in segments(columns.clone(), self.output_pixels()) {
            let planes = &x[(segment.sample * self.inputs + channels.start) * plane..]
                [..channels.len() * plane];
            for (index, tap) in Tap::all(self, segment.pixels.clone()).enumerate() {
                for (channel, plane) in planes.chunks_exact(plane).enumerate() {
                    let start = (channel * taps + index) * columns.len() + segment.offset;
                    tap.unfold(plane, &mut patches[start..][..segment.pixels.len()]);
                }
            }
        }
        Matrix::new(patches, channels.len() * taps, columns.len(), columns.len())
    }

    /// Some columns of an array shaped like the output, with one row for each channel.
    fn gather<'a, T: Real>(
        &self,
        y: &[T],
        columns: Range<usize>,
        gathered: &'a mut [T],
    ) -> Matrix<'a, T> {
        let pixels = self.output_pixels();
        for segment in segments(columns.clone(), pixels) {
            let planes = y[segment.sample * self.outputs * pixels..].chunks_exact(pixels);
            for (row, plane) in
                gathered.chunks_exact_mut(columns.len()).zip(planes).take(self.outputs)
            {
                row[segment.offset..][..segment.pixels.len()]
                    .copy_from_slice(&plane[segment.pixels.clone()]);
            }
        }
        Matrix::new(gathered, self.outputs, columns.len(), columns.len())
    }
}

fn tiles(columns: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    columns.clone().step_by(size).map(move |start| start..columns.end.min(start + size))
}
