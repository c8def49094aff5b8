//! Either generator, for images of any size.

use gantrain_device::Result;
use gantrain_engine::nn::{self, Chain};
use gantrain_engine::{Attempt, ChunkedTensor, Param, Pass};
use gantrain_host::random::RngKey;
use serde::{Deserialize, Serialize};

use super::layers::Builder;
use super::resnet::Resnet;
use super::settings::Settings;
use super::unet::Unet;
use crate::{ImageSink, SampleRequest, as_input};

const MOST_LEVELS: u32 = 12;
const MOST_BLOCKS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Architecture {
    Unet { levels: usize },
    Resnet { blocks: usize },
}

impl TryFrom<String> for Architecture {
    type Error = String;

    fn try_from(name: String) -> std::result::Result<Self, String> {
        let unets = (5..=MOST_LEVELS as usize).map(|levels| Self::Unet { levels });
        let mut all = unets.chain((0..=MOST_BLOCKS).map(|blocks| Self::Resnet { blocks }));
        all.find(|&choice| String::from(choice) == name).ok_or_else(|| {
            format!("\"{name}\" is not a generator. Choose unet_256 or resnet_9blocks, or another power of two from 32 or number of blocks")
        })
    }
}

impl From<Architecture> for String {
    fn from(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Unet { levels } => format!("unet_{}", 1 << levels),
            Architecture::Resnet { blocks } => format!("resnet_{blocks}blocks"),
        }
    }
}

enum Network {
    Unet(Box<Unet>),
    Resnet(Box<Resnet>),
}

pub struct Generator {
    network: Network,
    /// The network takes sides that are multiples of this.
    grain: usize,
    pub params: Vec<Param>,
}

impl Generator {
    pub fn new(settings: &Settings, name: &str, channels: [usize; 2]) -> Self {
        let mut builder = Builder::new(settings);
        let (network, grain) = match settings.model.generator {
            Architecture::Unet { levels } => {
                (Network::Unet(Unet::new(&mut builder, name, channels, levels).into()), 1 << levels)
            }
            Architecture::Resnet { blocks } => {
                (Network::Resnet(Resnet::new(&mut builder, name, channels, blocks).into()), 4)
            }
        };
        Self { network, grain, params: builder.params }
    }

    pub fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        attempt.pass(sample_request.pass, |pass| {
            let picture = self.forward(
                pass,
                as_input(pass, &sample_request.inputs[0])?,
                sample_request.seeds[0].key(),
            )?;
            pass.show(&picture, |value| sink.set_next(0, value))
        })
    }

    /// `dropout` belongs to one logical forward. Other sizes are padded by reflection, and cropped again.
    pub fn forward<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: ChunkedTensor,
        dropout: RngKey,
    ) -> Result<ChunkedTensor> {
        let [.., height, width] = images.dims();
        let padded = [height, width].map(|side| side.next_multiple_of(self.grain));
        let x = Chain::from(images).then(move |tape, x| nn::resize_canvas(tape, x, padded));
        let y = match &self.network {
            Network::Unet(unet) => unet.forward(pass, x, dropout)?,
            Network::Resnet(resnet) => resnet.forward(pass, x, dropout)?,
        };
        y.then(move |tape, y| nn::resize_canvas(tape, y, [height, width])).then(nn::tanh).run(pass)
    }
}
