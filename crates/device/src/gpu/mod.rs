//! GPUs, through burn's cubecl backends.
//!
//! Tensors are dense NCHW buffers. Elementwise operations are collected as [`Expr`]essions, which
//! the [`queue`] fuses into few launches. Convolutions go to cuDNN or to burn, and the other large
//! operations to the kernels in [`cube`].
//!
//! A GPU reports nothing when work fails. The failure marks the output and everything computed from
//! it, but a kernel that writes part of a buffer can wipe the mark and leave garbage. So there are
//! two detectors: results are checked for their marks, and the [`error_hook`] catches each failure
//! at its source, in cubecl's log or as a panic. Either is enough to discard an attempt.

mod buffers;
mod burn_conv;
mod conv;
mod cube;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
#[cfg(feature = "cuda")]
pub mod cudnn;
mod error_hook;
mod expr;
mod kernels;
mod memory;
#[cfg(feature = "cuda")]
mod nccl;
mod operands;
mod program;
#[cfg(feature = "cuda")]
mod python;
mod queue;
#[cfg(all(feature = "cuda", any(test, feature = "testing")))]
pub mod stand_in;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(feature = "wgpu")]
pub(super) mod wgpu;

pub(super) use expr::Expr;
