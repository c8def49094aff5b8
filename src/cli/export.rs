//! `gantrain export`: weights for PyTorch, or a model for any ONNX runtime.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_train::export;

use super::model::{Model, ModelFlags};
use super::onnx::OnnxFlags;
use super::terminal::{print, say};

const EXAMPLES: &str = "\
Examples:
  gantrain export runs/facades
  gantrain export runs/facades --step 40000 --out weights/
  gantrain export runs/facades --step best --format onnx --out facades.onnx

In PyTorch:
  net.load_state_dict(safetensors.torch.load_file(\"weights/G.safetensors\"))";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// A state dict for each network
    Safetensors,
    /// The generator, with its graph
    Onnx,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("device", |flag| flag.hide(true)), mut_arg("host_memory", |flag| flag.hide(true)), mut_arg("data", |flag| flag.hide(true)))]
pub struct Arguments {
    /// The folder for the networks' files, or the ONNX file [default: in RUN/export]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,

    /// [default: onnx if --out ends in that, and otherwise safetensors]
    #[arg(long, value_enum)]
    format: Option<Format>,

    #[command(flatten)]
    source: ModelFlags,

    #[command(flatten, next_help_heading = "For ONNX")]
    onnx: OnnxFlags,
}

pub fn run(Arguments { out, format, source, onnx }: Arguments) -> Result<()> {
    let ends_in = |ending: &str| {
        out.as_ref().filter(|out| {
            out.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending)) && !out.is_dir()
        })
    };
    let is_onnx = format.map_or(ends_in("onnx").is_some(), |format| format == Format::Onnx);
    let model = source.open(&[], true)?;
    let only_samples =
        is_onnx && source.setup.overrides_only(&["sample.", "eval.", "fit.", "train.precision"]);
    if model.trained.is_checkpoint() && source.setup.overrides_anything() && !only_samples {
        return Err(bad_input!(
            "an export records the config that its weights were trained with; leave out --set and --data"
        ));
    }
    if is_onnx {
        return onnx.export(&model, out);
    }
    if onnx.is_given() {
        return Err(bad_input!("those flags are for one generator's graph; add --format onnx"));
    }
    if let Some(file) = ends_in("safetensors").or(ends_in("onnx")) {
        return Err(bad_input!(
            "--out {} must be a folder, since each network has its own file",
            file.display()
        ));
    }
    let Model { trained, experiment, device } = &model;
    trained.describe(experiment, "")?.iter().for_each(|line| say(line));
    let folder = out.unwrap_or_else(|| model.default_place("export", ""));
    export(trained, experiment, &folder, device)?
        .iter()
        .for_each(|file| print(&file.display().to_string()));
    Ok(())
}
