//! One iteration translates one attribute's images to another: the generator first, then the discriminator.

use anyhow::Result;
use gantrain_data::{BatchRequest, Resize, ResizeTo, Sampler, Shape};
use gantrain_graph::nn::{GanLoss, VarBuilder, l1_loss, r1_penalty};
use gantrain_graph::{Adam, Init, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, Inputs, SampleOptions, SampleRequest, Stage};

use super::discriminator::Discriminator;
use super::generator::Generator;
use super::settings::Settings;
use crate::{DISCRIMINATOR, GENERATOR};

/// The inputs of one step.
pub struct StepInputs {
    pub x: Tensor,
    pub conditions: Option<Tensor>,
    pub noise: Tensor,
    pub tag: usize,
    /// The images' attribute, and the one that they are translated to.
    pub source: usize,
    pub target: usize,
}

pub struct Networks<'s> {
    pub settings: &'s Settings,
    vb: VarBuilder,
    pub generator: Generator,
    discriminator: Discriminator,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings) -> Self {
        let vb = VarBuilder::new().with_init(settings.model.init.into(), Init::Constant(0.01));
        let generator = Generator::new(settings, vb.pp("gen"));
        let discriminator = Discriminator::new(settings, vb.pp("dis"));
        Self { settings, vb, generator, discriminator }
    }

    pub fn losses(&self, step: &mut Step, inputs: &StepInputs) {
        let &StepInputs { ref x, ref conditions, ref noise, tag, source, target } = inputs;
        let Self { generator, settings: Settings { loss, .. }, .. } = self;
        let scores = |images: &Tensor, style: &Tensor, attribute| {
            let context = Vec::from_iter([style].into_iter().chain(conditions));
            self.discriminator.scores(images, &context, tag, attribute)
        };
        let [translated, cycled] =
            [0, 1].map(|at| move |scores: &Tensor| scores.narrow(1, at..at + 1));

        let e = x.apply(&generator.encoder).named("e");
        let s = generator.extract(x, tag).named("s");
        let s_trg = generator.mappers[tag].style(noise, target).named("s_trg");
        let x_trg = generator.restyle(&e, tag, &s_trg).named("x_trg");
        let x_cyc = generator.restyle(&x_trg.apply(&generator.encoder), tag, &s).named("x_cyc");
        let x_rec = generator.decode(&e).named("x_rec");
        let x_slf = generator.restyle(&e, tag, &s).named("x_slf");
        for same in [&x_cyc, &x_rec, &x_slf] {
            step.minimize_weighted("g_rec", loss.reconstruction_weight, l1_loss(same, x));
        }
        let style_loss = l1_loss(&generator.extract(&x_trg, tag), &s_trg);
        step.minimize_weighted("g_sty", loss.style_weight, style_loss);
        // The sum of the reals' two scores trains the extractor, through the style.
        let adversarial = scores(x, &s, source).mean() * 2.0
            - translated(&scores(&x_trg, &s_trg.detach(), target))
            - cycled(&scores(&x_cyc, &s.detach(), source));
        step.minimize_weighted("g_adv", loss.adversarial_weight, adversarial);
        step.optimize(GENERATOR);

        let [x_trg, x_cyc, s_trg, s] = [x_trg, x_cyc, s_trg, s].map(|tensor| tensor.detach());
        let real = scores(x, &s, source).named("d_real");
        step.minimize("d_adv_real", GanLoss::Hinge.d_real(&real) * 2.0);
        let fake = translated(&scores(&x_trg, &s_trg, target)).named("d_trg");
        step.minimize("d_adv_trg", GanLoss::Hinge.d_fake(&fake));
        let fake = cycled(&scores(&x_cyc, &s, source)).named("d_cyc");
        step.minimize("d_adv_cyc", GanLoss::Hinge.d_fake(&fake));
        // Each score has its own penalty, which is not the same as one on their sum.
        for score in [translated, cycled].iter().filter(|_| loss.penalty_weight > 0.0) {
            step.minimize("penalty", r1_penalty(&score(&real), x) * loss.penalty_weight);
        }
        step.optimize(DISCRIMINATOR);
    }

    pub fn noise_shape(&self) -> [usize; 3] {
        [self.settings.model.noise_size, 1, 1]
    }
}

impl Stage for Networks<'_> {
    fn spec(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let update = |name, network, rate| {
            let adam = Adam::new(rate, optimizer.beta1, optimizer.beta2);
            Update::new(name, network, adam.weight_decay(optimizer.weight_decay))
                .clip_grad_norm(optimizer.max_grad_norm)
        };
        let generator = update(GENERATOR, "gen.", optimizer.generator_rate)
            .lr_for("gen.mappers.", optimizer.mapper_rate)
            .ema("gen.", Some(optimizer.ema_decay).filter(|&decay| decay > 0.0));
        ModelSpec::new(
            &self.vb,
            &[generator, update(DISCRIMINATOR, "dis.", optimizer.discriminator_rate)],
        )
    }

    fn request(&self) -> BatchRequest {
        let Settings { model, data, batch_size, .. } = self.settings;
        let shape = Shape {
            channels: model.channels,
            size: [data.crop_height, data.crop_width],
            resize: Resize::Crop(ResizeTo::ShortSide(data.load_size)),
        };
        let request = BatchRequest::new(*batch_size, shape, Sampler::DroppingLast);
        BatchRequest { jitter: data.colour_jitter, ..request.mirror(data.mirror) }
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let (tag, source) = self.lists().nth(batch.labels()[0]).expect("each attribute has a list");
        let own = &self.settings.data.tags[tag];
        let attributes = own.attributes.len();
        let inputs = StepInputs {
            x: batch.images(),
            conditions: (own.conditions > 0).then(|| batch.conditions(own.conditions)),
            noise: Tensor::randn(self.noise_shape(), batch.rng("noise")),
            tag,
            source,
            target: (source + 1 + batch.rng("target").below(attributes as u64 - 1) as usize)
                % attributes,
        };
        self.losses(step, &inputs)
    }

    fn generator(&self) -> GeneratorInfo {
        let channels = self.settings.model.channels;
        GeneratorInfo {
            inputs: Inputs::Image(channels),
            input_parts: 0..1,
            ..GeneratorInfo::from_noise("gen.", channels)
        }
    }

    fn generator_for(&self, options: &SampleOptions) -> Result<GeneratorInfo> {
        self.check_edits(options)
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        self.edit(request)
    }

    fn exported(&self, request: &SampleRequest, _: [usize; 2]) -> Tensor {
        if request.attributes.is_empty() { self.edit_by_index(request) } else { self.edit(request) }
    }

    fn export_notes(&self) -> Vec<(&'static str, String)> {
        vec![("attributes", self.list_names().join("\n"))]
    }

    fn preview_request(&self, count: usize) -> Option<BatchRequest> {
        Some(BatchRequest::new(count, self.request().shape, Sampler::Epochs).held_out())
    }

    /// Shows an image, and that image in a random style of each attribute. Then a reference, and the
    /// image in the reference's style of each tag.
    fn preview(&self, _: usize, batch: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        let batch = batch.expect("the generator has inputs");
        let generator = &self.generator;
        let encoded = batch.images().apply(&generator.encoder);
        let noise = Tensor::randn(self.noise_shape(), key);
        let mut strip = vec![batch.images()];
        for (tag, attribute) in self.lists() {
            strip.push(generator.restyle(
                &encoded,
                tag,
                &generator.mappers[tag].style(&noise, attribute),
            ));
        }
        strip.push(batch.rolled());
        for tag in 0..self.settings.data.tags.len() {
            strip.push(generator.restyle(&encoded, tag, &generator.extract(&batch.rolled(), tag)));
        }
        strip
    }
}
