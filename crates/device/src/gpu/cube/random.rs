//! `RngKey`'s draws, made on the card. Masks are the host's exactly, and normal values to within
//! f32's rounding.

use std::f32::consts::TAU;

use cubecl::prelude::*;
use gantrain_host::random::{GOLDEN_GAMMA, MIXERS};

use super::{BLOCK, addressing, grid};
use crate::Draw;
use crate::gpu::buffers::Buffer;

/// A uniform draw is a key's upper 53 bits, as a share of this.
const RANGE: u64 = 1 << 53;

#[cube]
fn with(key: u64, count: u64) -> u64 {
    let z = key + (count + 1) * GOLDEN_GAMMA;
    let z = (z ^ (z >> 30)) * comptime![MIXERS[0]];
    let z = (z ^ (z >> 27)) * comptime![MIXERS[1]];
    z ^ (z >> 31)
}

#[cube]
fn share(count: u64) -> f32 {
    f32::cast_from(count) * comptime![1.0 / RANGE as f32]
}

#[cube]
fn normal(key: u64) -> f32 {
    let u = share(key >> 11);
    // Near 1, neither f32 nor a card's logarithm has the digits.
    let mut series = 0f32;
    #[unroll]
    for term in 0..6usize {
        series = (series + comptime![1.0 / (6 - term) as f32]) * u;
    }
    let exponential = select(u < 0.0625, series, -share(RANGE - (key >> 11)).ln());
    // Cosines are most accurate from −π to π.
    let angle = (share(with(key, 0u64) >> 11) - 0.5) * TAU;
    -(exponential * 2.0).sqrt() * angle.cos()
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn drawing(
    output: &mut [f32],
    len: usize,
    per_sample: usize,
    first_sample: u64,
    key: u64,
    least: u64,
    #[comptime] is_normal: bool,
) {
    if ABSOLUTE_POS < len {
        let sample = first_sample + (ABSOLUTE_POS / per_sample) as u64;
        let own = with(with(key, sample), (ABSOLUTE_POS % per_sample) as u64);
        if comptime![is_normal] {
            output[ABSOLUTE_POS] = normal(own);
        } else {
            output[ABSOLUTE_POS] = select(own >> 11 >= least, 1f32, 0f32);
        }
    }
}

pub fn draw(client: &Client, draw: Draw, first_sample: usize, samples: usize, output: &Buffer) {
    let (key, least) = match draw {
        Draw::Normal(key) => (key, None),
        Draw::AtLeast(key, least) => (key, Some((least * RANGE as f64).ceil() as u64)),
    };
    let (count, dim) = grid(client, output.len, BLOCK);
    // SAFETY: a thread writes only its own element.
    unsafe {
        drawing::launch_unchecked(
            client,
            count,
            dim,
            addressing([output]),
            output.arg(),
            output.len,
            output.len / samples,
            first_sample as u64,
            gantrain_host::random::bits_of(key),
            least.unwrap_or(0),
            least.is_none(),
        )
    }
}
