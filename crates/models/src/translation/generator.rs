//! Either generator, for images of any size.

use gantrain_graph::Tensor;
use gantrain_graph::nn::VarBuilder;
use gantrain_host::random::RngKey;
use serde::{Deserialize, Serialize};

use super::resnet::Resnet;
use super::settings::Settings;
use super::unet::Unet;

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

pub enum Generator {
    Unet(Box<Unet>, usize),
    Resnet(Box<Resnet>),
}

impl Generator {
    pub fn new(settings: &Settings, channels: [usize; 2], vb: VarBuilder) -> Self {
        match settings.model.generator {
            Architecture::Unet { levels } => {
                Self::Unet(Unet::new(settings, channels, levels, vb).into(), levels)
            }
            Architecture::Resnet { blocks } => {
                Self::Resnet(Resnet::new(settings, channels, blocks, vb).into())
            }
        }
    }

    /// `dropout` belongs to one forward. A side that the network cannot halve often enough is
    /// padded by reflection, and cropped again.
    pub fn translate(&self, images: &Tensor, dropout: RngKey) -> Tensor {
        let [_, size @ ..] = images.shape();
        let pad = |x: &Tensor, grain| x.crop_or_pad(size.map(|side| side.next_multiple_of(grain)));
        images.apply(&|x: &Tensor| {
            let y = match self {
                Self::Unet(unet, levels) => unet.forward(&pad(x, 1 << levels), dropout),
                Self::Resnet(resnet) => resnet.forward(&pad(x, 4), dropout),
            };
            y.crop_or_pad(size).tanh()
        })
    }
}
