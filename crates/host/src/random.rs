//! Randomness as a pure function of a key, so that retries, chunks and resumes draw the same
//! values and there is no generator state to save.
//!
//! Stored runs depend on these exact functions, which is why they are not taken from a crate.

pub const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
pub const MIXERS: [u64; 2] = [0xBF58_476D_1CE4_E5B9, 0x94D0_49BB_1331_11EB];
const SHUFFLE_ROUNDS: u64 = 8;

/// The `count`th output of SplitMix64 from `seed`.
pub fn split_mix(seed: u64, count: u64) -> u64 {
    let z = seed.wrapping_add(count.wrapping_mul(GOLDEN_GAMMA));
    let z = (z ^ (z >> 30)).wrapping_mul(MIXERS[0]);
    let z = (z ^ (z >> 27)).wrapping_mul(MIXERS[1]);
    z ^ (z >> 31)
}

/// The key of a counter-based RNG. It gives one random value, or derives further keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RngKey(u64);

/// For a GPU to derive keys from. It is no method, since the type is public.
pub fn bits_of(key: RngKey) -> u64 {
    key.0
}

impl RngKey {
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    /// Derives the key for a named purpose. It is never inlined: unrolled inside a loop, it takes
    /// LLVM's vectoriser exponential time.
    #[inline(never)]
    pub fn named(self, purpose: &str) -> Self {
        purpose.bytes().fold(self.with(purpose.len() as u64), |key, byte| key.with(byte.into()))
    }

    /// Derives the key for a step, an epoch or any other count.
    pub fn with(self, count: u64) -> Self {
        Self(split_mix(self.0, count.wrapping_add(1)))
    }

    /// Derives the key for a sample or an element.
    pub fn at(self, index: usize) -> Self {
        self.with(index as u64)
    }

    /// A uniform draw from [0, 1).
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A standard normal draw, by the Box–Muller transform.
    pub fn normal(self) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.with(0).uniform()).cos()
    }

    /// A uniform draw from `0..bound`.
    pub fn below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }

    /// Where this key's permutation of `0..len` sends `index`. It needs no table: a Feistel network
    /// permutes the next power of four, and is applied until the result is in range.
    #[inline(never)]
    #[doc(hidden)]
    pub fn shuffle(self, index: u64, len: u64) -> u64 {
        assert!(index < len);
        let half_bits = len.next_power_of_two().trailing_zeros().div_ceil(2).max(2);
        let mask = (1 << half_bits) - 1;
        let mut value = index;
        loop {
            let mut left = value >> half_bits;
            let mut right = value & mask;
            for round in 0..SHUFFLE_ROUNDS {
                (left, right) = (right, left ^ (self.with(round).with(right).0 & mask));
            }
            value = left << half_bits | right;
            if value < len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_splitmix64() {
        // The generator's published first outputs for seed 0.
        assert_eq!(
            [RngKey(0).with(0), RngKey(0).with(1)],
            [RngKey(0xE220_A839_7B1D_CDAF), RngKey(0x6E78_9E6A_A1B9_65F4)]
        );
    }

    #[test]
    fn normal_draws_have_the_right_moments_and_samples_are_uncorrelated() {
        let key = RngKey::new(1).named("latents");
        let count = 100_000;
        let draw = |sample, index| key.at(sample).at(index).normal();
        let mean = |term: &dyn Fn(usize) -> f64| (0..count).map(term).sum::<f64>() / count as f64;
        assert!(mean(&|index| draw(0, index)).abs() < 0.01);
        assert!((mean(&|index| draw(0, index).powi(2)) - 1.0).abs() < 0.02);
        assert!((mean(&|index| draw(0, index).powi(4)) - 3.0).abs() < 0.1);
        assert!(mean(&|index| draw(0, index) * draw(1, index)).abs() < 0.01);
    }

    #[test]
    fn a_shuffle_is_a_permutation_that_depends_on_the_key() {
        for len in [1, 2, 3, 16, 17, 1000] {
            let order = |seed| {
                (0..len).map(|index| RngKey::new(seed).shuffle(index, len)).collect::<Vec<_>>()
            };
            let mut sorted = order(1);
            sorted.sort_unstable();
            assert_eq!(sorted, (0..len).collect::<Vec<_>>());
            assert!(len < 16 || order(1) != order(2));
        }
    }
}
