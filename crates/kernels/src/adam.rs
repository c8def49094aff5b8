//! Adam's whole step in one pass, in place.

use super::Real;
use super::matrix::SharedOutput;
use super::threads::{GRAIN, each_run, vectorised};
use crate::AdamRule;

pub fn advance<T: Real>(
    weight: &mut [T],
    first: Option<&mut [T]>,
    second: &mut [T],
    gradient: &[T],
    rule: AdamRule,
) {
    let AdamRule { gradient_scale, weight_decay, beta1, beta2, step } = rule;
    let [scale, decay, rate, epsilon] =
        [gradient_scale, weight_decay, step.rate, step.epsilon].map(T::of);
    let [kept1, taken1, kept2, taken2] = [beta1, 1.0 - beta1, beta2, 1.0 - beta2].map(T::of);
    let first = first.map(SharedOutput::new);
    let second = SharedOutput::new(second);
    each_run(weight, [GRAIN; 2], |index, weight| {
        let (start, len) = (index * GRAIN, weight.len());
        // SAFETY: each task has its own run.
        let (first, second) = unsafe {
            (first.as_ref().map(|first| first.part(start, len)), second.part(start, len))
        };
        let gradient = &gradient[start..][..len];
        let change = move |weight: &mut T, first: Option<&mut T>, second: &mut T, &gradient: &T| {
            let gradient = if weight_decay > 0.0 {
                scale * gradient + decay * *weight
            } else {
                scale * gradient
            };
            *second = kept2 * *second + taken2 * gradient * gradient;
            let first = first.map_or(gradient, |first| {
                *first = kept1 * *first + taken1 * gradient;
                *first
            });
            *weight = *weight - rate * first / (second.sqrt() + epsilon);
        };
        let elements = weight.iter_mut().zip(second).zip(gradient);
        vectorised(
            #[inline(always)]
            move || match first {
                Some(first) => {
                    for (((weight, second), gradient), first) in elements.zip(first) {
                        change(weight, Some(first), second, gradient);
                    }
                }
                None => {
                    for ((weight, second), gradient) in elements {
                        change(weight, None, second, gradient);
                    }
                }
            },
        )
    });
}
