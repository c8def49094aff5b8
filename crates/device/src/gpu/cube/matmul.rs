//! Batched matrix products in true f32, as PyTorch computes them by default. Attention's matrices
//! are narrow, so reading them costs more than multiplying them.

use cubecl::prelude::*;

use super::{BLOCK, addressing, grid};
use crate::gpu::buffers::Buffer;

/// A block computes a square of this side, and each thread four of its elements.
const TILE: usize = 32;
const THREADS: usize = TILE / 2;
/// The spare column puts a tile's rows in different banks.
const PITCH: usize = TILE + 1;

/// Fills `tile[k][i]` from a factor that has `side` values of i for each of `depth` values of k.
#[cube]
fn load(
    tile: &mut [f32],
    factor: &[f32],
    matrix: usize,
    side: usize,
    depth: usize,
    first_i: usize,
    first_k: usize,
    #[comptime] is_k_innermost: bool,
) {
    #[unroll]
    for round in 0..TILE * TILE / BLOCK {
        let inner = UNIT_POS as usize % TILE;
        let outer = UNIT_POS as usize / TILE + round * (BLOCK / TILE);
        let i = if comptime![is_k_innermost] { outer } else { inner };
        let k = if comptime![is_k_innermost] { inner } else { outer };
        let mut value = 0f32;
        if first_i + i < side && first_k + k < depth {
            let place = if comptime![is_k_innermost] {
                (first_i + i) * depth + first_k + k
            } else {
                (first_k + k) * side + first_i + i
            };
            value = factor[matrix * side * depth + place];
        }
        tile[k * PITCH + i] = value;
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn multiplying(
    left: &[f32],
    right: &[f32],
    output: &mut [f32],
    matrices: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    scale: f32,
    #[comptime] transposed: [bool; 2],
) {
    let across = columns.div_ceil(TILE);
    let down = rows.div_ceil(TILE);
    // A spare block repeats the last matrix, so that it reaches every barrier.
    let is_spare = CUBE_POS / (across * down) >= matrices;
    let matrix = (CUBE_POS / (across * down)).min(matrices - 1);
    let top = CUBE_POS / across % down * TILE;
    let first = CUBE_POS % across * TILE;
    let y = UNIT_POS as usize / THREADS;
    let x = UNIT_POS as usize % THREADS;

    let mut a = Shared::<[f32]>::new_slice(TILE * PITCH);
    let mut b = Shared::<[f32]>::new_slice(TILE * PITCH);
    let mut sums = Array::<f32>::new(4usize);
    #[unroll]
    for corner in 0..4usize {
        sums[corner] = 0.0;
    }
    for start in range_stepped(0usize, depth, TILE) {
        load(&mut a, left, matrix, rows, depth, top, start, comptime![!transposed[0]]);
        load(&mut b, right, matrix, columns, depth, first, start, comptime![transposed[1]]);
        sync_cube();
        for k in 0..TILE {
            #[unroll]
            for corner in 0..4usize {
                sums[corner] += a[k * PITCH + y + corner / 2 * THREADS]
                    * b[k * PITCH + x + corner % 2 * THREADS];
            }
        }
        sync_cube();
    }
    #[unroll]
    for corner in 0..4usize {
        let row = top + y + corner / 2 * THREADS;
        let column = first + x + corner % 2 * THREADS;
        if !is_spare && row < rows && column < columns {
            output[(matrix * rows + row) * columns + column] = sums[corner] * scale;
        }
    }
}

pub fn multiply(
    client: &Client,
    [left, right]: [&Buffer; 2],
    transposed: [bool; 2],
    [rows, depth, columns]: [usize; 3],
    scale: f64,
    output: &Buffer,
) {
    let matrices = output.len / (rows * columns);
    assert_eq!([left.len, right.len], [rows, columns].map(|side| matrices * side * depth));
    let blocks = matrices * rows.div_ceil(TILE) * columns.div_ceil(TILE);
    let (count, dim) = grid(client, blocks * BLOCK, BLOCK);
    // SAFETY: the sizes are the buffers', as asserted, and every access is checked against them.
    unsafe {
        multiplying::launch_unchecked(
            client,
            count,
            dim,
            addressing([left, right, output]),
            left.arg(),
            right.arg(),
            output.arg(),
            matrices,
            rows,
            columns,
            depth,
            scale as f32,
            transposed,
        )
    }
}
