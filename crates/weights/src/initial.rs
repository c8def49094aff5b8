//! Finds out which network each of `train.initial_weights` holds, and loads them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_device::Device;
use gantrain_engine::{ModelSpec, Param, StateEntry, ema_name};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Experiment, SchedulePoint};

use super::WeightFile;

/// The key in an export's metadata that says whether it holds a network's EMA.
pub const EMA_KEY: &str = "averaged";
/// The prefixes that a state dict's keys may have: none, `DataParallel`'s, `torch.compile`'s or a
/// trainer's.
const WRAPPERS: [&str; 7] =
    ["", "module.", "_orig_mod.", "state_dict.", "state_dict.module.", "model.", "model.model."];
/// Keys that may go unused: PyTorch's batch counter, and the statistics that its instance norm once
/// kept.
const UNUSED: [&str; 3] = [".num_batches_tracked", ".running_mean", ".running_var"];

/// Where one network's weights are.
#[derive(Clone)]
struct Place {
    file: usize,
    prefix: String,
}

pub struct InitialWeights {
    files: Vec<WeightFile>,
    spec: ModelSpec,
    /// Keyed by network, and by whether the weights are its EMA.
    places: BTreeMap<(String, bool), Place>,
}

impl InitialWeights {
    /// Checks every name and shape, and reads no values.
    pub fn open(Experiment { config, recipe, .. }: &Experiment) -> Result<Self> {
        let paths = &config.train.initial_weights;
        if !paths.is_empty() && recipe.stage_starts(1).len() > 1 {
            return Err(bad_input!(
                "a network that grows starts from random weights; remove `train.initial_weights`"
            ));
        }
        let files = paths.iter().map(|path| WeightFile::open(path)).collect::<Result<_>>()?;
        let mut found = Self {
            files,
            spec: recipe.stage(SchedulePoint::START).spec(),
            places: BTreeMap::new(),
        };
        for file in 0..paths.len() {
            for (role, place) in found.contents(file)? {
                found.check(&role.0, &place)?;
                if let Some(earlier) = found.places.insert(role.clone(), place) {
                    return Err(bad_input!(
                        "{} and {} both hold the network {}; leave one out",
                        paths[earlier.file].display(),
                        paths[file].display(),
                        role.0
                    ));
                }
            }
        }
        Ok(found)
    }

    /// Whether a file holds the network whose weights' names start with `prefix`.
    pub fn has(&self, prefix: &str) -> bool {
        self.places.keys().any(|(network, _)| prefix.strip_suffix('.') == Some(network))
    }

    /// A line for each network, if any weights were given.
    pub fn describe(&self) -> Vec<String> {
        let given = self.places.iter().map(|((network, is_ema), place)| {
            let file = &self.files[place.file];
            let what = if *is_ema { format!("the EMA of {network}") } else { network.clone() };
            let is_inexact = file.metadata.get("exact").is_some_and(|exact| exact == "false");
            format!(
                "{what} starts from {}{}",
                file.path.display(),
                if is_inexact { " (WARNING: from a run that was not exact)" } else { "" }
            )
        });
        let others = self
            .spec
            .networks()
            .into_iter()
            .filter(|network| !self.files.is_empty() && !self.has(&format!("{network}.")));
        given.chain(others.map(|network| format!("{network} starts from random weights"))).collect()
    }

    /// Loads the `wanted` weights. If only one of a network and its EMA was given, it is used for
    /// both.
    pub fn load(
        &self,
        wanted: &dyn Fn(&str) -> bool,
        device: &Device,
    ) -> Result<BTreeMap<String, StateEntry>> {
        let mut weights = BTreeMap::new();
        for param in &self.spec.params {
            let Some((network, key)) = param.name.split_once('.') else { continue };
            let names = [(param.name.to_string(), false), (ema_name(&param.name), true)];
            for (name, is_ema) in names
                .into_iter()
                .filter(|(name, is_ema)| wanted(name) && (!is_ema || self.spec.has_ema(param)))
            {
                let place = |is_ema| self.places.get(&(network.to_owned(), is_ema));
                let Some(Place { file, prefix }) = place(is_ema).or(place(!is_ema)) else {
                    continue;
                };
                let values =
                    self.files[*file].values(&format!("{prefix}{key}"), &param.shape, device)?;
                let tensor = device
                    .tensor_from_fn(StateEntry::dims_for(&param.shape), |_, index| {
                        values.at(index)
                    })?;
                device.verify(&[&tensor])?;
                weights
                    .insert(name, StateEntry { shape: param.shape.clone(), tensor: tensor.into() });
            }
        }
        Ok(weights)
    }

    /// A file holds networks under their own names, or else it is the state dict of one.
    fn contents(&self, file: usize) -> Result<Vec<((String, bool), Place)>> {
        let WeightFile { path, tensors, metadata } = &self.files[file];
        let networks = self.spec.networks();
        let matches = |network: &str, prefix: &str| {
            self.keys(network)
                .filter(|(key, _)| tensors.contains_key(&format!("{prefix}{key}")))
                .count()
        };
        let mut found = Vec::new();
        for &network in &networks {
            let homes = [
                (format!("{network}."), false),
                (format!("{network}_test."), true),
                (ema_name(&format!("{network}.")), true),
                ("ema.ema_model.model.".to_owned(), true),
            ];
            let homes = homes.into_iter().filter(|(prefix, _)| matches(network, prefix) > 0);
            found
                .extend(homes.map(|(prefix, is_ema)| {
                    ((network.to_owned(), is_ema), Place { file, prefix })
                }));
        }
        if found.iter().any(|((_, is_ema), _)| !is_ema) {
            return Ok(found);
        }
        let is_ema = metadata.get(EMA_KEY).is_some_and(|averaged| averaged == "true");
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        // Networks of one architecture differ only in the file's name. Failing that, the first that
        // has no weights yet gets it.
        let rank = |&(network, prefix): &(&str, &str)| {
            let is_named =
                metadata.get("network").map_or(stem.contains(network), |name| name == network);
            (
                matches(network, prefix),
                is_named,
                !self.places.contains_key(&(network.to_owned(), is_ema)),
            )
        };
        // Unrelated networks may share a name or two, such as `model.0.weight`.
        let is_alike = |candidate: &(&str, &str)| {
            2 * rank(candidate).0 >= self.keys(candidate.0).count().min(tensors.len()).max(1)
        };
        let candidates =
            networks.iter().flat_map(|&network| WRAPPERS.map(|prefix| (network, prefix)));
        let best = candidates.min_by_key(|candidate| Reverse(rank(candidate))).filter(is_alike);
        found.extend(best.map(|(network, prefix)| {
            ((network.to_owned(), is_ema), Place { file, prefix: prefix.to_owned() })
        }));
        match tensors.keys().next() {
            _ if !found.is_empty() => Ok(found),
            first => Err(bad_input!(
                "{} holds none of this config's networks ({}){}. Check the recipe and its `[model]` keys",
                path.display(),
                networks.join(", "),
                first.map(|name| format!("; its first tensor is `{name}`")).unwrap_or_default()
            )),
        }
    }

    fn check(&self, network: &str, Place { file, prefix }: &Place) -> Result<()> {
        let WeightFile { path, tensors, .. } = &self.files[*file];
        let keys = BTreeMap::from_iter(self.keys(network));
        let lacking =
            keys.iter().filter_map(|(key, param)| match tensors.get(&format!("{prefix}{key}")) {
                None => Some(format!("`{key}` is missing")),
                Some(entry) => (entry.shape != param.shape)
                    .then(|| format!("`{key}` is {:?}, not {:?}", entry.shape, param.shape)),
            });
        let surplus = tensors.keys().filter_map(|name| name.strip_prefix(prefix));
        let surplus = surplus.filter(|key| {
            !keys.contains_key(key) && !UNUSED.iter().any(|ending| key.ends_with(ending))
        });
        match &Vec::from_iter(lacking.chain(surplus.map(|key| format!("`{key}` has no place"))))[..]
        {
            [] => Ok(()),
            [first, rest @ ..] => Err(bad_input!(
                "{} does not fit the network {network}: {first}{}. Set the `[model]` keys to those that it was trained with",
                path.display(),
                if rest.is_empty() {
                    String::new()
                } else {
                    format!(", and {} more differ", rest.len())
                }
            )),
        }
    }

    /// A network's parameters, under the keys of its own state dict.
    fn keys<'s>(&'s self, network: &'s str) -> impl Iterator<Item = (&'s str, &'s Param)> {
        self.spec.params.iter().filter_map(move |param| {
            Some((param.name.strip_prefix(network)?.strip_prefix('.')?, &**param))
        })
    }
}
