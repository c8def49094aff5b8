//! What sampling and evaluation ask of a recipe.

use std::cell::RefCell;
use std::f64::consts::FRAC_PI_2;
use std::ops::{Range, RangeInclusive};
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
    pub style: StyleOptions,
}

/// The choices for a generator that has classes or styles.
#[derive(Clone, Default)]
pub struct StyleOptions {
    pub class: Option<usize>,
    pub truncation: Option<f64>,
    /// The styles that an image's second seed has a share in. Empty means all.
    pub mixed: Vec<RangeInclusive<u64>>,
}

impl StyleOptions {
    fn check(&self, &GeneratorInfo { classes, styles, .. }: &GeneratorInfo) -> Result<()> {
        let problem = match self.class {
            Some(_) if classes == 0 => "this model has no classes; leave out --class".to_owned(),
            Some(class) if class >= classes => format!("--class must be from 0 to {}", classes - 1),
            _ if styles == 0 && (self.truncation.is_some() || !self.mixed.is_empty()) => {
                "only StyleGAN2 has styles; leave out --truncation, --mix and --styles".to_owned()
            }
            _ if self.mixed.iter().any(|range| *range.end() >= styles as u64) => {
                format!("--styles must be from 0, the coarsest, to {}", styles - 1)
            }
            _ => return Ok(()),
        };
        Err(bad_input!("{problem}"))
    }
}

impl SampleOptions {
    /// The options in the words of the command line.
    pub fn describe(&self) -> String {
        let tags = self.attributes.iter().map(|(tag, attribute)| format!("{tag}={attribute}"));
        let flags = [
            self.reversed.then(|| "reverse".to_owned()),
            self.style.class.map(|class| format!("class={class}")),
            self.style.truncation.map(|psi| format!("truncation={psi}")),
        ];
        Vec::from_iter(flags.into_iter().flatten().chain(tags)).join(" ")
    }

    pub fn check(
        &self,
        may_reverse: bool,
        has_tags: bool,
        generator: &GeneratorInfo,
    ) -> Result<()> {
        if self.reversed && !may_reverse {
            return Err(bad_input!("only CycleGAN translates both ways; leave out --reverse"));
        }
        if !(has_tags || self.attributes.is_empty() && self.references.is_empty()) {
            return Err(bad_input!("only HiSD has tags; leave out --tag and --reference"));
        }
        self.style.check(generator)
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
    #[doc(hidden)]
    pub classes: usize,
    #[doc(hidden)]
    pub styles: usize,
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
            classes: 0,
            styles: 0,
        }
    }

    /// Offers `--class`, for a generator that reads [`SampleRequest::labels`].
    #[must_use]
    pub fn with_classes(self, classes: usize) -> Self {
        Self { classes, ..self }
    }

    /// Offers `--truncation`, `--mix` and `--styles`, for a generator of so many styles that reads
    /// [`SampleRequest::truncation`] and [`SampleRequest::second_seeds`].
    #[must_use]
    pub fn with_styles(self, styles: usize) -> Self {
        Self { styles, ..self }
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

pub fn image_tensor(image: &ChwImage) -> Tensor {
    ir::input(image.dims, Input::Pixels(Box::new(Repeated(image.clone()))))
}

/// A batch of images to make, one for each seed.
#[derive(Clone)]
pub struct SampleRequest {
    seeds: Rc<[Seed]>,
    inputs: Vec<Tensor>,
    style: StyleOptions,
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
        Self::of_tensors(seeds.into(), inputs.iter().map(image_tensor).collect()).with(options)
    }

    #[doc(hidden)]
    pub fn of_tensors(seeds: Rc<[Seed]>, inputs: Vec<Tensor>) -> Self {
        Self {
            seeds,
            inputs,
            style: StyleOptions::default(),
            reversed: false,
            attributes: Vec::new(),
            references: Vec::new(),
        }
    }

    #[doc(hidden)]
    pub fn with(self, options: &SampleOptions) -> Self {
        let SampleOptions { reversed, attributes, references, style } = options;
        let references = references.iter().map(|(tag, image)| (tag.clone(), image_tensor(image)));
        Self {
            style: style.clone(),
            reversed: *reversed,
            attributes: attributes.clone(),
            references: references.collect(),
            ..self
        }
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

    /// `numpy.random.RandomState(seed).randn(len)` for each image, so that a seed gives the picture
    /// that StyleGAN's code makes of it. To interpolate, use [`Self::second_seeds`].
    pub fn numpy_randn(&self, len: usize) -> Tensor {
        let (seeds, drawn) = (self.seeds.clone(), RefCell::new((usize::MAX, Vec::new())));
        Tensor::from_fn([len, 1, 1], move |sample, index| {
            if drawn.borrow().0 != sample {
                drawn.replace((sample, crate::numpy::randn(seeds[sample].numbers[0], len)));
            }
            drawn.borrow().1[index]
        })
    }

    /// Each image's class: that of `--class`, or else its seed modulo the number of classes.
    pub fn labels(&self, classes: usize) -> Vec<usize> {
        let of_seed = |seed: &Seed| (seed.numbers[0] % classes.max(1) as u64) as usize;
        self.seeds.iter().map(|seed| self.style.class.unwrap_or(of_seed(seed))).collect()
    }

    /// The ψ of `--truncation`.
    pub fn truncation(&self) -> Option<f64> {
        self.style.truncation
    }

    /// When sampling interpolates or mixes styles: the request for each image's second seed, and that
    /// seed's share in each style, as `[styles, 1, 1]`.
    pub fn second_seeds(&self, styles: usize) -> Option<(Self, Tensor)> {
        let (seeds, mixed) = (self.seeds.clone(), self.style.mixed.clone());
        seeds.iter().any(|seed| seed.share != 0.0).then(|| {
            let other = Self {
                seeds: seeds.iter().map(|seed| Seed::new(seed.numbers[1])).collect(),
                ..self.clone()
            };
            let is_mixed =
                move |style: u64| mixed.is_empty() || mixed.iter().any(|own| own.contains(&style));
            let share =
                move |sample: usize, style| seeds[sample].share * f64::from(is_mixed(style as u64));
            (other, Tensor::from_fn([styles, 1, 1], share))
        })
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
