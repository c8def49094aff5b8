//! Recipes: model families, each with its networks, losses and schedule. They know nothing about
//! memory, beyond saying where samples are independent.

mod checks;
mod cyclegan;
mod ddpm;
mod generation;
#[cfg(test)]
mod golden;
mod hisd;
mod lofgan;
mod pggan;
mod pix2pix;
mod translation;

use std::path::Path;

use anyhow::Result;

use crate::config::{Config, Document, Override};
use crate::data::{Arrangement, Dataset, Images, Loader, Request, Shape};
use crate::device::{self, Device};
use crate::engine::{Attempt, Batch, Layout, Pass};
use crate::random::Key;
use generation::as_input;
pub use generation::{Choices, Commission, Generation, Inputs, Seed};

type ReadRecipe = fn(&mut Document) -> Result<Box<dyn Recipe>>;

/// Each with the default of `train.sample_count`.
const RECIPES: [(&str, ReadRecipe, usize); 6] = [
    ("pggan", pggan::read, 64),
    ("lofgan", lofgan::read, 8),
    ("pix2pix", pix2pix::read, 4),
    ("cyclegan", cyclegan::read, 4),
    ("hisd", hisd::read, 8),
    ("ddpm", ddpm::read, 25),
];

const DISCRIMINATOR: &str = "discriminator";
const GENERATOR: &str = "generator";

/// A value for each place in the whole batch and each index within a sample.
type Elements<'e> = &'e dyn Fn(usize, usize) -> f64;

/// An image for each sample.
#[derive(Clone, Copy)]
struct Planes<'e> {
    dims: [usize; 3],
    values: Elements<'e>,
}

impl Planes<'_> {
    fn input(self, pass: &Pass) -> device::Result<Batch> {
        pass.input(self.dims, self.values)
    }
}

/// Standard normal [`Elements`].
fn normal(key: Key) -> impl Fn(usize, usize) -> f64 + Copy {
    move |sample, index| key.at(sample).at(index).normal()
}

/// Where a run stands in its schedule.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub images_seen: u64,
    pub steps_taken: u64,
    /// The samples in one pass through the data.
    pub epoch: u64,
}

impl Position {
    pub const START: Self = Self::after(0, 1);

    pub const fn after(images_seen: u64, epoch: u64) -> Self {
        Self { images_seen, steps_taken: 0, epoch }
    }
}

pub trait Recipe {
    fn validate(&self, document: &Document) -> Result<()>;

    /// A few words for the banner.
    fn describe(&self) -> String;

    fn arrangement(&self) -> Arrangement {
        Arrangement::Single
    }

    /// Training ends once this many samples have been shown.
    fn total_images(&self, epoch: u64) -> u64;

    /// The config key that sets the total, if raising it continues the same experiment.
    fn length_key(&self) -> Option<&'static str> {
        None
    }

    /// The schedule is read once in this many steps.
    fn schedule_period(&self) -> u64 {
        1
    }

    fn stage(&self, at: Position) -> Box<dyn Stage + '_>;

    /// The images seen when each stage begins, in order.
    fn stage_starts(&self, _epoch: u64) -> Vec<u64> {
        vec![0]
    }

    /// The largest images that any stage asks for.
    fn largest_shape(&self) -> Shape {
        self.stage(Position::START).request(0).shape
    }

    /// The arithmetic done by this point, in any unit, for estimating the time left.
    fn work_until(&self, images_seen: u64) -> f64 {
        images_seen as f64
    }
}

/// What a preview shows for each of its samples.
pub struct Preview {
    /// The images that it starts from.
    pub request: Option<Request>,
    /// The channels of each picture in the sample's strip.
    pub strip: Vec<usize>,
}

pub trait Easel {
    /// Takes the next value, in [−1, 1], of the pictures at a place in the strip.
    fn paint(&mut self, place: usize, value: f64);
    /// Hears how much of a long sampling is done, from 0 to 1.
    fn advance(&mut self, share: f64);
}

/// A stretch of the run with fixed shapes, as it stands at one point of the schedule.
pub trait Stage {
    /// Plans are recorded under this name.
    fn name(&self) -> String;

    fn layout(&self) -> Layout;

    /// The next batch, at the configured size.
    fn request(&self, images_seen: u64) -> Request;

    fn accepts_batch(&self, _batch_size: usize) -> bool {
        true
    }

    /// Computes the losses of the layout's update called `name`. `key` belongs to this step.
    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &Images,
        key: Key,
    ) -> device::Result<()>;

    fn preview(&self, count: usize) -> Preview;

    /// How to load an image for the generator or to compare with: as previews do, or else as training does.
    fn example(&self) -> Request {
        self.preview(1).request.unwrap_or_else(|| self.request(0))
    }

    /// Draws the preview. Its pictures have the size of `images`, or else of the training images.
    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&Images>,
        key: Key,
        easel: &mut dyn Easel,
    ) -> device::Result<()>;

    /// It fails if the recipe does not offer these choices.
    fn generation(&self, choices: &Choices) -> Result<Generation>;

    /// Paints the pictures, one after another, at place 0.
    fn generate(
        &self,
        attempt: &mut Attempt,
        commission: &Commission,
        easel: &mut dyn Easel,
    ) -> device::Result<()>;
}

/// A validated config.
pub struct Experiment {
    pub config: Config,
    pub recipe: Box<dyn Recipe>,
    /// Every key with its value, enough to repeat the run.
    pub resolved: toml::Table,
}

impl Experiment {
    pub fn open(path: &Path, overrides: &[Override]) -> Result<Self> {
        Self::read(Document::open(path, overrides)?)
    }

    pub fn read(mut document: Document) -> Result<Self> {
        let name = Config::recipe_name(&mut document)?;
        let Some(&(_, read, sample_count)) =
            RECIPES.iter().find(|recipe| recipe.0.eq_ignore_ascii_case(&name))
        else {
            let names = RECIPES.map(|(name, ..)| format!("\"{name}\"")).join(", ");
            return Err(document
                .invalid("recipe", format!("must be one of {names}, at the top of the file")));
        };
        let config = Config::read(&mut document, sample_count)?;
        let recipe = read(&mut document)?;
        // A misspelt key explains more than the default that it left in force.
        document.reject_unknown_keys()?;
        config.validate(&document)?;
        recipe.validate(&document)?;
        Ok(Self { config, recipe, resolved: document.into_resolved() })
    }

    pub fn dataset(&self, device: &Device) -> Result<Dataset> {
        Dataset::open(&self.config.data, self.recipe.arrangement(), device)
    }

    pub fn loader(&self, dataset: Dataset, device: &Device) -> Result<Loader> {
        let key = Key::new(self.config.train.seed).named("data");
        Loader::start(dataset, key, self.recipe.largest_shape(), device)
    }
}

#[test]
fn parameter_counts_match_the_references() {
    for (preset, changes, network, expected) in [
        ("lofgan-flowers", "", "gen.", 798_083),
        ("lofgan-flowers", "", "dis.", 38_470_230),
        ("lofgan-animal", "", "dis.", 38_505_080),
        ("lofgan-vggface", "", "dis.", 40_230_155),
        ("hisd-celebahq", "", "gen.", 48_245_891),
        ("hisd-celebahq", "", "dis.", 40_543_850),
        ("hisd-celebahq-256", "", "gen.", 19_043_939),
        ("hisd-celebahq-256", "", "dis.", 12_500_042),
        ("ddpm-128", "", "unet.", 35_711_491),
        ("pix2pix-facades", "", "G.", 54_413_955),
        ("pix2pix-facades", "", "D.", 2_768_705),
        ("pix2pix-facades", "model.norm=instance", "G.", 54_409_603),
        ("pix2pix-facades", "model.norm=instance", "D.", 2_767_809),
        ("pix2pix-facades", "model.generator=unet_128", "G.", 41_828_995),
        ("pix2pix-facades", "model.discriminator=pixel", "D.", 9_024),
        ("pix2pix-facades", "model.discriminator=pixel model.norm=instance", "D.", 8_897),
        ("cyclegan-horse2zebra", "", "G_A.", 11_378_179),
        ("cyclegan-horse2zebra", "", "D_B.", 2_764_737),
        ("cyclegan-horse2zebra", "", "", 28_285_832),
        ("cyclegan-horse2zebra", "model.generator=resnet_6blocks", "G_B.", 7_837_699),
        ("cyclegan-horse2zebra", "model.norm=batch", "G_B.", 11_383_427),
        ("cyclegan-horse2zebra", "model.norm=batch", "D_A.", 2_765_633),
    ] {
        let overrides =
            Vec::from_iter(changes.split_whitespace().map(|change| change.parse().unwrap()));
        let path = format!("{}/configs/{preset}.toml", env!("CARGO_MANIFEST_DIR"));
        let params = Experiment::open(Path::new(&path), &overrides)
            .unwrap()
            .recipe
            .stage(Position::START)
            .layout()
            .params;
        let own = params.iter().filter(|param| !param.is_buffer && param.name.starts_with(network));
        assert_eq!(
            own.map(|param| param.shape.iter().product::<usize>()).sum::<usize>(),
            expected,
            "{network} of {preset} {changes}"
        );
    }
}
