//! NVIDIA GPUs.
//!
//! cubecl's own pools carve tensors from pages as large as the largest tensor there has ever been,
//! and refuse any tensor over a quarter of the GPU. Their use can be neither predicted nor capped.
//! So every tensor goes straight to CUDA's stream-ordered allocator, which has neither trait.

use std::sync::{Once, mpsc};

use burn::tensor;
use cudarc::driver::result::{self as cuda, mem_pool};
use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool, CUresult};
use gantrain_host::size::MIB;

use super::error_hook;
use super::memory::{Driver, Gpu, client, configure_runtime};
use crate::{Limit, LimitSource};

/// Bindings for CUDA 13 call a function that drivers have had since 12.8.
const OLDEST_DRIVER: i32 = if sys::CUDA_VERSION >= 12080 { 12080 } else { 12000 };
/// Memory left free for kernels' code and local memory, which the driver allocates as they first
/// run.
const FOR_THE_DRIVER: u64 = 64 * MIB;

struct Cuda {
    /// `None` where the driver has no memory pools. cubecl then allocates synchronously.
    pool: Option<CUmemoryPool>,
}

pub fn open(index: usize, budget: Option<Limit>) -> Result<Gpu, String> {
    configure_runtime();
    check_driver(index)?;
    let device = tensor::Device::cuda(index);
    error_hook::starting(|| {
        let driver = attach(index).map_err(|error| {
            format!("the driver answered {:?}; is the card full, or in exclusive use?", error.0)
        })?;
        bypass_pools(&device);
        Ok(Gpu::new(format!("cuda:{index}"), device, Box::new(driver), budget, None))
    })
}

fn check_driver(index: usize) -> Result<(), String> {
    // SAFETY: this only loads the system's driver library, as any CUDA program does.
    if !unsafe { sys::is_culib_present() } {
        return Err("no NVIDIA driver was found (libcuda); install one, or under Slurm ask for a node with a GPU".to_owned());
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) };
    if version < OLDEST_DRIVER {
        let show = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
        return Err(format!(
            "the driver supports CUDA {}, and this build needs {} or later; see docs/gpu.md",
            show(version),
            show(OLDEST_DRIVER)
        ));
    }
    let count = match cuda::init().and_then(|()| cuda::device::get_count()) {
        Ok(count) => count as usize,
        Err(error) if error.0 == CUresult::CUDA_ERROR_NO_DEVICE => 0,
        Err(error) => {
            return Err(format!(
                "the driver does not start ({:?}); see what nvidia-smi says",
                error.0
            ));
        }
    };
    // The driver applies this variable itself, and numbers the GPUs that remain from 0.
    let visible = std::env::var("CUDA_VISIBLE_DEVICES")
        .map(|gpus| format!(" with CUDA_VISIBLE_DEVICES={gpus:?}"))
        .unwrap_or_default();
    match count {
        _ if index < count => Ok(()),
        0 => Err(format!("the driver sees no card{visible}")),
        1 => Err(format!("the driver sees only cuda:0{visible}")),
        _ => Err(format!("the driver sees only cuda:0 to cuda:{}{visible}", count - 1)),
    }
}

/// Makes the GPU's context, which cubecl shares, current on this thread.
fn attach(index: usize) -> Result<Cuda, cuda::DriverError> {
    let gpu = cuda::device::get(index as i32)?;
    // SAFETY: `gpu` came from the driver, and the context is retained for the life of the process.
    unsafe { cuda::ctx::set_current(cuda::primary_ctx::retain(gpu)?)? };
    // SAFETY: `gpu` came from the driver.
    let pool = error_hook::catching(|| unsafe { cuda::device::get_default_mem_pool(gpu) }.ok());
    Ok(Cuda { pool: pool.flatten() })
}

/// cubecl offers this mode only for the length of a closure, so a thread stays inside one forever.
/// There is one stream, so the mode holds for every thread.
fn bypass_pools(device: &tensor::Device) {
    static ONCE: Once = Once::new();
    let client = client(device);
    ONCE.call_once(|| {
        let (entered, has_entered) = mpsc::channel();
        std::thread::spawn(move || {
            client.memory_dedicated_allocation((), |()| {
                let _ = (client.flush(), entered.send(()));
                loop {
                    std::thread::park();
                }
            })
        });
        let _ = has_entered.recv();
    });
}

impl Driver for Cuda {
    fn available(&self, held: u64) -> Option<(u64, LimitSource)> {
        let mut cached = 0u64;
        if let Some(pool) = self.pool {
            // SAFETY: the default pool lives as long as the context, and this attribute is a u64.
            let _ = unsafe {
                mem_pool::get_attribute(
                    pool,
                    CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                    (&raw mut cached).cast(),
                )
            };
        }
        let ours = cuda::mem_get_info().ok()?.0 as u64 + held.max(cached);
        Some((ours.saturating_sub(FOR_THE_DRIVER), LimitSource::FreeOnGpu))
    }

    /// By default the pool gives everything back at each synchronisation, and must then map it
    /// again.
    fn keep_at_most(&self, mut bytes: u64) {
        let Some(pool) = self.pool else { return };
        // SAFETY: the default pool lives as long as the context, and this attribute is a u64.
        unsafe {
            let _ = mem_pool::set_attribute(
                pool,
                CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut bytes).cast(),
            );
            let _ = mem_pool::trim_to(pool, bytes as usize);
        }
    }
}
