//! Finds out which network each of `train.initial_weights` holds, and loads them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use gantrain_device::Device;
use gantrain_engine::{ModelSpec, Param, StateEntry, ema_name};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Experiment, SchedulePoint};

use super::WeightFile;

/// The key in an export's metadata that says whether it holds a network's EMA.
pub const EMA_KEY: &str = "averaged";
/// How many prefixes of a file are tried for each network.
const MOST_PREFIXES: usize = 64;
/// Keys that may go unused: PyTorch's batch counter, the statistics that its instance norm once
/// kept, and StyleGAN's fixed filter.
const UNUSED: [&str; 4] =
    [".num_batches_tracked", ".running_mean", ".running_var", ".resample_filter"];

/// Where one network's weights are.
#[derive(Clone)]
struct Place {
    file: usize,
    prefix: String,
    /// Another network that these weights fit as well, if no name tells the two apart.
    rival: Option<String>,
}

pub struct InitialWeights {
    pub(super) files: Vec<WeightFile>,
    spec: ModelSpec,
    /// Keyed by network, and by whether the weights are its EMA.
    places: BTreeMap<(String, bool), Place>,
}

impl InitialWeights {
    /// Checks every name and shape, and reads no values.
    pub fn open(experiment: &Experiment) -> Result<Self> {
        let mut weights = Self::unplaced(experiment)?;
        let Err(error) = weights.place_all() else { return Ok(weights) };
        if weights.misfits_for(experiment) == 0 {
            return Err(error);
        }
        let changes = weights.changes_that_fit(experiment);
        // What still does not fit the nearest settings says more.
        let nearest = weights.nearest(experiment).filter(|_| changes.is_empty());
        let error =
            nearest.and_then(|own| Self::unplaced(&own).ok()?.place_all().err()).unwrap_or(error);
        let changes =
            Vec::from_iter(changes.iter().map(|own| format!("`{} = {}`", own.key, own.value)));
        Err(match changes.is_empty() {
            true => bad_input!(
                "{error}. Set the recipe and its `[model]` keys to those that it was trained with; it may also be from another version of the code, whose network differs"
            ),
            false => bad_input!("{error}. It fits with {}", changes.join(" and ")),
        })
    }

    pub(super) fn unplaced(Experiment { config, recipe, .. }: &Experiment) -> Result<Self> {
        let paths = &config.train.initial_weights;
        if !paths.is_empty() && recipe.grows() {
            return Err(bad_input!(
                "a network that grows starts from random weights; remove `train.initial_weights`, or branch from a run with --from"
            ));
        }
        let files = paths.iter().map(|path| WeightFile::open(path)).collect::<Result<_>>()?;
        Ok(Self { files, spec: recipe.stage(SchedulePoint::START).spec(), places: BTreeMap::new() })
    }

    fn place_all(&mut self) -> Result<()> {
        for file in 0..self.files.len() {
            let WeightFile { path, tensors, .. } = &self.files[file];
            let contents = self.contents(file, true);
            if contents.is_empty() {
                return Err(bad_input!(
                    "{} holds none of this config's networks ({}){}",
                    path.display(),
                    self.spec.networks().join(", "),
                    tensors
                        .keys()
                        .next()
                        .map(|name| format!("; its first tensor is `{name}`"))
                        .unwrap_or_default()
                ));
            }
            for (role, place) in contents {
                if let [first, rest @ ..] = &self.misfits(&role.0, &place)[..] {
                    let more = format!(", and {} more differ", rest.len());
                    let more = if rest.is_empty() { "" } else { &more };
                    return Err(bad_input!(
                        "{} does not fit the network {}: {first}{more}",
                        path.display(),
                        role.0
                    ));
                }
                if let Some(earlier) = self.places.insert(role.clone(), place) {
                    return Err(bad_input!(
                        "{} and {} both hold the network {}; leave one out",
                        self.files[earlier.file].path.display(),
                        path.display(),
                        role.0
                    ));
                }
            }
        }
        Ok(())
    }

    /// How many tensors would not fit another experiment's networks. These become the networks.
    pub(super) fn misfits_for(&mut self, experiment: &Experiment) -> usize {
        self.spec = experiment.recipe.stage(SchedulePoint::START).spec();
        self.places.clear();
        let of_file = |file: usize| match &self.contents(file, false)[..] {
            [] => usize::from(u16::MAX),
            found => found.iter().map(|(role, place)| self.misfits(&role.0, place).len()).sum(),
        };
        (0..self.files.len()).map(of_file).sum()
    }

    /// How many of the files' tensors lie under the prefix of some network.
    pub(super) fn claimed(&self) -> usize {
        let of_file = |file: usize| {
            let found = self.contents(file, false);
            let names = self.files[file].tensors.keys();
            names.filter(|name| found.iter().any(|(_, own)| name.starts_with(&own.prefix))).count()
        };
        (0..self.files.len()).map(of_file).sum()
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
            let guess = place.rival.as_ref().map_or(String::new(), |rival| {
                let part = Some(&place.prefix).filter(|own| !own.is_empty());
                let part = part.map_or("the file".to_owned(), |own| format!("`{own}`"));
                format!(" (WARNING: {part} fits {rival} too; put the network's name in the file's)")
            });
            format!(
                "{what} starts from {}{guess}{}",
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
        room: u64,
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
                let Some(Place { file, prefix, .. }) = place(is_ema).or(place(!is_ema)) else {
                    continue;
                };
                let values =
                    self.files[*file].values(&format!("{prefix}{key}"), &param.shape, device)?;
                let tensor = device
                    .tensor_from_fn(StateEntry::dims_for(&param.shape), |_, index| {
                        values.at(index)
                    })?;
                device.verify(&[&tensor])?;
                let entry = StateEntry { shape: param.shape.clone(), tensor: tensor.into() };
                entry.tensor.offload_beyond(device, room)?;
                weights.insert(name, entry);
            }
        }
        Ok(weights)
    }

    /// A file holds networks under their own names, or under whatever prefixes wrappers such as DDP,
    /// `torch.compile` and Lightning have added. With `is_strict`, most names must match.
    fn contents(&self, file: usize, is_strict: bool) -> Vec<((String, bool), Place)> {
        let WeightFile { path, tensors, metadata, .. } = &self.files[file];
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
            found.extend(homes.map(|(prefix, is_ema)| {
                ((network.to_owned(), is_ema), Place { file, prefix, rival: None })
            }));
        }
        if found.iter().any(|((_, is_ema), _)| !is_ema) {
            return found;
        }
        let is_ema = |prefix: &str| {
            let has_word = prefix.to_lowercase().split(['.', '_']).any(|word| word == "ema");
            metadata
                .get(EMA_KEY)
                .map_or(has_word && !prefix.contains("online"), |own| own == "true")
        };
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        // Networks of one architecture differ only in their prefix or the file's name. Failing that,
        // the first that has no weights yet gets it.
        let evidence = |network: &str, prefix: &str| {
            let text = format!("{stem} {prefix}");
            let mention = match metadata.get("network") {
                Some(name) => [(name == network).then_some(0), None],
                None => [text.rfind(network), text.to_lowercase().rfind(&network.to_lowercase())],
            };
            (matches(network, prefix), mention)
        };
        let rank = |&(network, prefix): &(&str, &str)| {
            let is_free = !self.places.contains_key(&(network.to_owned(), is_ema(prefix)));
            // CycleGAN's paper calls its generators G and F, in that order.
            (evidence(network, prefix), is_free, prefix.starts_with(|own| network.starts_with(own)))
        };
        let mut candidates = Vec::from_iter(networks.iter().flat_map(|&network| {
            self.prefixes(file, network).into_iter().map(move |prefix| (network, prefix))
        }));
        candidates.sort_by_cached_key(|candidate| Reverse(rank(candidate)));
        let homes = found.len();
        for (network, prefix) in candidates {
            let role = (network.to_owned(), is_ema(prefix));
            let own = evidence(network, prefix);
            let rival =
                networks.iter().find(|&&other| other != network && evidence(other, prefix) == own);
            let place =
                Place { file, prefix: prefix.to_owned(), rival: rival.map(|&own| own.to_owned()) };
            let is_taken =
                found.iter().enumerate().any(|(at, (own, Place { prefix: other, .. }))| {
                    *own == role
                        || prefix.starts_with(other)
                        || (at >= homes && other.starts_with(prefix))
                });
            // Unrelated networks may share a name or two, such as `model.0.weight`.
            let enough = if is_strict { self.keys(network).count().min(tensors.len()) } else { 0 };
            let is_alike = 2 * matches(network, prefix) >= enough.max(1);
            if !is_taken
                && is_alike
                && (found.len() == homes || self.misfits(network, &place).is_empty())
            {
                found.push((role, place));
            }
        }
        found
    }

    /// What comes before the network's first or last key in the file's names.
    fn prefixes(&self, file: usize, network: &str) -> Vec<&str> {
        let ends = [self.keys(network).next(), self.keys(network).last()];
        let found = self.files[file]
            .tensors
            .keys()
            .flat_map(|name| ends.iter().flatten().filter_map(|(key, _)| name.strip_suffix(key)));
        let found = BTreeSet::from_iter(found.filter(|prefix| prefix.ends_with('.')).chain([""]));
        found.into_iter().take(MOST_PREFIXES).collect()
    }

    fn misfits(&self, network: &str, Place { file, prefix, .. }: &Place) -> Vec<String> {
        let tensors = &self.files[*file].tensors;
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
        lacking.chain(surplus.map(|key| format!("`{key}` has no place"))).collect()
    }

    /// A network's parameters, under the keys of its own state dict.
    fn keys<'s>(&'s self, network: &'s str) -> impl Iterator<Item = (&'s str, &'s Param)> {
        self.spec.params.iter().filter_map(move |param| {
            Some((param.name.strip_prefix(network)?.strip_prefix('.')?, &**param))
        })
    }
}
