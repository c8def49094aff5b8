//! A convolution with the norm that the settings choose.

use gantrain_graph::nn::{self, BatchNorm, Conv2d, Conv2dConfig, Module, VarBuilder};
use gantrain_graph::{Init, Tensor};

use super::settings::{InitType, NormKind, SamplingStatistics, Settings};

pub const SLOPE: f64 = 0.2;
pub const DROPOUT: f64 = 0.5;

pub struct ConvNorm {
    conv: Conv2d,
    kind: NormKind,
    batch_norm: Option<BatchNorm>,
}

impl Settings {
    pub fn var_builder(&self) -> VarBuilder {
        let gain = self.model.init_gain;
        let init = match self.model.init {
            InitType::Normal => Init::Normal(0.0, gain),
            InitType::Xavier => Init::Xavier(gain),
            InitType::Kaiming => Init::Kaiming,
            InitType::Orthogonal => Init::Orthogonal(gain),
        };
        VarBuilder::new().with_init(init, Init::Constant(0.0))
    }

    /// Most layers have a bias only under instance norm.
    pub fn has_bias(&self) -> bool {
        self.model.norm == NormKind::Instance
    }

    /// Layers `index` and `index + 1` of an `nn.Sequential`.
    pub fn conv_norm(&self, conv: Conv2dConfig, vb: &VarBuilder, index: usize) -> ConvNorm {
        let kind = self.model.norm;
        let batch_norm = (kind == NormKind::Batch).then(|| {
            BatchNorm::new(
                conv.outputs(),
                Init::Normal(1.0, self.model.init_gain),
                vb.pp(index + 1),
            )
            .samples_per_image(self.sample.statistics == SamplingStatistics::OfEachImage)
        });
        ConvNorm { conv: conv.bias(self.has_bias()).build(vb.pp(index)), kind, batch_norm }
    }
}

impl Module for ConvNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = x.apply(&self.conv);
        if self.kind == NormKind::Instance {
            nn::instance_norm(&x)
        } else {
            x.apply(&self.batch_norm)
        }
    }
}
