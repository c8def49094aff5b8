//! gantrain trains GANs and diffusion models through running out of memory, without changing the experiment.
//!
//! Imports point one way: `cli` → `train` → `fit` and `models` → `nn` → `engine` → `device`.

mod cli;
mod cluster;
mod config;
mod data;
mod device;
mod engine;
mod error;
mod files;
mod fit;
mod models;
mod nn;
mod random;
mod size;
mod train;

fn main() -> std::process::ExitCode {
    cli::main()
}
