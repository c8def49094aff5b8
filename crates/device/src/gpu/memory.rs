//! A GPU's memory, and the checks that nothing comes back from failed work.

use std::cell::Cell;
use std::time::Instant;

use burn::backend::DispatchDevice;
use burn::tensor::{self, Tensor, TensorData, Transaction};
use cubecl::config::autotune::AutotuneLevel;
use cubecl::config::memory::CudaAllocator;
use cubecl::config::streaming::StreamPolicy;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::prelude::Client;
use gantrain_host::size::{GIB, MIB};

use super::error_hook::{self, Failure, Kind};
use super::fusion;
use crate::backend::Backend;
use crate::tensor::ByteCounter;
use crate::{
    DeviceError, Dims, HostLimits, Limit, LimitSource, Memory, RawTensor, Result, process,
};

/// Headroom for launch arguments, and tensors that fusion frees a little later than we do.
const SLACK: u64 = 16 * MIB;
const SLACK_SHARE: u64 = 16;
/// Rows are padded to a power of two between these, so that they are aligned.
const ROW_ALIGNMENT: (usize, usize) = (16, 512);
/// The largest matrix that a convolution may unfold its input into, as a share of the limit and in all.
const UNFOLDED_SHARE: u64 = 32;
const UNFOLDED_RANGE: (u64, u64) = (4 * MIB, GIB);

/// What differs between CUDA and wgpu.
pub trait Driver {
    /// What this process may hold in all, if the driver can tell. It holds `held` through burn.
    fn available(&self, held: u64) -> Option<(u64, LimitSource)>;
    /// Hands back whatever the driver keeps cached beyond `bytes`.
    fn keep_at_most(&self, _bytes: u64) {}
}

pub struct Gpu {
    pub(super) device: tensor::Device,
    name: String,
    driver: Box<dyn Driver>,
    budget: Option<Limit>,
    limit: Cell<Limit>,
    limit_read_at: Cell<Instant>,
    counter: ByteCounter,
    /// A cap on a convolution's unfolded (im2col) matrix, lowered when a kernel could not launch.
    unfolded_cap: Cell<u64>,
}

/// Must be called before any other call into cubecl.
pub fn configure_runtime() {
    error_hook::install();
    fusion::install();
    let mut config = CubeClRuntimeConfig::default();
    // Other levels measure the GPU with large buffers of their own, outside any budget, and reuse a
    // kernel for larger shapes, on which it may not launch.
    config.autotune.level = AutotuneLevel::Full;
    let mut config = config.override_from_env();
    // Memory belongs to a stream, and one stream is one place to count it.
    config.streaming.policy = StreamPolicy::Single;
    config.memory.cuda.allocator = CudaAllocator::Async;
    CubeClRuntimeConfig::try_set(config);
}

pub fn client(device: &tensor::Device) -> Client {
    match device.as_dispatch() {
        DispatchDevice::Cube(device) => device.client(),
        _ => unreachable!("a card is a cubecl device"),
    }
}

impl Gpu {
    pub fn new(
        name: String,
        device: tensor::Device,
        driver: Box<dyn Driver>,
        budget: Option<Limit>,
        largest_tensor: Option<u64>,
    ) -> Self {
        let limit = Limit {
            bytes: 0,
            source: LimitSource::Assumed,
            memory: Memory::Device,
            largest_tensor,
        };
        let gpu = Self {
            device,
            name,
            driver,
            budget,
            limit: Cell::new(limit),
            limit_read_at: Cell::new(Instant::now()),
            counter: ByteCounter::default(),
            unfolded_cap: Cell::new(
                largest_tensor
                    .map_or(UNFOLDED_RANGE.1, |largest| UNFOLDED_RANGE.1.min(largest / 2)),
            ),
        };
        gpu.read_limit();
        gpu
    }

    /// The most bytes that an unfolded matrix may take. Its share of the limit is a power of two,
    /// so that a fluctuating limit does not keep making new shapes to autotune.
    pub(super) fn largest_unfolded(&self) -> u64 {
        let share = (self.limit().bytes / UNFOLDED_SHARE).max(UNFOLDED_RANGE.0);
        self.unfolded_cap.get().min(1 << share.ilog2())
    }

    #[cfg(all(any(test, feature = "testing"), feature = "wgpu"))]
    pub(super) fn forget_largest_tensor(&self) -> u64 {
        self.limit.replace(Limit { largest_tensor: None, ..self.limit() }).largest_tensor.unwrap()
    }

    fn read_limit(&self) {
        let held = error_hook::catching(|| self.device.memory_pool_usage())
            .flatten()
            .map_or(0, |usage| usage.bytes_reserved);
        let available = error_hook::catching(|| self.driver.available(held)).flatten();
        let limits =
            self.budget.map(|budget| (budget.bytes, budget.source)).into_iter().chain(available);
        if let Some((bytes, source)) = limits.min_by_key(|(bytes, _)| *bytes) {
            self.limit.set(Limit { bytes, source, ..self.limit() });
            self.driver.keep_at_most(bytes);
        }
        // cubecl's pools keep freed pages, which count against a cap as much as used ones.
        if held > self.limit().bytes {
            error_hook::catching(|| self.device.memory_cleanup());
        }
        self.limit_read_at.set(Instant::now());
    }

    /// `None` if the failure may be that of a kernel that autotune was only trying.
    fn device_error(&self, failure: &Failure) -> Option<DeviceError> {
        let Failure { kind, quote, lost_results } = failure.clone();
        let out_of_memory = |needed, limit| Some(DeviceError::OutOfMemory { needed, limit });
        match kind {
            Kind::Poisoned => Some(DeviceError::Poisoned(quote)),
            Kind::GpuMemory => out_of_memory(self.occupied_with(0), self.limit()),
            Kind::HostMemory => {
                let resident = process::status("VmRSS").unwrap_or(0);
                out_of_memory(resident, HostLimits::of_this_process(None).tightest(resident))
            }
            // Smaller pieces are the cure, as for memory.
            Kind::TooLargeToLaunch => out_of_memory(self.occupied_with(0), self.limit()),
            Kind::Other if lost_results => Some(DeviceError::Fault(quote)),
            Kind::Other => None,
        }
    }

    fn wait(&self) {
        if let Some(Err(error)) = error_hook::catching(|| self.device.sync()) {
            raise_error(&error);
        }
    }

    /// Returns the worst recorded failure as an error. Call it once the GPU has finished its work.
    fn check_failures(&self) -> Result<()> {
        match error_hook::worst() {
            Some(failure) => {
                Err(self.device_error(&failure).unwrap_or(DeviceError::Unconfirmed(failure.quote)))
            }
            None => Ok(()),
        }
    }
}

/// Records a failure if `tensor` is marked as failed. burn checks the mark at once, and copies only
/// when the bytes are used, so this does not wait for the GPU.
pub(super) fn inspect(tensor: &Tensor<4>) {
    if let Err(error) = tensor.clone().try_into_data() {
        raise_error(&error);
    }
}

fn raise_error(error: &burn::tensor::ExecutionError) {
    let failure = Failure::from_text(&error.to_string());
    let kind = if error.is_device_poisoned() { Kind::Poisoned } else { failure.kind };
    error_hook::raise(Failure { kind, lost_results: true, ..failure });
}

impl Backend for Gpu {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn describe(&self) -> String {
        format!("{} ({})", self.name, client(&self.device).properties().identity.name)
    }

    fn has_bf16(&self) -> bool {
        self.device.supports_dtype(tensor::DType::BF16)
    }

    fn limit(&self) -> Limit {
        self.limit.get()
    }

    /// A row is either the width or the channels, as the last kernel left it.
    fn footprint(&self, dims @ [_, channels, _, width]: Dims) -> u64 {
        let elements =
            dims.iter().fold(1, |elements: u64, &dim| elements.saturating_mul(dim as u64));
        let with_rows_of = |row: usize| {
            let alignment = if row == 1 {
                4
            } else {
                (4 * row).next_power_of_two().clamp(ROW_ALIGNMENT.0, ROW_ALIGNMENT.1)
            };
            (elements / row as u64).saturating_mul((4 * row).next_multiple_of(alignment) as u64)
        };
        with_rows_of(channels).max(with_rows_of(width)).saturating_add(ROW_ALIGNMENT.1 as u64)
    }

    fn occupied_with(&self, more: u64) -> u64 {
        let tensors = self.counter.total().saturating_add(more);
        tensors.saturating_add(tensors / SLACK_SHARE + SLACK)
    }

    fn admits(&self, occupied: u64) -> bool {
        occupied <= self.limit().bytes
    }

    fn counter(&self) -> Option<&ByteCounter> {
        Some(&self.counter)
    }

    fn unverified_allowance(&self) -> u64 {
        self.limit().bytes / 8
    }

    /// Stops at a known failure. Going on after a failure would waste time, and let autotune judge
    /// kernels that cannot run.
    fn guard(&self, launch: &mut dyn FnMut()) -> Result<()> {
        let is_lost = || {
            error_hook::worst()
                .is_some_and(|failure| failure.lost_results || failure.kind >= Kind::GpuMemory)
        };
        if is_lost() || error_hook::catching(launch).is_none() {
            // Synchronising lets the root cause arrive before the failure is classified.
            self.wait();
            return self.check_failures();
        }
        Ok(())
    }

    fn verify(&self, tensors: &[&RawTensor]) -> Result<()> {
        self.guard(&mut || tensors.iter().for_each(|tensor| inspect(&tensor.to_burn())))?;
        self.wait();
        self.check_failures()
    }

    fn download(&self, tensors: &[&RawTensor]) -> Result<Vec<RawTensor>> {
        let mut fetched = Vec::new();
        self.guard(&mut || {
            let wanted = tensors
                .iter()
                .fold(Transaction::default(), |wanted, tensor| wanted.register(tensor.to_burn()));
            let on_host = |(data, tensor): (TensorData, &&RawTensor)| {
                // burn's bytes are lazy, and the driver's pinned memory, which our allocator cannot
                // see.
                RawTensor::from_vec(
                    bytemuck::pod_collect_to_vec::<u8, f32>(data.as_bytes()),
                    tensor.dims(),
                )
            };
            match wanted.try_execute() {
                Ok(data) => fetched = data.into_iter().zip(tensors).map(on_host).collect(),
                Err(error) => raise_error(&error),
            }
        })?;
        self.check_failures().map(|()| fetched)
    }

    fn discard_failures(&self) {
        self.wait();
        error_hook::catching(|| self.device.memory_cleanup());
        self.wait();
        self.driver.keep_at_most(0);
        self.read_limit();
        match error_hook::worst().map(|failure| failure.kind) {
            Some(Kind::Poisoned) => return,
            Some(Kind::TooLargeToLaunch) => {
                self.unfolded_cap.set((self.largest_unfolded() / 4).max(UNFOLDED_RANGE.0))
            }
            _ => {}
        }
        error_hook::reset();
    }

    fn reconcile(&self) {
        if self.limit_read_at.get().elapsed() >= Limit::LIFETIME {
            self.read_limit();
        }
    }
}
