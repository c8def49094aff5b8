//! gantrain trains GANs and diffusion models through running out of memory, without changing the
//! experiment.
//!
//! As a library, it gives a model of your own the whole `gantrain` command line. Implement
//! [`Recipe`] and [`Stage`], hand them to [`run_cli`], and test them with [`check_recipe`]. A recipe
//! describes its mathematics with [`Tensor`]s and the layers in [`nn`], and says nothing about
//! memory. `docs/adding-a-model.md` walks through an example.
//!
//! ```
//! use gantrain::nn::{Conv2d, Module, VarBuilder, conv2d};
//! use gantrain::{RngKey, Tensor};
//!
//! struct Residual([Conv2d; 2]);
//!
//! impl Module for Residual {
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         x + x.apply(&self.0[0]).relu().apply(&self.0[1])
//!     }
//! }
//!
//! let vb = VarBuilder::new();
//! let block = Residual([0, 1].map(|i| conv2d(8, 8, 3).padding(1).build(vb.pp("gen").pp(i))));
//! let x = Tensor::randn([8, 16, 16], RngKey::new(0));
//! assert_eq!(x.apply(&block).shape(), [8, 16, 16]);
//! ```
//!
//! What this page documents is the public interface, and later releases keep it working. Items
//! that it hides, and the `gantrain-*` crates, may change in any release.
//!
//! gantrain counts memory with its own `#[global_allocator]`, so a program that uses it cannot set
//! another.

#![deny(missing_docs)]

mod cli;
mod compare;
mod import;
mod report;
mod sample;

use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;

pub use anyhow::Result;
pub use gantrain_config::Document;
use gantrain_config::Override;
pub use gantrain_data::{BatchRequest, DatasetKind};
pub use gantrain_graph::{Adam, Init, ModelSpec, Step, Tensor, Update, nn};
pub use gantrain_host::random::RngKey;
use gantrain_recipe::Experiment;
pub use gantrain_recipe::{Batch, GeneratorInfo, Recipe, SampleRequest, SchedulePoint, Stage};

/// The default of `train.sample_count` for a recipe of your own.
const SAMPLE_COUNT: usize = 64;

static REGISTRY: OnceLock<gantrain_recipe::Registry> = OnceLock::new();

/// The recipes that a config's `recipe` key may name.
#[derive(Clone)]
pub struct Registry(gantrain_recipe::Registry);

impl Registry {
    /// gantrain's own recipes.
    pub fn builtin() -> Self {
        Self(gantrain_models::registry())
    }

    /// Adds a recipe. `read` takes its settings from the config.
    #[must_use]
    #[track_caller]
    pub fn with<R: Recipe + 'static>(
        self,
        name: &'static str,
        read: fn(&mut Document) -> Result<R>,
    ) -> Self {
        Self(self.0.with(name, read, SAMPLE_COUNT))
    }
}

/// Runs the `gantrain` command line with these recipes. Call it once, as all of `main`: training
/// runs in a child process, which starts the same program again.
pub fn run_cli(registry: Registry) -> ExitCode {
    assert!(REGISTRY.set(registry.0).is_ok(), "`run_cli` may be called only once");
    cli::main()
}

/// The conformance test, for a `#[test]` of your recipe. In f64, it checks that:
///
/// - every plan gives the same losses, gradients, buffers and previews, within 1e-9;
/// - a run that is stopped and resumed after each update ends with the same bits;
/// - no plan takes more memory than its dry run says.
///
/// `overrides` are `KEY=VALUE`s as for `--set`. Use them to make the model tiny, with a batch of at
/// least 3. Memory is counted for the whole process, so the test runs again in a process of its own.
///
/// # Panics
///
/// If the config is invalid or a check fails.
pub fn check_recipe(registry: Registry, config: impl AsRef<Path>, overrides: &[&str]) {
    let open = || {
        let overrides = overrides.iter().chain(&["train.precision=f64"]).map(|text| {
            text.parse::<Override>().map_err(|error| anyhow::anyhow!("`{text}`: {error}"))
        });
        Experiment::open(&registry.0, config.as_ref(), &overrides.collect::<Result<Vec<_>>>()?)
    };
    gantrain_host::testing::in_own_process(|| {
        if let Err(error) = gantrain_train::check_recipe(&open) {
            panic!("{} does not conform: {error:#}", config.as_ref().display());
        }
    })
}

/// The registry given to [`run_cli`], or else the built-in one.
fn registry() -> &'static gantrain_recipe::Registry {
    REGISTRY.get_or_init(gantrain_models::registry)
}
