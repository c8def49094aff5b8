//! Edits an image as requested: it is encoded once, translated tag by tag, and decoded once.

use gantrain_graph::Tensor;
use gantrain_host::error::bad_input;
use gantrain_recipe::{GeneratorInfo, SampleOptions, SampleRequest, Stage};

use super::stage::Networks;

impl Networks<'_> {
    pub fn check_edits(&self, options: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        options.check(false, true, &self.generator())?;
        let unknown = |asked: String| {
            bad_input!("this model has no {asked}. It has {}", self.list_names().join(", "))
        };
        let find = |pair @ (tag, attribute): &(String, String)| {
            self.list_called(pair).ok_or_else(|| unknown(format!("{tag}={attribute}")))
        };
        let targets = options.attributes.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
        if let Some((tag, _)) =
            options.references.iter().find(|(tag, _)| self.tag_called(tag).is_none())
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
        let is_open = targets.is_empty() && options.references.is_empty();
        Ok(GeneratorInfo {
            has_latent: !targets.is_empty(),
            variations: if is_open { self.lists().count() } else { 1 },
            labels,
            ..self.generator()
        })
    }

    /// If nothing was chosen, the seeds take the attributes in turn.
    pub fn edit(&self, request: &SampleRequest) -> Tensor {
        let SampleRequest { attributes, references, .. } = request;
        let mut targets =
            Vec::from_iter(attributes.iter().filter_map(|pair| self.list_called(pair)));
        if targets.is_empty() && references.is_empty() {
            let turn = request.seeds()[0] % self.lists().count() as u64;
            targets.extend(self.lists().nth(turn as usize));
        }
        let generator = &self.generator;
        let invented = targets.into_iter().map(|(tag, attribute)| {
            (tag, generator.mappers[tag].style(&request.noise(self.noise_shape(), tag), attribute))
        });
        let extracted = references.iter().filter_map(|(tag, image)| {
            self.tag_called(tag).map(|tag| (tag, generator.extract(image, tag)))
        });

        self.between_coders(&request.inputs()[0], |encoded| {
            let styles = invented.chain(extracted);
            styles.fold(encoded, |x, (tag, style)| generator.translators[tag].translate(&x, &style))
        })
    }

    /// The same as [`Self::edit`] with nothing chosen, but the attribute is an input. Every tag's
    /// translator runs.
    pub fn edit_by_index(&self, request: &SampleRequest) -> Tensor {
        let (generator, lists) = (&self.generator, Vec::from_iter(self.lists()));
        let turn = (request.seeds()[0] % lists.len() as u64) as usize;
        let noise = request.noise(self.noise_shape(), lists[turn].0);
        let chosen =
            Tensor::lookup("attribute", [lists.len(); 2], move |_| turn, |a, b| f64::from(a == b));
        let weighted = |tag: usize, value: &dyn Fn(usize) -> Tensor| {
            let own = (0..lists.len()).filter(|&list| lists[list].0 == tag);
            let terms = own.map(|list| value(lists[list].1) * chosen.narrow(1, list..list + 1));
            terms.reduce(|sum, term| sum + term).expect("a tag has attributes")
        };
        self.between_coders(&request.inputs()[0], |encoded| {
            let of_tags = generator.translators.iter().enumerate().map(|(tag, translator)| {
                let style =
                    weighted(tag, &|attribute| generator.mappers[tag].style(&noise, attribute));
                let translated = translator.translate(&encoded, &style);
                weighted(tag, &|_| translated.clone())
            });
            of_tags.reduce(|sum, term| sum + term).expect("there is a tag")
        })
    }

    fn between_coders(&self, image: &Tensor, edit: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        let [_, size @ ..] = image.shape();
        let grain = 1 << (self.settings.model.encoder.len() - 1);
        let padded = image.crop_or_pad(size.map(|side| side.next_multiple_of(grain)));
        self.generator.decode(&edit(padded.apply(&self.generator.encoder))).crop_or_pad(size)
    }

    /// Each as `--tag` takes it.
    pub fn list_names(&self) -> Vec<String> {
        let tags = &self.settings.data.tags;
        let name = |(tag, attribute): (usize, usize)| {
            format!("{}={}", tags[tag].name, tags[tag].attributes[attribute].name)
        };
        self.lists().map(name).collect()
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
