//! One training step, as a recipe describes it.

use std::rc::Rc;

use crate::ir::{Op, node};
use crate::{Param, Tensor, Update, trace};

/// Collects the losses of one training step, in the order of a PyTorch loop.
///
/// A tensor keeps the values that it had when it was made: one that was made before an update is
/// still from the weights before it.
pub struct Step<'a> {
    spec: &'a [Update],
    updates: Vec<UpdateGraph>,
    losses: Vec<Loss>,
    /// The buffers whose values the recipe has seen.
    read: Vec<Rc<str>>,
    pub(crate) buffers: &'a dyn Buffers,
}

/// What a step may know of the state while it is described.
pub trait Buffers {
    fn shape(&self, name: &str) -> [usize; 3];
    fn number(&self, name: &str) -> f64;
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

    /// Logs the mean of `value` beside the next update's losses.
    pub fn log(&mut self, name: &'static str, value: &Tensor) {
        self.minimize_weighted(name, 0.0, value.detach())
    }

    /// Whether this step makes the update of this name. See [`Update::every`].
    pub fn makes(&self, update: &str) -> bool {
        self.spec.iter().any(|own| own.name == update)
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
    /// batch mean of `value`, or from `value` itself if that has no batch axis.
    #[track_caller]
    pub fn update_running_mean(&mut self, buffer: &Tensor, value: &Tensor, decay: f64) {
        let mean = if value.0.is_shared { value } else { &value.batch_mean() };
        running_mean(buffer, mean, decay, None);
    }

    /// With the next update, `buffer` becomes `value`, which is made of buffers and batch means.
    #[track_caller]
    pub fn set_buffer(&mut self, buffer: &Tensor, value: &Tensor) {
        assert!(value.0.is_shared, "`set_buffer` got {value:?}; take its `batch_mean` first");
        running_mean(buffer, value, 0.0, None);
    }

    /// The value of a buffer of one number, for random draws that depend on it. Only the step's last
    /// update may change such a buffer, and no shape may depend on it.
    #[track_caller]
    pub fn item(&mut self, buffer: &Tensor) -> f64 {
        let param = buffer_of(buffer);
        assert!(
            buffer.0.elements() == 1,
            "`item` needs one number, and `{}` is {buffer:?}",
            param.name
        );
        self.read.push(param.name.clone());
        self.buffers.number(&param.name)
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
fn buffer_of(tensor: &Tensor) -> &Param {
    match &node(tensor).op {
        Op::Param(param) if param.is_buffer => param,
        _ => panic!("a step keeps its own state in a tensor from `VarBuilder::buffer`"),
    }
}

#[track_caller]
pub(crate) fn running_mean(buffer: &Tensor, value: &Tensor, decay: f64, over: Option<usize>) {
    let param = buffer_of(buffer);
    assert!(param.dims == value.0.dims, "`{}` is {buffer:?}, and not {value:?}", param.name);
    let effect =
        value.map(Op::RunningMean { buffer: param.clone().into(), decay, variance_over: over });
    trace::note(|step| step.effects.push(effect));
}

/// Lets `describe` write a step of these updates.
pub fn trace_step(
    spec: &[Update],
    buffers: &dyn Buffers,
    describe: &dyn Fn(&mut Step),
) -> StepGraph {
    let mut step =
        Step { spec, updates: Vec::new(), losses: Vec::new(), read: Vec::new(), buffers };
    let first_id = trace::next_id();
    let recorded = trace::in_step(&mut || describe(&mut step));
    if let Some(missing) = spec.get(step.updates.len()) {
        panic!("the step never calls `optimize(\"{}\")`", missing.name);
    }
    if let Some(loss) = step.losses.first() {
        panic!("the loss `{}` comes after the step's last `optimize`", loss.name);
    }
    // Each update describes the step again, and must find the same numbers.
    let before_last = step.updates.iter().rev().nth(1).map_or(0, |update| update.last_id);
    for effect in recorded.effects.iter().map(node).filter(|effect| effect.id < before_last) {
        if let Op::RunningMean { buffer, .. } = &effect.op {
            let name = &buffer.name;
            assert!(
                !step.read.contains(name),
                "`item` reads `{name}`, so only the step's last update may change it"
            );
        }
    }
    StepGraph { first_id, updates: step.updates, effects: recorded.effects, named: recorded.named }
}
