//! One training step, as a recipe describes it.

use crate::ir::{Op, node};
use crate::{Tensor, Update, trace};

/// Collects the losses of one training step, in the order of a PyTorch loop.
///
/// A tensor keeps the values that it had when it was made: one that was made before an update is
/// still from the weights before it.
pub struct Step<'a> {
    spec: &'a [Update],
    updates: Vec<UpdateGraph>,
    losses: Vec<Loss>,
    pub(crate) buffer_shape: &'a dyn Fn(&str) -> [usize; 3],
}

/// One term of what an update minimizes.
pub struct Loss {
    /// Terms of one name are logged as their sum.
    pub name: &'static str,
    /// One value for each sample.
    pub values: Tensor,
    pub factor: f64,
    /// Unlike `factor`, this multiplier does not show in the logs.
    pub weight: f64,
}

pub struct UpdateGraph {
    pub losses: Vec<Loss>,
    /// Tensors with a higher id were made after the update.
    pub last_id: u64,
}

pub struct StepGraph {
    pub first_id: u64,
    pub updates: Vec<UpdateGraph>,
    pub effects: Vec<Tensor>,
    pub named: Vec<Tensor>,
}

impl Step<'_> {
    /// Adds the mean of `loss` to what the next update minimizes, and logs it under `name`.
    pub fn minimize(&mut self, name: &'static str, loss: Tensor) {
        self.minimize_weighted(name, 1.0, loss)
    }

    /// Like [`Self::minimize`] of `weight · loss`, but it logs the loss without the weight.
    pub fn minimize_weighted(&mut self, name: &'static str, weight: f64, loss: Tensor) {
        let mut terms = Vec::new();
        split_sum(&loss, 1.0, &mut terms);
        for (term, factor) in terms {
            let values = term.mean().broadcast_to([1; 4], false);
            self.losses.push(Loss { name, values, factor, weight });
        }
    }

    /// Makes the update of this name, with the losses that were given since the last one. It
    /// stands for `zero_grad`, `backward` and `step`.
    #[track_caller]
    pub fn optimize(&mut self, update: &str) {
        let expected = self.spec.get(self.updates.len()).map(|next| next.name);
        assert!(
            expected == Some(update),
            "the step makes the update `{update}` out of turn. Its spec has {:?}, in that order",
            self.names()
        );
        assert!(
            !self.losses.is_empty(),
            "the update `{update}` has no loss; call `minimize` first"
        );
        let losses = std::mem::take(&mut self.losses);
        let last_id = trace::next_id();
        trace::note(|step| step.updated_at = last_id);
        self.updates.push(UpdateGraph { losses, last_id });
    }

    /// With the next update, `buffer` keeps a share `decay` of itself and takes the rest from the
    /// batch mean of `value`.
    #[track_caller]
    pub fn update_running_mean(&mut self, buffer: &Tensor, value: &Tensor, decay: f64) {
        running_mean(buffer, &value.batch_mean(), decay, None);
    }

    fn names(&self) -> Vec<&'static str> {
        self.spec.iter().map(|update| update.name).collect()
    }
}

/// The terms of a sum go backward one at a time, so only one's activations are held at once.
fn split_sum(loss: &Tensor, factor: f64, terms: &mut Vec<(Tensor, f64)>) {
    match (&node(loss).op, &node(loss).inputs[..]) {
        (Op::WeightedSum(first, second), [a, b]) => {
            split_sum(a, factor * first, terms);
            split_sum(b, factor * second, terms);
        }
        (Op::Scale(scale), [sum]) if matches!(node(sum).op, Op::WeightedSum(..)) => {
            split_sum(sum, factor * scale, terms)
        }
        _ => terms.push((loss.clone(), factor)),
    }
}

#[track_caller]
pub(crate) fn running_mean(buffer: &Tensor, value: &Tensor, decay: f64, over: Option<usize>) {
    let param = match &node(buffer).op {
        Op::Param(param) if param.is_buffer => param,
        _ => panic!("a running mean is kept in a tensor from `VarBuilder::buffer`"),
    };
    assert!(param.dims == value.0.dims, "`{}` is {buffer:?}, and not {value:?}", param.name);
    let effect =
        value.map(Op::RunningMean { buffer: param.clone().into(), decay, variance_over: over });
    trace::note(|step| step.effects.push(effect));
}

/// Lets `describe` write a step of these updates. `buffer_shape` gives a buffer's present shape.
pub fn trace_step(
    spec: &[Update],
    buffer_shape: &dyn Fn(&str) -> [usize; 3],
    describe: &dyn Fn(&mut Step),
) -> StepGraph {
    let mut step = Step { spec, updates: Vec::new(), losses: Vec::new(), buffer_shape };
    let first_id = trace::next_id();
    let recorded = trace::in_step(&mut || describe(&mut step));
    if let Some(missing) = spec.get(step.updates.len()) {
        panic!("the step never calls `optimize(\"{}\")`", missing.name);
    }
    if let Some(loss) = step.losses.first() {
        panic!("the loss `{}` comes after the step's last `optimize`", loss.name);
    }
    StepGraph { first_id, updates: step.updates, effects: recorded.effects, named: recorded.named }
}
