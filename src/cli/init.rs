//! `gantrain init`: writes a preset.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};
use gantrain_host::error::bad_input;
use gantrain_host::files::names_folder;

use super::terminal::{quoted, say};

struct Preset {
    name: &'static str,
    about: &'static str,
    text: &'static str,
}

macro_rules! preset {
    ($name:literal, $about:literal) => {
        Preset {
            name: $name,
            about: $about,
            text: include_str!(concat!("../../configs/", $name, ".toml")),
        }
    };
}

const PRESETS: &[Preset] = &[
    preset!("quickstart", "a small PGGAN on built-in images, in a few minutes"),
    preset!("pggan-celebahq", "the PGGAN paper's run at 1024 px"),
    preset!("pggan-lsgan-celeba", "the least-squares PGGAN variant at 256 px"),
    preset!("lofgan-small", "a small LoFGAN on built-in images, in a few minutes"),
    preset!("lofgan-flowers", "the LoFGAN paper's run on Flowers"),
    preset!("lofgan-animal", "the LoFGAN paper's run on Animal Faces"),
    preset!("lofgan-vggface", "the LoFGAN paper's run on VGGFace"),
    preset!("pix2pix-small", "a small pix2pix from outlines to built-in images, in a few minutes"),
    preset!("pix2pix-facades", "the pix2pix paper's run from labels to facades"),
    preset!(
        "cyclegan-small",
        "a small CycleGAN between outlines and built-in images, in a few minutes"
    ),
    preset!("cyclegan-horse2zebra", "the CycleGAN paper's run between horses and zebras"),
    preset!("hisd-small", "a small HiSD on built-in images, in a few minutes"),
    preset!("hisd-celebahq", "the HiSD paper's run at 128 px"),
    preset!("hisd-celebahq-256", "HiSD's official run at 256 px"),
    preset!("ddpm-small", "a small diffusion model on built-in images, in under ten minutes"),
    preset!("ddpm-128", "DDPM at 128 px, as in denoising-diffusion-pytorch"),
    preset!("stylegan2-small", "a small StyleGAN2-ADA on built-in images, in under ten minutes"),
    preset!("stylegan2-paper256", "the StyleGAN2-ADA paper's runs at 256 px"),
    preset!("stylegan2-ffhq1024", "StyleGAN2's run on FFHQ at 1024 px, with ADA"),
    preset!("stylegan2-cifar", "the StyleGAN2-ADA paper's conditional run on CIFAR-10"),
];

const EXAMPLES: &str = "\
Examples:
  gantrain init quickstart
  gantrain init pggan-celebahq faces.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_parser = preset_names())]
    preset: String,

    /// The file or folder to write to, or - for standard output [default: PRESET.toml]
    path: Option<PathBuf>,
}

fn preset_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        PRESETS.iter().map(|preset| PossibleValue::new(preset.name).help(preset.about)),
    )
}

pub fn run(Arguments { preset: name, path }: Arguments) -> Result<()> {
    let preset =
        PRESETS.iter().find(|preset| preset.name == name).expect("clap has checked the name");
    let file_name = format!("{name}.toml");
    let path = match path {
        Some(path) if names_folder(&path) => path.join(file_name),
        path => path.unwrap_or(file_name.into()),
    };
    if !write_new(&path, preset.text, &format!("name another file: gantrain init {name} FILE"))? {
        return Ok(());
    }
    let shown = path.display();
    let data = if preset.text.contains("builtin:") { "" } else { " --data IMAGES" };
    say(&format!("Wrote {shown}. Train with:\n  gantrain --auto-fit {}{data}", quoted(&path)));
    Ok(())
}

pub fn preset_text(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|preset| preset.name == name).map(|preset| preset.text)
}

/// Writes a new file, and never replaces one. Returns false for `-`, which is standard output.
pub fn write_new(path: &Path, text: &str, advice: &str) -> Result<bool> {
    if path == "-" {
        std::io::stdout().write_all(text.as_bytes())?;
        return Ok(false);
    }
    let shown = path.display();
    let created =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    match created.and_then(|mut file| file.write_all(text.as_bytes())) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(bad_input!("{shown} already exists; {advice}"))
        }
        Err(error) => Err(bad_input!("cannot write {shown}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gantrain_recipe::Experiment;

    #[test]
    fn every_config_in_the_repository_is_a_valid_preset() {
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/configs")).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "toml") {
                Experiment::open(crate::registry(), &path, &[]).map(drop).unwrap();
                assert!(
                    PRESETS.iter().any(|preset| path.file_stem().unwrap() == preset.name),
                    "{path:?}"
                );
            }
        }
    }
}
