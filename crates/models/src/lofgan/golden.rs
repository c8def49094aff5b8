//! A golden case in LoFGAN's terms.

use anyhow::{Result, ensure};
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_recipe::Stage;

use super::fusion::{Episode, Fusion};
use super::generator::CELL_SIDE;
use super::settings::Settings;
use super::stage::Networks;
use crate::golden::{Case, Computed, Subject, renamed};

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
    images: Tensor,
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
    let mix = case.input_values("mix")?.1;
    let positions = case.draw::<Vec<Vec<usize>>>("positions")?;
    let episode = |(weights, cells): (&[f64], Vec<usize>)| {
        Episode::new(weights.to_vec(), (0..side * side).map(|cell| cells.contains(&cell)).collect())
    };
    let fusion = Fusion {
        base: case.draw("base_index")?,
        episodes: mix.chunks(settings.shots).zip(positions).map(episode).collect(),
    };
    Ok(Box::new(Golden {
        settings,
        images: case.input("images")?,
        labels: case.draw("labels")?,
        fusion,
    }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Networks::new(&self.settings, 1.0).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        let real = self.images.channels_to_batch(self.settings.shots);
        Networks::new(&self.settings, 1.0).losses(
            step,
            &real,
            self.labels.clone(),
            [&self.fusion; 2],
        )
    }

    fn translate(&self, computed: &mut Computed) {
        computed.drop_prefixes();
    }
}
