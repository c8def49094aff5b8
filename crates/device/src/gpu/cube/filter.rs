//! A [`Fir`]. Its adjoint is another.

use cubecl::prelude::*;

use super::{BLOCK, addressing, grid};
use crate::gpu::buffers::Buffer;
use crate::{Dims, Fir};

/// A thread makes so many pixels of one column, which share their sums along the rows.
const ROWS: usize = 4;

/// One axis. Indices are unsigned, so the padding is either so many zeros or so many to crop.
#[derive(CubeLaunch, CubeType)]
struct Side {
    input: usize,
    output: usize,
    zeros: usize,
    cropped: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Rates {
    up: usize,
    down: usize,
    taps: usize,
}

/// The pixel at a padded position. Where that holds a zero, it is the input's length or more.
#[cube]
#[allow(clippy::manual_is_multiple_of, reason = "kernels lack it")]
fn source(side: &Side, position: usize, #[comptime] rates: Rates) -> usize {
    let shifted = position + side.cropped;
    let place = shifted.max(side.zeros) - side.zeros;
    select(shifted >= side.zeros && place % rates.up == 0, place / rates.up, side.input)
}

#[cube(launch_unchecked, address_type = "dynamic")]
#[allow(clippy::manual_div_ceil, reason = "kernels lack it")]
fn filtering(
    input: &[f32],
    output: &mut [f32],
    planes: usize,
    rows: &Side,
    columns: &Side,
    taps: &Sequence<f32>,
    #[comptime] rates: Rates,
) {
    let bands = (rows.output + ROWS - 1) / ROWS;
    let column = ABSOLUTE_POS % columns.output;
    let top = ABSOLUTE_POS / columns.output % bands * ROWS;
    let plane = ABSOLUTE_POS / columns.output / bands;
    if plane < planes {
        let mut sums = Array::<f32>::new(ROWS);
        #[unroll]
        for row in 0..ROWS {
            sums[row] = 0.0;
        }
        #[unroll]
        for line in 0..comptime![(ROWS - 1) * rates.down + rates.taps] {
            let y = source(rows, top * rates.down + line, rates);
            if y < rows.input {
                let start = (plane * rows.input + y) * columns.input;
                let mut across = 0f32;
                #[unroll]
                for tap in 0..comptime![rates.taps] {
                    let x = source(columns, column * rates.down + tap, rates);
                    if x < columns.input {
                        across += taps[tap] * input[start + x];
                    }
                }
                #[unroll]
                for row in 0..ROWS {
                    if comptime![line.wrapping_sub(row * rates.down) < rates.taps] {
                        sums[row] += taps[comptime![line - row * rates.down]] * across;
                    }
                }
            }
        }
        #[unroll]
        for row in 0..ROWS {
            if top + row < rows.output {
                output[(plane * rows.output + top + row) * columns.output + column] = sums[row];
            }
        }
    }
}

pub fn filter(client: &Client, from: &Buffer, input: Dims, fir: &Fir, to: &Buffer) {
    let lens = [input, fir.output(input)].map(|dims| dims.iter().product::<usize>());
    assert_eq!(lens, [from.len, to.len]);
    let [rows, columns] = [0, 1].map(|axis| {
        let [zeros, cropped] = [1, -1].map(|sign| (sign * fir.padding[axis]).max(0) as usize);
        SideLaunch::new(input[2 + axis], fir.size[axis], zeros, cropped)
    });
    let planes = input[0] * input[1];
    let (count, dim) = grid(client, planes * fir.size[0].div_ceil(ROWS) * fir.size[1], BLOCK);
    // SAFETY: the sizes are the buffers', as asserted, and each row and column is checked against them.
    unsafe {
        filtering::launch_unchecked(
            client,
            count,
            dim,
            addressing([from, to]),
            from.arg(),
            to.arg(),
            planes,
            rows,
            columns,
            fir.taps[..fir.len].iter().map(|&tap| tap as f32).collect(),
            Rates { up: fir.up, down: fir.down, taps: fir.len },
        )
    }
}
