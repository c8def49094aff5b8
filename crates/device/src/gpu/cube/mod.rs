//! Our own kernels, which cubecl compiles for CUDA and for wgpu.
//!
//! They work on dense buffers, take no workspace, and sum in a fixed order. Sizes are arguments, so
//! a new shape compiles nothing. They are launched without bounds checks: each derives its indices
//! from the sizes of the buffers that it is given.

pub mod copy;
pub mod filter;
pub mod fused;
pub mod half;
pub mod lines;
pub mod matmul;
pub mod random;
pub mod resample;
pub mod warp;

use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::*;

use super::buffers::Buffer;

/// The threads in a block.
const BLOCK: usize = 256;
const WARP: usize = 32;

/// Enough blocks of this size for so many threads. There may be some to spare.
fn grid(client: &Client, threads: usize, block: usize) -> (CubeCount, CubeDim) {
    let dim = CubeDim::new_1d(block as u32);
    (calculate_cube_count_elemwise(client, threads, dim), dim)
}

/// 32-bit indices, unless a buffer is too long. A factor of two is left for spare threads.
fn addressing<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> AddressType {
    let longest = buffers.into_iter().map(|buffer| buffer.len).max().unwrap_or(0);
    AddressType::from_len(2 * longest)
}

/// The size of a block whose threads share a sum of so many terms.
fn block_for(terms: usize) -> usize {
    if terms < 2 * BLOCK { WARP } else { BLOCK }
}

/// The sum, or else the maximum, of `value` over the threads of a block that are `lanes` apart.
#[cube]
fn over_block(
    value: f32,
    #[comptime] block: usize,
    #[comptime] lanes: usize,
    #[comptime] is_maximum: bool,
) -> f32 {
    let mut shared = Shared::<[f32]>::new_slice(block);
    let thread = UNIT_POS as usize;
    shared[thread] = value;
    sync_cube();
    #[unroll]
    for level in 0..comptime![(block / lanes).ilog2() as usize] {
        let half = comptime![block >> (level + 1)];
        if thread < half {
            let other = shared[thread + half];
            if comptime![is_maximum] {
                shared[thread] = shared[thread].max(other);
            } else {
                shared[thread] += other;
            }
        }
        sync_cube();
    }
    shared[thread % lanes]
}
