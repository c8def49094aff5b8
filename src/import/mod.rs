//! Turns the settings of a paper's repository into a config. Every key is mapped or reported.

mod command_line;
mod draft;
mod hisd;
mod lofgan;
mod options;
mod yaml;

use std::path::Path;

use anyhow::Result;

pub use draft::{Draft, Remark};
use gantrain_host::error::bad_input;

/// What becomes of one of the source's keys.
#[derive(Clone, Copy)]
enum KeyUse {
    ConfigKey(&'static str),
    /// The key has no bearing on the experiment, for this reason.
    Unused(&'static str),
}

const OWN_READERS: KeyUse = KeyUse::Unused("gantrain chooses how many threads read the data");

/// A YAML file of LoFGAN or HiSD, or a script that runs pix2pix or CycleGAN.
pub fn file(path: &Path) -> Result<Draft> {
    let name = path.display();
    let text = gantrain_host::files::read_small_text(path)?;
    if path.extension().is_some_and(|extension| extension == "toml") {
        return Err(bad_input!(
            "{name} needs no importing. To start it from a checkpoint, set `train.initial_weights` in it"
        ));
    }
    let is_yaml = path.extension().is_some_and(|extension| {
        extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
    });
    if !is_yaml && text.contains("--dataroot") {
        return script(&text).map_err(|error| error.context(name.to_string()));
    }
    let keys = yaml::flatten(&text)
        .map_err(|problem| bad_input!("{name} is not a YAML file of settings: {problem}"))?;
    let has = |wanted: &str| keys.iter().any(|(key, _)| key == wanted);
    let mut draft = match () {
        _ if has("tags") || has("lr_gen_mappers") => hisd::import(keys),
        _ if has("n_sample_train") || has("w_recon") => lofgan::import(keys),
        _ => Err(bad_input!("it has the keys of neither LoFGAN nor HiSD. For pix2pix or CycleGAN, give the command line; for other recipes, start from `gantrain init`")),
    }
    .map_err(|error| error.context(name.to_string()))?;
    draft.name = path.file_stem().map_or(draft.name, |stem| stem.to_string_lossy().into_owned());
    Ok(draft)
}

pub use command_line::{script, words};
