//! Filtered resampling, as SciPy's `upfirdn` on both axes.

use std::ops::Range;

use super::Real;
use super::matrix::{SharedOutput, written_by};
use super::threads::{GRAIN, block, share, vectorised, workers_for};
use crate::Dims;

/// Taps are applied four at a time.
const GROUP: usize = 4;
/// The padded rows of a task have about this many elements, which stay in the first-level cache.
const BAND: usize = 4 << 10;
/// A band's halo is filtered twice, so it has at least this many rows.
const FEWEST_ROWS: usize = 16;

/// On each axis, puts `up − 1` zeros after each pixel and `padding` zeros before the first,
/// correlates with the taps, and keeps every `down`th of the result.
#[derive(Clone, Copy, Debug)]
pub struct Fir {
    /// Those from `len` on are 0.
    pub taps: [f64; Self::MOST_TAPS],
    pub len: usize,
    pub up: usize,
    pub down: usize,
    /// Above and to the left. A negative one crops.
    pub padding: [isize; 2],
    pub size: [usize; 2],
}

impl Fir {
    pub const MOST_TAPS: usize = 12;

    pub fn output(&self, [samples, channels, ..]: Dims) -> Dims {
        [samples, channels, self.size[0], self.size[1]]
    }

    /// The filter that takes the output's gradient to that of an input of these dimensions.
    pub fn adjoint(&self, [.., height, width]: Dims) -> Self {
        let mut taps = self.taps;
        taps[..self.len].reverse();
        let padding = self.padding.map(|own| self.len as isize - 1 - own);
        Self { taps, len: self.len, up: self.down, down: self.up, padding, size: [height, width] }
    }

    /// The padded positions that so many outputs read, with the zeros that fill a group of taps.
    fn span(&self, outputs: usize) -> usize {
        (outputs - 1) * self.down + self.len.next_multiple_of(GROUP)
    }

    /// The pixels out of `len` that land on these padded positions, and where the first does.
    fn landing(&self, axis: usize, positions: Range<usize>, len: usize) -> (Range<usize>, usize) {
        let first_from = |position: usize| {
            ((position as isize - self.padding[axis]).max(0) as usize).div_ceil(self.up).min(len)
        };
        let pixels = first_from(positions.start)..first_from(positions.end);
        let start = (pixels.start * self.up).saturating_add_signed(self.padding[axis]);
        (pixels, start.saturating_sub(positions.start))
    }
}

/// A task is a band of rows of one feature map, or several small feature maps in turn.
struct Tasks {
    pitch: usize,
    rows: usize,
    bands: usize,
    together: usize,
    count: usize,
}

impl Tasks {
    fn new(fir: &Fir, [samples, channels, ..]: Dims) -> Self {
        let pitch = fir.span(fir.size[1]);
        let bands = fir.size[0].div_ceil((BAND / pitch / fir.down).max(FEWEST_ROWS));
        let rows = fir.size[0].div_ceil(bands);
        let bands = fir.size[0].div_ceil(rows);
        let together = GRAIN.div_ceil(fir.span(rows) * pitch);
        Self {
            pitch,
            rows,
            bands,
            together,
            count: (samples * channels * bands).div_ceil(together),
        }
    }

    /// The padded band, that band filtered along its rows, and one row.
    fn buffers(&self, fir: &Fir) -> [usize; 3] {
        let band = fir.span(self.rows) * self.pitch;
        [band + Fir::MOST_TAPS, band, self.pitch]
    }
}

pub fn workspace(fir: &Fir, input: Dims) -> usize {
    let tasks = Tasks::new(fir, input);
    workers_for(tasks.count) * tasks.buffers(fir).iter().sum::<usize>()
}

pub fn apply<T: Real>(x: &[T], input: Dims, fir: &Fir) -> Vec<T> {
    let [samples, channels, height, width] = input;
    let [output_height, output_width] = fir.size;
    let tasks = Tasks::new(fir, input);
    let Tasks { pitch, bands, .. } = tasks;
    let taps = fir.taps.map(T::of);
    let taps = &taps.as_chunks().0[..fir.len.div_ceil(GROUP)];
    let (columns, left) = fir.landing(1, 0..pitch, width);

    let scratch = || tasks.buffers(fir).map(|len| vec![T::zero(); len]);
    let write = |output: &SharedOutput<T>| {
        share(tasks.count, scratch, |[padded, across, line], task| {
            for index in block(task, tasks.together, samples * channels * bands) {
                let (plane, wanted) =
                    (index / bands, block(index % bands, tasks.rows, output_height));
                let (start, span) = (wanted.start * fir.down, fir.span(wanted.len()));
                let (rows, top) = fir.landing(0, start..start + span, height);
                // Whole feature maps all land in the same places, so their zeros stay.
                if bands > 1 {
                    padded.fill(T::zero());
                }
                for (count, row) in rows.enumerate().filter(|_| !columns.is_empty()) {
                    let source = &x[(plane * height + row) * width..][columns.clone()];
                    spread(source, &mut padded[(top + count * fir.up) * pitch + left..], fir.up);
                }
                let first = (plane * output_height + wanted.start) * output_width;
                // SAFETY: each band has its own rows of one feature map.
                let target = unsafe { output.part(first, wanted.len() * output_width) };
                vectorised(
                    #[inline(always)]
                    || {
                        correlate(&mut across[..span * pitch], padded, 1, taps);
                        for (row, target) in target.chunks_exact_mut(output_width).enumerate() {
                            let source = &across[row * fir.down * pitch..];
                            if fir.down == 1 {
                                correlate(target, source, pitch, taps);
                            } else {
                                correlate(line, source, pitch, taps);
                                pick(line, target, fir.down);
                            }
                        }
                    },
                );
            }
        })
    };
    // SAFETY: the bands cover every row, and the first group of taps writes without reading.
    unsafe { written_by(samples * channels * output_height * output_width, write) }
}

/// Sets each `target[i]` to the sum over the taps of `tap · source[i + its number · step]`.
#[inline(always)]
fn correlate<T: Real>(target: &mut [T], source: &[T], step: usize, taps: &[[T; GROUP]]) {
    let len = target.len();
    for (group, &[p, q, r, s]) in taps.iter().enumerate() {
        let part = |tap: usize| &source[(GROUP * group + tap) * step..][..len];
        // Plain loops, since a closure that is not inlined would lose the processor's vectors.
        let terms = target.iter_mut().zip(part(0)).zip(part(1)).zip(part(2)).zip(part(3));
        if group == 0 {
            for ((((sum, &a), &b), &c), &d) in terms {
                *sum = (p * a + q * b) + (r * c + s * d);
            }
        } else {
            for ((((sum, &a), &b), &c), &d) in terms {
                *sum += (p * a + q * b) + (r * c + s * d);
            }
        }
    }
}

#[inline(always)]
fn spread<T: Real>(source: &[T], target: &mut [T], step: usize) {
    match step {
        1 => target[..source.len()].copy_from_slice(source),
        // A constant step lets the compiler vectorise.
        2 => target
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(source)
            .for_each(|(to, &x)| *to = [x, T::zero()]),
        _ => target.iter_mut().step_by(step).zip(source).for_each(|(to, &x)| *to = x),
    }
}

#[inline(always)]
fn pick<T: Real>(source: &[T], target: &mut [T], step: usize) {
    match step {
        2 => {
            for (to, &[x, _]) in target.iter_mut().zip(source.as_chunks().0) {
                *to = x;
            }
        }
        _ => target.iter_mut().zip(source.iter().step_by(step)).for_each(|(to, &x)| *to = x),
    }
}
