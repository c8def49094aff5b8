//! Convolutions with many inputs and few outputs, such as a generator's last.
//!
//! im2col would unfold every input channel for a product with only a few rows. With a stride of 1,
//! the convolution is the input gradient of one from the outputs to the inputs, whose kernel is
//! turned by 180°. That unfolds only the few.

use std::borrow::Cow;

use super::conv::Convolution;
use super::{Real, resample};
use crate::{ConvConfig, ConvShape, Resampling};

const MOST_OUTPUTS: usize = 4;
const FEWEST_INPUTS: usize = 16;

pub struct Flipped {
    shape: ConvShape,
    /// A reflection is padded first.
    padding: Option<Resampling>,
    reverse: Convolution,
}

impl Flipped {
    pub fn of(shape: ConvShape) -> Option<Self> {
        let [outputs, inputs, kernel, _] = shape.weight;
        let (padding, plain) = shape.without_reflection().unzip();
        let ConvConfig { stride, padding: zeros, .. } = plain.unwrap_or(shape).config;
        let is_narrowing = outputs <= MOST_OUTPUTS && inputs >= FEWEST_INPUTS;
        let is_sliding = stride == 1 && kernel > 1 && zeros < kernel;
        // A kernel that covers most of its input would unfold little but padding.
        let [.., height, width] = shape.output();
        (is_narrowing && is_sliding && height.min(width) >= kernel).then(|| {
            let config = ConvConfig::zeros(1, kernel - 1 - zeros);
            let weight = [inputs, outputs, kernel, kernel];
            let reverse = Convolution::new(ConvShape { input: shape.output(), weight, config });
            Self { shape, padding, reverse }
        })
    }

    pub fn forward<T: Real>(&self, x: &[T], weight: &[T], bias: Option<&[T]>, scale: T) -> Vec<T> {
        let mut y = self.reverse.input_gradient(&self.turned(weight), &self.padded(x), scale);
        let [.., height, width] = self.shape.output();
        for (map, &bias) in
            y.chunks_exact_mut(height * width).zip(bias.unwrap_or(&[]).iter().cycle())
        {
            map.iter_mut().for_each(|y| *y += bias);
        }
        y
    }

    pub fn input_gradient<T: Real>(&self, weight: &[T], upstream: &[T], scale: T) -> Vec<T> {
        let gradient = self.reverse.forward(upstream, &self.turned(weight), None, scale);
        match self.padding {
            Some(padding) => resample::gradient(&gradient, self.shape.input, padding),
            None => gradient,
        }
    }

    pub fn add_weight_gradient<T: Real>(&self, total: &mut [T], x: &[T], upstream: &[T], scale: T) {
        let mut turned = vec![T::zero(); total.len()];
        self.reverse.add_weight_gradient(&mut turned, upstream, &self.padded(x), scale);
        self.places().zip(turned).for_each(|(place, term)| total[place] += term);
    }

    pub fn forward_workspace(&self) -> usize {
        self.reverse.input_gradient_workspace() + self.copies()
    }

    pub fn input_gradient_workspace(&self) -> usize {
        self.reverse.forward_workspace() + self.copies()
    }

    pub fn weight_gradient_workspace(&self) -> usize {
        self.reverse.weight_gradient_workspace() + self.copies()
    }

    fn copies(&self) -> usize {
        let ConvShape { input, weight, .. } = self.shape;
        let padded = self.padding.map_or(0, |padding| {
            padding.output(input).iter().product::<usize>() + resample::workspace(padding, input)
        });
        padded + weight.iter().product::<usize>()
    }

    fn padded<'x, T: Real>(&self, x: &'x [T]) -> Cow<'x, [T]> {
        self.padding
            .map_or(x.into(), |padding| resample::forward(x, self.shape.input, padding).into())
    }

    fn turned<T: Real>(&self, weight: &[T]) -> Vec<T> {
        self.places().map(|place| weight[place]).collect()
    }

    /// Where each element of the turned weight is in the weight.
    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        let [outputs, inputs, kernel, _] = self.shape.weight;
        let taps = kernel * kernel;
        (0..inputs * outputs * taps).map(move |index| {
            let (filter, tap) = (index / taps, index % taps);
            (filter % outputs * inputs + filter / outputs) * taps + taps - 1 - tap
        })
    }
}
