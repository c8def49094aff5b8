//! The first half of an antialiased affine warp, and its adjoint, which gathers and so needs no
//! atomics. The CPU's kernel explains the weights. Pixels are counted in floats, which have a sign.

use cubecl::prelude::*;
use gantrain_kernels::{warp_filter, warp_output};

use super::{BLOCK, addressing, grid};
use crate::Dims;
use crate::gpu::buffers::Buffer;

const TAPS: usize = 7;
/// The doubled filter, between two zeros.
const TABLE: usize = 14;

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    samples: usize,
    channels: usize,
    height: usize,
    width: usize,
}

/// Where the output's samples lie on one axis of the image.
#[derive(CubeType)]
struct Line {
    origin: f32,
    per_column: f32,
    per_row: f32,
    last: f32,
}

#[cube]
fn line(matrices: &[f32], sizes: &Sizes, first: usize, len: usize) -> Line {
    let per_column = matrices[first] * 0.5;
    let per_row = matrices[first + 1] * 0.5;
    let last = f32::cast_from(len - 1);
    let corner =
        per_column * f32::cast_from(sizes.width + 5) + per_row * f32::cast_from(sizes.height + 5);
    Line { origin: matrices[first + 2] + last * 0.5 - corner, per_column, per_row, last }
}

#[cube]
fn position(line: &Line, row: usize, column: usize) -> f32 {
    line.origin + line.per_row * f32::cast_from(row) + line.per_column * f32::cast_from(column)
}

#[cube]
fn table(filter: &Sequence<f32>) -> Array<f32> {
    let mut table = Array::<f32>::new(TABLE);
    #[unroll]
    for at in 0..TABLE {
        table[at] = filter[at];
    }
    table
}

/// The image is reflected once at each edge, and past that there are zeros.
#[cube]
fn if_there(line: &Line, pixel: f32, value: f32) -> f32 {
    select(pixel >= -line.last && pixel < 2.0 * line.last + 1.0, value, 0.0)
}

/// The weight of a pixel of the reflected image in the sample at `position`.
#[cube]
#[allow(clippy::manual_range_contains, reason = "kernels lack it")]
fn weight(table: &Array<f32>, line: &Line, position: f32, pixel: f32) -> f32 {
    let before = (2.0 * position).floor();
    let share = 2.0 * position - before;
    let place = before + 6.0 - 2.0 * pixel;
    let mut sum = 0f32;
    if place >= 0.0 && place <= 12.0 {
        let at = u32::cast_from(place) as usize;
        sum = if_there(line, 0.5 * before, (1.0 - share) * table[at])
            + if_there(line, 0.5 * before + 0.5, share * table[at + 1]);
    }
    if_there(line, pixel, sum)
}

#[cube]
fn reflected(line: &Line, pixel: f32) -> usize {
    let place = pixel.abs().min(2.0 * line.last - pixel.abs());
    u32::cast_from(select(place > 0.0, place, 0.0)) as usize
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn warping(
    input: &[f32],
    matrices: &[f32],
    output: &mut [f32],
    sizes: &Sizes,
    filter: &Sequence<f32>,
) {
    let columns = 2 * sizes.width + 12;
    let area = (2 * sizes.height + 12) * columns;
    let sample = ABSOLUTE_POS / area;
    if sample < sizes.samples {
        let table = table(filter);
        let place = ABSOLUTE_POS % area;
        let across = line(matrices, sizes, 6 * sample, sizes.width);
        let down = line(matrices, sizes, 6 * sample + 3, sizes.height);
        let x = position(&across, place / columns, place % columns);
        let y = position(&down, place / columns, place % columns);
        let mut column_weights = Sequence::<f32>::new();
        let mut row_weights = Sequence::<f32>::new();
        let mut lefts = Sequence::<usize>::new();
        let mut tops = Sequence::<usize>::new();
        #[unroll]
        for tap in 0..TAPS {
            let offset = f32::cast_from(tap) - 3.0;
            column_weights.push(weight(&table, &across, x, x.floor() + offset));
            row_weights.push(weight(&table, &down, y, y.floor() + offset));
            lefts.push(reflected(&across, x.floor() + offset));
            tops.push(reflected(&down, y.floor() + offset) * sizes.width);
        }
        for plane in sample * sizes.channels..(sample + 1) * sizes.channels {
            let start = plane * sizes.height * sizes.width;
            let mut sum = 0f32;
            #[unroll]
            for row in 0..TAPS {
                let mut of_row = 0f32;
                #[unroll]
                for column in 0..TAPS {
                    of_row += column_weights[column] * input[start + tops[row] + lefts[column]];
                }
                sum += row_weights[row] * of_row;
            }
            output[plane * area + place] = sum;
        }
    }
}

/// A pixel itself, or its reflection in the first or the last one.
#[cube]
fn mirrored(line: &Line, pixel: f32, copy: usize) -> f32 {
    select(copy == 0, pixel, select(copy == 1, -pixel, 2.0 * line.last - pixel))
}

/// An edge is not repeated.
#[cube]
fn has_copy(line: &Line, pixel: f32, copy: usize) -> bool {
    copy == 0 || mirrored(line, pixel, copy) != pixel
}

/// The nearest index up to `len`. It is `unknown` for a matrix that has no inverse.
#[cube]
fn bound(value: f32, len: usize, determinant: f32, unknown: usize) -> usize {
    let inside = u32::cast_from(select(value > 0.0, value, 0.0).min(f32::cast_from(len))) as usize;
    select(determinant.abs() > 1e-12, inside.min(len), unknown)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn gathering(
    upstream: &[f32],
    matrices: &[f32],
    output: &mut [f32],
    sizes: &Sizes,
    filter: &Sequence<f32>,
) {
    let plane = ABSOLUTE_POS / (sizes.height * sizes.width);
    if plane < sizes.samples * sizes.channels {
        let table = table(filter);
        let rows = 2 * sizes.height + 12;
        let columns = 2 * sizes.width + 12;
        let across = line(matrices, sizes, 6 * (plane / sizes.channels), sizes.width);
        let down = line(matrices, sizes, 6 * (plane / sizes.channels) + 3, sizes.height);
        let own_x = f32::cast_from(ABSOLUTE_POS % sizes.width);
        let own_y = f32::cast_from(ABSOLUTE_POS / sizes.width % sizes.height);
        let determinant = across.per_column * down.per_row - across.per_row * down.per_column;
        // A pixel weighs in the samples that lie from 3 pixels before it to 3.5 after.
        let reach = 3.26 / determinant.abs();
        let half_width = reach * (down.per_row.abs() + across.per_row.abs());
        let half_height = reach * (down.per_column.abs() + across.per_column.abs());
        let mut sum = 0f32;
        for copy in 0..9usize {
            if has_copy(&across, own_x, copy % 3) && has_copy(&down, own_y, copy / 3) {
                let x = mirrored(&across, own_x, copy % 3);
                let y = mirrored(&down, own_y, copy / 3);
                let right = x + 0.25 - across.origin;
                let below = y + 0.25 - down.origin;
                let column = (down.per_row * right - across.per_row * below) / determinant;
                let row = (across.per_column * below - down.per_column * right) / determinant;
                let left = bound(column - half_width + 1.0, columns, determinant, 0usize);
                let end = bound(column + half_width + 1.0, columns, determinant, columns);
                let top = bound(row - half_height + 1.0, rows, determinant, 0usize);
                for row in top..bound(row + half_height + 1.0, rows, determinant, rows) {
                    for column in left..end {
                        sum += weight(&table, &across, position(&across, row, column), x)
                            * weight(&table, &down, position(&down, row, column), y)
                            * upstream[(plane * rows + row) * columns + column];
                    }
                }
            }
        }
        output[ABSOLUTE_POS] = sum;
    }
}

pub fn warp(
    client: &Client,
    [from, matrices]: [&Buffer; 2],
    input: Dims,
    is_adjoint: bool,
    to: &Buffer,
) {
    let [samples, channels, height, width] = input;
    let lens = [input, warp_output(input)].map(|dims| dims.iter().product::<usize>());
    assert_eq!(lens, if is_adjoint { [to.len, from.len] } else { [from.len, to.len] });
    assert_eq!(matrices.len, 6 * samples);
    let filter = [0.0].into_iter().chain(warp_filter().map(|tap| 2.0 * tap as f32)).chain([0.0]);
    let (count, dim) = grid(client, if is_adjoint { to.len } else { to.len / channels }, BLOCK);
    let launch = if is_adjoint { gathering::launch_unchecked } else { warping::launch_unchecked };
    // SAFETY: the sizes are the buffers', as asserted. Whatever the matrices hold, `reflected` and
    // `bound` stay within a side.
    unsafe {
        launch(
            client,
            count,
            dim,
            addressing([from, to]),
            from.arg(),
            matrices.arg(),
            to.arg(),
            SizesLaunch::new(samples, channels, height, width),
            filter.collect(),
        )
    }
}
