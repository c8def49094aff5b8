//! A [`Resampling`] and its adjoint. Both gather, so neither needs atomics.

use cubecl::prelude::*;

use super::{BLOCK, addressing, grid};
use crate::gpu::buffers::Buffer;
use crate::{Dims, Resampling};

/// One axis. A position counts from where the first square starts.
#[derive(CubeLaunch, CubeType)]
struct Side {
    input: usize,
    output: usize,
    margin: usize,
    /// Reflection repeats after so many positions.
    period: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Window {
    stride: usize,
    taps: usize,
    /// Whether any square reaches past an edge.
    reflects: bool,
}

#[cube]
fn source(side: &Side, position: usize, #[comptime] window: Window) -> usize {
    if comptime![window.reflects] {
        let distance = position.max(side.margin) - position.min(side.margin);
        let place = distance % side.period;
        place.min(side.period - place)
    } else {
        position
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn resampling(
    input: &[f32],
    output: &mut [f32],
    len: usize,
    rows: &Side,
    columns: &Side,
    factor: f32,
    #[comptime] window: Window,
) {
    if ABSOLUTE_POS < len {
        let column = ABSOLUTE_POS % columns.output * window.stride;
        let row = ABSOLUTE_POS / columns.output % rows.output * window.stride;
        let plane = ABSOLUTE_POS / (columns.output * rows.output);
        let mut sum = 0f32;
        for down in 0..window.taps {
            let line = (plane * rows.input + source(rows, row + down, window)) * columns.input;
            for across in 0..window.taps {
                sum += input[line + source(columns, column + across, window)];
            }
        }
        output[ABSOLUTE_POS] = sum * factor;
    }
}

/// The first position that reads `place`, at or after `from`.
#[cube]
fn next_reader(side: &Side, place: usize, from: usize) -> usize {
    let offset = side.margin + side.period - from % side.period;
    let upright = (offset + place) % side.period;
    let mirrored = (offset + side.period - place) % side.period;
    from + upright.min(mirrored)
}

/// The first square that covers a position. The last is `position / stride`, if there are so many.
#[cube]
fn first_square(position: usize, #[comptime] window: Window) -> usize {
    ((position + window.stride).max(window.taps) - window.taps) / window.stride
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn spreading(
    upstream: &[f32],
    output: &mut [f32],
    len: usize,
    rows: &Side,
    columns: &Side,
    factor: f32,
    #[comptime] window: Window,
) {
    if ABSOLUTE_POS < len {
        let column = ABSOLUTE_POS % columns.input;
        let row = ABSOLUTE_POS / columns.input % rows.input;
        let plane = ABSOLUTE_POS / (columns.input * rows.input);
        let mut sum = 0f32;
        if comptime![window.reflects] {
            let mut y = next_reader(rows, row, 0usize);
            while y < (rows.output - 1) * window.stride + window.taps {
                let mut x = next_reader(columns, column, 0usize);
                while x < (columns.output - 1) * window.stride + window.taps {
                    sum += covering(upstream, plane, rows, columns, y, x, window);
                    x = next_reader(columns, column, x + 1);
                }
                y = next_reader(rows, row, y + 1);
            }
        } else {
            sum = covering(upstream, plane, rows, columns, row, column, window);
        }
        output[ABSOLUTE_POS] = sum * factor;
    }
}

/// The sum of the gradients of the squares that cover a position.
#[cube]
fn covering(
    upstream: &[f32],
    plane: usize,
    rows: &Side,
    columns: &Side,
    y: usize,
    x: usize,
    #[comptime] window: Window,
) -> f32 {
    let mut sum = 0f32;
    for row in first_square(y, window)..(y / window.stride + 1).min(rows.output) {
        for column in first_square(x, window)..(x / window.stride + 1).min(columns.output) {
            sum += upstream[(plane * rows.output + row) * columns.output + column];
        }
    }
    sum
}

/// `factor` times the sum of each square, or with `is_adjoint`, the gradient of that.
pub fn resample(
    client: &Client,
    from: &Buffer,
    (input, resampling): (Dims, Resampling),
    (factor, is_adjoint): (f64, bool),
    to: &Buffer,
) {
    let Resampling { size, stride, taps, margin } = resampling;
    let lens = [input, resampling.output(input)].map(|dims| dims.iter().product::<usize>());
    assert_eq!(lens, if is_adjoint { [to.len, from.len] } else { [from.len, to.len] });
    let sides = [(input[2], size[0]), (input[3], size[1])];
    let overhangs = sides.iter().any(|(input, output)| (output - 1) * stride + taps > *input);
    let window = Window { stride, taps, reflects: margin > 0 || overhangs };
    let [rows, columns] =
        sides.map(|(input, output)| SideLaunch::new(input, output, margin, (2 * input - 2).max(1)));
    let (count, dim) = grid(client, to.len, BLOCK);
    let launch =
        if is_adjoint { spreading::launch_unchecked } else { self::resampling::launch_unchecked };
    let address = addressing([from, to]);
    // SAFETY: the sizes are the buffers', as asserted. A reflected place is within its side.
    unsafe {
        launch(
            client,
            count,
            dim,
            address,
            from.arg(),
            to.arg(),
            to.len,
            rows,
            columns,
            factor as f32,
            window,
        )
    }
}
