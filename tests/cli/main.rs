//! The binary, as a user runs it.

mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod data;
mod deep_data;
mod eval;
mod fitting;
mod import;
mod integrity;
mod mpi;
mod pasted;
mod recipes;
mod releases;
mod report;
mod runs;
mod sample;
mod slurm;
mod support;
mod unattended;
mod weights;
