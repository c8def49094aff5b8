//! Which images are generated, and which real ones they are compared with.

mod few_shot;
mod folders;
mod pooled;
mod samples;

use anyhow::Result;
use gantrain_config::{Eval, Metric, Protocol};
use gantrain_data::{Dataset, DatasetKind, Loader, Split};
use gantrain_device::Ranks;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_recipe::Experiment;

pub use few_shot::UnseenClass;
pub use folders::ImageFolder;
pub use samples::EvalSamples;

use crate::measures::Measures;
use crate::pipeline::Pipeline;
use crate::{Evaluation, Scores};

/// Fails if a metric or the protocol does not suit a recipe's data. Two folders have no kind.
pub fn check_metrics(settings: &Eval, kind: Option<&DatasetKind>) -> Result<()> {
    let has_episodes = matches!(kind, Some(DatasetKind::Classes { .. }));
    let has_pairs = matches!(kind, None | Some(DatasetKind::Paired { .. }));
    if settings.protocol == Protocol::FewShot && !has_episodes {
        return Err(bad_input!(
            "the few-shot protocol needs a recipe that generates from a few images of a class, as LoFGAN does; choose the protocol \"pooled\""
        ));
    }
    if settings.protocol == Protocol::FewShot && settings.has_precision_or_recall() {
        return Err(bad_input!(
            "the few-shot protocol draws each real image many times, so its nearest neighbours are its own copies; measure precision and recall with the protocol \"pooled\""
        ));
    }
    let suits = |metric: &Metric| has_pairs || !metric.is_of_pairs(settings.protocol);
    let Some(metric) = settings.metrics.iter().find(|metric| !suits(metric)) else { return Ok(()) };
    let choices = Vec::from_iter(Metric::ALL.into_iter().filter(suits).map(|own| own.to_string()));
    Err(bad_input!(
        "{metric} compares each picture with its own target, and this recipe does not train on pairs. Choose from {}{}",
        choices.join(", "),
        match has_episodes && *metric == Metric::Lpips {
            true => ". For the paper's LPIPS, add --protocol few-shot, or set `eval.protocol`",
            false => "",
        }
    ))
}

/// Fails before any training if the data would not do for its evaluations.
pub fn check_for_training(Experiment { config, .. }: &Experiment, dataset: &Dataset) -> Result<()> {
    match config.eval.protocol {
        Protocol::FewShot if config.eval.every > 0 => {
            UnseenClass::all(&config.eval, dataset).map(drop)
        }
        _ => Ok(()),
    }
}

/// A warning if the best checkpoint would be chosen on pairs that should not choose it.
pub fn doubt_about_best(experiment: &Experiment, host: &dyn HostMemory) -> Option<String> {
    let is_paired = matches!(experiment.recipe.dataset_kind(), DatasetKind::Paired { .. });
    let is_doubtful = is_paired && experiment.config.eval.best.is_some();
    (is_doubtful && !experiment.has_split(Split::Val, host)).then(|| {
        let used = if experiment.has_split(Split::Test, host) { "test" } else { "training" };
        format!("WARNING: the data has no val folder, so `eval.best` goes by the {used} pairs")
    })
}

/// What a protocol works with.
struct Scoring<'s, 'p> {
    evaluation: Evaluation<'s>,
    pipeline: &'s mut Pipeline<'p>,
    loader: &'s mut Loader,
    ranks: &'s Ranks,
    measures: Measures<'s>,
    scores: Scores,
}

impl Evaluation<'_> {
    /// A `memory_only` pipeline only takes the memory, and gives no scores.
    pub fn of_generator(self, pipeline: &mut Pipeline, loader: &mut Loader) -> Result<Scores> {
        let mut reals = EvalSamples::of_reals(pipeline, loader, 0);
        let first = reals.next(pipeline, loader, self.device)?.remove(0);
        // Without a crop, the pictures' size is the data's own.
        let size = first.size();
        pipeline.keeps_floats = first.is_float;
        drop(first);
        let scores = Scores {
            step: pipeline.step,
            task: pipeline.options.describe(),
            size: format!("{}x{}", size[1], size[0]),
            held_out: reals.is_held_out,
            split: loader.options().split,
            ..Scores::default()
        };
        let dims = [pipeline.generator.channels, size[0], size[1]];
        let alone = Ranks::alone();
        let ranks = if pipeline.memory_only { &alone } else { self.device.ranks() };
        let measures = Measures::new(self, &mut pipeline.runner())?;
        let mut scoring = Scoring { evaluation: self, pipeline, loader, ranks, measures, scores };
        match self.settings.protocol {
            Protocol::Pooled => scoring.pooled(dims)?,
            Protocol::FewShot => scoring.few_shot(dims)?,
        }
        scoring.measures.finish(&mut scoring.pipeline.runner(), ranks, scoring.scores)
    }

    /// Whether there are metrics of pairs, and metrics of sets.
    fn kinds(self) -> [bool; 2] {
        let Eval { metrics, protocol, .. } = self.settings;
        [true, false].map(|kind| metrics.iter().any(|own| own.is_of_pairs(*protocol) == kind))
    }
}
