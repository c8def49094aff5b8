//! bf16, which is the upper half of an f32.

use rayon::prelude::*;

use super::threads::GRAIN;

const UPPER: u32 = 0xFFFF_0000;

/// Rounds to the nearest bf16 value, with ties to even.
#[inline(always)]
pub fn round(x: f32) -> f32 {
    let bits = x.to_bits();
    if x.is_nan() {
        f32::NAN
    } else {
        f32::from_bits(bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) & UPPER)
    }
}

/// Packs two rounded values into each 32-bit word.
pub fn pack(values: &[f32]) -> Vec<f32> {
    let mut words = vec![0f32; values.len().div_ceil(2)];
    let runs = bytemuck::cast_slice_mut::<f32, u16>(&mut words)
        .par_chunks_mut(GRAIN)
        .zip(values.par_chunks(GRAIN));
    runs.for_each(|(halves, values)| {
        halves
            .iter_mut()
            .zip(values)
            .for_each(|(half, value)| *half = (value.to_bits() >> 16) as u16)
    });
    words
}

pub fn unpack(words: &[f32], len: usize) -> Vec<f32> {
    let mut values = vec![0f32; len];
    let runs =
        values.par_chunks_mut(GRAIN).zip(bytemuck::cast_slice::<f32, u16>(words).par_chunks(GRAIN));
    runs.for_each(|(values, halves)| {
        values
            .iter_mut()
            .zip(halves)
            .for_each(|(value, &half)| *value = f32::from_bits(u32::from(half) << 16))
    });
    values
}

#[test]
fn rounding_agrees_with_the_half_crate_and_packing_loses_nothing() {
    let draws = (0..9999)
        .map(|index| gantrain_host::random::RngKey::new(1).at(index).normal().powi(9) as f32);
    let values =
        Vec::from_iter(draws.chain([1.003_906_3, 1.011_718_8, f32::MAX, f32::NEG_INFINITY]));
    let rounded = Vec::from_iter(values.iter().map(|&value| round(value)));
    assert_eq!(
        rounded,
        Vec::from_iter(values.iter().map(|&value| ::half::bf16::from_f32(value).to_f32()))
    );
    assert_eq!(unpack(&pack(&rounded), rounded.len()), rounded);
    assert!(round(f32::from_bits(u32::MAX)).is_nan());
}
