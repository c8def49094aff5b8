//! Makes a network's layers as its settings say, and lists their parameters.

use gantrain_device::ConvConfig;
use gantrain_engine::nn::{Conv, Initializer, Norm, NormKind, SamplingStatistics};
use gantrain_engine::{Init, Param};

use super::settings::{InitType, Model, Settings};

pub const SLOPE: f64 = 0.2;
pub const DROPOUT: f64 = 0.5;

pub struct Builder<'m> {
    pub model: &'m Model,
    statistics: SamplingStatistics,
    pub params: Vec<Param>,
}

/// A convolution and the norm after it.
pub struct Normed {
    pub conv: Conv,
    pub norm: Norm,
}

/// What a convolution is, besides its name and widths.
#[derive(Clone, Copy)]
pub struct Kind {
    pub kernel: usize,
    pub window: ConvConfig,
    pub transposed: bool,
}

impl Kind {
    pub const fn plain(kernel: usize, window: ConvConfig) -> Self {
        Self { kernel, window, transposed: false }
    }

    pub const fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }
}

impl<'m> Builder<'m> {
    pub fn new(settings: &'m Settings) -> Self {
        Self { model: &settings.model, statistics: settings.sample.statistics, params: Vec::new() }
    }
    /// Most layers have a bias only under instance norm.
    pub fn has_optional_bias(&self) -> bool {
        self.model.norm == NormKind::Instance
    }

    /// Layer `index` of the sequence called `prefix`.
    pub fn conv(
        &mut self,
        (prefix, index): (&str, usize),
        widths: [usize; 2],
        kind: Kind,
        has_bias: bool,
    ) -> Conv {
        let gain = self.model.init_gain;
        let init = match self.model.init {
            InitType::Normal => Initializer::Normal { std: gain },
            InitType::Xavier => Initializer::Xavier { gain },
            InitType::Kaiming => Initializer::Kaiming,
            InitType::Orthogonal => Initializer::Orthogonal { gain },
        };
        let make = if kind.transposed { Conv::transposed } else { Conv::new };
        let conv = make(&format!("{prefix}.{index}"), widths, kind.kernel, kind.window, init)
            .with_bias(has_bias);
        self.params.extend(conv.params());
        conv
    }

    pub fn normed(
        &mut self,
        (prefix, index): (&str, usize),
        widths: [usize; 2],
        kind: Kind,
    ) -> Normed {
        let conv = self.conv((prefix, index), widths, kind, self.has_optional_bias());
        let scale = Init::Normal { mean: 1.0, std: self.model.init_gain };
        let norm = Norm::new(
            self.model.norm,
            &format!("{prefix}.{}", index + 1),
            widths[1],
            scale,
            self.statistics,
        );
        self.params.extend(norm.params());
        Normed { conv, norm }
    }
}
