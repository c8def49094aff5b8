//! Whole runs, with faults and signals placed exactly.

mod conformance;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod half;
mod histories;
mod mangled;
mod memory;
mod ranks;
mod resume;
mod reuse;
mod tiles;

use crate::log::logger::Silent;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use gantrain_config::Document;
use gantrain_device::Device;
use gantrain_engine::State;
use gantrain_host::testing::in_own_process;
use gantrain_recipe::Experiment;

use super::{Options, Trainer};
use crate::checkpoint::store::{self, OPTIMIZER, WEIGHTS};

/// Steps 1 to 4 are at 4 px, 5 to 11 fade to 8 px, and 16 to 20 fade to 16 px.
const TINY: &str = r#"
recipe = "pggan"
data = { path = "builtin:fashion-mnist", mirror = true }
model = { resolution = 16, channels = 1, latent_size = 4, fmap_base = 16, fmap_max = 4 }
optimizer = { beta1 = 0.5, ema_decay = 0.9 }
schedule = { steady_kimg = 0.011, fade_kimg = 0.022, total_kimg = 100, read_every = 1 }
train = { batch_size = 3, sample_count = 3, log_every = 1 }
"#;

/// Twenty steps reach every part of the variant's cycle, at two resolutions.
const LEAST_SQUARES: [&str; 3] =
    ["model.variant=lsgan", "schedule.steady_kimg=0.003", "schedule.fade_kimg=0.006"];

/// The other recipes, with everything that couples samples or keeps state. An epoch of pairs ends
/// in a short batch, and the pool is full after two steps.
const OTHERS: [&str; 6] = [
    r#"
recipe = "pix2pix"
data = { load_size = 40, crop_size = 36, max_images = 8 }
model = { generator = "unet_64", ngf = 2, ndf = 3, input_channels = 1 }
loss.gan_mode = "wgangp"
"#,
    r#"
recipe = "cyclegan"
data = { load_size = 15, crop_size = 14, max_images = 8 }
model = { generator = "resnet_1blocks", discriminator = "n_layers", discriminator_layers = 2, ngf = 2, ndf = 3, norm = "batch", dropout = true }
loss.pool_size = 4
"#,
    r#"
recipe = "lofgan"
data.shots = 2
model = { resolution = 32, classes = 4, generator_width = 2, discriminator_width = 2, discriminator_blocks = 1 }
sample.variations = 2
"#,
    r#"
recipe = "hisd"
[data]
load_size = 9
crop_height = 8
crop_width = 8
tags = [{ name = "a", conditions = 1, attributes = [{ name = "", images = "0" }, { name = "", images = "1" }] }, { name = "b", attributes = [{ name = "", images = "2" }, { name = "", images = "3" }] }]
[model]
style_size = 3
encoder = [2, 4]
decoder = [4, 2]
translator = [3, 3]
extractor = [2, 4]
discriminator = [2, 4]
mapper_shared = [4]
mapper_own = [4]
"#,
    r#"
recipe = "ddpm"
model = { resolution = 8, width = 4, multipliers = [1, 2], attention_heads = 2, attention_head_size = 3, dropout = 0.1 }
diffusion = { timesteps = 3, offset_noise = 0.1 }
optimizer.ema_every = 2
"#,
    r#"
recipe = "stylegan2"
model = { resolution = 16, classes = 3, z_dim = 3, w_dim = 4, mapping_layers = 2, discriminator_mapping_layers = 1, channel_base = 48, channel_max = 10, conv_clamp = 3 }
loss = { pl_interval = 2, r1_interval = 3, pl_batch_shrink = 2 }
augment = { p = 0.5, kimg = 0.05, interval = 2, target = 0.1 }
optimizer = { ema_kimg = 0.01, ema_rampup = 0.5, freeze_layers = 1 }
"#,
];

fn tiny(changes: &[&str]) -> Experiment {
    experiment(TINY, changes)
}

fn others(changes: &[&str]) -> impl Iterator<Item = Experiment> {
    let shared = [
        "data.path=builtin:fashion-mnist",
        "train.batch_size=3",
        "train.sample_count=3",
        "train.log_every=1",
    ];
    OTHERS.into_iter().map(move |text| experiment(text, &[&shared, changes].concat()))
}

fn experiment(text: &str, changes: &[&str]) -> Experiment {
    let changes: Vec<_> = changes.iter().map(|change| change.parse().unwrap()).collect();
    Experiment::read(
        &gantrain_models::registry(),
        Document::parse(Path::new("tiny.toml"), text, &changes).unwrap(),
    )
    .unwrap()
}

fn options(out: &Path, last_step: u64) -> Options {
    Options {
        out: out.into(),
        auto_fit: true,
        last_step: Some(last_step),
        fit_file: None,
        allows_changed_data: false,
        branch: None,
        worker_exit: None,
    }
}

fn start<'s>(experiment: &'s Experiment, options: Options, device: &Device) -> Trainer<'s> {
    Trainer::start(experiment, options, device.clone(), Box::leak(Box::new(Silent))).unwrap()
}

fn bits(state: &State, device: &Device) -> Vec<u8> {
    let moments =
        state.moments.values().flat_map(|moments| moments.first.iter().chain([&moments.second]));
    let tensors = state.weights.values().map(|weight| &weight.tensor).chain(moments);
    let steps = state.moments.values().map(|moments| moments.steps as u8);
    tensors.flat_map(|tensor| tensor.fetch(device).unwrap().bytes().to_vec()).chain(steps).collect()
}

fn json_lines(path: &Path) -> Vec<serde_json::Value> {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The newest checkpoint's weights, moments and counts of Adam's steps.
fn saved_state(run: &Path) -> anyhow::Result<BTreeMap<String, Vec<f64>>> {
    let Some(newest) = store::list(&run.join("checkpoints"))?.pop() else {
        anyhow::bail!("nothing saved")
    };
    let mut state = BTreeMap::new();
    for file in [WEIGHTS, OPTIMIZER] {
        let bytes = fs::read(newest.join(file))?;
        for (name, tensor) in safetensors::SafeTensors::deserialize(&bytes)?.tensors() {
            let values = tensor.data().as_chunks().0.iter().map(|&x| f64::from_le_bytes(x));
            state.insert(name, values.collect());
        }
    }
    let steps = crate::checkpoint::manifest::Manifest::read(&newest)?.0.optimizer_steps;
    state.extend(
        steps.into_iter().map(|(name, steps)| (format!("steps.{name}"), vec![steps as f64])),
    );
    Ok(state)
}
