//! `gantrain import`: a config from the settings of a paper's repository.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::files::names_folder;
use gantrain_weights::InitialWeights;

use super::init::{preset_text, write_new};
use super::terminal::{quoted, say};
use crate::import::{self, Draft, Remark};

const EXAMPLES: &str = "\
Examples:
  gantrain import configs/flower_lofgan.yaml
  gantrain import configs/celeba-hq.yaml --weights gen_00200000.pt dis_00200000.pt
  gantrain import -- python train.py --dataroot ./datasets/facades --model pix2pix --direction BtoA
  gantrain import scripts/train_cyclegan.sh --out maps.toml
  gantrain import train.py                 Unet(...), GaussianDiffusion(...), Trainer(...)
  gantrain import -- python train.py --outdir=runs --data=faces.zip --cfg=paper256 --mirror=1
  gantrain import training_options.json --weights network-snapshot-000400.pkl
  gantrain import ddpm-128 --weights model-100.pt --out mine.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A LoFGAN or HiSD YAML file, a DDPM train.py, StyleGAN2's training_options.json or .pkl, a shell script or quoted command, or a preset's name
    #[arg(required_unless_present = "command", conflicts_with = "command")]
    source: Option<PathBuf>,

    /// PyTorch checkpoints, StyleGAN2 snapshots or safetensors files to start from
    #[arg(long, value_name = "FILE", num_args = 1..)]
    weights: Vec<PathBuf>,

    /// The config to write, or - for standard output [default: named after the source]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// A training command
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(Arguments { source, weights, out, command }: Arguments) -> Result<()> {
    let mut draft = source.map_or_else(|| import::words(&command), |source| read(&source))?;
    draft.start_from(&weights)?;
    let name = format!("{}.toml", draft.name);
    let path = out.map_or(name.clone().into(), |out| {
        if names_folder(&out) && out != *"-" { out.join(name) } else { out }
    });
    if draft.mapped > 0
        && path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && folder != ".")
    {
        draft.anchor_data()?;
    }
    // A misspelt key is often why the config is not valid.
    let (_, first) = draft.finish(&path).inspect_err(|_| show(&draft.remarks, true))?;
    draft.adopt(&first)?;
    let (text, experiment) = draft.finish(&path)?;
    let networks = InitialWeights::open(&experiment)?.describe();
    let is_file = write_new(&path, &text, "choose another file with --out")?;
    show(&draft.remarks, false);
    networks.iter().for_each(|line| say(line));
    if is_file {
        let (shown, quoted) = (path.display(), quoted(&path));
        let mapped = if draft.mapped > 0 {
            format!(" from {} settings", draft.mapped)
        } else {
            String::new()
        };
        say(&format!("Wrote {shown}{mapped}. Train with:\n  gantrain --auto-fit {quoted}"));
    }
    Ok(())
}

fn show(remarks: &[Remark], only_warnings: bool) {
    for Remark { text, is_warning } in remarks.iter().filter(|own| own.is_warning || !only_warnings)
    {
        say(&format!("{}: {text}", if *is_warning { "WARNING" } else { "note" }));
    }
}

fn read(source: &Path) -> Result<Draft> {
    let text = source.to_string_lossy();
    match preset_text(&text) {
        _ if source.is_file() => import::file(source),
        Some(preset) => Draft::of_preset(&text, preset),
        None if text.contains("--")
            || text.contains(".py ")
            || (text.ends_with(".py") && text.contains(' ')) =>
        {
            import::script(&text)
        }
        None if source.exists() => import::file(source),
        None => Err(bad_input!(
            "{text} is not a file, a preset or a command line; see `gantrain import --help`"
        )),
    }
}
