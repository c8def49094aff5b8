//! The built-in recipes: model families, each with its networks, losses and schedule. They describe
//! mathematics only, and this crate cannot see the engine.

mod checks;
mod cyclegan;
mod ddpm;
#[cfg(test)]
mod golden;
mod hisd;
mod init;
mod lofgan;
mod pggan;
mod pix2pix;
mod stylegan2;
#[cfg(test)]
mod tests;
mod translation;

use gantrain_recipe::Registry;

const DISCRIMINATOR: &str = "discriminator";
const GENERATOR: &str = "generator";

/// The built-in recipes, each with its default of `train.sample_count`.
pub fn registry() -> Registry {
    Registry::default()
        .with("pggan", pggan::Settings::read, 64)
        .with("lofgan", lofgan::Settings::read, 8)
        .with("pix2pix", pix2pix::Pix2pix::read, 4)
        .with("cyclegan", cyclegan::CycleGan::read, 4)
        .with("hisd", hisd::Settings::read, 8)
        .with("ddpm", ddpm::Ddpm::read, 25)
        .with("stylegan2", stylegan2::Settings::read, 64)
}
