//! From a config file to the recipe that it names.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use gantrain_config::{Config, Document, Override};
use gantrain_data::{DataOptions, Dataset, DatasetKind, Loader, Split};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use crate::{Recipe, SchedulePoint};

type ReadRecipe = Arc<dyn Fn(&mut Document) -> Result<Box<dyn Recipe>> + Send + Sync>;

/// The recipes that a config may name.
#[derive(Clone, Default)]
pub struct Registry(Vec<(&'static str, ReadRecipe, usize)>);

impl Registry {
    /// `sample_count` is the default of `train.sample_count`.
    #[track_caller]
    pub fn with<R: Recipe + 'static>(
        mut self,
        name: &'static str,
        read: fn(&mut Document) -> Result<R>,
        sample_count: usize,
    ) -> Self {
        let is_taken = self.0.iter().any(|recipe| recipe.0.eq_ignore_ascii_case(name));
        assert!(!is_taken, "there already is a recipe called `{name}`");
        self.0.push((name, Arc::new(move |document| Ok(Box::new(read(document)?))), sample_count));
        self
    }
}

/// Gives the values of a small tensor in the initial weights, by the end of its name.
pub type StoredNumbers<'s> = &'s dyn Fn(&str) -> Option<Vec<f64>>;

/// The names and shapes of the initial weights.
pub type StoredShapes<'s> = &'s [(&'s str, &'s [usize])];

/// A fixed tensor that an export holds beside the weights.
pub struct Constant {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

/// A setting that the initial weights were trained with.
#[derive(Clone)]
pub struct Implied {
    pub key: String,
    pub value: toml::Value,
    /// Whether a config that says otherwise deserves a warning.
    pub is_certain: bool,
}

impl Implied {
    /// The value of a setting for which gantrain has no such choice.
    pub const UNKNOWN: &str = "unknown";

    pub fn certain(key: &str, value: impl Into<toml::Value>) -> Self {
        Self { key: key.to_owned(), value: value.into(), is_certain: true }
    }

    pub fn likely(key: &str, value: impl Into<toml::Value>) -> Self {
        Self { is_certain: false, ..Self::certain(key, value) }
    }
}

/// A validated config.
pub struct Experiment {
    pub config: Config,
    pub recipe: Box<dyn Recipe>,
    /// Every key with its value, enough to repeat the run.
    pub resolved: toml::Table,
    /// The config as it was written, with its overrides.
    pub stated: toml::Table,
    pub registry: Registry,
}

impl Experiment {
    pub fn open(registry: &Registry, path: &Path, overrides: &[Override]) -> Result<Self> {
        Self::read(registry, Document::open(path, overrides)?)
    }

    pub fn read(registry: &Registry, mut document: Document) -> Result<Self> {
        let name = Config::recipe_name(&mut document)?;
        let Some(&(_, ref read, sample_count)) =
            registry.0.iter().find(|recipe| recipe.0.eq_ignore_ascii_case(&name))
        else {
            let names = Vec::from_iter(registry.0.iter().map(|(name, ..)| format!("\"{name}\"")))
                .join(", ");
            return Err(document
                .invalid("recipe", format!("must be one of {names}, at the top of the file")));
        };
        let config = Config::read(&mut document, sample_count)?;
        let recipe = read(&mut document)?;
        // A misspelt key explains more than the default that it left in force.
        document.reject_unknown_keys()?;
        config.validate(&document)?;
        recipe.validate(&document)?;
        let (stated, resolved) = document.into_tables();
        Ok(Self { config, recipe, resolved, stated, registry: registry.clone() })
    }

    pub fn setting(&self, key: &str) -> Option<&toml::Value> {
        let (table, leaf) = key.split_once('.')?;
        self.resolved.get(table)?.get(leaf)
    }

    pub fn states(&self, key: &str) -> bool {
        key.split_once('.').is_some_and(|(table, leaf)| {
            self.stated.get(table).is_some_and(|table| table.get(leaf).is_some())
        })
    }

    pub fn dataset(&self, host: &dyn HostMemory) -> Result<Dataset> {
        Dataset::open(&self.config.data, &self.data_options(), self.recipe.dataset_kind(), host)
    }

    pub fn has_split(&self, split: Split, host: &dyn HostMemory) -> bool {
        let options = DataOptions { split: Some(split), ..self.data_options() };
        let opened = Dataset::open(&self.config.data, &options, self.recipe.dataset_kind(), host);
        opened.is_ok_and(|dataset| dataset.has_split(split))
    }

    /// The ways in which earlier releases found this config's data.
    pub fn earlier_datasets<'h>(
        &'h self,
        host: &'h dyn HostMemory,
    ) -> impl Iterator<Item = Dataset> + 'h {
        let options = DataOptions { as_released: true, ..self.data_options() };
        let (path, kind) = (&self.config.data, self.recipe.dataset_kind());
        [false, true].into_iter().filter_map(move |by_extension| match by_extension {
            false => Dataset::open(path, &options, kind.clone(), host).ok(),
            true if kind == DatasetKind::Single => Dataset::by_extension(path, &options, host),
            true => None,
        })
    }

    fn data_options(&self) -> DataOptions {
        let request = self.recipe.stage(SchedulePoint::after(0, 1)).request();
        let channels = [0, 1].map(|part| request.shape_of(part).channels);
        DataOptions {
            channels,
            subset: self.recipe.max_images(),
            ..self.config.data_options.clone()
        }
    }

    pub fn loader(&self, dataset: Dataset, host: &dyn HostMemory) -> Result<Loader> {
        let key = RngKey::new(self.config.train.seed).named("data");
        Loader::start(dataset, key, self.recipe.largest_shape(), host)
    }
}
