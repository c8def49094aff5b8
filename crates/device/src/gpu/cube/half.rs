//! bf16 and fp16 in integer operations, as on the CPU. They need no support from the card.

use cubecl::prelude::*;
use gantrain_kernels::half::{FP16_NORMAL, FP16_OVERFLOW, FP16_REBIAS, FP16_STEP, INFINITY};

use super::{BLOCK, addressing, grid};
use crate::Half;
use crate::gpu::buffers::Buffer;

#[cube]
fn to_half(x: f32, #[comptime] format: Half) -> u32 {
    let bits = u32::reinterpret(x);
    let size = bits & 0x7FFF_FFFF;
    if comptime![format == Half::Bf16] {
        select(size > INFINITY, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    } else {
        let subnormal = u32::reinterpret(x.abs() + 0.5) - comptime![0.5f32.to_bits()];
        let normal = (size - FP16_REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13;
        let finite = select(size < FP16_NORMAL, subnormal, normal);
        let other = select(size > INFINITY, 0x7E00u32, 0x7C00u32);
        ((bits >> 16) & 0x8000) | select(size < FP16_OVERFLOW, finite, other)
    }
}

#[cube]
fn from_half(half: u32, #[comptime] format: Half) -> f32 {
    if comptime![format == Half::Bf16] {
        f32::reinterpret(half << 16)
    } else {
        let size = half & 0x7FFF;
        let subnormal = u32::reinterpret(f32::cast_from(size) * FP16_STEP);
        let finite = select(size < 0x400, subnormal, (size << 13) + FP16_REBIAS);
        let unsigned = select(size < 0x7C00, finite, (size << 13) | INFINITY);
        f32::reinterpret(((half & 0x8000) << 16) | unsigned)
    }
}

#[cube]
pub fn round<N: Size>(x: Vector<f32, N>, #[comptime] format: Half) -> Vector<f32, N> {
    let mut rounded = x;
    #[unroll]
    for lane in 0..N::value() {
        rounded.insert(lane, from_half(to_half(x.extract(lane), format), format));
    }
    rounded
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn packing(values: &[f32], words: &mut [u32], len: usize, #[comptime] format: Half) {
    let first = 2 * ABSOLUTE_POS;
    if first < len {
        let second = values[(first + 1).min(len - 1)];
        words[ABSOLUTE_POS] = to_half(values[first], format) | (to_half(second, format) << 16);
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn unpacking(words: &[u32], values: &mut [f32], len: usize, #[comptime] format: Half) {
    if ABSOLUTE_POS < len {
        let shift = (ABSOLUTE_POS % 2 * 16) as u32;
        values[ABSOLUTE_POS] = from_half((words[ABSOLUTE_POS / 2] >> shift) & 0xFFFF, format);
    }
}

pub fn pack(client: &Client, values: &Buffer, words: &Buffer, format: Half) {
    assert_eq!(words.len, values.len.div_ceil(2));
    let (count, dim) = grid(client, words.len, BLOCK);
    let (address, len) = (addressing([values]), values.len);
    // SAFETY: there is a word for every two values.
    unsafe {
        packing::launch_unchecked(
            client,
            count,
            dim,
            address,
            values.arg(),
            words.arg(),
            len,
            format,
        )
    }
}

pub fn unpack(client: &Client, words: &Buffer, values: &Buffer, format: Half) {
    assert_eq!(words.len, values.len.div_ceil(2));
    let (count, dim) = grid(client, values.len, BLOCK);
    let (address, len) = (addressing([values]), values.len);
    // SAFETY: there is a word for every two values.
    unsafe {
        unpacking::launch_unchecked(
            client,
            count,
            dim,
            address,
            words.arg(),
            values.arg(),
            len,
            format,
        )
    }
}
