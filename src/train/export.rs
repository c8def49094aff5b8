//! Writes each network as the state dict that its reference implementation loads.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::folder::FIT;
use super::{Trained, tensor_file};
use crate::device::Device;
use crate::engine::average_name;
use crate::error::bad_input;
use crate::files::write_atomically;
use crate::fit::Record;
use crate::models::Experiment;
use crate::weights::AVERAGED;

const FORMAT: u32 = 1;

/// Only one network is in memory at a time. Returns the files.
pub fn export(
    trained: &Trained,
    experiment: &Experiment,
    folder: &Path,
    device: &Device,
) -> Result<Vec<PathBuf>> {
    let (layout, shared) = (trained.stage(experiment).layout(), metadata(trained, experiment)?);
    fs::create_dir_all(folder).map_err(|error| {
        bad_input!("cannot create {}: {error}; choose another folder with --out", folder.display())
    })?;
    let mut files = Vec::new();
    for (network, is_average) in
        layout.networks().into_iter().flat_map(|network| [(network, false), (network, true)])
    {
        let prefix =
            if is_average { average_name(&format!("{network}.")) } else { format!("{network}.") };
        let weights = trained.weights(experiment, &|name| name.starts_with(&prefix), device)?;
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
            (AVERAGED.to_owned(), is_average.to_string()),
        ]);
        let path =
            folder.join(format!("{network}{}.safetensors", if is_average { "_ema" } else { "" }));
        write_atomically(&path, |file| {
            tensor_file::write(file, &tensors, &counters, metadata, device).map(drop)
        })?;
        files.push(path);
    }
    Ok(files)
}

fn metadata(trained: &Trained, experiment: &Experiment) -> Result<HashMap<String, String>> {
    let file = trained.run.as_ref().map(|run| run.join(FIT)).filter(|file| file.exists());
    let mut record = file.map(|file| Record::read(&file)).transpose()?.unwrap_or_default();
    // The run may have deviated since this checkpoint.
    record.deviations = trained.deviations().to_vec();
    let entries = [
        // Other tools read this key to learn whose layouts these are.
        ("format", "pt".to_owned()),
        ("gantrain_format", FORMAT.to_string()),
        ("step", trained.step().to_string()),
        ("exact", record.deviations.is_empty().to_string()),
        ("fit", record.to_toml()?),
        ("config", toml::to_string(&experiment.resolved).context("cannot write out the config")?),
    ];
    Ok(entries.map(|(key, value)| (key.to_owned(), value)).into())
}
