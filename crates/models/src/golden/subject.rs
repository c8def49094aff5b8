//! Runs a case's phases and trajectory through a recipe.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use gantrain_device::Device;
use gantrain_engine::{Attempt, Commit, Offload, RunMode, State, StateEntry, ema_name};
use gantrain_graph::{ModelSpec, PENALTY, POOL_PREFIX, Param, Step, Tensor};
use gantrain_host::random::RngKey;

use super::{Case, Computed, PlanFor, SAMPLE, TensorSpec, plans_of};
use crate::DISCRIMINATOR;

pub trait Subject {
    fn spec(&self) -> ModelSpec;

    /// `iteration` counts the steps of a trajectory.
    fn step(&self, step: &mut Step, iteration: u64);

    fn update_of<'p>(&self, phase: &'p str) -> &'p str {
        if phase == PENALTY { DISCRIMINATOR } else { phase }
    }

    /// Our name for a tensor of the case.
    fn name_of<'t>(&self, tensor: &'t str) -> &'t str {
        tensor
    }

    /// The tensors to compute in a phase that trains nothing. The named ones are compared.
    fn sample(&self, _phase: &str) -> Result<Vec<Tensor>> {
        bail!("there is no such phase")
    }

    /// Our weight for a tensor of the case, and its values in our layout.
    fn weight<'p>(
        &self,
        tensor: &TensorSpec,
        params: &'p [Rc<Param>],
    ) -> Result<(&'p Param, Vec<f64>)> {
        let param = params.iter().find(|param| &*param.name == self.name_of(&tensor.name));
        let param = param.with_context(|| format!("`{}` is not used", tensor.name))?;
        ensure!(tensor.shape == param.shape, "`{}` should be {:?}", tensor.name, param.shape);
        Ok((param, tensor.values()))
    }

    /// Changes our names to the case's.
    fn translate(&self, computed: &mut Computed);
}

/// Each phase starts from the case's weights.
pub fn compute(
    subject: &dyn Subject,
    case: &Case,
    phase: &str,
    device: &Device,
    plan_for: PlanFor,
) -> Result<Computed> {
    let spec = subject.spec();
    let plans = plans_of(plan_for);
    let name = subject.update_of(phase);
    let update = spec.updates.iter().find(|update| update.name == name);
    let mode = update.map_or(RunMode::Sampling, RunMode::from);
    let state = state(subject, case, &spec, device)?;
    state.set_offloaded(device, Offload::highest(&plans))?;
    let run = |observes: bool| {
        let attempt = Attempt::new(device, &state, &plans, mode, case.batch_size()?);
        let mut attempt = attempt.isolated(phase == PENALTY).observing(observes);
        match update {
            Some(update) => {
                attempt.train(&spec.updates, update.name, &|step| subject.step(step, 0))?
            }
            None => attempt.infer(SAMPLE, &subject.sample(phase)?, &mut |_, _| (), &drop)?,
        }
        anyhow::Ok(attempt.finish()?)
    };
    // Observing reads tensors, which changes what a GPU fuses. So the rest comes from a run without.
    let mut outputs = run(true)?.observed();
    let outcome = run(false)?;
    for buffer in
        spec.params.iter().filter(|own| own.is_buffer && !own.name.starts_with(POOL_PREFIX))
    {
        outputs.insert(buffer.name.to_string(), state.weights[&*buffer.name].tensor.to_vec(device));
    }
    outputs.extend(outcome.staged_values(device));
    let losses = outcome.losses.iter().map(|(name, &value)| (name.to_string(), value)).collect();
    let mut computed = Computed { losses, outputs, grads: outcome.gradient_values(device) };
    subject.translate(&mut computed);
    Ok(computed)
}

/// The losses of each iteration.
pub fn trajectory(
    subject: &dyn Subject,
    case: &Case,
    device: &Device,
    plan_for: PlanFor,
) -> Result<Vec<BTreeMap<String, f64>>> {
    let spec = subject.spec();
    let plans = plans_of(plan_for);
    let mut state = state(subject, case, &spec, device)?;
    state.set_offloaded(device, Offload::highest(&plans))?;
    let iterate = |iteration| {
        let mut computed = Computed::default();
        for update in &spec.updates {
            let mode = RunMode::from(update);
            let mut attempt = Attempt::new(device, &state, &plans, mode, case.batch_size()?);
            attempt.train(&spec.updates, update.name, &|step| subject.step(step, iteration))?;
            let outcome = attempt.finish()?;
            let losses = outcome.losses.iter().map(|(name, &value)| (name.to_string(), value));
            computed.losses.extend(losses);
            computed.losses.insert("grad_norm".to_owned(), outcome.gradient_norm);
            Commit::new(*update, outcome, &state).apply(device, &mut state)?;
        }
        state.end_step();
        subject.translate(&mut computed);
        Ok(computed.losses)
    };
    (0..case.trajectory.len() as u64).map(iterate).collect()
}

fn state(subject: &dyn Subject, case: &Case, spec: &ModelSpec, device: &Device) -> Result<State> {
    let mut state = State::default();
    for tensor in case.tensors.iter().filter(|tensor| !tensor.name.starts_with("input.")) {
        let (param, values) = subject.weight(tensor, &spec.params)?;
        let tensor =
            device.tensor_from_fn(StateEntry::dims_for(&param.shape), |_, index| values[index])?;
        let entry = StateEntry { shape: param.shape.clone(), tensor: tensor.into() };
        // An EMA starts as a copy of the case's weight.
        state.weights.extend(spec.has_ema(param).then(|| (ema_name(&param.name), entry.clone())));
        state.weights.insert(param.name.to_string(), entry);
    }
    let is_own = |name: &str| name.starts_with(POOL_PREFIX) || name.starts_with("ada.");
    let mut needed = spec.params.iter().filter(|param| !is_own(&param.name));
    if let Some(missing) = needed.find(|param| !state.weights.contains_key(&*param.name)) {
        bail!("the case has no tensor for `{}`", missing.name);
    }
    state.prepare(device, spec, RngKey::new(0))?;
    Ok(state)
}
