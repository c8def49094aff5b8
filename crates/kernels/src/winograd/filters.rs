//! Transforms a weight to the Winograd points, and its gradient back.

use std::ops::Range;

use super::side::Spectra;
use super::transform::{Evaluate, Lanes, POINTS, from_points, to_points};
use crate::Real;
use crate::copy::copy;
use crate::matmul::{LANES, PANEL};
use crate::matrix::{Matrix, SharedOutput, Target};
use crate::threads::{filled, share, vectorised};

pub const PANEL_VECTORS: usize = PANEL / LANES;
const MOST_TAPS: usize = 16;

/// A weight, whose phases have `R` taps along each side.
#[derive(Clone, Copy)]
pub struct Filters<const R: usize> {
    pub inputs: usize,
    pub outputs: usize,
    pub stride: usize,
}

/// The taps of a group of inputs, for a group of outputs.
type Square<T> = [Lanes<T>; LANES * MOST_TAPS];

/// Some columns of the weight's matrix at each point, in panels that are read from end to end.
pub struct Slab<T> {
    values: Vec<Lanes<T>>,
    depth: usize,
    point_stride: usize,
}

/// A slab's length in vectors, for a matrix of `depth` by `width` vectors.
pub fn slab_len(depth: usize, width: usize) -> usize {
    POINTS * (depth * LANES * width.next_multiple_of(PANEL_VECTORS) + 1)
}

impl<T: Real> Slab<T> {
    pub fn new(depth: usize, width: usize) -> Self {
        let len = slab_len(depth, width);
        Self {
            values: filled(len, Lanes::zero()),
            depth: depth * LANES,
            point_stride: len / POINTS,
        }
    }

    /// The ranges count vectors, and `columns` starts a panel.
    pub fn panel(&self, point: usize, depth: Range<usize>, columns: Range<usize>) -> Matrix<'_, T> {
        let start = point * self.point_stride
            + columns.start * self.depth
            + depth.start * LANES * PANEL_VECTORS;
        Matrix::new(
            Lanes::flat(&self.values[start..]),
            depth.len() * LANES,
            columns.len() * LANES,
            PANEL,
        )
    }
}

impl<const R: usize> Filters<R> {
    /// Fills `slab` for these groups of outputs. If `adjoint` they are inputs, and the matrices transposed.
    pub fn transform<T: Real>(
        self,
        weight: &[T],
        groups: Range<usize>,
        adjoint: bool,
        slab: &mut Slab<T>,
    ) {
        let taps = self.taps();
        let phases = self.stride * self.stride;
        let depth = slab.depth;
        let point_stride = slab.point_stride;
        let output = SharedOutput::new(&mut slab.values);
        let tasks = if adjoint { self.outputs } else { self.inputs }.div_ceil(LANES);
        let scratch = || [[Lanes::zero(); LANES * MOST_TAPS]; 2];
        share(tasks, scratch, |[square, turned]: &mut [Square<T>; 2], deep| {
            for (wide, group) in groups.clone().enumerate() {
                let [outputs, inputs] = if adjoint { [deep, group] } else { [group, deep] };
                self.read(weight, outputs, inputs, square);
                for tap in (0..taps).filter(|_| adjoint) {
                    let from = Matrix::new(Lanes::flat(&square[tap..]), LANES, LANES, taps * LANES);
                    let to = Target::new(
                        Lanes::flat_mut(&mut turned[tap..]),
                        LANES,
                        LANES,
                        taps * LANES,
                    );
                    copy(from.transposed(), to, false);
                }
                let square = if adjoint { &*turned } else { &*square };
                vectorised(
                    #[inline(always)]
                    || {
                        for phase in 0..phases {
                            let [row, column] = if adjoint {
                                [deep, wide * phases + phase]
                            } else {
                                [deep * phases + phase, wide]
                            };
                            let panel = column / PANEL_VECTORS * PANEL_VECTORS * depth
                                + column % PANEL_VECTORS;
                            for lane in 0..LANES {
                                let start = panel + (row * LANES + lane) * PANEL_VECTORS;
                                to_points::<Evaluate<R>, T>(
                                    #[inline(always)]
                                    |y, x| square[self.place(lane, phase, y, x)],
                                    #[inline(always)]
                                    |point, value| {
                                        // SAFETY: each task has its own rows.
                                        unsafe {
                                            output.part(point * point_stride + start, 1)[0] = value
                                        }
                                    },
                                );
                            }
                        }
                    },
                );
            }
        });
    }

    /// Adds the gradient of these groups of inputs and outputs to `total`. `sums` has a row for each input and phase.
    ///
    /// # Safety
    ///
    /// No other thread may be using that part of `total`.
    pub unsafe fn add_gradient<T: Real>(
        self,
        sums: &Spectra<T>,
        inputs: Range<usize>,
        outputs: Range<usize>,
        total: &SharedOutput<T>,
    ) {
        let mut square: Square<T> = [Lanes::zero(); LANES * MOST_TAPS];
        let phases = self.stride * self.stride;
        for (wide, outputs) in outputs.enumerate() {
            for (deep, inputs) in inputs.clone().enumerate() {
                vectorised(
                    #[inline(always)]
                    || {
                        for row in 0..phases * LANES {
                            from_points::<Evaluate<R>, T>(
                                sums.reader(deep * phases * LANES + row, wide),
                                #[inline(always)]
                                |y, x, value| {
                                    square[self.place(row % LANES, row / LANES, y, x)] = value
                                },
                            );
                        }
                    },
                );
                let (start, rows, columns) = self.part(outputs, inputs);
                // SAFETY: the caller keeps this part for this thread.
                let target =
                    unsafe { total.block(start, rows, columns, self.inputs * self.taps()) };
                copy(
                    Matrix::new(Lanes::flat(&square), columns, rows, LANES).transposed(),
                    target,
                    true,
                );
            }
        }
    }

    fn read<T: Real>(self, weight: &[T], outputs: usize, inputs: usize, square: &mut Square<T>) {
        let (start, rows, columns) = self.part(outputs, inputs);
        if rows < LANES || columns < LANES * self.taps() {
            square.fill(Lanes::zero());
        }
        let part = Matrix::new(&weight[start..], rows, columns, self.inputs * self.taps());
        copy(part.transposed(), Target::new(Lanes::flat_mut(square), columns, rows, LANES), false);
    }

    /// Where two groups meet in the weight's matrix: the start, the rows and the columns.
    fn part(self, outputs: usize, inputs: usize) -> (usize, usize, usize) {
        let output = outputs * LANES;
        let input = inputs * LANES;
        (
            (output * self.inputs + input) * self.taps(),
            LANES.min(self.outputs - output),
            LANES.min(self.inputs - input) * self.taps(),
        )
    }

    #[inline(always)]
    fn taps(self) -> usize {
        (R * self.stride).pow(2)
    }

    #[inline(always)]
    fn place(self, channel: usize, phase: usize, y: usize, x: usize) -> usize {
        channel * self.taps()
            + (y * self.stride + phase / 2) * R * self.stride
            + x * self.stride
            + phase % 2
    }
}
