//! Helpers for tests that need a GPU.

use crate::{Device, DeviceRequest, Limit, LimitSource, Precision};

pub fn gpu_with_budget(bytes: u64) -> Device {
    let choice =
        Device::gpu_for_tests().expect("GANTRAIN_TEST_DEVICE names a card").name().parse().unwrap();
    let budget = Some(Limit::on_host(bytes, LimitSource::Flag));
    let request = DeviceRequest { choice, precision: Precision::F32, budget, host_budget: None };
    Device::open(request, Default::default(), &mut drop).unwrap()
}

/// A GPU that does not know how large a tensor may be, so that the driver has to refuse it.
#[cfg(feature = "wgpu")]
pub fn gpu_without_tensor_limit() -> (Device, u64) {
    let gpu = super::wgpu::open(0, None, false).unwrap();
    let largest = gpu.forget_largest_tensor();
    let host = crate::HostLimits::of_this_process(None);
    (
        Device::assemble(Precision::F32, Some(std::rc::Rc::new(gpu)), host, Default::default()),
        largest,
    )
}
