//! Writes each network as the state dict that its reference implementation loads.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_device::Device;
use gantrain_engine::ema_name;
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_host::files::{prepare_folder, write_atomically};
use gantrain_recipe::Experiment;
use gantrain_weights::{EMA_KEY, WeightFile};

use super::loaded_model::LoadedModel;
use super::tensor_file;
use crate::folder::FIT;

const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "gantrain_format";

/// Writes a file for each network and returns the paths. Only one network is in memory at a time.
pub fn export(
    model: &LoadedModel,
    experiment: &Experiment,
    folder: &Path,
    device: &Device,
) -> Result<Vec<PathBuf>> {
    let spec = model.stage(experiment).spec();
    let shared = metadata(model, experiment)?;
    let path_of = |network: &str, is_ema: bool| {
        folder.join(format!("{network}{}.safetensors", if is_ema { "_ema" } else { "" }))
    };
    let exports = Vec::from_iter(
        spec.networks().into_iter().flat_map(|network| [(network, false), (network, true)]),
    );
    exports.iter().try_for_each(|&(network, is_ema)| {
        check_replaceable(&path_of(network, is_ema), experiment)
    })?;
    prepare_folder(folder)?;
    let mut files = Vec::new();
    for (network, is_ema) in exports {
        let prefix = if is_ema { ema_name(&format!("{network}.")) } else { format!("{network}.") };
        let weights = model.weights(experiment, &|name| name.starts_with(&prefix), device)?;
        let tensors = BTreeMap::from_iter(
            weights.into_iter().map(|(name, weight)| (name[prefix.len()..].to_owned(), weight)),
        );
        if tensors.is_empty() {
            continue;
        }
        let norms = tensors.keys().filter_map(|key| key.strip_suffix("running_mean"));
        let counters = Vec::from_iter(norms.map(|norm| format!("{norm}num_batches_tracked")));
        let mut metadata = shared.clone();
        metadata.extend([
            ("network".to_owned(), network.to_owned()),
            (EMA_KEY.to_owned(), is_ema.to_string()),
        ]);
        let path = path_of(network, is_ema);
        write_atomically(&path, |file| {
            tensor_file::write(file, &tensors, &counters, metadata, device).map(drop)
        })?;
        files.push(path);
    }
    Ok(files)
}

fn check_replaceable(path: &Path, experiment: &Experiment) -> Result<()> {
    let Ok(real) = path.canonicalize() else { return Ok(()) };
    let problem = if experiment
        .config
        .train
        .initial_weights
        .iter()
        .any(|file| file.canonicalize().is_ok_and(|file| file == real))
    {
        "holds the weights that this run started from"
    } else if WeightFile::open(path).is_ok_and(|file| file.metadata.contains_key(FORMAT_KEY)) {
        return Ok(());
    } else {
        "is not a gantrain export"
    };
    Err(bad_input!(
        "{} {problem}, and would be overwritten; choose another folder with --out",
        path.display()
    ))
}

fn metadata(model: &LoadedModel, experiment: &Experiment) -> Result<HashMap<String, String>> {
    let file = model.run.as_ref().map(|run| run.join(FIT)).filter(|file| file.exists());
    let mut record = file.map(|file| FitFile::read(&file)).transpose()?.unwrap_or_default();
    // The run may have deviated since this checkpoint.
    record.deviations = model.deviations().to_vec();
    let entries = [
        // Other tools read this key to learn whose layouts these are.
        ("format", "pt".to_owned()),
        (FORMAT_KEY, FORMAT.to_string()),
        ("step", model.step().to_string()),
        ("exact", record.deviations.is_empty().to_string()),
        ("fit", record.to_toml()?),
        ("config", toml::to_string(&experiment.resolved).context("cannot write out the config")?),
    ];
    Ok(entries.map(|(key, value)| (key.to_owned(), value)).into())
}
