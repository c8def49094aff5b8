//! Winograd's convolution, for wide layers with kernels of 3 or 4.
//!
//! A tile of 6×6 pixels is transformed to 36 points, where the convolution is one matrix product
//! for each point. That takes a quarter of the multiplications for a 3×3 kernel. The gradients are
//! the exact adjoints of the same steps.

mod filters;
mod side;
mod tiling;
mod transform;

use std::marker::PhantomData;

use filters::{Filters, PANEL_VECTORS, Slab, slab_len};
use side::{Side, Spectra, spectra_len};
use tiling::{Grid, Sums, Sweep};
use transform::{Correlate, Evaluate, Lanes, POINTS, SIDE, Transform, share_of};

use super::Real;
use super::matmul::{LANES, multiply_in_place};
use super::matrix::{SharedOutput, written_by};
use super::threads::{Spaces, block, filled, runs, share, workers_for};
use crate::{ConvConfig, ConvShape};

/// Evaluates `$body` with `$conv` as the faster way to compute a convolution of this shape.
macro_rules! with_convolution {
    ($shape:expr, $conv:ident => $body:expr) => {{
        use $crate::winograd::{Winograd, tile_side};
        match tile_side($shape) {
            _ if let Some($conv) = $crate::flipped::Flipped::of($shape) => $body,
            Some(3) => {
                let $conv = Winograd::<3, 4>::new($shape);
                $body
            }
            Some(4) => {
                let $conv = Winograd::<4, 3>::new($shape);
                $body
            }
            Some(_) => {
                let $conv = Winograd::<5, 2>::new($shape);
                $body
            }
            None => {
                let $conv = $crate::conv::Convolution::new($shape);
                $body
            }
        }
    }};
}
pub(crate) use with_convolution;

/// The side of an output tile, if Winograd's algorithm applies and is faster than im2col.
pub fn tile_side(shape: ConvShape) -> Option<usize> {
    let ConvShape {
        weight: [outputs, inputs, kernel, _],
        config: ConvConfig { stride, padding, .. },
        ..
    } = shape;
    let [samples, _, height, width] = shape.output();
    if !matches!((kernel, stride), (3 | 4, 1) | (4, 2)) || padding > 1 {
        return None;
    }
    let side = SIDE + 1 - kernel / stride;
    let tiles = (samples * height.div_ceil(side) * width.div_ceil(side)) as f64;
    let [deep, wide] =
        [inputs.next_multiple_of(LANES) * stride * stride, outputs.next_multiple_of(LANES)]
            .map(|count| count as f64);
    // Costs are in units of one multiplication. Those of moving the data were measured.
    let on_points =
        tiles * (POINTS as f64 * deep * wide + 600.0 * (deep + wide)) + 900.0 * deep * wide + 2e6;
    let on_pixels = (samples * height * width) as f64
        * (kernel * kernel * inputs) as f64
        * (outputs + 16) as f64;
    (on_points < on_pixels).then_some(side)
}

/// Output tiles of side `M`, and filters of side `R` for each phase.
pub struct Winograd<const M: usize, const R: usize> {
    grid: Grid,
    input: Side<Correlate>,
    output: Side<Evaluate<M>>,
    filters: Filters<R>,
}

impl<const M: usize, const R: usize> Winograd<M, R> {
    pub fn new(shape: ConvShape) -> Self {
        let ConvShape { input: [samples, inputs, height, width], config, .. } = shape;
        let [_, outputs, size @ ..] = shape.output();
        let ConvConfig { stride, padding, reflects, .. } = config;
        let transform = PhantomData;
        Self {
            grid: Grid { samples, rows: size[0].div_ceil(M), columns: size[1].div_ceil(M) },
            input: Side {
                channels: inputs,
                size: [height, width],
                step: M,
                stride,
                padding,
                reflects,
                transform,
            },
            output: Side {
                channels: outputs,
                size,
                step: M,
                stride: 1,
                padding: 0,
                reflects: false,
                transform: PhantomData,
            },
            filters: Filters { inputs, outputs, stride },
        }
    }

    pub fn forward<T: Real>(&self, x: &[T], weight: &[T], bias: Option<&[T]>, scale: T) -> Vec<T> {
        let write = |y: &SharedOutput<T>| {
            self.sweep((&self.input, x), weight, bias, scale, (&self.output, y))
        };
        // SAFETY: the output's tiles cover it, and do not overlap, so none is read.
        unsafe { written_by(self.grid.samples * self.output.sample_len(), write) }
    }

    pub fn input_gradient<T: Real>(&self, weight: &[T], upstream: &[T], scale: T) -> Vec<T> {
        let mut gradient = filled(self.grid.samples * self.input.sample_len(), T::zero());
        self.sweep(
            (&self.output, upstream),
            weight,
            None,
            scale,
            (&self.input, &SharedOutput::new(&mut gradient)),
        );
        gradient
    }

    pub fn add_weight_gradient<T: Real>(&self, total: &mut [T], x: &[T], upstream: &[T], scale: T) {
        let Self { input, output, .. } = self;
        let plan = self.sums();
        let deep = plan.inputs * input.phases();
        let len = total.len();
        let mut partials = filled((plan.shares - 1) * len, T::zero());
        let totals = Vec::from_iter(
            [&mut *total].into_iter().chain(partials.chunks_exact_mut(len)).map(SharedOutput::new),
        );
        let scratch = || {
            let spectra = [
                (plan.blocks.tiles(), deep),
                (plan.blocks.tiles(), plan.outputs),
                (deep * LANES, plan.outputs),
            ];
            (
                vec![Lanes::zero(); input.stage_len(plan.blocks.size())],
                spectra.map(|(rows, vectors)| Spectra::new(rows, vectors)),
            )
        };
        share(plan.tasks(), scratch, |(stage, [of_x, of_upstream, sums]), task| {
            let (inputs, outputs, part) = plan.task(task);
            let deep = inputs.len() * input.phases();
            let wide = outputs.len();
            for (index, block) in plan.blocks_of(part).enumerate() {
                input.load(x, &block, inputs.clone(), stage, of_x);
                output.load(upstream, &block, outputs.clone(), stage, of_upstream);
                for point in 0..POINTS {
                    multiply_in_place(
                        sums.target(point, deep * LANES, wide),
                        index > 0,
                        scale * T::of(share_of(point)),
                        of_x.matrix(point, block.tiles(), deep).transposed(),
                        of_upstream.matrix(point, block.tiles(), wide),
                    );
                }
            }
            // SAFETY: each task has its own inputs and outputs in one of the totals.
            unsafe { self.filters.add_gradient(sums, inputs, outputs, &totals[part]) }
        });
        for partial in partials.chunks_exact(len) {
            total.iter_mut().zip(partial).for_each(|(total, &partial)| *total += partial);
        }
    }

    /// The elements that [`Self::forward`] allocates besides its result.
    pub fn forward_workspace(&self) -> usize {
        self.sweep_workspace(&self.input, &self.output)
    }

    pub fn input_gradient_workspace(&self) -> usize {
        self.sweep_workspace(&self.output, &self.input)
    }

    pub fn weight_gradient_workspace(&self) -> usize {
        let plan = self.sums();
        let Filters { inputs, outputs, stride } = self.filters;
        let tiles = plan.blocks.tiles();
        let deep = plan.inputs * self.input.phases();
        let each = self.input.stage_len(plan.blocks.size())
            + spectra_len(tiles, deep)
            + spectra_len(tiles, plan.outputs)
            + spectra_len(deep * LANES, plan.outputs);
        workers_for(plan.tasks()) * each * LANES
            + (plan.shares - 1) * inputs * outputs * (R * stride).pow(2)
    }

    fn sums(&self) -> Sums {
        Sums::new(self.grid, &self.input, &self.output)
    }

    /// Convolves input to output for the forward pass, or output to input for the input's gradient.
    fn sweep<T: Real, F: Transform, G: Transform>(
        &self,
        (from, values): (&Side<F>, &[T]),
        weight: &[T],
        bias: Option<&[T]>,
        scale: T,
        (to, output): (&Side<G>, &SharedOutput<T>),
    ) {
        let plan = Sweep::new(self.grid, from, to);
        let mut slab = Slab::new(from.groups() * from.phases(), plan.slab * to.phases());
        let spaces = Spaces::new(|| {
            let spectra = [plan.depth * from.phases(), plan.width * to.phases()]
                .map(|vectors| Spectra::new(plan.blocks.tiles(), vectors));
            (vec![Lanes::zero(); self.input.stage_len(plan.blocks.size())], spectra)
        });
        for groups in runs(0..to.groups(), plan.slab) {
            self.filters.transform(weight, groups.clone(), G::LEN == SIDE, &mut slab);
            let parts = groups.len().div_ceil(plan.width);
            for turn in 0..plan.turns {
                spaces.share(plan.bands_in(turn) * parts, |(stage, [source, product]), task| {
                    let part = block(task % parts, plan.width, groups.len());
                    let first = part.start * to.phases();
                    let wide = part.len() * to.phases();
                    for block in plan.band(turn, task / parts) {
                        for depth in runs(0..from.groups(), plan.depth) {
                            from.load(values, &block, depth.clone(), stage, source);
                            let depth = depth.start * from.phases()..depth.end * from.phases();
                            let tiles = block.tiles();
                            for point in 0..POINTS {
                                let mut product = product.target(point, tiles, wide);
                                let scale = scale * T::of(share_of(point));
                                for panel in runs(0..wide, PANEL_VECTORS) {
                                    multiply_in_place(
                                        product
                                            .part(0..tiles, panel.start * LANES..panel.end * LANES),
                                        depth.start > 0,
                                        scale,
                                        source.matrix(point, tiles, depth.len()),
                                        slab.panel(
                                            point,
                                            depth.clone(),
                                            first + panel.start..first + panel.end,
                                        ),
                                    );
                                }
                            }
                        }
                        let groups = groups.start + part.start..groups.start + part.end;
                        // SAFETY: the tasks of one turn differ in their groups, or have bands that do not touch.
                        unsafe { to.store(product, &block, groups, bias, stage, output) }
                    }
                });
            }
        }
    }

    fn sweep_workspace<F: Transform, G: Transform>(&self, from: &Side<F>, to: &Side<G>) -> usize {
        let plan = Sweep::new(self.grid, from, to);
        let tiles = plan.blocks.tiles();
        let each = self.input.stage_len(plan.blocks.size())
            + spectra_len(tiles, plan.depth * from.phases())
            + spectra_len(tiles, plan.width * to.phases());
        let workers = workers_for(plan.bands_in(0) * plan.slab.div_ceil(plan.width));
        (slab_len(from.groups() * from.phases(), plan.slab * to.phases()) + workers * each) * LANES
    }
}
