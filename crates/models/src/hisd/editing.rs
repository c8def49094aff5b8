//! Edits an image to order: it is encoded once, translated tag by tag, and decoded once.

use gantrain_device::Result;
use gantrain_engine::{Attempt, nn};
use gantrain_host::error::bad_input;

use super::generator::GEN;
use super::losses::Networks;
use crate::{GeneratorInfo, ImageSink, Inputs, SampleOptions, SampleRequest, as_input};

impl Networks<'_> {
    pub fn check_edits(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(false, true)?;
        let tags = &self.settings.data.tags;
        let unknown = |asked: String| {
            let names = self.lists().map(|(tag, attribute)| {
                format!("{}={}", tags[tag].name, tags[tag].attributes[attribute].name)
            });
            bad_input!("this model has no {asked}. It has {}", Vec::from_iter(names).join(", "))
        };
        let find = |pair @ (tag, attribute): &(String, String)| {
            self.list_called(pair).ok_or_else(|| unknown(format!("{tag}={attribute}")))
        };
        let targets = choices.attributes.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
        if let Some((tag, _)) =
            choices.references.iter().find(|(tag, _)| self.tag_called(tag).is_none())
        {
            return Err(unknown(format!("tag {tag}")));
        }
        // As in the paper: from the tag's other attributes, against real images that have this one.
        let labels = targets.last().map(|&target| {
            let lists = |is_target: bool| {
                self.lists()
                    .enumerate()
                    .filter(move |(_, list)| list.0 == target.0 && (*list == target) == is_target)
            };
            [false, true].map(|is_target| lists(is_target).map(|(label, _)| label).collect())
        });
        let (channels, is_open) =
            (self.settings.model.channels, targets.is_empty() && choices.references.is_empty());
        Ok(GeneratorInfo {
            inputs: Inputs::Image(channels),
            has_latent: !targets.is_empty(),
            variations: if is_open { self.lists().count() } else { 1 },
            input_parts: 0..1,
            labels,
            ..GeneratorInfo::from_noise(GEN, channels)
        })
    }

    /// If nothing was chosen, the seeds take the attributes in turn.
    pub fn edit(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let (SampleOptions { attributes, references, .. }, seed) =
            (sample_request.choices, sample_request.seeds[0]);
        let mut targets =
            Vec::from_iter(attributes.iter().filter_map(|pair| self.list_called(pair)));
        if targets.is_empty() && references.is_empty() {
            targets
                .extend(self.lists().nth((seed.number() % self.lists().count() as u64) as usize));
        }
        let (model, generator, image) =
            (&self.settings.model, &self.generator, &sample_request.inputs[0]);
        let size = image.size();
        let padded = size.map(|side| side.next_multiple_of(1 << (model.encoder.len() - 1)));
        attempt.pass(sample_request.pass, |pass| {
            let image = pass
                .map(&as_input(pass, image)?, move |tape, x| nn::resize_canvas(tape, x, padded))?;
            let mut encoded = generator.encode(pass, &image)?;
            for &(tag, attribute) in &targets {
                let noise =
                    pass.input([model.noise_size, 1, 1], |_, index| seed.normal(tag, index))?;
                let style = generator.invent(pass, &noise, tag, attribute)?;
                encoded = generator.translate(pass, &encoded, tag, &style)?;
            }
            for (tag, reference) in
                references.iter().filter_map(|(tag, image)| Some((self.tag_called(tag)?, image)))
            {
                let style = generator.extract(pass, &as_input(pass, reference)?, tag)?;
                encoded = generator.translate(pass, &encoded, tag, &style)?;
            }
            let picture = generator.decode(pass, &encoded)?;
            let picture = pass.map(&picture, move |tape, x| nn::resize_canvas(tape, x, size))?;
            pass.show(&picture, |value| sink.set_next(0, value))
        })
    }

    /// The tag and the attribute of each list.
    pub fn lists(&self) -> impl Iterator<Item = (usize, usize)> {
        let tags = self.settings.data.tags.iter().enumerate();
        tags.flat_map(|(index, tag)| {
            (0..tag.attributes.len()).map(move |attribute| (index, attribute))
        })
    }

    fn tag_called(&self, name: &str) -> Option<usize> {
        self.settings.data.tags.iter().position(|tag| tag.name == name)
    }

    fn list_called(&self, (tag, attribute): &(String, String)) -> Option<(usize, usize)> {
        let tag = self.tag_called(tag)?;
        Some((
            tag,
            self.settings.data.tags[tag]
                .attributes
                .iter()
                .position(|own| own.name == *attribute)?,
        ))
    }
}
