//! `gantrain export --format onnx`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_engine::{GRAPH_BYTES, ema_name};
use gantrain_fit::Executor;
use gantrain_host::error::bad_input;
use gantrain_host::files::{
    names_folder, prepare_parent, resolved_path, starts_with, write_atomically,
};
use gantrain_host::{HostMemory, Precision};
use gantrain_onnx::{Example, Request, SIGNATURE};
use gantrain_recipe::SampleOptions;
use gantrain_train::export_metadata;
use gantrain_weights::WeightFile;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::model::{Model, TaskFlags};
use super::terminal::{print, say, summary_row};

const EXAMPLE_SEEDS: u64 = 4;
/// In the metadata of an example, with the format's version.
const EXAMPLE_KEY: &str = "gantrain_example";
/// The graph is traced several times over.
const TRACES: u64 = 8;

#[derive(clap::Args)]
pub struct OnnxFlags {
    #[command(flatten)]
    task: TaskFlags,

    /// The seed of the dropout masks, and the first of --example [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Leave dropout out, as PyTorch's eval() does
    #[arg(long)]
    no_dropout: bool,

    /// Also write the latents and other inputs that `gantrain sample` uses for four seeds, as safetensors
    #[arg(long, value_name = "FILE")]
    example: Option<PathBuf>,
}

impl OnnxFlags {
    pub fn is_given(&self) -> bool {
        let has_task = !SampleOptions::from(self.task.clone()).describe().is_empty();
        has_task || self.seed.is_some() || self.no_dropout || self.example.is_some()
    }

    pub fn export(self, model: &Model, out: Option<PathBuf>) -> Result<()> {
        let Model { trained, experiment, device } = model;
        let options = &SampleOptions::from(self.task);
        let stage = &*trained.stage(experiment);
        let generator = &stage.generator_for(options)?;
        let variant = self.seed.map(|seed| format!("seed {seed}"));
        let variant = variant.into_iter().chain(self.no_dropout.then(|| "no dropout".to_owned()));
        let task = Vec::from_iter([options.describe()].into_iter().chain(variant)).join(" ");
        let default = model.default_place("export", task.trim()).with_extension("onnx");
        let path = match out {
            Some(folder) if names_folder(&folder) => {
                folder.join(default.file_name().unwrap_or_default())
            }
            out => out.unwrap_or(default),
        };
        prepare(&path, starts_with(&path, SIGNATURE), "--out")?;
        if let Some(example) = &self.example {
            if resolved_path(example) == resolved_path(&path) {
                return Err(bad_input!("--example and --out name one file; give each its own"));
            }
            let is_ours =
                WeightFile::open(example).is_ok_and(|own| own.metadata.contains_key(EXAMPLE_KEY));
            prepare(example, is_ours, "--example")?;
        }
        trained.describe(experiment, generator.network)?.iter().for_each(|line| say(line));

        let seed = self.seed.unwrap_or(0);
        let request = Request { stage, generator, options, seed, has_dropout: !self.no_dropout };
        device.reserve_on_host(TRACES * GRAPH_BYTES)?;
        let onnx = gantrain_onnx::Model::new(request)?;
        let mut metadata = export_metadata(trained, experiment)?;
        let notes = [
            ("task", options.describe()),
            ("seed", seed.to_string()),
            ("dropout", request.has_dropout.to_string()),
        ];
        let multiple = onnx.size_multiple.filter(|&multiple| multiple > 1);
        metadata.extend(multiple.map(|own| ("size_multiple".to_owned(), own.to_string())));
        metadata.extend(
            notes.into_iter().chain(stage.export_notes()).map(|own| (own.0.to_owned(), own.1)),
        );
        let room = Executor::fitting(device, &experiment.config.fit).room_for_state();
        let weights = trained.generator(experiment, generator.network, device, room)?.weights;
        write_atomically(&path, |file| {
            onnx.write(file, &metadata, &mut |param, file| {
                let weight =
                    weights.get(&ema_name(&param.name)).unwrap_or_else(|| &weights[&*param.name]);
                weight.tensor.fetch_in_pieces(device).try_for_each(|piece| {
                    let piece = piece?;
                    if device.precision() != Precision::F64 {
                        return Ok(file.write_all(piece.bytes())?);
                    }
                    let narrow = |&wide| (f64::from_le_bytes(wide) as f32).to_le_bytes();
                    Ok(piece
                        .bytes()
                        .as_chunks()
                        .0
                        .iter()
                        .try_for_each(|own| file.write_all(&narrow(own)))?)
                })
            })
        })?;
        if let Some(file) = &self.example {
            write_example(file, &gantrain_onnx::example(request, EXAMPLE_SEEDS)?)?;
        }

        onnx.inputs.iter().for_each(|input| say(&summary_row("input", &input.to_string())));
        say(&summary_row("output", &onnx.output.to_string()));
        multiple.inspect(|own| say(&summary_row("sizes", &format!("multiples of {own}"))));
        if device.precision().half().is_some() {
            say("The model computes in f32, as `gantrain sample --set train.precision=f32` does.");
        }
        [Some(&path), self.example.as_ref()]
            .iter()
            .flatten()
            .for_each(|own| print(&own.display().to_string()));
        Ok(())
    }
}

fn prepare(path: &Path, is_ours: bool, flag: &str) -> Result<()> {
    if path.exists() && !is_ours {
        return Err(bad_input!(
            "{} is not such a file of gantrain's, and would be overwritten; choose another with {flag}",
            path.display()
        ));
    }
    prepare_parent(path)
}

fn write_example(path: &Path, examples: &[Example]) -> Result<()> {
    let views = examples.iter().map(|Example { name, shape, is_index, bytes }| {
        let dtype = if *is_index { Dtype::I64 } else { Dtype::F32 };
        Ok((name.clone(), TensorView::new(dtype, shape.clone(), bytes)?))
    });
    let views = views.collect::<Result<Vec<_>>>()?;
    let bytes =
        safetensors::serialize(views, Some([(EXAMPLE_KEY.to_owned(), "1".to_owned())].into()))?;
    write_atomically(path, |file| Ok(file.write_all(&bytes)?))
}
