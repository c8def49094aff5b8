//! Writes each network as the state dict that its reference implementation loads.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_device::Device;
use gantrain_engine::{StateEntry, ema_name};
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_host::files::{hidden_sibling, prepare_folder, rename, when_released, write_durably};
use gantrain_recipe::{Constant, Experiment};
use gantrain_weights::{EMA_KEY, WeightFile};

use super::loaded_model::LoadedModel;
use super::tensor_file;
use crate::folder::FIT;

const FORMAT: u32 = 1;
const NETWORK_KEY: &str = "network";
const FORMAT_KEY: &str = "gantrain_format";

/// Writes a file for each network and returns the paths. Only one network is in memory at a time.
pub fn export(
    model: &LoadedModel,
    experiment: &Experiment,
    folder: &Path,
    device: &Device,
) -> Result<Vec<PathBuf>> {
    let spec = model.stage(experiment).spec();
    let mut shared = export_metadata(model, experiment)?;
    // Other tools read this key to learn whose layouts these are.
    shared.insert("format".to_owned(), "pt".to_owned());
    let mut exports = Vec::new();
    for network in spec.networks() {
        let mut params =
            spec.params.iter().filter(|own| own.name.starts_with(&format!("{network}.")));
        let has_ema = params.any(|param| spec.has_ema(param));
        exports.extend([(network, false)].into_iter().chain(has_ema.then_some((network, true))));
    }
    let files =
        Vec::from_iter(exports.iter().map(|&(own, is_ema)| folder.join(file_name(own, is_ema))));
    prepare_folder(folder)?;
    // Two exports at once would take each other's files.
    let _lock = gantrain_host::os::lock_folder(folder);
    files.iter().try_for_each(|file| check_replaceable(file, experiment))?;
    check_for_leftovers(folder, &files)?;

    let partial = |file: &Path| hidden_sibling(file, "partial");
    let write = |(&(network, is_ema), file): (&(&str, bool), &PathBuf)| {
        let prefix = if is_ema { ema_name(&format!("{network}.")) } else { format!("{network}.") };
        let weights =
            model.weights(experiment, &|name| name.starts_with(&prefix), device, u64::MAX)?;
        let mut tensors = BTreeMap::from_iter(
            weights.into_iter().map(|(name, weight)| (name[prefix.len()..].to_owned(), weight)),
        );
        let names = Vec::from_iter(tensors.keys().map(String::as_str));
        for Constant { name, shape, values } in experiment.recipe.exported_constants(&names) {
            let tensor = device.tensor_from_fn(StateEntry::dims_for(&shape), |_, at| values[at])?;
            tensors.insert(name, StateEntry { shape, tensor: tensor.into() });
        }
        let norms = tensors.keys().filter_map(|key| key.strip_suffix("running_mean"));
        let counters = Vec::from_iter(norms.map(|norm| format!("{norm}num_batches_tracked")));
        let mut metadata = shared.clone();
        metadata.extend([
            (NETWORK_KEY.to_owned(), network.to_owned()),
            (EMA_KEY.to_owned(), is_ema.to_string()),
        ]);
        let written = write_durably(&partial(file), |file| {
            tensor_file::write(file, &tensors, &counters, metadata, &mut |_, _| Ok(()), device)
        });
        written.map(drop).with_context(|| format!("cannot write {}", file.display()))
    };
    // The old files all go before a new one comes, so that not even a kill mixes two runs.
    let replace = || {
        let mut old = files.iter().filter(|file| file.exists());
        old.try_for_each(|file| when_released(|| fs::remove_file(file)))?;
        files.iter().try_for_each(|file| rename(&partial(file), file))
    };
    let exported =
        exports.iter().zip(&files).try_for_each(write).and_then(|()| {
            replace().with_context(|| format!("cannot write in {}", folder.display()))
        });
    files.iter().for_each(|file| drop(fs::remove_file(partial(file))));
    exported.map(|()| files.clone())
}

fn file_name(network: &str, is_ema: bool) -> String {
    format!("{network}{}.safetensors", if is_ema { "_ema" } else { "" })
}

/// Fails if a file of an earlier export would stay beside the new `files`, and pass for one of them.
fn check_for_leftovers(folder: &Path, files: &[PathBuf]) -> Result<()> {
    let is_export = |path: &PathBuf| {
        let metadata = WeightFile::open(path).ok()?.metadata;
        let name = file_name(metadata.get(NETWORK_KEY)?, metadata.get(EMA_KEY)? == "true");
        Some(metadata.contains_key(FORMAT_KEY) && path.ends_with(name))
    };
    let leftover =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).find(
            |path| {
                path.extension().is_some_and(|extension| extension == "safetensors")
                    && !files.contains(path)
                    && is_export(path) == Some(true)
            },
        );
    leftover.map_or(Ok(()), |path| {
        Err(bad_input!(
            "{} is from another export, and this one has nothing to replace it with; remove it, or choose another folder with --out",
            path.display()
        ))
    })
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

/// What every export says of where its weights come from.
pub fn export_metadata(
    model: &LoadedModel,
    experiment: &Experiment,
) -> Result<HashMap<String, String>> {
    let record = model.run.as_ref().and_then(|run| FitFile::read(&run.join(FIT)).ok());
    // The run may have deviated since this checkpoint.
    let record = record.unwrap_or_default().deviating(model.deviations());
    // Without its ranges, nobody could give the network's values their units again.
    let mut config = experiment.resolved.clone();
    let (kind, ranges) = (experiment.recipe.dataset_kind(), model.ranges(experiment));
    if let Some(toml::Value::Table(data)) = config.get_mut("data") {
        data.extend((0..kind.sides()).filter_map(|side| {
            let range = ranges.of_part(side)?;
            Some((kind.range_key(side), vec![range.black, range.white].into()))
        }));
    }
    let entries = [
        (FORMAT_KEY, FORMAT.to_string()),
        ("step", model.step().to_string()),
        ("exact", record.deviations.is_empty().to_string()),
        ("fit", record.to_toml()?),
        ("config", toml::to_string(&config).context("cannot write out the config")?),
    ];
    let parent = model.parent().map(serde_json::to_string).transpose()?;
    let entries = entries.into_iter().chain(parent.map(|parent| ("parent", parent)));
    Ok(entries.map(|(key, value)| (key.to_owned(), value)).collect())
}
