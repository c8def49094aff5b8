//! PatchGAN: a score for each patch of the image, or for each pixel.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Chain, Conv};
use gantrain_engine::{ChunkedTensor, Param, Pass};

use super::layers::{Builder, Kind, Normed, SLOPE};
use super::settings::{Critic, Settings};

const DOWN: Kind = Kind::plain(4, ConvConfig::zeros(2, 1));
const LEVEL: Kind = Kind::plain(4, ConvConfig::zeros(1, 1));
const POINT: Kind = Kind::plain(1, ConvConfig::zeros(1, 0));

pub struct Discriminator {
    first: Conv,
    stages: Vec<Normed>,
    head: Conv,
    /// A smaller image would leave no patch, and is padded.
    least_side: usize,
    pub params: Vec<Param>,
}

impl Discriminator {
    pub fn new(settings: &Settings, name: &str, channels: usize) -> Self {
        let (model, mut builder) = (&settings.model, Builder::new(settings));
        let is_pixel = model.discriminator == Critic::Pixel;
        let (sequence, count, down, level) = if is_pixel {
            ("net", 1, POINT, POINT)
        } else {
            ("model", model.discriminator_layers, DOWN, LEVEL)
        };
        let (prefix, width) =
            (&format!("{name}.{sequence}"), |stage: usize| model.ndf << stage.min(3));
        let first = builder.conv((prefix, 0), [channels, width(0)], down, true);
        let stage = |stage| {
            builder.normed(
                (prefix, 3 * stage - 1),
                [width(stage - 1), width(stage)],
                if stage < count { down } else { level },
            )
        };
        let stages = (1..=count).map(stage).collect();
        let head = builder.conv(
            (prefix, 3 * count + 2),
            [width(count), 1],
            level,
            !is_pixel || builder.has_optional_bias(),
        );
        Self {
            first,
            stages,
            head,
            least_side: if is_pixel { 1 } else { 3 << count },
            params: builder.params,
        }
    }

    pub fn scores<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        let [.., height, width] = images.dims();
        let size = [height, width].map(|side| side.max(self.least_side));
        let mut x = Chain::from(images)
            .then(move |tape, x| nn::resize_canvas(tape, x, size))
            .conv(&self.first);
        for stage in &self.stages {
            x = x.leaky_relu(SLOPE).conv(&stage.conv).norm(pass, &stage.norm)?;
        }
        x.leaky_relu(SLOPE).conv(&self.head).run(pass)
    }
}
