//! GPUs, through burn's cubecl backends.
//!
//! A GPU reports nothing when work fails. The failure marks the output and everything computed from
//! it, but `cat` and `slice_assign` can wipe the mark and leave garbage. So there are two
//! detectors: results are read for their marks, and the [`error_hook`] catches each failure at its
//! source, in cubecl's log or as a panic. Either is enough to discard an attempt.

mod conv;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod error_hook;
mod fusion;
mod kernels;
mod memory;
mod resample;
#[cfg(all(feature = "cuda", any(test, feature = "testing")))]
pub mod stand_in;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(feature = "wgpu")]
pub(super) mod wgpu;
