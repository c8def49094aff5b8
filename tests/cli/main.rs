//! The binary, as a user runs it.

mod branch;
mod compare;
mod config;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
mod data;
mod deep_data;
mod eval;
mod fitting;
mod guides;
mod import;
mod integrity;
mod metrics;
#[cfg(target_os = "linux")]
mod mpi;
mod onnx;
mod pasted;
mod recipes;
mod releases;
mod report;
mod runs;
mod sample;
#[cfg(target_os = "linux")]
mod slurm;
mod stylegan2;
mod support;
mod tiles;
#[cfg(target_os = "linux")]
mod unattended;
mod weights;
#[cfg(windows)]
mod windows;
