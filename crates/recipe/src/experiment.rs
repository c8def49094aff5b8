//! From a config file to the recipe that it names.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use gantrain_config::{Config, Document, Override};
use gantrain_data::{Dataset, Loader};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use crate::Recipe;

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

/// A validated config.
pub struct Experiment {
    pub config: Config,
    pub recipe: Box<dyn Recipe>,
    /// Every key with its value, enough to repeat the run.
    pub resolved: toml::Table,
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
        Ok(Self { config, recipe, resolved: document.into_resolved(), registry: registry.clone() })
    }

    pub fn dataset(&self, host: &dyn HostMemory) -> Result<Dataset> {
        Dataset::open(&self.config.data, self.recipe.dataset_kind(), host)
    }

    pub fn loader(&self, dataset: Dataset, host: &dyn HostMemory) -> Result<Loader> {
        let key = RngKey::new(self.config.train.seed).named("data");
        Loader::start(dataset, key, self.recipe.largest_shape(), host)
    }
}
