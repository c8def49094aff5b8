//! Where tensors live and are computed, within a memory budget.
//!
//! Every operation reserves its output and workspace first. On a [dry run](Device::dry_run) the
//! same operations only count.

mod backend;
mod choice;
mod collectives;
mod cpu;
mod custom_op;
mod filters;
mod finding;
#[cfg(feature = "gpu")]
pub mod gpu;
mod gpu_memory;
mod gradient_sums;
mod inputs;
mod memo;
mod ops;
mod retries;
mod rows;
mod stored;
mod tensor;
#[cfg(test)]
mod tests;
mod transfer;
mod value_check;

use std::cell::Cell;
use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use backend::Backend;
pub use backend::{AdamTensors, ConvPass, Draw, MatmulArg};
/// burn's tensor API, for writing a [`CustomOp`].
pub use burn::tensor as burn_tensor;
pub use choice::{DeviceChoice, DeviceRequest};
pub use collectives::Received;
pub use custom_op::CustomOp;
pub use filters::with_rounded_limit;
pub use finding::Finding;
use gantrain_host::scratch::Scratch;
pub use gantrain_host::{
    DeviceError, Half, HostLimits, Limit, LimitSource, Memory, Precision, meter,
};
use gantrain_host::{HostBudget, HostMemory};
pub use gantrain_kernels::{
    Activation, AdamRule, AdamStep, Affine, Axis, BiasAct, BiasActGradient, ConvConfig, ConvShape,
    Dims, Fir, Function, Resampling, UnaryOp,
};
pub use gantrain_ranks::{Ranks, Traffic};
pub use gpu_memory::GPU_CONTEXT;
pub use gradient_sums::GradientSums;
use memo::Memo;
pub use memo::MemoKey;
pub use retries::AutotuneRetries;
pub use rows::TileSum;
use stored::OffloadCount;
pub use stored::SavedTensor;
use tensor::ByteCounter;
pub use tensor::{HostTensor, RawTensor};

pub type Result<T> = std::result::Result<T, DeviceError>;

/// The name of the running pass or auxiliary task, for another thread to see.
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
    /// Where the CPU offloads tensors, if it may.
    scratch: Option<Rc<Scratch>>,
    offloaded: Rc<OffloadCount>,
    memo: Rc<Memo>,
    /// On a dry run, the bytes that its tensors would hold.
    meta: Option<ByteCounter>,
    /// Whether a dry run runs out of memory where the real device would.
    is_strict: bool,
    /// Real memory that a dry run takes to be free.
    uncounted: u64,
    /// What a dry run adds to the real limit.
    extra_limit: u64,
    activity: Activity,
    ranks: Rc<Ranks>,
    #[cfg(any(test, feature = "testing"))]
    on_reserve: Option<Rc<dyn Fn(u64) -> Result<()>>>,
    #[cfg(any(test, feature = "testing"))]
    on_conv: Option<Rc<dyn Fn(ConvPass, ConvShape)>>,
}

impl Device {
    /// A copy of the device whose tensors are only shapes, like PyTorch's `meta`. It computes
    /// nothing and never runs out of memory, but finds the same peaks.
    pub fn dry_run(&self) -> Self {
        Self {
            meta: Some(self.meta.clone().unwrap_or_default()),
            is_strict: false,
            peak: Rc::default(),
            offloaded: Rc::default(),
            ranks: if self.rank().count > 1 {
                self.ranks.for_dry_run()
            } else {
                self.ranks.clone()
            },
            ..self.clone()
        }
    }

    /// A dry run that does run out of memory, as if `uncounted` bytes of what is held now were
    /// free and the limit were `extra_limit` higher.
    pub fn meta_with_limit(&self, uncounted: u64, extra_limit: u64) -> Self {
        Self { is_strict: true, uncounted, extra_limit, ..self.dry_run() }
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Lowers the host's limit to `bytes`, from which [`Self::raise_learnt_limit`] may raise it to `at_most`.
    pub fn learn_limit(&self, bytes: u64, at_most: u64) {
        self.host.learn(bytes, at_most)
    }

    /// Raises a limit learnt from OOM kills to `needed`, if it may. Such a limit is a guess, so it
    /// is relaxed before the experiment is changed.
    pub fn raise_learnt_limit(&self, limit: Limit, needed: u64) -> bool {
        limit.source == LimitSource::Kills && self.host.raise_learnt_limit(needed)
    }

    /// A copy of the device for work that must finish once it has begun.
    pub fn ignoring_signals(&self) -> Self {
        Self { stop: Arc::default(), ..self.clone() }
    }

    /// Lets the CPU offload to `folder`, or else to the first usual place that is on a disk.
    pub fn with_scratch(self, folder: Option<&Path>) -> anyhow::Result<Self> {
        Ok(Self { scratch: Scratch::find(folder)?.map(Rc::new), ..self })
    }

    /// Where offloaded tensors go, in words, if they can go anywhere.
    pub fn offload_target(&self) -> Option<String> {
        match self.has_own_memory() {
            true => Some("host memory".to_owned()),
            false => self.scratch.as_ref().map(|scratch| scratch.folder().display().to_string()),
        }
    }

    /// A copy of the device that computes in bf16, if it supports that.
    pub fn in_bf16(&self) -> Option<Self> {
        (self.precision != Precision::F64 && self.backend.has_bf16())
            .then(|| Self { precision: Precision::Bf16, ..self.clone() })
    }

    /// Whether convolutions multiply in TF32, which keeps 10 bits of each operand's mantissa.
    pub fn uses_tf32(&self) -> bool {
        self.backend.uses_tf32()
    }

    pub fn is_dry_run(&self) -> bool {
        self.meta.is_some()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.backend.counter().is_some()
    }

    /// Whether the tensors are in other memory than the host's.
    fn has_own_memory(&self) -> bool {
        self.is_on_gpu() && !self.backend.is_unified()
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn describe(&self) -> String {
        self.backend.describe()
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.backend.findings()
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The limit on the memory that holds the tensors.
    pub fn limit(&self) -> Limit {
        let limit = self.backend.limit();
        Limit { bytes: limit.bytes.saturating_add(self.extra_limit), ..limit }
    }

    /// What counts against [`Self::limit`] now.
    pub fn occupied(&self) -> u64 {
        self.occupied_with(0)
    }

    pub fn occupied_on_host(&self) -> u64 {
        self.host.occupied_with(0).saturating_sub(self.memo.bytes.get())
    }

    /// The memory that a tensor of these dimensions occupies.
    pub fn footprint(&self, dims: Dims) -> u64 {
        self.backend.footprint(dims)
    }

    /// Checks that `bytes` more may be allocated on the device.
    pub fn reserve_on_device(&self, bytes: u64) -> Result<()> {
        self.admit(bytes, self.occupied_with(bytes))
    }

    /// The largest total that was reserved on the device since the last call.
    pub fn take_peak(&self) -> u64 {
        self.peak.take()
    }

    /// Brings the budgets up to date with the system. Call it between computations.
    pub fn reconcile(&self) {
        self.host.reconcile(self.backend.held_on_host());
        self.backend.reconcile();
    }

    /// Cleans up after a [`DeviceError`], once every tensor that was not verified has been dropped.
    pub fn recover(&self) {
        self.scratch.iter().for_each(|scratch| scratch.trim());
        self.backend.discard_failures();
        self.reconcile();
    }

    fn occupied_with(&self, more: u64) -> u64 {
        self.backend
            .occupied_with(more.saturating_add(self.meta.as_ref().map_or(0, ByteCounter::total)))
            .saturating_sub(self.uncounted + self.memo.bytes.get())
    }

    /// A tensor that is too large by itself counts as that much over the whole limit, so that the
    /// search for a plan splits it like anything else.
    fn reserve_tensor(&self, dims: Dims, workspace: u64) -> Result<()> {
        let tensor = self.footprint(dims);
        let limit = self.limit();
        let oversized = limit.largest_tensor.filter(|&largest| tensor > largest);
        let excess = oversized.map_or(0, |largest| limit.bytes.saturating_add(tensor - largest));
        let bytes = tensor.saturating_add(workspace);
        self.admit(bytes, self.occupied_with(bytes).max(excess))
    }

    #[cfg_attr(not(any(test, feature = "testing")), expect(unused_variables))]
    fn admit(&self, bytes: u64, needed: u64) -> Result<()> {
        #[cfg(any(test, feature = "testing"))]
        self.on_reserve.iter().filter(|_| !self.is_dry_run()).try_for_each(|hook| hook(bytes))?;
        if self.stop_requested() {
            return Err(DeviceError::Stopped);
        }
        if self.memo.bytes.get() > self.limit().bytes.saturating_sub(needed) {
            self.forget_results();
        }
        let is_refused = if self.is_dry_run() {
            self.is_strict && needed > self.limit().bytes
        } else {
            !self.backend.admits(needed)
        };
        if is_refused {
            return Err(DeviceError::OutOfMemory { needed, limit: self.limit() });
        }
        self.peak.set(self.peak.get().max(needed));
        Ok(())
    }
}

impl HostMemory for Device {
    fn reserve_on_host(&self, bytes: u64) -> Result<()> {
        if !self.has_own_memory() {
            return self.reserve_on_device(bytes);
        }
        match self.host.occupied_with(bytes) {
            _ if self.stop_requested() => Err(DeviceError::Stopped),
            needed if self.host.admits(needed) => Ok(()),
            needed => Err(DeviceError::OutOfMemory { needed, limit: self.host_limit() }),
        }
    }

    fn set_aside(&self, bytes: u64) -> Result<()> {
        self.reserve_on_host(bytes)?;
        self.host.set_aside(bytes);
        Ok(())
    }

    fn host_limit(&self) -> Limit {
        self.host.limit()
    }

    fn room_on_host(&self) -> u64 {
        let backend = &self.backend;
        let held =
            if backend.is_unified() { backend.occupied_with(0) } else { self.occupied_on_host() };
        self.host_limit().bytes.saturating_sub(held)
    }

    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn stop_requested(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn temporary_file(&self) -> Option<File> {
        tempfile::tempfile_in(self.scratch.as_ref()?.folder()).ok()
    }
}

#[cfg(any(test, feature = "testing"))]
impl Device {
    pub fn for_tests(precision: Precision) -> Self {
        Self::unlimited(precision).unwrap()
    }

    /// The GPU that `GANTRAIN_TEST_DEVICE` names, if it is set.
    pub fn gpu_for_tests() -> Option<Self> {
        let name = std::env::var("GANTRAIN_TEST_DEVICE").ok()?;
        #[cfg(feature = "wgpu")]
        if name == "wgpu-direct" {
            return Some(gpu::testing::wgpu_with_direct_kernels());
        }
        let choice = name.parse().unwrap();
        // A test's thread ends, so it must not become a member of the pool.
        let _ = rayon::ThreadPoolBuilder::new().build_global();
        let request = DeviceRequest { choice, ..DeviceRequest::default() };
        Some(Self::open(request, Ranks::alone(), Arc::default(), &mut drop).unwrap())
    }

    /// The CPU in both precisions, or else the GPU.
    pub fn all_for_tests() -> Vec<Self> {
        Self::gpu_for_tests().map_or_else(
            || [Precision::F64, Precision::F32].map(Self::for_tests).into(),
            |gpu| vec![gpu],
        )
    }

    pub fn limited(self, limits: HostLimits) -> Self {
        Self {
            scratch: self.scratch,
            ranks: self.ranks,
            ..Self::assemble(self.precision, None, limits, self.stop)
        }
    }

    /// Calls `hook` with the size of each real reservation, which it may refuse.
    pub fn on_reserve(self, hook: impl Fn(u64) -> Result<()> + 'static) -> Self {
        Self { on_reserve: Some(Rc::new(hook)), ..self }
    }

    /// Calls `hook` with each convolution, also on a dry run.
    pub fn on_conv(self, hook: impl Fn(ConvPass, ConvShape) + 'static) -> Self {
        Self { on_conv: Some(Rc::new(hook)), ..self }
    }

    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }
}
