//! Cards, through burn's cubecl back ends.
//!
//! A card reports nothing when work fails. The failure marks the output and everything computed
//! from it, but `cat` and `slice_assign` can wipe the mark and leave garbage. So there are two
//! detectors: results are read for their marks, and the [`alarm`] overhears each failure at its
//! source, in cubecl's log or as a panic. Either is enough to discard an attempt.

mod alarm;
mod card;
mod conv;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod fusion;
mod kernels;
mod resample;
#[cfg(test)]
pub mod testing;
#[cfg(feature = "wgpu")]
pub(super) mod wgpu;
