//! gantrain trains GANs and diffusion models through running out of memory, without changing the experiment.

mod cli;
mod import;
mod report;
mod sample;

#[doc(hidden)]
pub use cli::main as run_cli;

fn registry() -> &'static gantrain_recipe::Registry {
    static REGISTRY: std::sync::OnceLock<gantrain_recipe::Registry> = std::sync::OnceLock::new();
    REGISTRY.get_or_init(gantrain_models::registry)
}
