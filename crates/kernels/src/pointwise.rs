//! Kernels that do little arithmetic for each element they read.

use super::Real;
use super::matrix::{SharedOutput, written_by};
use super::threads::{GRAIN, block, collected, each_run, each_task, filled, vectorised};
use crate::{Dims, UnaryOp};

/// Pixels whose norms are held on the stack together.
const NORM_BLOCK: usize = 256;
/// Independent partial sums, which the compiler turns into vectors.
pub const LANES: usize = 32;

/// The input of a kernel that works in place if it may. Such a kernel returns a new vector only for
/// a shared input.
pub enum Buffer<'a, T> {
    Unique(&'a mut [T]),
    Shared(&'a [T]),
}

/// Lets `change` work on each run of `x`, which starts at the given index. A shared input is copied
/// on the way, while the run is in cache.
pub fn rewrite<T: Real>(x: Buffer<T>, change: impl Fn(usize, &mut [T]) + Sync) -> Option<Vec<T>> {
    // One copy of the threads' machinery then serves every kernel.
    rewrite_in(x, GRAIN, &change)
}

/// [`rewrite`] in runs of this length.
pub fn rewrite_in<T: Real>(
    x: Buffer<T>,
    len: usize,
    change: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Option<Vec<T>> {
    let source = match x {
        Buffer::Shared(source) => source,
        Buffer::Unique(values) => {
            each_run(values, [len; 2], |index, run| change(index * len, run));
            return None;
        }
    };
    let mut y = Vec::with_capacity(source.len());
    each_run(&mut y.spare_capacity_mut()[..source.len()], [len; 2], |index, run| {
        let source = &source[index * len..][..run.len()];
        change(index * len, run.write_copy_of_slice(source))
    });
    // SAFETY: the runs cover the first `source.len()` elements, and each was written whole.
    unsafe { y.set_len(source.len()) };
    Some(y)
}

pub fn map<T: Real>(x: Buffer<T>, change: impl Fn(T) -> T + Sync + Copy) -> Option<Vec<T>> {
    rewrite(x, move |_, run: &mut [T]| {
        vectorised(
            #[inline(always)]
            move || run.iter_mut().for_each(|x| *x = change(*x)),
        )
    })
}

pub fn map_with<T: Real>(
    x: Buffer<T>,
    other: &[T],
    combine: impl Fn(T, T) -> T + Sync + Copy,
) -> Option<Vec<T>> {
    rewrite(x, move |start, run: &mut [T]| {
        vectorised(
            #[inline(always)]
            move || {
                run.iter_mut().zip(&other[start..]).for_each(|(x, &other)| *x = combine(*x, other))
            },
        )
    })
}

pub fn unary<T: Real>(x: Buffer<T>, unary: UnaryOp) -> Option<Vec<T>> {
    match unary {
        UnaryOp::Abs => map(x, T::abs),
        UnaryOp::Sigmoid => map(x, logistic),
        UnaryOp::Silu => map(x, |x: T| x * logistic(x)),
        UnaryOp::Square => map(x, |x: T| x * x),
        UnaryOp::Tanh => map(x, T::tanh),
        UnaryOp::Function(function) => rewrite(x, move |_, run: &mut [T]| {
            run.iter_mut().for_each(|x| *x = T::of(function.value(x.widen())))
        }),
    }
}

pub fn unary_backward<T: Real>(upstream: Buffer<T>, x: &[T], unary: UnaryOp) -> Option<Vec<T>> {
    let zero = T::zero();
    let one = T::one();
    match unary {
        UnaryOp::Abs => map_with(upstream, x, move |u, x| {
            if x > zero {
                u
            } else if x < zero {
                -u
            } else {
                zero
            }
        }),
        UnaryOp::Silu => map_with(upstream, x, move |u, x| {
            let share = logistic(x);
            u * share * (one + x * (one - share))
        }),
        UnaryOp::Sigmoid => map_with(upstream, x, move |u, y| u * y * (one - y)),
        UnaryOp::Square => map_with(upstream, x, |u, x| u * (x + x)),
        UnaryOp::Tanh => map_with(upstream, x, move |u, x| u * (one - x.tanh().powi(2))),
        UnaryOp::Function(function) => rewrite(upstream, move |start, run: &mut [T]| {
            let pairs = run.iter_mut().zip(&x[start..]);
            pairs.for_each(|(u, x)| *u = *u * T::of(function.slope(x.widen())))
        }),
    }
}

#[inline(always)]
fn logistic<T: Real>(x: T) -> T {
    T::one() / (T::one() + (-x).quick_exp())
}

/// Zeroing the output first would cost another pass.
pub fn zip<T: Real>(a: &[T], b: &[T], combine: impl Fn(T, T) -> T + Sync + Copy) -> Vec<T> {
    assert_eq!(a.len(), b.len());
    let mut y = Vec::with_capacity(a.len());
    each_run(&mut y.spare_capacity_mut()[..a.len()], [GRAIN; 2], |index, run| {
        let start = index * GRAIN;
        #[expect(clippy::redundant_locals, reason = "a local copy stays in registers")]
        let combine = combine;
        for ((y, &a), &b) in run.iter_mut().zip(&a[start..]).zip(&b[start..]) {
            y.write(combine(a, b));
        }
    });
    // SAFETY: the runs cover the first `a.len()` elements, and the inputs are long enough for each.
    unsafe { y.set_len(a.len()) };
    y
}

/// Sums in f64, whatever the elements are, and in an order that the threads do not affect.
pub fn sum_by<T: Real>(values: &[T], term: impl Fn(f64) -> f64 + Sync + Copy) -> f64 {
    let part = |index| sum_run(&values[block(index, 4 * GRAIN, values.len())], term);
    match values.len().div_ceil(4 * GRAIN) {
        0 | 1 => sum_run(values, term),
        parts => collected(parts, GRAIN, part).into_iter().sum(),
    }
}

fn sum_run<T: Real>(values: &[T], term: impl Fn(f64) -> f64) -> f64 {
    let (runs, rest) = values.as_chunks::<LANES>();
    let of_rest: f64 = rest.iter().map(|value| term(value.widen())).sum();
    if runs.is_empty() {
        return of_rest;
    }
    vectorised(
        #[inline(always)]
        || {
            let mut sums = [0.0; LANES];
            for run in runs {
                sums.iter_mut().zip(run).for_each(|(sum, value)| *sum += term(value.widen()));
            }
            // Halving takes five additions of vectors, where a plain sum waits for 32 in turn.
            for half in [16, 8, 4, 2, 1] {
                (0..half).for_each(|lane| sums[lane] += sums[lane + half]);
            }
            sums[0] + of_rest
        },
    )
}

/// Sums blocks in the elements' own precision, and those sums in f64.
pub fn sum_pairs<T: Real>(a: &[T], b: &[T], term: impl Fn(T, T) -> T) -> f64 {
    const BLOCK: usize = 1024;
    let block_sum = |(a, b): (&[T], &[T])| {
        let (a_runs, a_rest) = a.as_chunks::<LANES>();
        let (b_runs, b_rest) = b.as_chunks::<LANES>();
        let mut sums = [T::zero(); LANES];
        for (a, b) in a_runs.iter().zip(b_runs) {
            (0..LANES).for_each(|lane| sums[lane] += term(a[lane], b[lane]));
        }
        let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b));
        sums.into_iter().chain(rest).map(T::widen).sum::<f64>()
    };
    vectorised(
        #[inline(always)]
        || {
            let mut sum = 0.0;
            for pair in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
                sum += block_sum(pair);
            }
            sum
        },
    )
}

pub fn channel_sums<T: Real>(x: &[T], [samples, channels, height, width]: Dims) -> Vec<T> {
    let pixels = height * width;
    let channel_sum = |channel: usize| {
        let planes =
            (0..samples).map(|sample| &x[(sample * channels + channel) * pixels..][..pixels]);
        T::of(planes.map(|plane| sum_by(plane, |value| value)).sum())
    };
    collected(channels, samples * pixels, channel_sum)
}

pub fn upsample2x<T: Real>(x: &[T], width: usize, factor: T) -> Vec<T> {
    let mut y = filled(4 * x.len(), T::zero());
    each_run(&mut y, [4 * width; 2], |index, pair| {
        let row = &x[index * width..][..width];
        let (upper, lower) = pair.split_at_mut(2 * width);
        for ((upper, lower), &value) in
            upper.as_chunks_mut::<2>().0.iter_mut().zip(lower.as_chunks_mut::<2>().0).zip(row)
        {
            *upper = [factor * value; 2];
            *lower = *upper;
        }
    });
    y
}

pub fn sum_pool2x<T: Real>(x: &[T], width: usize, factor: T) -> Vec<T> {
    let mut y = filled(x.len() / 4, T::zero());
    each_run(&mut y, [width / 2, 2 * width], |index, row| {
        let (upper, lower) = x[2 * index * width..][..2 * width].split_at(width);
        for ((y, &[a, b]), &[c, d]) in
            row.iter_mut().zip(upper.as_chunks::<2>().0).zip(lower.as_chunks::<2>().0)
        {
            *y = factor * ((a + c) + (b + d));
        }
    });
    y
}

/// With r = 1/√(mean x² + ε), gives r·x; or, given the gradient u of that, r·u − r³·mean(x·u)·x.
pub fn pixel_norm<T: Real>(x: &[T], upstream: Option<&[T]>, dims: Dims, epsilon: T) -> Vec<T> {
    let [samples, channels, height, width] = dims;
    let pixels = height * width;
    let count = T::of(channels as f64);
    let blocks = pixels.div_ceil(NORM_BLOCK);

    let cost = channels * pixels.min(NORM_BLOCK);
    let normalize = |output: &SharedOutput<T>, task: usize| {
        let run = block(task % blocks, NORM_BLOCK, pixels);
        let starts =
            (0..channels).map(|channel| (task / blocks * channels + channel) * pixels + run.start);
        let mean_with = |other: &[T]| {
            let mut sums = [T::zero(); NORM_BLOCK];
            for start in starts.clone() {
                let products = x[start..][..run.len()].iter().zip(&other[start..]);
                sums.iter_mut().zip(products).for_each(|(sum, (&x, &other))| *sum += x * other);
            }
            sums[..run.len()].iter_mut().for_each(|sum| *sum = *sum / count);
            sums
        };
        let mut scales = mean_with(x);
        scales[..run.len()].iter_mut().for_each(|scale| *scale = (*scale + epsilon).sqrt().recip());
        let alignment = upstream.map(mean_with);
        for start in starts.clone() {
            // SAFETY: each task has its own block of pixels in one sample.
            let target = unsafe { output.part(start, run.len()) };
            let elements = target.iter_mut().zip(&x[start..]).zip(&scales);
            match upstream.zip(alignment.as_ref()) {
                None => elements.for_each(|((y, &x), &r)| *y = r * x),
                Some((upstream, alignment)) => {
                    for (((y, &x), &r), (&u, &mean)) in
                        elements.zip(upstream[start..].iter().zip(alignment))
                    {
                        *y = r * (u - (r * x) * (r * mean));
                    }
                }
            }
        }
    };
    // SAFETY: the tasks cover every channel of every pixel.
    unsafe {
        written_by(x.len(), |output| {
            each_task(samples * blocks, cost, |task| normalize(output, task))
        })
    }
}

/// Concatenates `count` runs from each part, interleaved. A part is its values, a run's length, and
/// the stride between runs.
pub fn cat<T: Real>(parts: &[(&[T], usize, usize)], count: usize) -> Vec<T> {
    let joined: usize = parts.iter().map(|part| part.1).sum();
    let mut y = Vec::with_capacity(count * joined);
    each_run(&mut y.spare_capacity_mut()[..count * joined], [GRAIN; 2], |run, mut rest| {
        let (mut index, mut skipped) = (run * GRAIN / joined, run * GRAIN % joined);
        while !rest.is_empty() {
            for &(values, len, stride) in parts {
                let start = skipped.min(len);
                let target =
                    rest.split_off_mut(..rest.len().min(len - start)).expect("it is there");
                target.write_copy_of_slice(&values[index * stride + start..][..target.len()]);
                skipped -= start;
            }
            index += 1;
        }
    });
    // SAFETY: the runs cover the first `count · joined` elements, and each was filled to its end.
    unsafe { y.set_len(count * joined) };
    y
}
