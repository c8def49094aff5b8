//! Transforms blocks of tiles from a tensor's feature maps to the Winograd points, and back.
//!
//! The pixels pass through a channels-last staging buffer (`stage`), so that one vector holds the
//! same pixel of several channels whatever the image's size.

use std::marker::PhantomData;
use std::ops::Range;

use super::transform::{Lanes, POINTS, SIDE, Transform, from_points, to_points};
use crate::copy::copy;
use crate::matmul::LANES;
use crate::matrix::{Matrix, SharedOutput, Target};
use crate::threads::vectorised;
use crate::{Real, reflect};

/// A box of tiles.
#[derive(Clone)]
pub struct Block {
    pub samples: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Block {
    pub fn tiles(&self) -> usize {
        self.samples.len() * self.rows.len() * self.columns.len()
    }
}

/// For each point, a matrix whose rows are whole vectors.
pub struct Spectra<T> {
    values: Vec<Lanes<T>>,
    row_stride: usize,
    point_stride: usize,
}

/// Odd strides spread the rows and the points over the sets of the cache.
fn strides(rows: usize, vectors: usize) -> [usize; 2] {
    [vectors | 1, (rows * (vectors | 1)) | 1]
}

/// The length of a [`Spectra`], in vectors.
pub fn spectra_len(rows: usize, vectors: usize) -> usize {
    POINTS * strides(rows, vectors)[1]
}

impl<T: Real> Spectra<T> {
    pub fn new(rows: usize, vectors: usize) -> Self {
        let [row_stride, point_stride] = strides(rows, vectors);
        Self { values: vec![Lanes::zero(); POINTS * point_stride], row_stride, point_stride }
    }

    pub fn matrix(&self, point: usize, rows: usize, vectors: usize) -> Matrix<'_, T> {
        let values = Lanes::flat(&self.values[point * self.point_stride..]);
        Matrix::new(values, rows, vectors * LANES, self.row_stride * LANES)
    }

    pub fn target(&mut self, point: usize, rows: usize, vectors: usize) -> Target<'_, T> {
        let values = Lanes::flat_mut(&mut self.values[point * self.point_stride..]);
        Target::new(values, rows, vectors * LANES, self.row_stride * LANES)
    }

    /// One vector's value at each point.
    #[inline(always)]
    pub fn reader(&self, row: usize, vector: usize) -> impl Fn(usize) -> Lanes<T> {
        let values = &self.values[row * self.row_stride + vector..];
        let stride = self.point_stride;
        #[inline(always)]
        move |point| values[point * stride]
    }

    #[inline(always)]
    fn writer(&mut self, row: usize, vector: usize) -> impl FnMut(usize, Lanes<T>) {
        let values = &mut self.values[row * self.row_stride + vector..];
        let stride = self.point_stride;
        #[inline(always)]
        move |point, value| values[point * stride] = value
    }
}

/// How the tiles lie on a convolution's input or output. A stride of 2 makes four phases of each
/// channel, which count as channels of a convolution of stride 1.
pub struct Side<F> {
    pub channels: usize,
    pub size: [usize; 2],
    /// The side of an output tile.
    pub step: usize,
    pub stride: usize,
    pub padding: usize,
    pub reflects: bool,
    pub transform: PhantomData<fn() -> F>,
}

/// The pixels that a block's tiles cover along one axis.
struct Span {
    /// The first pixel's index in the image, which is negative in the padding.
    first: isize,
    len: usize,
    /// The places in the staging buffer that are inside the image.
    inside: Range<usize>,
    /// A place in the staging buffer in the padding, and the one that it reflects.
    reflections: [Option<(usize, usize)>; 2],
}

impl Span {
    fn in_image(&self, place: usize) -> usize {
        place.wrapping_add_signed(self.first)
    }
}

impl<F: Transform> Side<F> {
    /// The number of groups of [`LANES`] channels.
    pub fn groups(&self) -> usize {
        self.channels.div_ceil(LANES)
    }

    pub fn sample_len(&self) -> usize {
        self.channels * self.pixels()
    }

    pub fn phases(&self) -> usize {
        self.stride * self.stride
    }

    /// The vectors in the staging buffer, for a block of this many rows and columns of tiles.
    pub fn stage_len(&self, tiles: [usize; 2]) -> usize {
        tiles.map(|tiles| self.covered_by(tiles)).iter().product()
    }

    /// Fills a row of `spectra` for each tile, with a vector for each phase of each group.
    pub fn load<T: Real>(
        &self,
        values: &[T],
        block: &Block,
        groups: Range<usize>,
        stage: &mut [Lanes<T>],
        spectra: &mut Spectra<T>,
    ) {
        let [down, across] = &self.spans(block);
        let stage = &mut stage[..down.len * across.len];
        // Zero padding is never written over, so once serves every group and sample.
        for (y, line) in stage.chunks_exact_mut(across.len).enumerate() {
            let inside = if down.inside.contains(&y) { across.inside.clone() } else { 0..0 };
            line[..inside.start].fill(Lanes::zero());
            line[inside.end..].fill(Lanes::zero());
        }
        self.for_each_group(block, groups, |first_tile, first_vector, channels, start| {
            if channels < LANES {
                stage.fill(Lanes::zero());
            }
            for y in down.inside.clone() {
                let line = &mut stage[y * across.len..][..across.len];
                let pixels = &values[start + self.line_start(down, across, y)..];
                let planes = Matrix::new(pixels, channels, across.inside.len(), self.pixels());
                let inside = Lanes::flat_mut(&mut line[across.inside.clone()]);
                copy(
                    planes.transposed(),
                    Target::new(inside, planes.columns, channels, LANES),
                    false,
                );
                across.reflections.iter().flatten().for_each(|&(to, from)| line[to] = line[from]);
            }
            for &(to, from) in down.reflections.iter().flatten() {
                stage.copy_within(from * across.len..(from + 1) * across.len, to * across.len);
            }
            vectorised(
                #[inline(always)]
                || {
                    self.for_each_tile(
                        block,
                        across.len,
                        #[inline(always)]
                        |tile, phase, corner| {
                            let square = &stage[corner..];
                            to_points::<F, T>(
                                #[inline(always)]
                                |y, x| square[(y * across.len + x) * self.stride],
                                spectra.writer(first_tile + tile, first_vector + phase),
                            )
                        },
                    )
                },
            );
        });
    }

    /// The adjoint of [`Self::load`], plus a bias. Where tiles overlap, it adds to `output`.
    ///
    /// # Safety
    ///
    /// No other thread may be using the pixels that the block covers in these groups.
    pub unsafe fn store<T: Real>(
        &self,
        spectra: &Spectra<T>,
        block: &Block,
        groups: Range<usize>,
        bias: Option<&[T]>,
        stage: &mut [Lanes<T>],
        output: &SharedOutput<T>,
    ) {
        let [down, across] = &self.spans(block);
        let stage = &mut stage[..down.len * across.len];
        let overlaps = F::LEN == SIDE;
        self.for_each_group(block, groups, |first_tile, first_vector, channels, start| {
            let first_channel = start / self.pixels() % self.channels;
            let bias =
                bias.map_or(Lanes::zero(), |bias| Lanes::of(&bias[first_channel..][..channels]));
            vectorised(
                #[inline(always)]
                || {
                    if overlaps {
                        stage.fill(bias);
                    }
                    self.for_each_tile(
                        block,
                        across.len,
                        #[inline(always)]
                        |tile, phase, corner| {
                            let square = &mut stage[corner..];
                            from_points::<F, T>(
                                spectra.reader(first_tile + tile, first_vector + phase),
                                #[inline(always)]
                                |y, x, value| {
                                    let pixel = &mut square[(y * across.len + x) * self.stride];
                                    *pixel = value + if F::LEN == SIDE { *pixel } else { bias };
                                },
                            )
                        },
                    )
                },
            );
            for &(from, to) in down.reflections.iter().flatten() {
                for x in 0..across.len {
                    stage[to * across.len + x] =
                        stage[to * across.len + x] + stage[from * across.len + x];
                }
            }
            for y in down.inside.clone() {
                let line = &mut stage[y * across.len..][..across.len];
                across
                    .reflections
                    .iter()
                    .flatten()
                    .for_each(|&(from, to)| line[to] = line[to] + line[from]);
                let inside = Lanes::flat(&line[across.inside.clone()]);
                let pixels = Matrix::new(inside, across.inside.len(), channels, LANES).transposed();
                let start = start + self.line_start(down, across, y);
                // SAFETY: these are pixels that the block covers, which the caller keeps for this thread.
                let planes =
                    unsafe { output.block(start, channels, pixels.columns, self.pixels()) };
                copy(pixels, planes, overlaps);
            }
        });
    }

    /// `visit` gets the first row and vector in the spectra, the number of channels, and where
    /// their feature maps start.
    fn for_each_group(
        &self,
        block: &Block,
        groups: Range<usize>,
        mut visit: impl FnMut(usize, usize, usize, usize),
    ) {
        for (index, sample) in block.samples.clone().enumerate() {
            for group in groups.clone() {
                visit(
                    index * block.rows.len() * block.columns.len(),
                    (group - groups.start) * self.phases(),
                    LANES.min(self.channels - group * LANES),
                    (sample * self.channels + group * LANES) * self.pixels(),
                );
            }
        }
    }

    /// `visit` gets the tile's number in one sample of the block, the phase, and its corner in the
    /// staging buffer.
    #[inline(always)]
    fn for_each_tile(
        &self,
        block: &Block,
        line: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        for row in 0..block.rows.len() {
            for column in 0..block.columns.len() {
                let corner = (row * line + column) * self.step * self.stride;
                for phase in 0..self.phases() {
                    visit(
                        row * block.columns.len() + column,
                        phase,
                        corner + phase / 2 * line + phase % 2,
                    );
                }
            }
        }
    }

    fn pixels(&self) -> usize {
        self.size[0] * self.size[1]
    }

    fn line_start(&self, down: &Span, across: &Span, y: usize) -> usize {
        down.in_image(y) * self.size[1] + across.in_image(across.inside.start)
    }

    fn covered_by(&self, tiles: usize) -> usize {
        ((tiles - 1) * self.step + F::LEN) * self.stride
    }

    fn spans(&self, block: &Block) -> [Span; 2] {
        [(&block.rows, self.size[0]), (&block.columns, self.size[1])].map(|(tiles, side)| {
            let first = (tiles.start * self.step * self.stride) as isize - self.padding as isize;
            let len = self.covered_by(tiles.len());
            let on_stage =
                |place: isize| usize::try_from(place - first).ok().filter(|&place| place < len);
            let reflections = [-1, side as isize].map(|place| {
                let pair = on_stage(place).zip(on_stage(reflect(place, side) as isize));
                pair.filter(|_| self.reflects && self.padding > 0)
            });
            let inside = on_stage(0).unwrap_or(0)..on_stage(side as isize).unwrap_or(len);
            Span { first, len, inside, reflections }
        })
    }
}
