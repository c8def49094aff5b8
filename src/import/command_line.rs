//! A command line that trains pix2pix or CycleGAN.

use anyhow::Result;
use gantrain_host::error::bad_input;
use toml_edit::Value;

use super::Draft;
use super::options::{FREQUENCIES, KEY_USES, OLD_NAMES, SWITCHES};

/// The reference's default for `--display_freq`.
const IMAGES_BETWEEN_PREVIEWS: u64 = 400;

/// The options and their values, in order and under their full names.
struct Options(Vec<(String, String)>);

/// `words` follow the script. Each of the `processes` loads a batch of its own.
pub fn import(words: &[String], processes: u64) -> Result<Draft> {
    let options = Options::parse(words)?;
    let (recipe, dataset_mode) = match options.get("--model").unwrap_or("cycle_gan") {
        "cycle_gan" => ("cyclegan", "unaligned"),
        "pix2pix" => ("pix2pix", "aligned"),
        other => {
            return Err(bad_input!(
                "--model {other} has no recipe here; gantrain imports pix2pix and cycle_gan"
            ));
        }
    };
    if options.get("--dataroot").is_none() {
        let unknown = options.0.iter().map(|(name, _)| name.as_str());
        let unknown =
            Vec::from_iter(unknown.filter(|name| KEY_USES.iter().all(|own| own.0 != *name)));
        return Err(match unknown.is_empty() {
            true => bad_input!("the command has no --dataroot; add it"),
            false => bad_input!(
                "the command has no --dataroot, and pix2pix and CycleGAN have no {}. Correct that; for another model, start from `gantrain init`",
                unknown.join(", ")
            ),
        });
    }
    let mut draft = Draft::new(recipe);
    let is_pix2pix = recipe == "pix2pix";
    let batch_size =
        options.get("--batch_size").and_then(|size| size.parse::<u64>().ok()).unwrap_or(1).max(1);
    let in_steps = |images: u64| images.div_ceil(batch_size) as i64;
    draft.set(
        "train.sample_every",
        in_steps(IMAGES_BETWEEN_PREVIEWS),
        "the default of --display_freq, in steps",
    );
    let has_old_weight = is_pix2pix && options.get("--lambda_A").is_some();
    for (name, text) in &options.0 {
        let name = name.as_str();
        let text = text.as_str();
        match name {
            "--dataset_mode" if text != dataset_mode => return Err(bad_input!("--dataset_mode {text}: {recipe} reads only {dataset_mode} data here; leave the option out, and arrange the images so")),
            "--phase" if text != "train" => draft.warn(format!("--phase {text} is left out: training reads the train folders, so rename those that you mean")),
            "--epoch_count" if text != "1" => draft.warn(format!("--epoch_count {text} is left out: the schedule starts from its first epoch")),
            "--pool_size" if is_pix2pix => draft.remark(format!("{name} is not needed: pix2pix keeps no pool")),
            "--no_lsgan" => draft.map("loss.gan_mode", "vanilla", "--no_lsgan"),
            "--use_dropout" => draft.map("model.dropout", true, "--use_dropout"),
            "--lr_policy" if text == "lambda" => draft.follow(KEY_USES, name, "linear".into()),
            "--norm" if text == "syncbatch" => draft.map("model.norm", "batch", "--norm syncbatch, since statistics always cover the whole batch"),
            "--lambda_A" if is_pix2pix && options.get("--lambda_L1").is_none() => draft.map("loss.l1_weight", typed(text), "--lambda_A, its name until 2018"),
            "--lambda_A" | "--lambda_B" | "--lambda_identity" if is_pix2pix => draft.warn(format!("{name} is left out: it belongs to CycleGAN, and pix2pix has --lambda_L1")),
            "--lambda_L1" if !is_pix2pix => draft.warn(format!("{name} is left out: it belongs to --model pix2pix")),
            "--n_layers_D" if options.get("--netD") != Some("n_layers") => draft.remark(format!("{name} is not needed: only --netD n_layers reads it")),
            "--max_dataset_size" if text == "inf" => draft.remark(format!("{name} is not needed: every image is used")),
            "--dataroot" => {
                let path = draft.portable_path(text);
                draft.follow(KEY_USES, name, path.into())
            }
            _ if SWITCHES.contains(&name) => draft.follow(KEY_USES, name, false.into()),
            _ if FREQUENCIES.contains(&name) => draft.follow(KEY_USES, name, text.parse().map_or(text.into(), |images| in_steps(images).into())),
            _ => draft.follow(KEY_USES, name, typed(text)),
        }
    }
    if has_old_weight
        && ["--lambda_L1", "--no_lsgan", "--gan_mode"].iter().all(|own| options.get(own).is_none())
    {
        draft.set("loss.gan_mode", "lsgan", "the default when the L1 weight was --lambda_A");
    }
    if processes > 1 {
        let whole = batch_size.saturating_mul(processes).min(i64::MAX as u64) as i64;
        draft.set(
            "train.batch_size",
            whole,
            &format!("--batch_size in each of {processes} processes"),
        );
        if options.get("--norm").map_or(is_pix2pix, |norm| norm == "batch") {
            draft.warn("with batch norm, each process had statistics of its own; here they cover the whole batch, as with --norm syncbatch".to_owned());
        }
    }
    if is_pix2pix && options.get("--gan_mode") == Some("wgangp") {
        draft.set("loss.penalty_weight", 0.0, "the reference never adds the penalty");
    }
    if let Some(name) =
        options.get("--name").filter(|name| !name.is_empty() && !name.contains(['$', '%']))
    {
        draft.name = name.replace(['/', '\\'], "-");
    }
    Ok(draft)
}

pub(super) fn typed(text: &str) -> Value {
    text.parse::<i64>()
        .map(Value::from)
        .or_else(|_| text.parse::<f64>().map(Value::from))
        .unwrap_or_else(|_| text.into())
}

impl Options {
    fn parse(words: &[String]) -> Result<Self> {
        let mut words = words.iter().peekable();
        let mut options = Vec::new();
        while let Some(word) = words.next() {
            if !word.starts_with("--") {
                return Err(bad_input!(
                    "`{word}` in the command is neither an option nor the value of one; write out shell variables, and quote a value that has spaces"
                ));
            }
            let (typed, attached) = word
                .split_once('=')
                .map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
            let name = full_name(typed)?;
            let mut next = || words.next_if(|word| !word.starts_with("--")).map(String::as_str);
            let value = match () {
                _ if SWITCHES.contains(&name) => String::new(),
                _ if KEY_USES.iter().any(|(known, _)| *known == name) => attached
                    .or_else(next)
                    .ok_or_else(|| bad_input!("{typed} needs a value"))?
                    .to_owned(),
                _ => std::iter::from_fn(&mut next).collect(),
            };
            if (value.contains('$') || value.starts_with('%') || value.matches('%').count() > 1)
                && KEY_USES.iter().any(|(known, key_use)| {
                    *known == name && matches!(key_use, super::KeyUse::ConfigKey(_))
                })
            {
                return Err(bad_input!(
                    "{typed} {value} has a shell variable in it; write out its value"
                ));
            }
            options.push((name.to_owned(), value));
        }
        Ok(Self(options))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
}

/// Like argparse, this accepts any unambiguous prefix of an option's name.
fn full_name(typed: &str) -> Result<&str> {
    if let Some((_, name)) = OLD_NAMES.iter().find(|(old, _)| *old == typed) {
        return Ok(name);
    }
    match Vec::from_iter(
        KEY_USES.iter().map(|(name, _)| *name).filter(|name| name.starts_with(typed)),
    )[..]
    {
        [name] => Ok(name),
        ref names if names.is_empty() || names.contains(&typed) => Ok(typed),
        ref names => {
            Err(bad_input!("{typed} could be any of {}; write it in full", names.join(", ")))
        }
    }
}
