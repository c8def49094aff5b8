//! Turns the settings of a paper's repository into a config. Every key is mapped or reported.

mod command_line;
mod diffusion;
mod draft;
mod hisd;
mod lofgan;
mod options;
mod python;
mod shell;
mod stylegan2;
mod training_options;
mod yaml;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub use draft::{Draft, Remark};
use gantrain_host::error::bad_input;
use gantrain_recipe::Implied;
use gantrain_weights::InitialWeights;
use shell::Launch;

/// What becomes of one of the source's keys.
#[derive(Clone, Copy)]
enum KeyUse {
    ConfigKey(&'static str),
    /// The key has no bearing on the experiment, for this reason.
    Unused(&'static str),
}

/// The starts of LoFGAN's and HiSD's options, which choose only the settings, cards and folders.
const BESIDE_YAML: [&str; 4] = ["--conf", "--gpu", "--output", "--resume"];
const OWN_READERS: KeyUse = KeyUse::Unused("gantrain chooses how many threads read the data");

pub fn is_snapshot(path: &Path) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case("pkl"))
}

/// The text of a config that has a snapshot's networks.
pub fn config_of_snapshot(path: &Path) -> Result<String> {
    let mut draft = stylegan2::snapshot(path)?;
    let (_, first) = draft.finish(path)?;
    let is_lacking = |own: &Implied| own.key.starts_with("G.");
    if let Some(Implied { key, .. }) = InitialWeights::implied(&first)?.into_iter().find(is_lacking)
    {
        return Err(bad_input!(
            "{} has a `{key}` that gantrain does not have, so the pictures would be wrong; use the code that trained it",
            path.display()
        ));
    }
    draft.adopt(&first)?;
    Ok(draft.finish(path)?.0)
}

/// A YAML file of LoFGAN or HiSD, a Python script for DDPM, StyleGAN2's options or snapshot, or a
/// script that runs any of them.
pub fn file(path: &Path) -> Result<Draft> {
    if is_snapshot(path) {
        return stylegan2::snapshot(path);
    }
    let name = path.display();
    let text = read(path)?;
    let is = |wanted: &[&str]| {
        path.extension().is_some_and(|own| wanted.iter().any(|end| own.eq_ignore_ascii_case(end)))
    };
    if is(&["toml"]) {
        return Err(bad_input!(
            "{name} needs no importing. To start it from a checkpoint, set `train.initial_weights` in it"
        ));
    }
    let is_batch = is(&["bat", "cmd", "ps1"]);
    let has_command =
        is_batch || is(&["sh"]) || text.contains("--dataroot") || text.contains(".py ");
    if is(&["py"]) {
        python_file(path, 1)
    } else if is(&["json"]) && (text.contains("_kwargs") || text.contains("G_args")) {
        let text = gantrain_host::files::read_small_text(path)?;
        training_options::import(&text).map_err(|error| error.context(name.to_string()))
    } else if has_command && !is(&["yaml", "yml"]) {
        let command = shell::command(&text, is_batch);
        command.and_then(|own| plain_words(&own)).map_err(|error| error.context(name.to_string()))
    } else {
        yaml_file(path)
    }
}

pub fn script(text: &str) -> Result<Draft> {
    plain_words(&shell::command(&shell::plain_text(text), false)?)
}

/// A training command, as a shell has split it.
pub fn words(given: &[String]) -> Result<Draft> {
    // A shell does not split at a non-breaking space.
    let words = Vec::from_iter(given.iter().flat_map(|word| {
        let pieces = word.split(|letter: char| letter.is_whitespace() && !letter.is_ascii());
        pieces.filter(|piece| !piece.is_empty() || word.is_empty()).map(shell::plain_text)
    }));
    plain_words(&words)
}

fn plain_words(words: &[String]) -> Result<Draft> {
    if shell::tests_only(words) {
        return Err(bad_input!(
            "test.py has none of the training settings; give the train.py command, and the checkpoint with --weights"
        ));
    }
    let launch = Launch::of(words);
    if stylegan2::is_command(launch.arguments) {
        return stylegan2::command(launch.arguments);
    }
    options::check_program(launch.arguments)?;
    let processes = launch.processes();
    let path_of = |text: &str| PathBuf::from(text.replace('\\', "/"));
    let settings =
        ["--conf", "--config"].iter().find_map(|name| shell::value_of(launch.arguments, name));
    let has_data = launch.arguments.iter().any(|word| word.starts_with("--datar"));
    let is_diffusion =
        |path: &PathBuf| read(path).is_ok_and(|text| text.contains("GaussianDiffusion"));
    let mut draft = match (settings, launch.script.map(path_of).filter(is_diffusion)) {
        (Some(settings), _) if !has_data => {
            let mut draft = yaml_file(&path_of(settings))?;
            draft.remark(format!("the settings are those of {settings}"));
            let options = launch.arguments.iter().filter(|word| word.starts_with("--"));
            for option in
                options.filter(|own| !BESIDE_YAML.iter().any(|known| own.starts_with(known)))
            {
                draft.warn(format!("{option} is left out: the reference code takes its settings only from that file"));
            }
            if let Some(count @ 2..) = processes {
                draft.warn(format!("the batch is the file's. If each of the {count} processes loads one of its own, multiply `train.batch_size` by {count}"));
            }
            draft
        }
        (_, Some(script)) if !has_data => {
            let mut draft = python_file(&script, processes.unwrap_or(1))?;
            if !launch.arguments.is_empty() {
                draft.warn(format!(
                    "the script's own options are left out: {}",
                    launch.arguments.join(" ")
                ));
            }
            draft
        }
        _ => command_line::import(launch.arguments, processes.unwrap_or(1))?,
    };
    if processes.is_none() {
        draft.warn("the command does not say how many processes train. If each loads a batch of its own, multiply `train.batch_size` by their number".to_owned());
    }
    Ok(draft)
}

fn read(path: &Path) -> Result<String> {
    gantrain_host::files::read_small_text(path).map(|text| shell::plain_text(&text))
}

fn python_file(path: &Path, processes: u64) -> Result<Draft> {
    let draft = diffusion::import(&read(path)?, processes);
    draft.map_err(|error| error.context(path.display().to_string()))
}

fn yaml_file(path: &Path) -> Result<Draft> {
    let (name, text) = (path.display(), read(path)?);
    let keys = yaml::flatten(&text)
        .map_err(|problem| bad_input!("{name} is not a YAML file of settings: {problem}"))?;
    let has = |wanted: &str| keys.iter().any(|(key, _)| key == wanted);
    let mut draft = match () {
        _ if has("tags") || has("lr_gen_mappers") => hisd::import(keys),
        _ if has("n_sample_train") || has("w_recon") => lofgan::import(keys),
        _ => Err(bad_input!("it has the keys of neither LoFGAN nor HiSD. For pix2pix, CycleGAN or StyleGAN2, give the command line; for other recipes, start from `gantrain init`")),
    }
    .map_err(|error| error.context(name.to_string()))?;
    draft.name = path.file_stem().map_or(draft.name, |stem| stem.to_string_lossy().into_owned());
    Ok(draft)
}
