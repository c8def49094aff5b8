//! CPU kernels for the operations where burn's are slow or need large temporaries.
//!
//! No sum depends on which thread takes which task, so the same shapes and thread count give the same bits.

mod adam;
mod attention;
mod bias_act;
mod columns;
mod conv;
mod copy;
mod entry;
mod filter;
mod flipped;
mod function;
pub mod half;
mod matmul;
mod matrix;
mod planes;
mod pointwise;
mod resample;
mod shapes;
mod team;
mod threads;
mod warp;
mod winograd;

pub use attention::Matrices;
pub use bias_act::{Activation, BiasAct, BiasActGradient};
pub use entry::Cpu;
pub use filter::Fir;
pub use function::Function;
use matmul::MicroKernels;
pub use pointwise::Buffer;
pub use shapes::{
    AdamRule, AdamStep, Affine, Axis, ConvConfig, ConvShape, Dims, Resampling, UnaryOp, reflect,
};
pub use threads::{each_task, filled_in_runs, start_threads};
pub use warp::{warp_filter, warp_output};
pub use winograd::tile_side;

/// An element type that the kernels compute in.
trait Real:
    num_traits::Float + std::ops::AddAssign + Send + Sync + Default + std::fmt::Debug + bytemuck::Pod
{
    fn of(value: f64) -> Self;
    fn widen(self) -> f64;
    /// `exp`, in a form that the compiler can vectorise.
    fn quick_exp(self) -> Self;
    fn micro_kernels() -> MicroKernels<Self>;
}

impl Real for f32 {
    fn micro_kernels() -> MicroKernels<Self> {
        matmul::kernels_for_f32().next().expect("the scalar ones run anywhere")
    }

    fn of(value: f64) -> Self {
        value as f32
    }

    fn widen(self) -> f64 {
        self.into()
    }

    /// With x = n·ln 2 + r, this is 2ⁿ times a series in r. It is good to two units in the last place.
    #[inline(always)]
    fn quick_exp(self) -> Self {
        // Adding this leaves the nearest integer in the lowest bits.
        const SHIFTER: f32 = 12_582_912.0;
        // ln 2 in two parts, the first of which multiplies exactly.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = self.clamp(-87.0, 88.0);
        let shifted = x * std::f32::consts::LOG2_E + SHIFTER;
        let n = shifted - SHIFTER;
        let r = x - n * LN_2[0] - n * LN_2[1];
        let terms = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let series = terms.into_iter().fold(1.0 / 5040.0, |sum, term| sum * r + term);
        // Much smaller results would turn subnormal in the next product, which is very slow.
        if self < -70.0 {
            0.0
        } else {
            series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
        }
    }
}

impl Real for f64 {
    fn micro_kernels() -> MicroKernels<Self> {
        matmul::kernels_for_f64().next().expect("the scalar ones run anywhere")
    }

    fn of(value: f64) -> Self {
        value
    }

    fn widen(self) -> f64 {
        self
    }

    fn quick_exp(self) -> Self {
        self.exp()
    }
}
