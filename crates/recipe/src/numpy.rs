//! NumPy's legacy random numbers, by which StyleGAN's users know their seeds.

use rand_mt::Mt;

/// `numpy.random.RandomState(seed).randn(len)`. A seed of over 32 bits is given to that as its two halves.
pub fn randn(seed: u64, len: usize) -> Vec<f64> {
    let mut twister = match u32::try_from(seed) {
        Ok(seed) => Mt::new(seed),
        Err(_) => Mt::new_with_key([seed as u32, (seed >> 32) as u32]),
    };
    let mut centred = || {
        let [high, low] = [5, 6].map(|unused| f64::from(twister.next_u32() >> unused));
        (high * (1 << 26) as f64 + low) / (1u64 << 52) as f64 - 1.0
    };
    // Marsaglia's polar method.
    let points = std::iter::repeat_with(|| [centred(), centred()]);
    let inside =
        points.map(|[x, y]| ([y, x], x * x + y * y)).filter(|own| 0.0 < own.1 && own.1 < 1.0);
    inside
        .flat_map(|(pair, square)| pair.map(|own| own * (-2.0 * square.ln() / square).sqrt()))
        .take(len)
        .collect()
}

#[test]
fn seeds_give_numpys_values() {
    for (seed, expected) in [
        (0, [1.764052345967664, 0.4001572083672233, 0.9787379841057392]),
        ((7 << 32) + 5, [-1.1089928092818093, -1.5030107269609938, -1.0137488798770364]),
    ] {
        let drawn = randn(seed, 3);
        assert!((0..3).all(|at| (drawn[at] - expected[at]).abs() < 1e-15), "{drawn:?}");
    }
}
