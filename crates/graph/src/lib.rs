//! Tensors, modules and losses, as a graph of typed operations.
//!
//! Nothing here computes, and nothing knows about memory. A recipe describes a step with
//! [`Tensor`]s, and the engine decides in which order and in what pieces to compute it.

pub mod ir;
mod math;
pub mod nn;
mod param;
mod shape;
mod spec;
mod step;
mod tensor;
mod trace;

#[cfg(test)]
mod tests;

pub use param::{Init, Param};
pub use spec::{Adam, Ema, EpsilonPlacement, ModelSpec, PENALTY, Update};
pub use step::{Buffers, Loss, Step, StepGraph, UpdateGraph, trace_step};
pub use tensor::Tensor;
pub use trace::for_any_size;

/// The names of an [`nn::ImagePool`]'s buffers start with this.
pub const POOL_PREFIX: &str = "pool.";

/// The names of spectral norm's buffers end with these.
pub const SINGULAR_VECTORS: [&str; 2] = ["weight_u", "weight_v"];
