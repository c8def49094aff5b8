//! `gantrain export`: weights for PyTorch.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_train::export;

use super::model::ModelFlags;
use super::terminal::{print, say};

const EXAMPLES: &str = "\
Examples:
  gantrain export runs/facades
  gantrain export runs/facades --step 40000 --out weights/

In PyTorch:
  net.load_state_dict(safetensors.torch.load_file(\"weights/G.safetensors\"))";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("device", |flag| flag.hide(true)), mut_arg("host_memory", |flag| flag.hide(true)), mut_arg("data", |flag| flag.hide(true)))]
pub struct Arguments {
    /// The folder for the files, one for each network [default: in RUN/export]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    source: ModelFlags,
}

pub fn run(Arguments { out, source }: Arguments) -> Result<()> {
    let model = source.open(&[], true)?;
    if model.trained.is_checkpoint() && source.setup.overrides_anything() {
        return Err(bad_input!(
            "an export records the config that its weights were trained with; leave out --set and --data"
        ));
    }
    if let Some(file) = out.as_ref().filter(|out| {
        out.extension().is_some_and(|extension| extension == "safetensors") && !out.is_dir()
    }) {
        return Err(bad_input!(
            "--out {} must be a folder, since each network has its own file",
            file.display()
        ));
    }
    model.trained.describe(&model.experiment, "")?.iter().for_each(|line| say(line));
    let folder = out.unwrap_or_else(|| model.default_place("export", ""));
    for file in export(&model.trained, &model.experiment, &folder, &model.device)? {
        print(&file.display().to_string());
    }
    Ok(())
}
