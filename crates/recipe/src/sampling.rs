//! What sampling and evaluation ask of a recipe.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_graph::Tensor;
use gantrain_graph::ir::{self, Input, Pixels};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, PixelValues};

/// All that is random about one image.
#[derive(Clone, Copy)]
pub struct Seed {
    numbers: [u64; 2],
    /// The interpolation weight from the first number's image to the second's.
    share: f64,
}

impl Seed {
    pub fn new(number: u64) -> Self {
        Self::between([number; 2], 0.0)
    }

    pub fn between(numbers: [u64; 2], share: f64) -> Self {
        Self { numbers, share }
    }

    /// A standard normal value, also between two seeds, since interpolation follows a quarter circle.
    fn normal(self, stream: usize, index: usize) -> f64 {
        let draw = |end: usize| RngKey::new(self.numbers[end]).at(stream).at(index).normal();
        if self.share == 0.0 {
            return draw(0);
        }
        let (sine, cosine) = (self.share * FRAC_PI_2).sin_cos();
        cosine * draw(0) + sine * draw(1)
    }
}

/// What a user may choose for some recipes.
#[derive(Default)]
pub struct SampleOptions {
    /// Translates from the second domain to the first.
    pub reversed: bool,
    /// Each is the name of a tag, and that of the attribute to give it.
    pub attributes: Vec<(String, String)>,
    /// Each is the name of a tag, and an image that has the style to give it.
    pub references: Vec<(String, ChwImage)>,
}

impl SampleOptions {
    /// The options in the words of the command line.
    pub fn describe(&self) -> String {
        let tags = self.attributes.iter().map(|(tag, attribute)| format!("{tag}={attribute}"));
        Vec::from_iter(self.reversed.then(|| "reverse".to_owned()).into_iter().chain(tags))
            .join(" ")
    }

    pub fn check(&self, may_reverse: bool, has_tags: bool) -> Result<()> {
        if self.reversed && !may_reverse {
            return Err(bad_input!("only CycleGAN translates both ways; leave out --reverse"));
        }
        if !(has_tags || self.attributes.is_empty() && self.references.is_empty()) {
            return Err(bad_input!("only HiSD has tags; leave out --tag and --reference"));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inputs {
    None,
    /// One image of any size, with so many channels. The output has the same size.
    Image(usize),
    /// A few images of one class, in the shape of the training images.
    Episode,
}

/// Which network makes images, and from what.
pub struct GeneratorInfo {
    /// The start of the names of the weights that it uses.
    #[doc(hidden)]
    pub network: &'static str,
    #[doc(hidden)]
    pub inputs: Inputs,
    #[doc(hidden)]
    pub channels: usize,
    /// Whether there are images between those of two seeds.
    #[doc(hidden)]
    pub has_latent: bool,
    /// The default number of images to make of each input.
    #[doc(hidden)]
    pub variations: usize,
    /// The parts of a sample of the data that are inputs.
    #[doc(hidden)]
    pub input_parts: Range<usize>,
    /// The part that outputs should look like.
    #[doc(hidden)]
    pub real_part: usize,
    /// The labels of the samples that serve as inputs, and as real images. `None` means all.
    #[doc(hidden)]
    pub labels: Option<[Vec<usize>; 2]>,
}

impl GeneratorInfo {
    /// A generator that makes images of so many channels from noise, with the weights whose names
    /// start with `network`.
    pub fn from_noise(network: &'static str, channels: usize) -> Self {
        Self {
            network,
            inputs: Inputs::None,
            channels,
            has_latent: true,
            variations: 1,
            input_parts: 0..0,
            real_part: 0,
            labels: None,
        }
    }

    /// A generator that translates part `from` of a pair, 0 or 1, to the other. `channels` are those
    /// of both parts.
    #[track_caller]
    pub fn translating(network: &'static str, channels: [usize; 2], from: usize) -> Self {
        assert!(from < 2, "a pair has the parts 0 and 1, and not {from}");
        Self {
            inputs: Inputs::Image(channels[from]),
            has_latent: false,
            input_parts: from..from + 1,
            real_part: 1 - from,
            ..Self::from_noise(network, channels[1 - from])
        }
    }
}

/// The same image for every sample.
struct Repeated(ChwImage);

impl Pixels for Repeated {
    fn read(
        &self,
        _: usize,
        range: Range<usize>,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError> {
        self.0.read(range, host)
    }
}

/// A batch of images to make, one for each seed.
#[derive(Clone)]
pub struct SampleRequest {
    seeds: Rc<[Seed]>,
    inputs: Vec<Tensor>,
    #[doc(hidden)]
    pub reversed: bool,
    #[doc(hidden)]
    pub attributes: Vec<(String, String)>,
    #[doc(hidden)]
    pub references: Vec<(String, Tensor)>,
}

impl SampleRequest {
    /// The options have passed [`Stage::generator_for`](super::Stage::generator_for).
    #[doc(hidden)]
    pub fn new(seeds: &[Seed], inputs: &[ChwImage], options: &SampleOptions) -> Self {
        let tensor = |image: &ChwImage| {
            ir::input(image.dims, Input::Pixels(Box::new(Repeated(image.clone()))))
        };
        let references = options.references.iter().map(|(tag, image)| (tag.clone(), tensor(image)));
        Self {
            seeds: seeds.into(),
            inputs: inputs.iter().map(tensor).collect(),
            reversed: options.reversed,
            attributes: options.attributes.clone(),
            references: references.collect(),
        }
    }

    pub(crate) fn of_tensors(seeds: Rc<[Seed]>, inputs: Vec<Tensor>) -> Self {
        Self { seeds, inputs, reversed: false, attributes: Vec::new(), references: Vec::new() }
    }

    /// The seed of each image, as `gantrain sample --seeds` takes them.
    pub fn seeds(&self) -> Vec<u64> {
        self.seeds.iter().map(|seed| seed.numbers[0]).collect()
    }

    /// Standard normal values that depend on each image's seed alone, and that move smoothly when
    /// sampling interpolates between seeds. Each `stream` is independent of the others.
    pub fn noise(&self, shape: [usize; 3], stream: usize) -> Tensor {
        let seeds = self.seeds.clone();
        Tensor::from_fn(shape, move |sample, index| seeds[sample].normal(stream, index))
    }

    /// The images to start from, if the generator takes any.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// A key for other randomness, such as dropout, from the first seed.
    pub fn rng(&self) -> RngKey {
        RngKey::new(self.seeds[0].numbers[0])
    }
}
