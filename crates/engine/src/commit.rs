//! Applies a finished attempt to the state, a few weights at a time.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use gantrain_device::{AdamRule, AdamStep, AdamTensors, Device, RawTensor, Result, SavedTensor};
use gantrain_graph::{Adam, Ema, EpsilonPlacement, SINGULAR_VECTORS, Update};

use super::state::{STASH_PREFIX, ema_name};
use super::{AdamState, Broadcasts, LossScale, Offload, Outcome, State, StateEntry};

/// The epsilon of PyTorch's `clip_grad_norm_`.
const CLIP_EPSILON: f64 = 1e-6;

/// The least that a commit needs, given the size of its largest weight.
pub(crate) fn room_for(device: &Device, largest_weight: u64, offload: Offload) -> u64 {
    // A weight's new value and two new moments exist beside the old ones for a moment. The CPU
    // overwrites what it has just loaded, and a GPU does not.
    largest_weight
        * match (offload, device.is_on_gpu()) {
            (Offload::Weights, true) => 7,
            (Offload::Weights, false) => 4,
            (Offload::State | Offload::Activations, true) => 5,
            _ => 3,
        }
}

/// A bound on a commit's list of changes while it grows, with their names.
pub(crate) fn list_bytes(state: &State) -> u64 {
    (state.weights.len() * (3 * size_of::<Change>() + 64)) as u64
}

fn adam_for(update: &Update, weight: &str) -> Adam {
    let mut adam = update.adam;
    if let Some((_, rate)) = update.own_rate.filter(|(prefix, _)| weight.starts_with(prefix)) {
        adam.rate = rate;
    }
    adam
}

fn bias_corrected(adam: &Adam, steps: u64) -> AdamStep {
    let correction = |beta: f64| 1.0 - beta.powf(steps as f64);
    let root = correction(adam.beta2).sqrt();
    let epsilon = match adam.placement {
        EpsilonPlacement::BeforeBiasCorrection => adam.epsilon,
        EpsilonPlacement::AfterBiasCorrection => adam.epsilon * root,
    };
    AdamStep { rate: adam.rate * root / correction(adam.beta1), epsilon }
}

enum Change {
    Step(Rc<str>, SavedTensor),
    Ema(String, f64),
    Replace(String, StateEntry),
}

/// New values that have not been verified, by the name of their weight.
type Pending = BTreeMap<String, (StateEntry, Option<AdamState>)>;

/// The part of an update that has yet to reach the state.
pub struct Commit {
    update: Update,
    /// The factor that gradient clipping applies.
    gradient_scale: f64,
    changes: VecDeque<Change>,
    /// With a sharded state, the weights that other ranks step, and the new values to exchange.
    stepped_elsewhere: Vec<Rc<str>>,
    broadcasts: Broadcasts,
    loss_scale: Option<LossScale>,
    /// The attempt's peak. Staying under it, a commit adds nothing to what the run needs.
    peak: u64,
    has_failed: bool,
    has_changed_state: bool,
}

impl Commit {
    pub fn new(update: Update, outcome: Outcome, state: &State) -> Self {
        let lowered = outcome.lowered_loss_scale();
        // As in PyTorch, a skipped update still moves buffers and the EMA.
        let mut gradients = if lowered.is_none() { outcome.gradients } else { BTreeMap::new() };
        let broadcasts = Broadcasts::new(state, gradients.keys().map(|name| &**name));
        let is_elsewhere = |name: &str| state.moments[name].second.owner().is_some();
        let elsewhere = gradients.extract_if(.., |name, _| is_elsewhere(name));
        let stepped_elsewhere = elsewhere.map(|(name, _)| name).collect();
        let adam_steps = gradients.into_iter().map(|(name, gradient)| Change::Step(name, gradient));
        let averages = update.ema.into_iter().filter(|average| average.decay < 1.0).flat_map(
            |Ema { network, decay, copies_buffers }| {
                let names = state.weights.keys().filter(move |name| name.starts_with(network));
                names.filter(|name| state.ema_weight(name).owner().is_none()).map(move |name| {
                    // An average of unit vectors is shorter than 1, which would shrink σ.
                    let is_copied = SINGULAR_VECTORS.iter().any(|end| name.ends_with(end))
                        || (copies_buffers && !state.moments.contains_key(name));
                    Change::Ema(name.clone(), if is_copied { 0.0 } else { decay })
                })
            },
        );
        // An overflow in the forward pass would stay in running statistics and image pools for good.
        let is_sound = lowered.is_none() || outcome.losses.values().all(|loss| loss.is_finite());
        let staged = outcome.produced.staged.into_iter();
        let buffers = staged
            .filter(|(name, _)| is_sound || name.starts_with(STASH_PREFIX))
            .map(|(name, value)| Change::Replace(name, value));
        // An EMA that copies buffers gets this update's values of them.
        let changes = match update.ema.is_some_and(|ema| ema.copies_buffers) {
            true => adam_steps.chain(buffers).chain(averages).collect(),
            false => adam_steps.chain(averages).chain(buffers).collect(),
        };
        Self {
            update,
            gradient_scale: update
                .clip
                .map_or(1.0, |most| (most / (outcome.gradient_norm + CLIP_EPSILON)).min(1.0)),
            changes,
            stepped_elsewhere,
            broadcasts,
            loss_scale: lowered.or(outcome.produced.loss_scale.map(LossScale::after_clean_update)),
            peak: outcome.peaks.into_values().max().unwrap_or(0),
            has_failed: false,
            has_changed_state: false,
        }
    }

    /// Whether any change has reached the state. If so and the commit failed, it must not be saved.
    pub fn has_changed_state(&self) -> bool {
        self.has_changed_state
    }

    /// Each group of new values is verified before it replaces the old ones. After an error,
    /// calling this again continues where it stopped.
    pub fn apply(&mut self, device: &Device, state: &mut State) -> Result<()> {
        let device = &device.ignoring_signals();
        let is_grouped = !std::mem::replace(&mut self.has_failed, true) && device.is_on_gpu();
        let largest = state.largest_weight(device, "");
        let room = room_for(device, largest, state.offloaded.get());
        let ceiling = if is_grouped { self.peak.saturating_sub(room) } else { 0 };
        while !self.changes.is_empty() {
            if self.step_in_place(device, state).is_some() {
                self.changes.pop_front();
                self.has_changed_state = true;
                continue;
            }
            let pending = self.compute_group(device, state, ceiling)?;
            let parts = pending.values().flat_map(|(weight, moments)| {
                moments.iter().flat_map(AdamState::tensors).chain([&weight.tensor])
            });
            device.verify(&Vec::from_iter(&Vec::from_iter(
                parts.filter_map(SavedTensor::on_device),
            )))?;
            self.changes.drain(..pending.len());
            self.has_changed_state = true;
            let names = Vec::from_iter(pending.keys().cloned());
            for (name, (weight, moments)) in pending {
                state.moments.extend(moments.map(|moments| (name.clone(), moments)));
                state.weights.insert(name, weight);
            }
            // Only now, so that the new values take the old ones' place on the disk.
            names.iter().try_for_each(|name| state.offload_new(device, name))?;
        }
        for name in self.stepped_elsewhere.drain(..) {
            state.moments.get_mut(&*name).into_iter().for_each(|moments| moments.steps += 1);
            self.has_changed_state = true;
        }
        self.broadcasts.apply(device, state)?;
        state.loss_scales.extend(self.loss_scale.map(|own| (self.update.name.to_owned(), own)));
        Ok(())
    }

    fn rule_for(&self, name: &str, moments: &AdamState) -> AdamRule {
        let adam @ Adam { beta1, beta2, weight_decay, .. } = adam_for(&self.update, name);
        let step = bias_corrected(&adam, moments.steps + 1);
        AdamRule { gradient_scale: self.gradient_scale, weight_decay, beta1, beta2, step }
    }

    /// Makes the next change without a copy, if the device can.
    fn step_in_place(&self, device: &Device, state: &mut State) -> Option<()> {
        let Change::Step(name, gradient) = self.changes.front()? else { return None };
        let weight = state.weights.get_mut(&**name)?;
        let moments = state.moments.get_mut(&**name)?;
        let rule = self.rule_for(name, moments);
        device.adam_step_in_place(
            (&mut weight.tensor, moments.first.as_mut(), &mut moments.second),
            &gradient.on_device()?,
            rule,
        )?;
        moments.steps += 1;
        Some(())
    }

    /// Computes at least one change, and more while the device holds less than `ceiling`.
    fn compute_group(&self, device: &Device, state: &State, ceiling: u64) -> Result<Pending> {
        let mut pending = Pending::new();
        for change in &self.changes {
            match self.compute(change, device, state, &pending) {
                Ok((name, weight, moments)) => pending.insert(name, (weight, moments)),
                Err(device_error) if pending.is_empty() => return Err(device_error),
                // If the GPU failed, and not just the budget, verifying the group says so.
                Err(_) => break,
            };
            if device.occupied() >= ceiling {
                break;
            }
        }
        Ok(pending)
    }

    fn compute(
        &self,
        change: &Change,
        device: &Device,
        state: &State,
        pending: &Pending,
    ) -> Result<(String, StateEntry, Option<AdamState>)> {
        let like = |name: &str, tensor: RawTensor| StateEntry {
            shape: state.entry(name).shape.clone(),
            tensor: tensor.into(),
        };
        match change {
            Change::Step(name, gradient) => {
                let old = &state.moments[&**name];
                let tensors = AdamTensors {
                    weight: state.weight(name).load(device)?,
                    first: old.first.as_ref().map(|first| first.load(device)).transpose()?,
                    second: old.second.load(device)?,
                };
                let AdamTensors { weight, first, second } =
                    device.adam_step(tensors, &gradient.load(device)?, self.rule_for(name, old))?;
                let (first, second) = (first.map(SavedTensor::from), second.into());
                let moments = AdamState { first, second, steps: old.steps + 1 };
                Ok((name.to_string(), like(name, weight), Some(moments)))
            }
            Change::Ema(name, decay) => {
                let current = pending
                    .get(name)
                    .map_or_else(|| state.weight(name), |(weight, _)| &weight.tensor);
                let moved = device.weighted_sum(
                    (&state.ema_weight(name).load(device)?, *decay),
                    (&current.load(device)?, 1.0 - decay),
                )?;
                Ok((ema_name(name), like(name, moved), None))
            }
            Change::Replace(name, value) => Ok((name.clone(), value.clone(), None)),
        }
    }
}
