//! One iteration translates one attribute's images to another: the generator first, then the discriminator.

use gantrain_data::{BatchRequest, ImageBatch, Resize, ResizeTo, Sampler, Shape};
use gantrain_device::Result;
use gantrain_engine::{Adam, Attempt, ChunkedTensor, Ema, ModelSpec, Pass, SAMPLE, Update};
use gantrain_host::random::RngKey;

use super::discriminator::DIS;
use super::generator::GEN;
use super::losses::{Draws, Networks};
use super::translator::MAPPERS;
use crate::{
    DISCRIMINATOR, GENERATOR, GeneratorInfo, ImageSink, Planes, Preview, SampleOptions,
    SampleRequest, Stage, normal,
};

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        format!("{}x{}", self.settings.data.crop_width, self.settings.data.crop_height)
    }

    fn layout(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let update = |name, network, rate| Update {
            clip: Some(optimizer.max_grad_norm).filter(|&most| most > 0.0),
            ..Update::new(
                name,
                network,
                Adam {
                    weight_decay: optimizer.weight_decay,
                    ..Adam::like_pytorch(rate, optimizer.beta1, optimizer.beta2)
                },
            )
        };
        let generator = Update {
            average: (optimizer.ema_decay > 0.0)
                .then_some(Ema { network: GEN, decay: optimizer.ema_decay }),
            own_rate: Some((MAPPERS, optimizer.mapper_rate)),
            ..update(GENERATOR, GEN, optimizer.generator_rate)
        };
        ModelSpec {
            params: self.params.clone(),
            updates: vec![generator, update(DISCRIMINATOR, DIS, optimizer.discriminator_rate)],
            optimizer_resets: 0,
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        let data = &self.settings.data;
        let shape = Shape {
            channels: self.settings.model.channels,
            size: [data.crop_height, data.crop_width],
            resize: Resize::Crop(ResizeTo::ShortSide(data.load_size)),
        };
        BatchRequest {
            images_seen,
            mirror: data.mirror,
            jitter: data.colour_jitter,
            ..BatchRequest::new(self.settings.batch_size, shape, Sampler::DroppingLast)
        }
    }

    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        let (tag, source) =
            self.lists().nth(images.label(0)).expect("there is a list for each attribute");
        let attributes = self.settings.data.tags[tag].attributes.len();
        let draws = Draws {
            images: Planes {
                dims: images.dims(0),
                values: &|sample, index| images.value(sample, 0, index),
            },
            conditions: &|sample, index| images.condition(sample, index),
            noise: &normal(key.named("noise")),
            tag,
            source,
            target: (source + 1 + key.named("target").below(attributes as u64 - 1) as usize)
                % attributes,
        };
        if name == GENERATOR {
            self.update_generator(attempt, draws)
        } else {
            self.update_discriminator(attempt, draws)
        }
    }

    /// An image, and that image in a random style of each attribute. Then a reference, and the
    /// image in the reference's style of each tag.
    fn preview(&self, count: usize) -> Preview {
        let pictures =
            2 + self.settings.data.tags.iter().map(|tag| tag.attributes.len() + 1).sum::<usize>();
        let request = BatchRequest {
            held_out: true,
            ..BatchRequest::new(count, self.request(0).shape, Sampler::Epochs)
        };
        Preview { request: Some(request), strip: vec![self.settings.model.channels; pictures] }
    }

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        self.check_edits(choices)
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        self.edit(attempt, sample_request, sink)
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let (images, generator, tags) = (
            images.expect("the preview asks for images"),
            &self.generator,
            &self.settings.data.tags,
        );
        attempt.pass(SAMPLE, |pass| {
            pass.each_chunk(true, |pass| {
                let mut places = 0..;
                let mut show = |pass: &Pass, batch: &ChunkedTensor| {
                    places.next().map_or(Ok(()), |place| {
                        pass.show(batch, |value| sink.set_next(place, value))
                    })
                };
                let shifted = |pass: &Pass, by: usize| {
                    pass.input(images.dims(0), |sample, index| {
                        images.value((sample + by) % images.len(), 0, index)
                    })
                };
                let (input, reference) = (shifted(pass, 0)?, shifted(pass, 1)?);
                let (encoded, noise) = (
                    generator.encode(pass, &input)?,
                    pass.input([self.settings.model.noise_size, 1, 1], normal(key))?,
                );
                show(pass, &input)?;
                for (tag, attribute) in self.lists() {
                    let result = generator
                        .invent(pass, &noise, tag, attribute)
                        .and_then(|style| generator.restyle(pass, &encoded, tag, &style))?;
                    show(pass, &result)?;
                }
                show(pass, &reference)?;
                (0..tags.len()).try_for_each(|tag| {
                    let result = generator
                        .extract(pass, &reference, tag)
                        .and_then(|style| generator.restyle(pass, &encoded, tag, &style))?;
                    show(pass, &result)
                })
            })
        })
    }
}
