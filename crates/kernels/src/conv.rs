//! Convolution and its two gradients, as matrix products over cache-sized tiles of columns.

use std::ops::Range;

use super::Real;
use super::columns::{Tap, segments};
use super::copy::copy;
use super::matmul::{FEW_ROWS, PANEL, Packing};
use super::matrix::{Matrix, SharedOutput, Target, written_by};
use super::threads::{block, filled, runs, share, workers_for};
use crate::{ConvConfig, ConvShape};

/// A tile of this many elements stays in a core's second-level cache.
const TILE_ELEMENTS: usize = 72 << 10;
const MOST_PANELS: usize = 8;
/// Input channels are taken in blocks of about this many matrix rows.
const BLOCK_ROWS: usize = 256;
/// With few columns the work is reading the weight, which goes faster in long runs.
const LONG_BLOCK_ROWS: usize = 2048;
/// Smaller images share a tile, so that the weight is read less often.
const LARGE_IMAGE: usize = 256;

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
    pub(super) config: ConvConfig,
}

/// How one kernel divides its work: blocks of channels by tiles of columns.
struct Tiling {
    channels: usize,
    blocks: usize,
    columns: usize,
}

impl Convolution {
    pub fn new(shape: ConvShape) -> Self {
        let ConvShape { input: [samples, inputs, height, width], weight: [.., kernel], config } =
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
            config,
        }
    }

    pub fn forward<T: Real>(&self, x: &[T], weight: &[T], bias: Option<&[T]>, scale: T) -> Vec<T> {
        let (tiling, tiles) = self.forward_tiling();
        let taps = self.taps();
        let pixels = self.output_pixels();
        let depth = self.input_blocks(1).channels;
        let filters = self.filters(weight);
        let scratch = || (Packing::new(), self.forward_buffers().map(|len| vec![T::zero(); len]));
        let write = |output: &SharedOutput<T>| {
            share(tiles * tiling.blocks, scratch, |(packing, [patches, product]), task| {
                let columns = block(task / tiling.blocks, tiling.columns, self.columns());
                let channels = block(task % tiling.blocks, tiling.channels, self.outputs);
                for inputs in runs(0..self.inputs, depth) {
                    packing.multiply(
                        Target::new(product, channels.len(), columns.len(), columns.len()),
                        inputs.start > 0,
                        scale,
                        filters.part(channels.clone(), inputs.start * taps..inputs.end * taps),
                        self.unfold(x, inputs, columns.clone(), patches),
                    );
                }
                for segment in segments(columns.clone(), pixels) {
                    for (channel, row) in channels.clone().zip(product.chunks(columns.len())) {
                        let start = (segment.sample * self.outputs + channel) * pixels
                            + segment.pixels.start;
                        // SAFETY: each task has its own pair of channel block and tile of columns.
                        let target = unsafe { output.part(start, segment.pixels.len()) };
                        let bias = bias.map_or(T::zero(), |bias| bias[channel]);
                        target
                            .iter_mut()
                            .zip(&row[segment.offset..])
                            .for_each(|(y, &sum)| *y = sum + bias);
                    }
                }
            })
        };
        // SAFETY: the tasks cover every channel of every column.
        unsafe { written_by(self.columns() * self.outputs, write) }
    }

    pub fn input_gradient<T: Real>(&self, weight: &[T], upstream: &[T], scale: T) -> Vec<T> {
        let (tiling, group_size) = self.input_gradient_tiling();
        let taps = self.taps();
        let pixels = self.output_pixels();
        let plane = self.height * self.width;
        let mut gradient = filled(self.samples * self.inputs * plane, T::zero());
        let output = SharedOutput::new(&mut gradient);
        let scratch =
            || (Packing::new(), self.input_gradient_buffers().map(|len| vec![T::zero(); len]));
        let tasks = self.samples.div_ceil(group_size) * tiling.blocks;
        share(tasks, scratch, |(packing, [patches, turned, gathered]), task| {
            let samples = block(task / tiling.blocks, group_size, self.samples);
            let channels = block(task % tiling.blocks, tiling.channels, self.inputs);
            let filters = self
                .filters(weight)
                .part(0..self.outputs, channels.start * taps..channels.end * taps);
            for columns in runs(samples.start * pixels..samples.end * pixels, tiling.columns) {
                let rows = filters.columns;
                let count = columns.len();
                let upstream = self.gather(upstream, columns.clone(), gathered);
                let target = Target::new(patches, rows, count, count);
                if self.has_few_columns() {
                    let product = Target::new(turned, count, rows, rows);
                    packing.multiply(product, false, scale, upstream.transposed(), filters);
                    copy(Matrix::new(turned, count, rows, rows).transposed(), target, false);
                } else {
                    packing.multiply(target, false, scale, filters.transposed(), upstream);
                }
                for segment in segments(columns, pixels) {
                    let start = (segment.sample * self.inputs + channels.start) * plane;
                    // SAFETY: each task has its own pair of channel block and group of samples.
                    let planes = unsafe { output.part(start, channels.len() * plane) };
                    for (index, tap) in Tap::all(self, segment.pixels.clone()).enumerate() {
                        for (channel, plane) in planes.chunks_exact_mut(plane).enumerate() {
                            let start = (channel * taps + index) * count + segment.offset;
                            tap.fold(&mut patches[start..][..segment.pixels.len()], plane);
                        }
                    }
                }
            }
        });
        gradient
    }

    pub fn add_weight_gradient<T: Real>(&self, total: &mut [T], x: &[T], upstream: &[T], scale: T) {
        let tiling = self.input_blocks(1);
        let taps = self.taps();
        let output = SharedOutput::new(total);
        let scratch =
            || (Packing::new(), self.weight_gradient_buffers().map(|len| vec![T::zero(); len]));
        share(tiling.blocks, scratch, |(packing, [patches, turned, gathered]), task| {
            let channels = block(task, tiling.channels, self.inputs);
            let start = channels.start * taps;
            let rows = channels.len() * taps;
            for columns in runs(0..self.columns(), tiling.columns) {
                let patches =
                    self.unfold(x, channels.clone(), columns.clone(), patches).transposed();
                let upstream = self.gather(upstream, columns, gathered);
                // SAFETY: each task has its own block of input channels.
                let mut target =
                    unsafe { output.block(start, self.outputs, rows, self.inputs * taps) };
                if !self.has_few_columns() {
                    packing.multiply(target, true, scale, upstream, patches);
                    continue;
                }
                // A few filters at a time, which walks along the gradient's rows.
                copy(patches, Target::new(turned, patches.rows, rows, rows), false);
                let patches = Matrix::new(turned, patches.rows, rows, rows);
                for filters in runs(0..self.outputs, FEW_ROWS / 2) {
                    let upstream = upstream.part(filters.clone(), 0..upstream.columns);
                    packing.multiply(target.part(filters, 0..rows), true, scale, upstream, patches);
                }
            }
        });
    }

    /// The elements that [`Self::forward`] allocates besides its result.
    pub fn forward_workspace(&self) -> usize {
        let (tiling, tiles) = self.forward_tiling();
        workers_for(tiles * tiling.blocks) * self.forward_buffers().iter().sum::<usize>()
    }

    pub fn input_gradient_workspace(&self) -> usize {
        let (tiling, group_size) = self.input_gradient_tiling();
        workers_for(self.samples.div_ceil(group_size) * tiling.blocks)
            * self.input_gradient_buffers().iter().sum::<usize>()
    }

    pub fn weight_gradient_workspace(&self) -> usize {
        workers_for(self.input_blocks(1).blocks)
            * self.weight_gradient_buffers().iter().sum::<usize>()
    }

    /// Whether each tap sees the whole image shifted, with zeros coming in.
    pub(super) fn only_shifts(&self) -> bool {
        let ConvConfig { stride, padding, reflects, .. } = self.config;
        stride == 1 && self.kernel == 2 * padding + 1 && !reflects
    }

    fn forward_buffers(&self) -> [usize; 2] {
        let (Tiling { channels, columns, .. }, _) = self.forward_tiling();
        [self.input_blocks(1).channels * self.taps() * columns, channels * columns]
    }

    fn input_gradient_buffers(&self) -> [usize; 3] {
        self.gradient_buffers(self.input_gradient_tiling().0)
    }

    fn weight_gradient_buffers(&self) -> [usize; 3] {
        self.gradient_buffers(self.input_blocks(1))
    }

    /// The buffer lengths for the patches, their transpose, and the gathered gradient.
    fn gradient_buffers(&self, Tiling { channels, columns, .. }: Tiling) -> [usize; 3] {
        let patches = channels * self.taps() * columns;
        let is_in_place = self.samples == 1 || self.output_pixels().is_multiple_of(columns);
        [
            patches,
            if self.has_few_columns() { patches } else { 0 },
            if is_in_place { 0 } else { self.outputs * columns },
        ]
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

    fn has_few_columns(&self) -> bool {
        self.columns() <= FEW_ROWS
    }

    /// The columns in a tile: a power of two, which divides most images evenly.
    fn tile_columns(&self, rows: usize) -> usize {
        let panels = (TILE_ELEMENTS / rows / PANEL).clamp(1, MOST_PANELS);
        let most = if self.output_pixels() >= LARGE_IMAGE {
            1 << self.output_pixels().ilog2()
        } else {
            self.columns()
        };
        (PANEL << panels.ilog2()).min(most)
    }

    /// Output channels are split only when there are too few tiles for the threads.
    fn forward_tiling(&self) -> (Tiling, usize) {
        let threads = rayon::current_num_threads();
        let rows = self.outputs.max(self.input_blocks(1).channels * self.taps());
        let columns =
            self.tile_columns(rows).min(self.columns().div_ceil(threads).next_multiple_of(PANEL));
        let tiles = self.columns().div_ceil(columns);
        let channels = self.outputs.div_ceil(threads.div_ceil(tiles));
        (Tiling { channels, blocks: self.outputs.div_ceil(channels), columns }, tiles)
    }

    /// The tiling, and the number of samples in a task: enough to fill a tile.
    fn input_gradient_tiling(&self) -> (Tiling, usize) {
        let group_size = (self.input_blocks(1).columns / self.output_pixels()).max(1);
        (self.input_blocks(self.samples.div_ceil(group_size)), group_size)
    }

    /// Blocks of input channels, enough to busy every thread if each block makes `tasks_each` tasks.
    fn input_blocks(&self, tasks_each: usize) -> Tiling {
        let for_threads = rayon::current_num_threads().div_ceil(tasks_each);
        let rows = if self.has_few_columns() { LONG_BLOCK_ROWS } else { BLOCK_ROWS };
        let blocks = (self.inputs * self.taps()).div_ceil(rows).next_multiple_of(for_threads);
        let mut channels = self.inputs.div_ceil(blocks);
        if channels > 8 {
            channels = channels.next_multiple_of(16).min(self.inputs);
        }
        Tiling {
            channels,
            blocks: self.inputs.div_ceil(channels),
            columns: self.tile_columns(channels * self.taps()),
        }
    }

    fn filters<'a, T>(&self, weight: &'a [T]) -> Matrix<'a, T> {
        let rows = self.inputs * self.taps();
        Matrix::new(weight, self.outputs, rows, rows)
    }

    fn unfold<'a, T: Real>(
        &self,
        x: &'a [T],
        channels: Range<usize>,
        columns: Range<usize>,
        patches: &'a mut [T],
    ) -> Matrix<'a, T> {
        let taps = self.taps();
        let plane = self.height * self.width;
        if taps == 1
            && self.only_shifts()
            && let Some(whole) = self.in_place(x, self.inputs, &columns)
        {
            return whole.part(channels, 0..columns.len());
        }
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

    /// Some columns of the output's gradient, with one row for each channel.
    fn gather<'a, T: Real>(
        &self,
        y: &'a [T],
        columns: Range<usize>,
        gathered: &'a mut [T],
    ) -> Matrix<'a, T> {
        if let Some(matrix) = self.in_place(y, self.outputs, &columns) {
            return matrix;
        }
        let pixels = self.output_pixels();
        let channels = 0..self.outputs;
        let mut target = Target::new(gathered, self.outputs, columns.len(), columns.len());
        for segment in segments(columns.clone(), pixels) {
            let planes = Matrix::new(
                &y[segment.sample * self.outputs * pixels..],
                self.outputs,
                pixels,
                pixels,
            );
            let place = segment.offset..segment.offset + segment.pixels.len();
            copy(
                planes.part(channels.clone(), segment.pixels),
                target.part(channels.clone(), place),
                false,
            );
        }
        Matrix::new(gathered, self.outputs, columns.len(), columns.len())
    }

    /// Columns that lie in one sample of a tensor of the output's size need no copy.
    fn in_place<'a, T>(
        &self,
        values: &'a [T],
        channels: usize,
        columns: &Range<usize>,
    ) -> Option<Matrix<'a, T>> {
        let pixels = self.output_pixels();
        let sample = columns.start / pixels;
        let first = columns.start % pixels;
        (first + columns.len() <= pixels).then(|| {
            Matrix::new(
                &values[sample * channels * pixels + first..],
                channels,
                columns.len(),
                pixels,
            )
        })
    }
}
