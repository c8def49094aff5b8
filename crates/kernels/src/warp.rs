//! The first half of an antialiased affine warp, and its adjoint.
//!
//! By its definition the image is padded by reflection, doubled with a wavelet filter, and read
//! bilinearly. Together those weigh 7×7 pixels, so no doubled image is made.

use super::Real;
use super::matrix::{SharedOutput, written_by};
use super::threads::{each_run, each_task, filled, share, vectorised, workers_for};
use crate::{Dims, reflect};

/// The low-pass filter of Daubechies' symlet 6. It sums to √2.
const SYM6: [f64; 12] = [
    0.015404109327027373,
    0.0034907120842174702,
    -0.11799011114819057,
    -0.048311742585633,
    0.4910559419267466,
    0.787641141030194,
    0.3379294217276218,
    -0.07263752278646252,
    -0.021060292512300564,
    0.04472490177066578,
    0.0017677118642428036,
    -0.007800708325034148,
];
/// Seven weights, and a zero to fill a vector.
const TAPS: usize = 8;

/// The filter that doubles and halves a warp's image. It sums to 1.
pub fn warp_filter() -> [f64; 12] {
    SYM6.map(|tap| tap / SYM6.iter().sum::<f64>())
}

/// A warp gives two samples for each pixel, and what halving them reads beyond the edges.
pub fn warp_output([samples, channels, height, width]: Dims) -> Dims {
    [samples, channels, 2 * height + SYM6.len(), 2 * width + SYM6.len()]
}

/// One axis of the image.
#[derive(Clone, Copy)]
struct Side<T> {
    last: isize,
    /// The weights of pixels m − 3 to m + 4 in the doubled image's samples 2m, 2m + 1 and 2m + 2.
    phases: [[T; TAPS]; 3],
}

impl<T: Real> Side<T> {
    fn new(len: usize) -> Self {
        let filter = warp_filter();
        let tap = |at: usize| T::of(filter.get(at).map_or(0.0, |tap| 2.0 * tap));
        let phase = |first: usize| std::array::from_fn(|at| tap(first.wrapping_sub(2 * at)));
        Self { last: len as isize - 1, phases: [11, 12, 13].map(phase) }
    }

    /// The first place in a padded line that `position` reads, and the weights from there on.
    #[inline(always)]
    fn window(&self, position: T) -> (usize, [T; TAPS]) {
        let (last, zero, one) = (self.last, T::zero(), T::one());
        let floor = position.floor();
        let halves = (position - floor) * T::of(2.0);
        let mut shares =
            [(one - halves).max(zero), one - (halves - one).abs(), (halves - one).max(zero)];
        let pixel = (floor.widen() as isize).clamp(-last - 2, 2 * last + 1);
        let first = pixel - 3;
        let combine = |[a, b, c]: [T; 3]| {
            let [p, q, r] = &self.phases;
            std::array::from_fn(|at| a * p[at] + b * q[at] + c * r[at])
        };
        // The image is reflected once at each edge, and past that there are zeros.
        let exists = |pixel: isize| (-last..=2 * last).contains(&pixel);
        let mut weights: [T; TAPS] = combine(shares);
        if !(exists(first) && exists(first + 6)) {
            for (share, pixel) in shares.iter_mut().zip([pixel, pixel, pixel + 1]) {
                *share = if exists(pixel) { *share } else { zero };
            }
            let all: [T; TAPS] = combine(shares);
            weights =
                std::array::from_fn(|at| if exists(first + at as isize) { all[at] } else { zero });
        }
        let (taps, end) = (TAPS as isize, first + TAPS as isize - 1);
        if (-taps..=last + 1).contains(&first) {
            return ((first + taps) as usize, weights);
        }
        weights.reverse();
        ((if first < 0 { -end } else { 2 * last - end } + taps) as usize, weights)
    }
}

/// The geometry of one call.
struct Warp<'w, T> {
    sides: [Side<T>; 2],
    size: [usize; 2],
    matrices: &'w [T],
}

impl<'w, T: Real> Warp<'w, T> {
    fn new([.., height, width]: Dims, matrices: &'w [T]) -> Self {
        Self { sides: [height, width].map(Side::new), size: [height, width], matrices }
    }

    fn pitch(&self) -> usize {
        self.size[1] + 2 * TAPS
    }

    /// For each sample of an output row: where its window starts in a padded feature map, and the
    /// weights of the window's rows and columns.
    #[inline(always)]
    fn each_window(
        &self,
        sample: usize,
        row: usize,
        mut visit: impl FnMut(usize, usize, [[T; TAPS]; 2]),
    ) {
        let [height, width] = self.size.map(|side| side as f64);
        let matrix: [f64; 6] = std::array::from_fn(|at| self.matrices[6 * sample + at].widen());
        let [x, y] = [-width - 5.0, row as f64 - height - 5.0].map(|halves| halves / 2.0);
        let left = T::of(matrix[0] * x + matrix[1] * y + matrix[2] + (width - 1.0) / 2.0);
        let top = T::of(matrix[3] * x + matrix[4] * y + matrix[5] + (height - 1.0) / 2.0);
        let [right, down] = [matrix[0], matrix[3]].map(|step| T::of(step / 2.0));
        for column in 0..2 * self.size[1] + SYM6.len() {
            let steps = T::of(column as f64);
            let (row, rows) = self.sides[0].window(top + down * steps);
            let (first, columns) = self.sides[1].window(left + right * steps);
            visit(column, row * self.pitch() + first, [rows, columns]);
        }
    }

    /// The pixel that each place of a padded feature map repeats.
    fn sources(&self) -> impl Iterator<Item = usize> {
        let [height, width] = self.size;
        let line = |len: usize| {
            (0..len + 2 * TAPS).map(move |at| reflect(at as isize - TAPS as isize, len))
        };
        line(height).flat_map(move |row| line(width).map(move |column| row * width + column))
    }
}

fn padded_area([.., height, width]: Dims) -> usize {
    (height + 2 * TAPS) * (width + 2 * TAPS)
}

pub fn workspace(input: Dims, is_adjoint: bool) -> usize {
    let planes = input[0] * input[1];
    padded_area(input) * if is_adjoint { workers_for(planes) } else { planes }
}

pub fn forward<T: Real>(x: &[T], input: Dims, matrices: &[T]) -> Vec<T> {
    let [samples, channels, height, width] = input;
    let [.., rows, columns] = warp_output(input);
    let warp = Warp::new(input, matrices);
    let (area, pitch) = (padded_area(input), warp.pitch());
    let mut padded = filled(samples * channels * area, T::zero());
    each_run(&mut padded, [area; 2], |plane, padded| {
        let x = &x[plane * height * width..];
        warp.sources().enumerate().for_each(|(place, source)| padded[place] = x[source]);
    });

    let write_row = |output: &SharedOutput<T>, sample: usize, row: usize| {
        let first = (sample * channels * rows + row) * columns;
        // SAFETY: each task has its own row of each of one sample's feature maps.
        let mut target = unsafe { output.block(first, channels, columns, rows * columns) };
        let planes = &padded[sample * channels * area..];
        vectorised(
            #[inline(always)]
            || {
                warp.each_window(
                    sample,
                    row,
                    #[inline(always)]
                    |column, start, [down, across]| {
                        for channel in 0..channels {
                            let window =
                                &planes[channel * area + start..][..(TAPS - 1) * pitch + TAPS];
                            let mut sums = [T::zero(); TAPS];
                            for (line, &weight) in down.iter().enumerate() {
                                let line = &window[line * pitch..][..TAPS];
                                (0..TAPS).for_each(|at| sums[at] += weight * line[at]);
                            }
                            let [a, b, c, d] = std::array::from_fn(|at| {
                                sums[at] * across[at] + sums[at + 4] * across[at + 4]
                            });
                            target.row(channel)[column] = (a + c) + (b + d);
                        }
                    },
                )
            },
        )
    };
    let write = |output: &SharedOutput<T>| {
        each_task(samples * rows, TAPS * channels * columns, |task| {
            write_row(output, task / rows, task % rows)
        })
    };
    // SAFETY: the tasks cover every row of every feature map.
    unsafe { written_by(samples * channels * rows * columns, write) }
}

pub fn gradient<T: Real>(upstream: &[T], input: Dims, matrices: &[T]) -> Vec<T> {
    let [samples, channels, height, width] = input;
    let [.., rows, columns] = warp_output(input);
    let warp = Warp::new(input, matrices);
    let pitch = warp.pitch();
    let mut gradient = filled(input.iter().product(), T::zero());
    let output = SharedOutput::new(&mut gradient);
    let scratch = || vec![T::zero(); padded_area(input)];
    share(samples * channels, scratch, |padded, plane| {
        padded.fill(T::zero());
        for (row, upstream) in
            upstream[plane * rows * columns..].chunks(columns).take(rows).enumerate()
        {
            vectorised(
                #[inline(always)]
                || {
                    warp.each_window(
                        plane / channels,
                        row,
                        #[inline(always)]
                        |column, start, [down, across]| {
                            let window = &mut padded[start..][..(TAPS - 1) * pitch + TAPS];
                            let across = across.map(|weight| weight * upstream[column]);
                            for (line, &weight) in down.iter().enumerate() {
                                let line = &mut window[line * pitch..][..TAPS];
                                (0..TAPS).for_each(|at| line[at] += weight * across[at]);
                            }
                        },
                    )
                },
            )
        }
        // SAFETY: each task has its own feature map.
        let target = unsafe { output.part(plane * height * width, height * width) };
        warp.sources().enumerate().for_each(|(place, source)| target[source] += padded[place]);
    });
    gradient
}
