//! bf16 and fp16, in integer operations that the compiler can vectorise.

use gantrain_host::Half;

use super::pointwise::{Buffer, map};
use super::threads::{GRAIN, each_run, vectorised};

/// The bits of an f32: fp16's smallest normal number, the first that rounds to its infinity, and
/// f32's infinity.
pub const FP16_NORMAL: u32 = 113 << 23;
pub const FP16_OVERFLOW: u32 = 0x477F_F000;
pub const INFINITY: u32 = 0x7F80_0000;
/// The difference between the two formats' exponent biases.
pub const FP16_REBIAS: u32 = 112 << 23;
/// fp16's smallest number. It is also the last digit of an f32 near a half.
pub const FP16_STEP: f32 = 1.0 / (1 << 24) as f32;

/// Each conversion rounds to the nearest value, with ties to even.
#[inline(always)]
fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7FC0 } else { (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16 }
}

#[inline(always)]
fn from_bf16(half: u16) -> f32 {
    f32::from_bits(u32::from(half) << 16)
}

#[inline(always)]
fn to_fp16(x: f32) -> u16 {
    let size = x.abs().to_bits();
    let unsigned = match size {
        ..FP16_NORMAL => (x.abs() + 0.5).to_bits() - 0.5f32.to_bits(),
        FP16_NORMAL..FP16_OVERFLOW => (size - FP16_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13,
        FP16_OVERFLOW..=INFINITY => 0x7C00,
        _ => 0x7E00,
    };
    (x.to_bits() >> 16 & 0x8000 | unsigned) as u16
}

#[inline(always)]
fn from_fp16(half: u16) -> f32 {
    let size = u32::from(half & 0x7FFF);
    let unsigned = match size {
        ..0x400 => (size as f32 * FP16_STEP).to_bits(),
        0x400..0x7C00 => (size << 13) + FP16_REBIAS,
        _ => size << 13 | INFINITY,
    };
    f32::from_bits(u32::from(half & 0x8000) << 16 | unsigned)
}

pub fn round(x: Buffer<f32>, half: Half) -> Option<Vec<f32>> {
    match half {
        Half::Bf16 => map(x, |x| from_bf16(to_bf16(x))),
        Half::Fp16 => map(x, |x| from_fp16(to_fp16(x))),
    }
}

/// A value for each `N` of `from`. Zeros fill the last group.
fn convert<A: Copy + Default + Sync, const N: usize>(
    from: &[A],
    each: impl Fn([A; N]) -> f32 + Sync + Copy,
) -> Vec<f32> {
    let (groups, rest) = from.as_chunks::<N>();
    let mut values = Vec::with_capacity(from.len().div_ceil(N));
    each_run(&mut values.spare_capacity_mut()[..groups.len()], [GRAIN; 2], |index, to| {
        let from = &groups[index * GRAIN..];
        vectorised(
            #[inline(always)]
            move || {
                for (to, &from) in to.iter_mut().zip(from) {
                    to.write(each(from));
                }
            },
        )
    });
    // SAFETY: the runs cover one value for each group.
    unsafe { values.set_len(groups.len()) };
    let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or_default());
    values.extend((!rest.is_empty()).then(|| each(last)));
    values
}

/// Packs two values into each 32-bit word.
pub fn pack(values: &[f32], half: Half) -> Vec<f32> {
    match half {
        Half::Bf16 => convert(values, |[a, b]| bytemuck::cast([to_bf16(a), to_bf16(b)])),
        Half::Fp16 => convert(values, |[a, b]| bytemuck::cast([to_fp16(a), to_fp16(b)])),
    }
}

pub fn unpack(words: &[f32], len: usize, half: Half) -> Vec<f32> {
    let halves = &bytemuck::cast_slice(words)[..len];
    match half {
        Half::Bf16 => convert(halves, |[own]| from_bf16(own)),
        Half::Fp16 => convert(halves, |[own]| from_fp16(own)),
    }
}

#[test]
fn rounding_agrees_with_the_half_crate_and_packing_loses_nothing() {
    use ::half::{bf16, f16};

    let key = gantrain_host::random::RngKey::new(1);
    let draws = (0..9999).map(|index| key.at(index).normal().powi(9) as f32);
    let ties = (0..0x7C00).map(|bits| from_fp16(bits).midpoint(from_fp16(bits + 1)));
    let edges = [1.003_906_3, 1.011_718_8, 65519.99, 65520.0, f32::MAX, f32::NEG_INFINITY, -0.0];
    let values = Vec::from_iter(draws.chain(ties).chain(edges));
    let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
    for (half, theirs) in [
        (Half::Bf16, (|&x| bf16::from_f32(x).to_f32()) as fn(&f32) -> f32),
        (Half::Fp16, |&x| f16::from_f32(x).to_f32()),
    ] {
        let rounded = round(Buffer::Shared(&values), half).unwrap();
        assert_eq!(bits(&rounded), bits(&Vec::from_iter(values.iter().map(theirs))));
        assert_eq!(bits(&unpack(&pack(&rounded, half), rounded.len(), half)), bits(&rounded));
        assert_eq!(bits(&unpack(&pack(&rounded[..3], half), 3, half)), bits(&rounded[..3]));
        assert!(round(Buffer::Shared(&[f32::from_bits(u32::MAX)]), half).unwrap()[0].is_nan());
    }
}
