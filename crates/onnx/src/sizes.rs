//! Computes a dimension inside the model, from those of the tensors before it.

use anyhow::{Context, Result};

use crate::builder::{Builder, FLOAT, Value};

/// A dimension's value in each trace.
pub type Lens = Vec<usize>;

const LARGEST_GRAIN: u32 = 12;

pub struct Sizes<'b> {
    builder: &'b Builder,
    /// The dimensions that vary, each from the first tensor that has it.
    known: Vec<(Lens, Value)>,
}

fn constant<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    values.all(|other| other == first).then_some(first)
}

impl<'b> Sizes<'b> {
    pub fn new(builder: &'b Builder) -> Self {
        Self { builder, known: Vec::new() }
    }

    pub fn note(&mut self, lens: Lens, tensor: Value, axis: usize) {
        if constant(lens.iter()).is_none() && self.known.iter().all(|own| own.0 != lens) {
            self.known.push((lens, self.builder.len(tensor, axis)));
        }
    }

    /// A vector of one integer. It is a known dimension, or a simple function of one or two.
    pub fn of(&self, lens: &[usize]) -> Result<Value> {
        let b = self.builder;
        let of_one = |(known, value): &(Lens, Value)| {
            let pairs = || known.iter().copied().zip(lens.iter().copied());
            let times = |a: usize, b: usize| a.is_multiple_of(b).then(|| a / b);
            if let Some(Some(factor)) = constant(pairs().map(|(known, len)| times(len, known))) {
                return Some(b.op("Mul", &[*value, b.int(factor)]));
            }
            if let Some(Some(divisor)) = constant(pairs().map(|(known, len)| times(known, len))) {
                return Some(b.op("Div", &[*value, b.int(divisor)]));
            }
            if let Some(gap) = constant(pairs().map(|(known, len)| len as i64 - known as i64)) {
                return Some(b.op("Add", &[*value, b.ints(&[gap])]));
            }
            let mut grains = (1..=LARGEST_GRAIN).map(|power| 1 << power);
            let grain = grains
                .find(|&own| pairs().all(|(known, len)| known.next_multiple_of(own) == len))?;
            let count = b.op("Div", &[b.op("Add", &[*value, b.int(grain - 1)]), b.int(grain)]);
            Some(b.op("Mul", &[count, b.int(grain)]))
        };
        let of_two = |(first, a): &(Lens, Value)| {
            self.known.iter().find_map(|(second, c)| {
                let products = first.iter().zip(second).map(|(a, b)| a * b);
                let factors =
                    products.zip(lens).map(|(own, len)| len.is_multiple_of(own).then(|| len / own));
                let factor = constant(factors)??;
                Some(b.op("Mul", &[b.op("Mul", &[*a, *c]), b.int(factor)]))
            })
        };
        // The latest dimensions are the likeliest to be what it was made of.
        let latest = || self.known.iter().rev();
        (constant(lens.iter()).map(|&len| b.int(len)))
            .or_else(|| Some(self.known.iter().find(|own| own.0 == lens)?.1))
            .or_else(|| latest().find_map(of_two))
            .or_else(|| self.known.iter().find_map(of_one))
            .context("a dimension does not follow from the others")
    }

    /// A float that is constant, or in direct or inverse proportion to a dimension.
    pub fn factor(&self, factors: &[f64]) -> Result<Value> {
        let b = self.builder;
        if let Some(&factor) = constant(factors.iter()) {
            return Ok(b.float(factor));
        }
        let proportional = |(lens, value): &(Lens, Value)| {
            [("Mul", -1), ("Div", 1)].into_iter().find_map(|(op, power)| {
                let mut rests =
                    factors.iter().zip(lens).map(|(own, &len)| own * (len as f64).powi(power));
                let rest = rests.next()?;
                let is_constant = rests.all(|other| (other / rest - 1.0).abs() < 1e-12);
                is_constant.then(|| b.op(op, &[b.float(rest), b.cast(*value, FLOAT)]))
            })
        };
        self.known
            .iter()
            .find_map(proportional)
            .context("a factor does not follow from a dimension")
    }
}
