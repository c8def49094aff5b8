//! One try at an update, or at sampling. It reads the state and changes nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gantrain_device::{Device, RawTensor, Result, SavedTensor};
use gantrain_host::random::RngKey;

use super::tape::{NamedTensors, Tape};
use super::{Offload, PENALTY, Param, Pass, Plans, State, StateEntry, commit};

/// The name of the pass that draws pictures.
pub const SAMPLE: &str = "sample";
/// The passes of an evaluation, which make pictures and then measure them.
pub const EVAL: &str = "eval";
pub const INCEPTION: &str = "inception";

/// Which weights an attempt sees, and which it differentiates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunMode {
    /// Gradients go to the weights whose names start with `network`.
    Training { network: &'static str },
    /// No gradients, and averaged weights where there are any.
    Sampling,
}

/// What the passes of an attempt share, besides gradients.
#[derive(Default)]
pub(super) struct PassOutputs {
    pub losses: BTreeMap<&'static str, RawTensor>,
    /// New values of buffers.
    pub staged: BTreeMap<String, StateEntry>,
    pub jitter: Option<RngKey>,
    pub memory_only: bool,
    #[cfg(any(test, feature = "testing"))]
    pub observed: Option<BTreeMap<&'static str, Vec<SavedTensor>>>,
}

/// Everything that an attempt produced, verified and ready to be committed or dropped.
#[derive(Default)]
pub struct Outcome {
    pub(super) gradients: NamedTensors,
    pub(super) produced: PassOutputs,
    pub losses: BTreeMap<&'static str, f64>,
    pub gradient_norm: f64,
    /// The most memory that each pass reserved, with everything else in the process.
    pub peaks: BTreeMap<&'static str, u64>,
    /// A card works on after a pass has returned, so there these are only shares of the time.
    pub seconds: BTreeMap<&'static str, f64>,
    pub duration: Duration,
}

impl Outcome {
    /// By the name of their weight.
    pub fn gradients(&self) -> impl Iterator<Item = (&str, &RawTensor)> {
        self.gradients.iter().map(|(name, gradient)| (&**name, gradient))
    }

    pub fn into_gradients(self) -> impl Iterator<Item = (String, SavedTensor)> {
        self.gradients.into_iter().map(|(name, gradient)| (name.to_string(), gradient.into()))
    }
}

pub struct Attempt<'a> {
    device: &'a Device,
    state: &'a State,
    plans: &'a Plans,
    role: RunMode,
    batch_size: usize,
    penalty_dropped: bool,
    latest_pass: Option<&'static str>,
    started: Instant,
    outcome: Outcome,
}

impl<'a> Attempt<'a> {
    pub fn new(
        device: &'a Device,
        state: &'a State,
        plans: &'a Plans,
        role: RunMode,
        batch_size: usize,
    ) -> Self {
        let outcome = Outcome::default();
        Self {
            device,
            state,
            plans,
            role,
            batch_size,
            penalty_dropped: false,
            latest_pass: None,
            started: Instant::now(),
            outcome,
        }
    }

    pub fn dropping_penalty(self, penalty_dropped: bool) -> Self {
        Self { penalty_dropped, ..self }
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

    /// Runs `work` under the plan called `name`, and then backward through it. An update may have
    /// several passes, with the same name or not, and their gradients add up.
    pub fn pass<'p, T>(
        &'p mut self,
        name: &'static str,
        work: impl FnOnce(&mut Pass<'p>) -> Result<T>,
    ) -> Result<T> {
        let Self { device, state, role, batch_size, .. } = *self;
        let Outcome { gradients, produced, peaks, seconds, .. } = &mut self.outcome;
        self.latest_pass = Some(name);
        let plan = self.plans.get(name).copied().unwrap_or_default();
        device.take_peak();
        device.activity().set(name);
        let started = Instant::now();

        let tape = Tape::new(device, state, role, plan, gradients);
        let mut pass = Pass::new(tape, produced, batch_size, plan.chunk_of(batch_size));
        let result = work(&mut pass)?;
        pass.unwind(0)?;
        drop(pass);
        if let RunMode::Training { network } = role {
            // An attempt has not fitted unless its commit will.
            device.reserve_on_device(commit::room_for(
                device,
                state.largest_weight(device, network),
                Offload::offloads_state(self.plans),
            ))?;
        }

        *seconds.entry(name).or_default() += started.elapsed().as_secs_f64();
        let peak = peaks.entry(name).or_default();
        *peak = device.take_peak().max(*peak);
        Ok(result)
    }

    /// The pass for a gradient penalty, which the `drop-penalty` remedy skips.
    pub fn penalty_pass<'p>(
        &'p mut self,
        work: impl FnOnce(&mut Pass<'p>) -> Result<()>,
    ) -> Result<()> {
        if self.penalty_dropped { Ok(()) } else { self.pass(PENALTY, work) }
    }

    /// A one-element buffer as the last commit left it, whatever has been staged since. Reading
    /// it waits for the device.
    pub fn scalar(&self, buffer: &Param) -> Result<f64> {
        Ok(self.state.weight(&buffer.name).fetch(self.device)?.sum())
    }

    /// If this attempt commits, a one-element buffer keeps a share `decay` of itself and takes the rest from `value`.
    pub fn stage_running_mean(
        &mut self,
        buffer: &Param,
        value: &RawTensor,
        decay: f64,
    ) -> Result<()> {
        let old = self.state.weight(&buffer.name).load(self.device)?;
        let array = self.device.weighted_sum((&old, decay), (value, 1.0 - decay))?.into();
        self.outcome
            .produced
            .staged
            .insert(buffer.name.to_string(), StateEntry { shape: buffer.shape.clone(), array });
        Ok(())
    }

    /// After a failure, the pass to blame.
    pub fn latest_pass(&self) -> Option<&'static str> {
        self.latest_pass
    }

    /// Checks that the work really succeeded, in one wait. The norm depends on every gradient, so
    /// reading it vouches for them all.
    pub fn finish(self) -> Result<Outcome> {
        let Self { device, mut outcome, started, .. } = self;
        let mut squares = device.full([1; 4], 0.0)?;
        for gradient in outcome.gradients.values() {
            squares =
                device.weighted_sum((&squares, 1.0), (&device.sum_of_squares(gradient)?, 1.0))?;
        }
        let losses = std::mem::take(&mut outcome.produced.losses);
        let fetched =
            device.fetch(&Vec::from_iter([&squares].into_iter().chain(losses.values())))?;
        outcome.duration = started.elapsed();
        outcome.gradient_norm = fetched[0].sum().sqrt();
        outcome.losses =
            losses.into_keys().zip(fetched[1..].iter().map(|loss| loss.sum())).collect();
        Ok(outcome)
    }
}

#[cfg(any(test, feature = "testing"))]
impl Attempt<'_> {
    pub fn observing(mut self) -> Self {
        self.outcome.produced.observed = Some(BTreeMap::new());
        self
    }
}

#[cfg(any(test, feature = "testing"))]
impl Outcome {
    pub fn observed(&self, device: &Device) -> BTreeMap<String, Vec<f64>> {
        let values = |chunks: &Vec<SavedTensor>| {
            chunks.iter().flat_map(|chunk| chunk.to_vec(device)).collect()
        };
        self.produced
            .observed
            .iter()
            .flatten()
            .map(|(name, chunks)| (name.to_string(), values(chunks)))
            .collect()
    }

    pub fn staged_values(&self, device: &Device) -> BTreeMap<String, Vec<f64>> {
        self.produced
            .staged
            .iter()
            .map(|(name, weight)| (name.clone(), weight.array.to_vec(device)))
            .collect()
    }

    pub fn gradient_values(&self, device: &Device) -> BTreeMap<String, Vec<f64>> {
        self.gradients
            .iter()
            .map(|(name, gradient)| (name.to_string(), device.to_vec(gradient)))
            .collect()
    }
}
