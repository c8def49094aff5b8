//! Where arrays live and are computed, within a memory budget.
//!
//! Every operation reserves its output and workspace first. On a [dry run](Device::dry_run) the
//! same operations only count.

mod array;
mod backend;
mod choice;
mod cpu;
mod doubts;
mod formula;
#[cfg(feature = "gpu")]
pub mod gpu;
mod host_budget;
mod host_limits;
mod limit;
pub mod meter;
mod ops;
pub mod process;
mod scratch;
mod stored;
#[cfg(test)]
mod tests;
mod transfer;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use array::Ledger;
pub use array::{Array, Dims, Fetched, Precision};
use backend::Backend;
pub use backend::{AdamRule, AdamStep, Affine, Axis, Curve, Factor, Resampling, Window};
pub use choice::{Choice, Request};
pub use doubts::Doubts;
pub use formula::Formula;
use host_budget::HostBudget;
pub use host_limits::{HostLimits, cgroup_kills};
pub use limit::{Limit, Memory, Source};
use scratch::Scratch;
pub use stored::Stored;

use crate::size::Size;

/// Why a computation ended early. It has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub enum Halt {
    #[error("out of {} memory: needs at least {}, and the limit is {limit}", limit.memory, Size(*needed))]
    OutOfMemory { needed: u64, limit: Limit },
    #[error("stopped by a signal")]
    Stopped,
    /// Something failed on the card, but perhaps only a kernel that was being tried out.
    #[error("the device keeps reporting a failure that is not about memory: {0}")]
    Doubtful(String),
    #[error("the device failed, and not for lack of memory: {0}")]
    Fault(String),
    #[error("the device can no longer be used by this process: {0}")]
    Poisoned(String),
    #[error("{0}")]
    Scratch(String),
}

pub type Result<T> = std::result::Result<T, Halt>;

/// The pass or chore in flight, for another thread to see.
#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<&'static str>>);

impl Activity {
    pub fn set(&self, name: &'static str) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = name;
    }

    pub fn get(&self) -> &'static str {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone)]
pub struct Device {
    precision: Precision,
    backend: Rc<dyn Backend>,
    host: Rc<HostBudget>,
    stop: Arc<AtomicBool>,
    peak: Rc<Cell<u64>>,
    launches: Rc<Cell<u64>>,
    /// Where the CPU parks arrays, if it may.
    scratch: Option<Rc<Scratch>>,
    parked_bytes: Rc<Cell<u64>>,
    /// On a dry run, the bytes that its arrays would hold.
    pretended: Option<Ledger>,
    /// Whether a dry run runs out where the real one would.
    is_strict: bool,
    /// Real memory that a dry run takes to be free.
    uncounted: u64,
    activity: Activity,
    #[cfg(test)]
    on_reserve: Option<Rc<dyn Fn(u64) -> Result<()>>>,
}

impl Device {
    /// A twin that computes nothing and never runs out, but finds the same peaks.
    pub fn dry_run(&self) -> Self {
        Self {
            pretended: Some(self.pretended.clone().unwrap_or_default()),
            is_strict: false,
            peak: Rc::default(),
            parked_bytes: Rc::default(),
            ..self.clone()
        }
    }

    /// A dry run that does run out, as if `uncounted` bytes of what is held now were free.
    pub fn stand_in(&self, uncounted: u64) -> Self {
        Self { is_strict: true, uncounted, ..self.dry_run() }
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Lowers the host's limit to `bytes`, from which [`Self::stretch_limit`] may raise it to `at_most`.
    pub fn learn_limit(&self, bytes: u64, at_most: u64) {
        self.host.learn(bytes, at_most)
    }

    /// A learnt limit is a guess, and gives way before the experiment does.
    pub fn stretch_limit(&self, limit: Limit, needed: u64) -> bool {
        limit.source == Source::Kills && self.host.stretch(needed)
    }

    /// A twin for work that must finish once it has begun.
    pub fn deaf_to_signals(&self) -> Self {
        Self { stop: Arc::default(), ..self.clone() }
    }

    /// A twin in bf16, if the device has that.
    pub fn in_bf16(&self) -> Option<Self> {
        (self.precision != Precision::F64 && self.backend.has_bf16())
            .then(|| Self { precision: Precision::Bf16, ..self.clone() })
    }

    pub fn is_dry_run(&self) -> bool {
        self.pretended.is_some()
    }

    pub fn is_on_card(&self) -> bool {
        self.backend.ledger().is_some()
    }

    pub fn stop_requested(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn describe(&self) -> String {
        self.backend.describe()
    }

    pub fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// On the memory that holds the arrays.
    pub fn limit(&self) -> Limit {
        self.backend.limit()
    }

    pub fn host_limit(&self) -> Limit {
        self.host.limit()
    }

    /// What counts against [`Self::limit`] now.
    pub fn occupied(&self) -> u64 {
        self.occupied_with(0)
    }

    pub fn occupied_on_host(&self) -> u64 {
        self.host.occupied_with(0)
    }

    /// The memory that an array of these dimensions occupies.
    pub fn footprint(&self, dims: Dims) -> u64 {
        self.backend.footprint(dims)
    }

    /// How many bytes of results may pile up before they are [verified](Self::verify).
    pub fn unverified_allowance(&self) -> u64 {
        self.backend.unverified_allowance()
    }

    /// Asks leave to allocate `bytes` more where the arrays are.
    pub fn reserve_on_device(&self, bytes: u64) -> Result<()> {
        self.admit(bytes, self.occupied_with(bytes))
    }

    pub fn reserve_on_host(&self, bytes: u64) -> Result<()> {
        if !self.is_on_card() {
            return self.reserve_on_device(bytes);
        }
        match self.host.occupied_with(bytes) {
            _ if self.stop_requested() => Err(Halt::Stopped),
            needed if self.host.admits(needed) => Ok(()),
            needed => Err(Halt::OutOfMemory { needed, limit: self.host_limit() }),
        }
    }

    pub fn room_on_host(&self) -> u64 {
        self.host_limit().bytes.saturating_sub(self.host.occupied_with(0))
    }

    /// Takes `bytes` out of the host's budget for good, as the allowance of background threads.
    pub fn set_aside(&self, bytes: u64) -> Result<()> {
        self.reserve_on_host(bytes)?;
        self.host.set_aside(bytes);
        Ok(())
    }

    /// The largest total that was reserved on the device since the last call.
    pub fn take_peak(&self) -> u64 {
        self.peak.take()
    }

    /// Brings the budgets up to date with the system. Call it between computations.
    pub fn reconcile(&self) {
        self.host.reconcile();
        self.backend.reconcile();
    }

    /// Clears up after a halt, once every array that was not verified has been dropped.
    pub fn recover(&self) {
        self.backend.discard_failures();
        self.reconcile();
    }

    fn occupied_with(&self, more: u64) -> u64 {
        self.backend
            .occupied_with(more.saturating_add(self.pretended.as_ref().map_or(0, Ledger::total)))
            .saturating_sub(self.uncounted)
    }

    /// An array that is too large by itself counts as that much over the whole limit, so that the
    /// search for a plan splits it like anything else.
    fn reserve_array(&self, dims: Dims, workspace: u64) -> Result<()> {
        let (array, limit) = (self.footprint(dims), self.limit());
        let oversized = limit.largest_array.filter(|&largest| array > largest);
        let excess = oversized.map_or(0, |largest| limit.bytes.saturating_add(array - largest));
        let bytes = array.saturating_add(workspace);
        self.admit(bytes, self.occupied_with(bytes).max(excess))
    }

    #[cfg_attr(not(test), expect(unused_variables))]
    fn admit(&self, bytes: u64, needed: u64) -> Result<()> {
        #[cfg(test)]
        self.on_reserve.iter().filter(|_| !self.is_dry_run()).try_for_each(|hook| hook(bytes))?;
        if self.stop_requested() {
            return Err(Halt::Stopped);
        }
        let is_refused = if self.is_dry_run() {
            self.is_strict && needed > self.limit().bytes
        } else {
            !self.backend.admits(needed)
        };
        if is_refused {
            return Err(Halt::OutOfMemory { needed, limit: self.limit() });
        }
        self.peak.set(self.peak.get().max(needed));
        Ok(())
    }
}

#[cfg(test)]
impl Device {
    pub fn for_tests(precision: Precision) -> Self {
        Self::assemble(precision, None, HostLimits::exactly(1 << 50), Arc::default())
            .with_scratch(None)
            .unwrap()
    }

    /// The card that `GANTRAIN_TEST_DEVICE` names, if it is set.
    pub fn card_for_tests() -> Option<Self> {
        let choice = std::env::var("GANTRAIN_TEST_DEVICE").ok()?.parse().unwrap();
        // A test's thread ends, so it must not become a member of the pool.
        let _ = rayon::ThreadPoolBuilder::new().build_global();
        let request =
            Request { choice, precision: Precision::F32, budget: None, host_budget: None };
        Some(Self::open(request, Arc::default(), &mut drop).unwrap())
    }

    /// The CPU in both precisions, or else the card.
    pub fn all_for_tests() -> Vec<Self> {
        Self::card_for_tests().map_or_else(
            || [Precision::F64, Precision::F32].map(Self::for_tests).into(),
            |card| vec![card],
        )
    }

    pub fn limited(self, limits: HostLimits) -> Self {
        Self { scratch: self.scratch, ..Self::assemble(self.precision, None, limits, self.stop) }
    }

    /// Calls `hook` with the size of each real reservation, which it may refuse.
    pub fn on_reserve(self, hook: impl Fn(u64) -> Result<()> + 'static) -> Self {
        Self { on_reserve: Some(Rc::new(hook)), ..self }
    }

    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }
}
