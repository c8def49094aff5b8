//! A class-conditional DCGAN with batch norm and an R1 penalty, on 32×32 grey images.

use gantrain::nn::{self, BatchNorm, Conv2d, GanLoss, Module, VarBuilder};
use gantrain::*;

const LATENT: [usize; 3] = [64, 1, 1];

struct Settings {
    classes: usize,
    width: usize,
    batch_size: usize,
    steps: u64,
    r1_gamma: f64,
}

fn read(config: &mut Document) -> Result<Settings> {
    Ok(Settings {
        classes: config.get("model.classes", 10)?,
        width: config.get("model.width", 16)?,
        batch_size: config.get("train.batch_size", 64)?,
        steps: config.get("schedule.steps", 1000)?,
        r1_gamma: config.get("loss.r1_gamma", 1.0)?,
    })
}

impl Recipe for Settings {
    fn describe(&self) -> String {
        format!("DCGAN ({} classes)", self.classes)
    }

    fn validate(&self, config: &Document) -> Result<()> {
        config.require("model.classes", self.classes > 0, "at least 1")?;
        config.require("model.width", self.width > 0, "at least 1")?;
        config.require("train.batch_size", self.batch_size > 1, "at least 2")
    }

    fn dataset_kind(&self) -> DatasetKind {
        DatasetKind::labeled(self.classes)
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        self.steps.saturating_mul(self.batch_size as u64)
    }

    fn stage(&self, _: SchedulePoint) -> Box<dyn Stage + '_> {
        let vb = VarBuilder::new().with_init(Init::Normal(0.0, 0.02), Init::Constant(0.0));
        let w = self.width;
        let up = |from, to| nn::conv_transpose2d(from, to, 4).stride(2).padding(1);
        let down = |from, to| nn::conv2d(from, to, 4).stride(2).padding(1);
        let first = nn::conv_transpose2d(LATENT[0] + self.classes, 4 * w, 4);
        let g = Network::new([first, up(4 * w, 2 * w), up(2 * w, w)], up(w, 1), 0.0, vb.pp("gen"));
        let trunk = [down(1, w), down(w, 2 * w), down(2 * w, 4 * w)];
        let d = Network::new(trunk, nn::conv2d(4 * w, self.classes, 4), 0.2, vb.pp("dis"));
        Box::new(Dcgan { settings: self, vb, g, d })
    }
}

/// Three layers with batch norm and a leaky ReLU, and one without.
struct Network([(Conv2d, BatchNorm); 3], Conv2d, f64);

impl Network {
    fn new(
        convs: [nn::Conv2dConfig; 3],
        last: nn::Conv2dConfig,
        slope: f64,
        vb: VarBuilder,
    ) -> Self {
        let layers = [0, 1, 2].map(|i| {
            let norm = nn::batch_norm(convs[i].outputs(), vb.pp(i).pp("norm"));
            (convs[i].clone().bias(false).build(vb.pp(i).pp("conv")), norm)
        });
        Self(layers, last.build(vb.pp(3)), slope)
    }
}

impl Module for Network {
    fn forward(&self, x: &Tensor) -> Tensor {
        let Self(layers, last, slope) = self;
        let mut x = x.clone();
        for (conv, norm) in layers {
            x = x.apply(conv).apply(norm).leaky_relu(*slope);
        }
        x.apply(last)
    }
}

struct Dcgan<'s> {
    settings: &'s Settings,
    vb: VarBuilder,
    g: Network,
    d: Network,
}

impl Stage for Dcgan<'_> {
    fn spec(&self) -> ModelSpec {
        let adam = Adam::new(1e-3, 0.5, 0.999);
        let generator = Update::new("generator", "gen.", adam).ema("gen.", 0.98);
        ModelSpec::new(&self.vb, &[Update::new("discriminator", "dis.", adam), generator])
    }

    fn request(&self) -> BatchRequest {
        BatchRequest::square(self.settings.batch_size, 1, 32)
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let Settings { classes, r1_gamma, .. } = *self.settings;
        let class = Tensor::one_hot(batch.labels(), classes);
        // The discriminator has a score for each class, and the image's own one counts.
        let score = |x: &Tensor| (x.apply(&self.d) * &class).mean() * classes as f64;
        let z = Tensor::randn(LATENT, batch.rng("latents"));
        let fake = Tensor::cat(&[&z, &class], 1).apply(&self.g).tanh();

        let real = batch.images();
        let real_scores = score(&real);
        step.minimize("d_real", GanLoss::Vanilla.d_real(&real_scores));
        step.minimize("r1", nn::r1_penalty(&real_scores, &real) * (r1_gamma / 2.0));
        step.minimize("d_fake", GanLoss::Vanilla.d_fake(&score(&fake.detach())));
        step.optimize("discriminator");

        step.minimize("g", GanLoss::Vanilla.g(&score(&fake)));
        step.optimize("generator");
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::from_noise("gen.", 1)
    }

    /// The seeds take the classes in turn.
    fn generate(&self, request: &SampleRequest) -> Tensor {
        let classes = self.settings.classes;
        let labels = request.seeds().iter().map(|&seed| seed as usize % classes).collect();
        let class = Tensor::one_hot(labels, classes);
        Tensor::cat(&[&request.noise(LATENT, 0), &class], 1).apply(&self.g).tanh()
    }
}

fn main() -> std::process::ExitCode {
    run_cli(Registry::builtin().with("dcgan", read))
}

#[test]
fn conforms() {
    let tiny = ["model.width=2", "train.batch_size=5"];
    check_recipe(Registry::builtin().with("dcgan", read), "dcgan.toml", &tiny);
}
