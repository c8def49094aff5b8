//! Runs a case of a recipe whose weights have the reference's names and layouts.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use gantrain_device::Device;
use gantrain_engine::{Attempt, Commit, ModelSpec, POOL_PREFIX, RunMode, State, StateEntry};
use gantrain_host::random::RngKey;

use super::{Case, Computed, PlanFor, plans_of};

pub trait Subject {
    fn layout(&self) -> ModelSpec;

    /// For a phase that is not an update.
    fn role(&self, phase: &str) -> RunMode;

    /// `iteration` counts the steps of a trajectory, which runs each update as a phase.
    fn run(&self, phase: &str, attempt: &mut Attempt, iteration: Option<u64>) -> Result<()>;

    /// From our names to the case's.
    fn translate(&self, computed: &mut Computed);
}

pub fn compute(
    subject: &dyn Subject,
    case: &Case,
    phase: &str,
    device: &Device,
    plan_for: PlanFor,
) -> Result<Computed> {
    let (layout, plans) = (subject.layout(), plans_of(plan_for));
    let update = layout.updates.iter().find(|update| update.name == phase);
    let role = update.map_or_else(
        || subject.role(phase),
        |update| RunMode::Training { network: update.network },
    );
    let state = state(case, &layout, device)?;
    state.arrange(device, gantrain_engine::Offload::offloads_state(&plans))?;
    let run = |observe: bool| {
        let attempt = Attempt::new(device, &state, &plans, role, case.batch_size()?);
        let mut attempt = if observe { attempt.observing() } else { attempt };
        subject.run(phase, &mut attempt, None)?;
        anyhow::Ok(attempt.finish()?)
    };
    // Observing keeps arrays alive, which changes what a card fuses. So the rest comes from a run without.
    let (mut outputs, outcome) = (run(true)?.observed(device), run(false)?);
    outputs.extend(
        layout
            .params
            .iter()
            .filter(|param| param.is_buffer && !param.name.starts_with(POOL_PREFIX))
            .map(|buffer| {
                (buffer.name.to_string(), state.weights[&*buffer.name].array.to_vec(device))
            }),
    );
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
    let (layout, plans) = (subject.layout(), plans_of(plan_for));
    let mut state = state(case, &layout, device)?;
    state.arrange(device, gantrain_engine::Offload::offloads_state(&plans))?;
    let iterate = |iteration| {
        let mut computed = Computed::default();
        for update in &layout.updates {
            let mut attempt = Attempt::new(
                device,
                &state,
                &plans,
                RunMode::Training { network: update.network },
                case.batch_size()?,
            );
            subject.run(update.name, &mut attempt, Some(iteration))?;
            let outcome = attempt.finish()?;
            computed
                .losses
                .extend(outcome.losses.iter().map(|(name, &value)| (name.to_string(), value)));
            computed.losses.insert("grad_norm".to_owned(), outcome.gradient_norm);
            Commit::new(*update, outcome, &state).apply(device, &mut state)?;
        }
        state.end_step();
        subject.translate(&mut computed);
        Ok(computed.losses)
    };
    (0..case.trajectory.len() as u64).map(iterate).collect()
}

fn state(case: &Case, layout: &ModelSpec, device: &Device) -> Result<State> {
    let mut state = State::default();
    for tensor in case.tensors.iter().filter(|tensor| !tensor.name.starts_with("input.")) {
        let param = layout
            .params
            .iter()
            .find(|param| *param.name == tensor.name)
            .with_context(|| format!("`{}` is not used", tensor.name))?;
        ensure!(tensor.shape == param.shape, "`{}` should be {:?}", tensor.name, param.shape);
        let values = tensor.values();
        let array =
            device.generate(StateEntry::dims_for(&param.shape), |_, index| values[index])?.into();
        state.weights.insert(tensor.name.clone(), StateEntry { shape: param.shape.clone(), array });
    }
    if let Some(missing) = layout.params.iter().find(|param| {
        !param.name.starts_with(POOL_PREFIX) && !state.weights.contains_key(&*param.name)
    }) {
        bail!("the case has no tensor for `{}`", missing.name);
    }
    // Averages start as copies of the case's weights.
    let copies = Vec::from_iter(
        state.weights.iter().map(|(name, weight)| (format!("ema.{name}"), weight.clone())),
    );
    state.prepare(device, layout, RngKey::new(0))?;
    for (name, weight) in copies {
        state.weights.entry(name).and_modify(|average| *average = weight);
    }
    Ok(state)
}
