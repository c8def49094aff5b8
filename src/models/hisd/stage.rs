//! One iteration translates one attribute's images to another: the generator first, then the discriminator.

use super::discriminator::DIS;
use super::generator::GEN;
use super::losses::{Draws, Networks};
use super::translator::MAPPERS;
use crate::data::{Canvas, Images, Order, Request, Resize, Shape};
use crate::device::Result;
use crate::engine::{Adam, Attempt, Average, Batch, Layout, Pass, SAMPLE, Update};
use crate::models::{
    Choices, Commission, DISCRIMINATOR, Easel, GENERATOR, Generation, Planes, Preview, Stage,
    normal,
};
use crate::random::Key;

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        format!("{}x{}", self.settings.data.crop_width, self.settings.data.crop_height)
    }

    fn layout(&self) -> Layout {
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
                .then_some(Average { network: GEN, decay: optimizer.ema_decay }),
            own_rate: Some((MAPPERS, optimizer.mapper_rate)),
            ..update(GENERATOR, GEN, optimizer.generator_rate)
        };
        Layout {
            params: self.params.clone(),
            updates: vec![generator, update(DISCRIMINATOR, DIS, optimizer.discriminator_rate)],
            optimiser_era: 0,
        }
    }

    fn request(&self, images_seen: u64) -> Request {
        let data = &self.settings.data;
        let shape = Shape {
            channels: self.settings.model.channels,
            size: [data.crop_height, data.crop_width],
            resize: Resize::Crop(Canvas::ShortSide(data.load_size)),
        };
        Request {
            images_seen,
            mirror: data.mirror,
            jitter: data.colour_jitter,
            ..Request::new(self.settings.batch_size, shape, Order::DroppingLast)
        }
    }

    fn update(&self, name: &str, attempt: &mut Attempt, images: &Images, key: Key) -> Result<()> {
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
        let request =
            Request { held_out: true, ..Request::new(count, self.request(0).shape, Order::Epochs) };
        Preview { request: Some(request), strip: vec![self.settings.model.channels; pictures] }
    }

    fn generation(&self, choices: &Choices) -> anyhow::Result<Generation> {
        self.check_edits(choices)
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        commission: &Commission,
        easel: &mut dyn Easel,
    ) -> Result<()> {
        self.edit(attempt, commission, easel)
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&Images>,
        key: Key,
        easel: &mut dyn Easel,
    ) -> Result<()> {
        let (images, generator, tags) = (
            images.expect("the preview asks for images"),
            &self.generator,
            &self.settings.data.tags,
        );
        attempt.pass(SAMPLE, |pass| {
            pass.each_chunk(true, |pass| {
                let mut places = 0..;
                let mut show = |pass: &Pass, batch: &Batch| {
                    places
                        .next()
                        .map_or(Ok(()), |place| pass.show(batch, |value| easel.paint(place, value)))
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
