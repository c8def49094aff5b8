//! The binary, as a user runs it.

mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod data;
mod eval;
mod fitting;
mod import;
mod recipes;
mod releases;
mod report;
mod runs;
mod sample;
mod slurm;
#[cfg(feature = "cuda")]
#[expect(dead_code, reason = "the unit tests use the rest")]
use gantrain_device::gpu::stand_in;
mod support;
mod unattended;
