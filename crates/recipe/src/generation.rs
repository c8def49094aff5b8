//! Making pictures to order, as sampling and evaluation do.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_device as device;
use gantrain_engine::{ChunkedTensor, Pass};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;

/// All that is random about one picture.
#[derive(Clone, Copy)]
pub struct Seed {
    numbers: [u64; 2],
    /// How far it is from the first number's picture to the second's.
    share: f64,
}

impl Seed {
    pub fn new(number: u64) -> Self {
        Self::between([number; 2], 0.0)
    }

    pub fn between(numbers: [u64; 2], share: f64) -> Self {
        Self { numbers, share }
    }

    pub fn number(self) -> u64 {
        self.numbers[0]
    }

    pub fn key(self) -> RngKey {
        RngKey::new(self.number())
    }

    /// Standard normal, also between two seeds, since the way there is a quarter of a circle.
    pub fn normal(self, stream: usize, index: usize) -> f64 {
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
    /// From the second domain to the first.
    pub reversed: bool,
    /// Each is the name of a tag, and that of the attribute to give it.
    pub attributes: Vec<(String, String)>,
    /// Each is the name of a tag, and an image that has the style to give it.
    pub references: Vec<(String, ChwImage)>,
}

impl SampleOptions {
    /// In the words of the command line.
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
    /// One of any size, with so many channels. The picture has the same size.
    Image(usize),
    /// A few of one class, in the shape of the training images.
    Episode,
}

/// How a stage makes pictures.
pub struct GeneratorInfo {
    /// The start of the names of the weights that it uses.
    pub network: &'static str,
    pub inputs: Inputs,
    pub channels: usize,
    /// Whether there are pictures between those of two seeds.
    pub has_latent: bool,
    /// How many pictures to make of each input, unless told.
    pub variations: usize,
    /// The parts of a sample of the data that are inputs, and the one that pictures should look like.
    pub input_parts: Range<usize>,
    pub real_part: usize,
    /// If not all, the labels of the samples that serve as inputs, and as real images.
    pub labels: Option<[Vec<usize>; 2]>,
}

impl GeneratorInfo {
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

    /// From one part of a pair to the other.
    pub fn translating(network: &'static str, channels: [usize; 2], from: usize) -> Self {
        Self {
            inputs: Inputs::Image(channels[from]),
            has_latent: false,
            input_parts: from..from + 1,
            real_part: 1 - from,
            ..Self::from_noise(network, channels[1 - from])
        }
    }
}

/// Pictures to make.
pub struct SampleRequest<'c> {
    pub pass: &'static str,
    /// One for each picture. With inputs there is only one.
    pub seeds: &'c [Seed],
    pub inputs: &'c [ChwImage],
    /// They have passed [`Stage::generation`](super::Stage::generation).
    pub choices: &'c SampleOptions,
}

pub fn as_input(pass: &Pass, bitmap: &ChwImage) -> device::Result<ChunkedTensor> {
    pass.input(bitmap.dims, |_, index| bitmap.value(index))
}
