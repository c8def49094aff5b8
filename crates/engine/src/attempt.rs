//! One try at an update, or at sampling. It reads the state and changes nothing.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use gantrain_device::{Device, HostTensor, Precision, RawTensor, Result, SavedTensor};
use gantrain_graph::Update;
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use crate::buckets::Buckets;
use crate::schedule::Selection;
use crate::tape::{NamedTensors, Tape};
use crate::{LossScale, Offload, Pass, Plans, State, StateEntry, commit};

/// Which weights an attempt sees, and which it differentiates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunMode {
    /// Gradients go to the weights whose names start with `network`. Several updates may train one.
    Training { network: &'static str, update: &'static str },
    /// Takes no gradients, and uses EMA weights where there are any.
    Sampling,
}

impl From<&Update> for RunMode {
    fn from(update: &Update) -> Self {
        Self::Training { network: update.network, update: update.name }
    }
}

/// A tensor's name and id, and a sample.
type ObservedKey = (&'static str, u64, usize);

/// What the passes of an attempt share, besides gradients.
#[derive(Default)]
pub(crate) struct PassOutputs {
    pub losses: BTreeMap<&'static str, RawTensor>,
    /// New values of buffers.
    pub staged: BTreeMap<String, StateEntry>,
    pub missing_stash: Option<String>,
    /// On a GPU, the bytes of whole batches of images, by the id of their tensor.
    pub uploaded: BTreeMap<u64, Option<RawTensor>>,
    /// With several ranks, the gradients that are on their way to the others.
    pub buckets: Option<Buckets>,
    pub jitter: Option<RngKey>,
    pub memory_only: bool,
    pub has_tiled: bool,
    /// In fp16, what the gradients are multiplied by on their way back.
    pub loss_scale: Option<LossScale>,
    /// For tests: the values of named tensors.
    pub observed: Option<BTreeMap<ObservedKey, Vec<f64>>>,
}

impl PassOutputs {
    pub fn loss_factor(&self) -> f64 {
        self.loss_scale.map_or(1.0, LossScale::factor)
    }
}

/// Everything that an attempt produced, verified and ready to be committed or dropped.
#[derive(Default)]
pub struct Outcome {
    pub(crate) gradients: NamedTensors,
    pub(crate) produced: PassOutputs,
    pub losses: BTreeMap<&'static str, f64>,
    pub gradient_norm: f64,
    /// The most memory that each pass reserved, with everything else in the process.
    pub peaks: BTreeMap<&'static str, u64>,
    /// Each pass's time. A GPU works on after a pass has returned, so there these are only shares.
    pub seconds: BTreeMap<&'static str, f64>,
    pub duration: Duration,
}

impl Outcome {
    /// The loss scale to go on with, if this one made a gradient overflow. The update is then
    /// skipped. Only the whole batch's norm decides that, so no plan can change it.
    pub fn lowered_loss_scale(&self) -> Option<LossScale> {
        self.produced.loss_scale.filter(|_| !self.gradient_norm.is_finite())?.after_overflow()
    }

    /// Whether any tensor was larger than its plan's tile.
    pub fn has_tiled(&self) -> bool {
        self.produced.has_tiled
    }

    /// The gradients, by the name of their weight.
    pub fn gradients(&self) -> impl Iterator<Item = (&str, &SavedTensor)> {
        self.gradients.iter().map(|(name, gradient)| (&**name, gradient))
    }

    /// The new values of buffers, by name.
    pub fn staged(&self) -> impl Iterator<Item = (&str, &SavedTensor)> {
        self.produced.staged.iter().map(|(name, entry)| (name.as_str(), &entry.tensor))
    }

    /// A tensor that an earlier update of the step should have stashed, and that was taken as zeros.
    pub fn missing_stash(&self) -> Option<&str> {
        self.produced.missing_stash.as_deref()
    }

    pub fn into_gradients(self) -> impl Iterator<Item = (String, SavedTensor)> {
        self.gradients.into_iter().map(|(name, gradient)| (name.to_string(), gradient))
    }
}

pub struct Attempt<'a> {
    pub(crate) device: &'a Device,
    state: &'a State,
    plans: &'a Plans,
    run_mode: RunMode,
    batch_size: usize,
    /// Weights without a gradient get zeros.
    steps_all: bool,
    pub(crate) selection: Selection,
    pub(crate) reuses_results: bool,
    latest_pass: Option<&'static str>,
    started: Instant,
    outcome: Outcome,
}

impl<'a> Attempt<'a> {
    pub fn new(
        device: &'a Device,
        state: &'a State,
        plans: &'a Plans,
        run_mode: RunMode,
        batch_size: usize,
    ) -> Self {
        let outcome = Outcome::default();
        Self {
            device,
            state,
            plans,
            run_mode,
            batch_size,
            steps_all: false,
            selection: Selection::default(),
            reuses_results: false,
            latest_pass: None,
            started: Instant::now(),
            outcome,
        }
    }

    pub fn dropping_penalty(mut self, is_dropped: bool) -> Self {
        self.selection.drops_penalties = is_dropped;
        self
    }

    /// Takes convolutions from the attempt before, which must be of the same step's previous update
    /// if this is not the first.
    pub fn reusing_results(self) -> Self {
        Self { reuses_results: true, ..self }
    }

    /// Moves every input by its last digit, to show what rounding alone can do.
    pub fn jittering(mut self, key: Option<RngKey>) -> Self {
        self.outcome.produced.jitter = key;
        self
    }

    /// Cuts long loops short, where only the memory matters.
    pub fn memory_only(mut self, memory_only: bool) -> Self {
        self.outcome.produced.memory_only = memory_only;
        self
    }

    pub(crate) fn begin(&mut self, update: &Update) {
        self.batch_size = (self.batch_size / update.batch_shrink).max(1);
        self.steps_all = update.steps_all;
        let scale = self.state.loss_scales.get(update.name).copied().unwrap_or_default();
        let is_scaled = self.device.precision() == Precision::Fp16;
        self.outcome.produced.loss_scale = is_scaled.then_some(scale);
    }

    /// Runs `work` under the plan called `name`, and then backward through it. An update may have
    /// several passes, with the same name or not, and their gradients add up.
    pub fn pass<'p, T>(
        &'p mut self,
        name: &'static str,
        work: impl FnOnce(&mut Pass<'p>) -> Result<T>,
    ) -> Result<T> {
        let Self { device, state, run_mode, batch_size, .. } = *self;
        let Outcome { gradients, produced, peaks, seconds, .. } = &mut self.outcome;
        self.latest_pass = Some(name);
        let plan = self.plans.get(name).copied().unwrap_or_default();
        device.take_peak();
        device.activity().set(name);
        let started = Instant::now();

        let offload = Offload::highest(self.plans);
        let tape =
            Tape::new(device, state, run_mode, (plan, offload), batch_size, gradients, produced);
        let mut pass = Pass::new(tape);
        let result = pass.backward_scope(work)?;
        if offload == Offload::Weights {
            pass.tape.offload_gradients()?;
        }
        let for_bucket = pass.tape.produced.buckets.as_ref().map_or(0, Buckets::room_to_finish);
        drop(pass);
        if let RunMode::Training { network, .. } = run_mode {
            // An attempt has not fitted unless its commit will.
            let largest = state.largest_weight(device, network);
            device.reserve_on_device(commit::room_for(device, largest, offload).max(for_bucket))?;
        }

        *seconds.entry(name).or_default() += started.elapsed().as_secs_f64();
        let peak = peaks.entry(name).or_default();
        *peak = device.take_peak().max(*peak);
        Ok(result)
    }

    /// The pass that ran last. After a failure, it is the one that failed.
    pub fn latest_pass(&self) -> Option<&'static str> {
        self.latest_pass
    }

    /// Checks that the work really succeeded, in one wait. The norm depends on every gradient, so
    /// reading it verifies them all.
    pub fn finish(self) -> Result<Outcome> {
        let Self { device, state, batch_size, run_mode, steps_all, mut outcome, started, .. } =
            self;
        outcome.produced.uploaded.clear();
        if let Some(buckets) = outcome.produced.buckets.take() {
            buckets.finish(device, &mut outcome.gradients)?;
        }
        // An update whose penalty was dropped has nothing to step for.
        if let (RunMode::Training { network, .. }, true) =
            (run_mode, steps_all && !outcome.gradients.is_empty())
        {
            for (name, moments) in state.moments.iter().filter(|own| own.0.starts_with(network)) {
                if let Entry::Vacant(entry) = outcome.gradients.entry(name.as_str().into()) {
                    entry.insert(device.full(moments.second.dims(), 0.0)?.into());
                }
            }
        }
        let unscale = outcome.produced.loss_factor().recip();
        let squares = unscale_and_sum_squares(device, &mut outcome.gradients, unscale)?;
        // A GPU may have put these off, and a commit could not compute them again.
        let staged = outcome.produced.staged.values().filter_map(|own| own.tensor.on_device());
        let staged = Vec::from_iter(staged);
        if !staged.is_empty() {
            device.verify(&Vec::from_iter(&staged))?;
        }
        let losses = std::mem::take(&mut outcome.produced.losses);
        let fetched =
            device.fetch(&Vec::from_iter([&squares].into_iter().chain(losses.values())))?;
        device.reserve_on_host(commit::list_bytes(state))?;
        let totals = agree_on(device, batch_size, fetched.iter().map(HostTensor::sum).collect())?;
        outcome.duration = started.elapsed();
        outcome.gradient_norm = totals[0].sqrt();
        outcome.losses = losses.into_keys().zip(totals[1..].iter().copied()).collect();
        Ok(outcome)
    }
}

/// Offloaded gradients are loaded one at a time, and stay offloaded.
fn unscale_and_sum_squares(
    device: &Device,
    gradients: &mut NamedTensors,
    factor: f64,
) -> Result<RawTensor> {
    let mut on_device = Vec::new();
    let mut of_offloaded = Vec::new();
    for (name, saved) in std::mem::take(gradients) {
        let is_offloaded = saved.on_device().is_none();
        let loaded = { saved }.load(device)?;
        let gradient = device.scale(loaded, factor)?;
        let saved = SavedTensor::from(gradient.clone());
        if is_offloaded {
            of_offloaded.push(device.sum_of_squares(&[&gradient])?);
            saved.offload(device)?;
        } else {
            on_device.push(gradient);
        }
        gradients.insert(name, saved);
    }
    let squares = device.sum_of_squares(&Vec::from_iter(&on_device))?;
    of_offloaded.iter().try_fold(squares, |total, term| device.add(total, term, 1.0))
}

/// The last vote of an attempt, after which every rank commits it. It adds up the losses, and gives
/// all ranks the leader's first value, the squared norm, so that they clip and skip alike.
fn agree_on(device: &Device, batch_size: usize, own: Vec<f64>) -> Result<Vec<f64>> {
    if !device.ranks().is_connected() {
        return Ok(own);
    }
    let counts = !device.rank().share(batch_size).is_empty();
    let bits = Vec::from_iter(own.iter().map(|value| if counts { value.to_bits() } else { 0 }));
    let all = device.ranks().all_gather("results", &bits)?;
    let total = |at: usize| {
        let ranks = if at == 0 { &all[..1] } else { &all };
        ranks.iter().map(|bits| f64::from_bits(bits[at])).sum()
    };
    Ok((0..own.len()).map(total).collect())
}

#[cfg(any(test, feature = "testing"))]
impl Attempt<'_> {
    /// Records the values of the step's named tensors.
    pub fn observing(mut self, observes: bool) -> Self {
        self.outcome.produced.observed = observes.then(BTreeMap::new);
        self.selection.computes_named = observes;
        self
    }

    /// Computes an update as if it were the step's first.
    pub fn isolated(mut self, only_penalties: bool) -> Self {
        self.selection = Selection { is_isolated: true, only_penalties, ..self.selection };
        self
    }
}

#[cfg(any(test, feature = "testing"))]
impl Outcome {
    pub fn observed(&self) -> BTreeMap<String, Vec<f64>> {
        let mut observed = BTreeMap::<String, Vec<f64>>::new();
        for ((name, ..), values) in self.produced.observed.iter().flatten() {
            observed.entry(name.to_string()).or_default().extend(values);
        }
        observed
    }

    pub fn staged_values(&self, device: &Device) -> BTreeMap<String, Vec<f64>> {
        self.produced
            .staged
            .iter()
            .map(|(name, weight)| (name.clone(), weight.tensor.to_vec(device)))
            .collect()
    }

    pub fn gradient_values(&self, device: &Device) -> BTreeMap<String, Vec<f64>> {
        self.gradients
            .iter()
            .map(|(name, gradient)| (name.to_string(), gradient.to_vec(device)))
            .collect()
    }
}
