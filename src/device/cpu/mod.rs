//! CPU kernels for the operations where burn's are slow or need large temporaries.
//!
//! No sum is split between threads, so the same shapes and thread count give the same bits.

mod backend;
mod columns;
mod conv;
mod matmul;
mod planes;
mod pointwise;
mod resample;
mod threads;

pub use backend::Cpu;
use conv::Convolution;
pub use threads::start_threads;

/// An element type that the kernels compute in.
pub trait Real:
    num_traits::Float + std::ops::AddAssign + burn::tensor::Element + bytemuck::Pod
{
    fn of(value: f64) -> Self;
    fn widen(self) -> f64;
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }

    fn widen(self) -> f64 {
        self.into()
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }

    fn widen(self) -> f64 {
        self
    }
}
