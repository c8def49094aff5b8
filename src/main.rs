//! gantrain trains GANs and diffusion models through running out of memory, without changing the experiment.
//!
//! Imports point one way: `cli` → `import`, `report` and `sample` → `train` → `eval` → `studio` →
//! `fit` and `models` → `nn` → `engine` → `device`.

mod cli;
mod cluster;
mod config;
mod data;
mod device;
mod engine;
mod error;
mod eval;
mod files;
mod fit;
mod import;
mod models;
mod nn;
mod random;
mod report;
mod sample;
mod size;
mod studio;
mod train;
mod weights;

fn main() -> std::process::ExitCode {
    cli::main()
}
