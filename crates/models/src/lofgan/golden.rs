//! A golden case in LoFGAN's terms.

use anyhow::{Result, bail, ensure};
use gantrain_engine::{Attempt, ModelSpec, RunMode};

use super::discriminator::DIS;
use super::fusion::{Episode, Fusion};
use super::generator::CELL_SIDE;
use super::settings::Settings;
use super::stage::{Draws, Networks};
use crate::Stage;
use crate::golden::{Case, Computed, Input, Subject, renamed};

const OPTIONS: [(&str, &str); 12] = [
    ("image_size", "model.resolution"),
    ("batch_size", "train.batch_size"),
    ("n_sample_train", "data.shots"),
    ("gen.rate", "model.fusion_rate"),
    ("dis.nf", "model.discriminator_width"),
    ("dis.n_res_blks", "model.discriminator_blocks"),
    ("dis.num_classes", "model.classes"),
    ("w_adv_g", "loss.generator_weight"),
    ("w_adv_d", "loss.discriminator_weight"),
    ("w_recon", "loss.reconstruction_weight"),
    ("w_cls", "loss.class_weight"),
    ("w_gp", "loss.penalty_weight"),
];

struct Golden {
    settings: Settings,
    images: Input,
    labels: Vec<usize>,
    fusion: Fusion,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&[
        "labels",
        "base_index",
        "positions",
        "expected_matches",
        "smallest_match_margin",
    ])?;
    let settings = case.settings(
        |key, value| {
            if key == "recon_size" { Some(Vec::new()) } else { renamed(&OPTIONS, key, value) }
        },
        Settings::read,
    )?;
    let side = settings.model.resolution / CELL_SIDE;
    ensure!(
        case.option::<usize>("recon_size")? == side,
        "the reconstruction's grid is always the features'"
    );
    let (mix, positions) = (case.input("mix")?, case.draw::<Vec<Vec<usize>>>("positions")?);
    let episode = |(weights, cells): (&[f64], Vec<usize>)| {
        Episode::new(weights.to_vec(), (0..side * side).map(|cell| cells.contains(&cell)).collect())
    };
    let fusion = Fusion {
        base: case.draw("base_index")?,
        episodes: mix.values.chunks(settings.shots).zip(positions).map(episode).collect(),
    };
    Ok(Box::new(Golden {
        settings,
        images: case.input("images")?,
        labels: case.draw("labels")?,
        fusion,
    }))
}

impl Subject for Golden {
    fn layout(&self) -> ModelSpec {
        Networks::new(&self.settings, 1.0).layout()
    }

    fn role(&self, _: &str) -> RunMode {
        RunMode::Training { network: DIS }
    }

    fn run(&self, phase: &str, attempt: &mut Attempt, _: Option<u64>) -> Result<()> {
        let networks = Networks::new(&self.settings, 1.0);
        let draws =
            Draws { images: &self.images.elements(), labels: &self.labels, fusion: &self.fusion };
        Ok(match phase {
            "discriminator" => networks.update_discriminator(attempt, draws),
            "generator" => networks.update_generator(attempt, draws),
            "penalty" => networks.in_one_forward(attempt, |attempt, spectrum| {
                networks.penalise(attempt, spectrum, draws)
            }),
            _ => bail!("there is no such phase"),
        }?)
    }

    fn translate(&self, computed: &mut Computed) {
        computed.drop_prefixes();
    }
}
