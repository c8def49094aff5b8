//! im2col and col2im: unfolds image patches into the columns of a matrix, and folds them back.
//!
//! There is one column for each output pixel of each sample, and one row for each input channel
//! and kernel tap.

use std::ops::Range;

use super::{Real, conv::Convolution};
use crate::reflect;

/// The part of a run of columns that lies in one sample.
pub struct Segment {
    pub sample: usize,
    pub pixels: Range<usize>,
    /// Where the segment starts in the run.
    pub offset: usize,
}

pub fn segments(columns: Range<usize>, pixels_per_sample: usize) -> impl Iterator<Item = Segment> {
    let samples = columns.start / pixels_per_sample..columns.end.div_ceil(pixels_per_sample);
    samples.map(move |sample| {
        let base = sample * pixels_per_sample;
        let start = columns.start.max(base);
        let end = columns.end.min(base + pixels_per_sample);
        Segment { sample, pixels: start - base..end - base, offset: start - columns.start }
    })
}

/// One kernel tap's view of a run of output pixels.
pub struct Tap<'a> {
    conv: &'a Convolution,
    down: isize,
    right: isize,
    pixels: Range<usize>,
    first_row: usize,
    /// The output columns that do not read padding.
    inside: Range<usize>,
}

impl<'a> Tap<'a> {
    /// The taps in the order of the matrix's rows.
    pub fn all(conv: &'a Convolution, pixels: Range<usize>) -> impl Iterator<Item = Self> {
        let kernel = conv.kernel as isize;
        let padding = conv.config.padding as isize;
        let first_row = pixels.start / conv.output_width;
        let first_reading =
            |x: isize| (x.max(0) as usize).div_ceil(conv.config.stride).min(conv.output_width);
        (0..kernel * kernel).map(move |tap| {
            let down = tap / kernel - padding;
            let right = tap % kernel - padding;
            let inside = first_reading(-right)..first_reading(conv.width as isize - right);
            Self { conv, down, right, pixels: pixels.clone(), first_row, inside }
        })
    }

    pub fn unfold<T: Real>(&self, plane: &[T], row: &mut [T]) {
        if self.conv.only_shifts() {
            let (inside, source) = self.shifted(plane.len());
            row[..inside.start].fill(T::zero());
            row[inside.end..].fill(T::zero());
            row[inside].copy_from_slice(&plane[source]);
            self.clear_wrapped(row);
        } else {
            row.fill(T::zero());
            self.for_each_stretch(|columns, pixel| match self.conv.config.stride {
                1 => row[columns.clone()].copy_from_slice(&plane[pixel..][..columns.len()]),
                2 => {
                    // A constant stride lets the compiler vectorise. The last pixel has no partner.
                    let (last, row) = row[columns].split_last_mut().expect("it is not empty");
                    let pairs = plane[pixel..].as_chunks::<2>().0;
                    row.iter_mut().zip(pairs).for_each(|(column, pair)| *column = pair[0]);
                    *last = plane[pixel + 2 * row.len()];
                }
                stride => row[columns]
                    .iter_mut()
                    .zip(plane[pixel..].iter().step_by(stride))
                    .for_each(|(column, &value)| *column = value),
            });
        }
    }

    /// The adjoint of [`Self::unfold`]. It overwrites parts of `row`.
    pub fn fold<T: Real>(&self, row: &mut [T], plane: &mut [T]) {
        if self.conv.only_shifts() {
            self.clear_wrapped(row);
            let (inside, target) = self.shifted(plane.len());
            plane[target].iter_mut().zip(&row[inside]).for_each(|(sum, &value)| *sum += value);
        } else {
            let add = |(sum, &value): (&mut T, &T)| *sum += value;
            self.for_each_stretch(|columns, pixel| match self.conv.config.stride {
                1 => plane[pixel..].iter_mut().zip(&row[columns]).for_each(add),
                2 => {
                    let (last, row) = row[columns].split_last().expect("it is not empty");
                    let pairs = plane[pixel..].as_chunks_mut::<2>().0;
                    pairs.iter_mut().zip(row).for_each(|(pair, &value)| pair[0] += value);
                    plane[pixel + 2 * row.len()] += *last;
                }
                stride => {
                    plane[pixel..].iter_mut().step_by(stride).zip(&row[columns]).for_each(add)
                }
            });
        }
    }

    /// The part of the run that stays inside the flattened feature map when it is shifted, and
    /// where it lands.
    fn shifted(&self, plane_len: usize) -> (Range<usize>, Range<usize>) {
        let start = self.pixels.start as isize + self.down * self.conv.width as isize + self.right;
        let end = start + self.pixels.len() as isize;
        let from = start.max(0);
        let to = end.min(plane_len as isize);
        if from >= to {
            return (0..0, 0..0);
        }
        ((from - start) as usize..(to - start) as usize, from as usize..to as usize)
    }

    /// Zeroes the values that the shift carried round from the other side of the image.
    fn clear_wrapped<T: Real>(&self, row: &mut [T]) {
        let width = self.conv.width;
        let wrapped = self.right.unsigned_abs().min(width);
        for x in if self.right < 0 { 0..wrapped } else { width - wrapped..width } {
            let pixel = self.first_row * width + x;
            let mut column =
                if pixel < self.pixels.start { pixel + width } else { pixel } - self.pixels.start;
            while column < row.len() {
                row[column] = T::zero();
                column += width;
            }
        }
    }

    /// Visits each stretch of the run that reads evenly spaced input pixels, with the first of those.
    /// Zero padding is left out.
    #[inline(always)]
    fn for_each_stretch(&self, mut visit: impl FnMut(Range<usize>, usize)) {
        let Convolution { height, width, output_width, config, .. } = *self.conv;
        let input_x = |x: usize| (x * config.stride) as isize + self.right;
        let mut y = self.first_row;
        let mut row_start = self.first_row * output_width;
        while row_start < self.pixels.end {
            let input_y = (y * config.stride) as isize + self.down;
            let is_inside = (0..height as isize).contains(&input_y);
            if is_inside || config.reflects {
                let input_row =
                    width * if is_inside { input_y as usize } else { reflect(input_y, height) };
                let from = self.pixels.start.saturating_sub(row_start);
                let to = output_width.min(self.pixels.end - row_start);
                let first = self.inside.start.clamp(from, to);
                let last = self.inside.end.clamp(from, to);
                let column = |x: usize| row_start + x - self.pixels.start;
                if first < last {
                    visit(column(first)..column(last), input_row + input_x(first) as usize);
                }
                for x in (from..first).chain(last..to).filter(|_| config.reflects) {
                    visit(column(x)..column(x + 1), input_row + reflect(input_x(x), width));
                }
            }
            (y, row_start) = (y + 1, row_start + output_width);
        }
    }
}
