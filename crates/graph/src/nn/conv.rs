//! Convolutions, and linear layers as convolutions on one pixel.

use super::var_builder::tensor;
use super::{Module, VarBuilder};
use crate::ir::{Axis, ConvConfig, Dims, Op, SpectralNorm};
use crate::{Init, Param, SINGULAR_VECTORS, Tensor, trace};

/// The options of a convolution or a linear layer. [`Self::build`] makes it.
#[derive(Clone)]
#[must_use]
pub struct Conv2dConfig {
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: ConvConfig,
    form: Form,
    output_padding: usize,
    has_bias: bool,
    has_spectral_norm: bool,
    is_standardized: bool,
    equalized_gain: Option<f64>,
    lr_multiplier: f64,
    stored_shape: Option<Vec<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Transposed,
    Linear,
}

/// `nn.Conv2d` with a square kernel: stride 1, no padding and a bias, unless told otherwise.
pub fn conv2d(inputs: usize, outputs: usize, kernel: usize) -> Conv2dConfig {
    Conv2dConfig {
        inputs,
        outputs,
        kernel,
        config: ConvConfig::zeros(1, 0),
        form: Form::Plain,
        output_padding: 0,
        has_bias: true,
        has_spectral_norm: false,
        is_standardized: false,
        equalized_gain: None,
        lr_multiplier: 1.0,
        stored_shape: None,
    }
}

/// `nn.ConvTranspose2d`.
pub fn conv_transpose2d(inputs: usize, outputs: usize, kernel: usize) -> Conv2dConfig {
    Conv2dConfig { form: Form::Transposed, ..conv2d(inputs, outputs, kernel) }
}

/// `nn.Linear`. It flattens its input.
pub fn linear(inputs: usize, outputs: usize) -> Conv2dConfig {
    Conv2dConfig { form: Form::Linear, ..conv2d(inputs, outputs, 1) }
}

impl Conv2dConfig {
    /// The step between the kernel's places.
    pub fn stride(self, stride: usize) -> Self {
        Self { config: ConvConfig { stride, ..self.config }, ..self }
    }

    /// Pads with zeros.
    pub fn padding(self, padding: usize) -> Self {
        Self { config: ConvConfig::zeros(self.config.stride, padding), ..self }
    }

    /// Pads by reflection.
    pub fn reflection_padding(self, padding: usize) -> Self {
        Self { config: ConvConfig::reflecting(self.config.stride, padding), ..self }
    }

    /// Adds rows and columns to a transposed convolution's output.
    pub fn output_padding(self, output_padding: usize) -> Self {
        Self { output_padding, ..self }
    }

    /// Sets whether the layer has a bias.
    pub fn bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    /// Adds `torch.nn.utils.spectral_norm`: each call in training makes one power iteration.
    pub fn spectral_norm(self) -> Self {
        Self { has_spectral_norm: true, ..self }
    }

    /// Whether each filter is given zero mean and unit variance before it is used.
    #[doc(hidden)]
    pub fn standardized(self, is_standardized: bool) -> Self {
        Self { is_standardized, ..self }
    }

    /// Stores unit normal weights and multiplies them by `gain / √fan_in` on use, as PGGAN does.
    pub fn equalized_lr(self, gain: f64) -> Self {
        Self { equalized_gain: Some(gain), ..self }
    }

    /// Scales the learning rate, as in StyleGAN's mapping: the weight and bias are multiplied by this
    /// on use, and the weight starts divided by it. It needs [`Self::equalized_lr`].
    pub fn lr_multiplier(self, lr_multiplier: f64) -> Self {
        Self { lr_multiplier, ..self }
    }

    /// The shape that checkpoints give the weight, if the reference holds it in another.
    #[doc(hidden)]
    pub fn stored_as(self, shape: &[usize]) -> Self {
        Self { stored_shape: Some(shape.to_vec()), ..self }
    }

    /// The number of output channels.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The number of inputs to each output value.
    #[doc(hidden)]
    pub fn fan_in(&self) -> usize {
        self.inputs * self.kernel * self.kernel
    }

    /// Makes `weight` and `bias` under the prefix of `vb`.
    #[track_caller]
    pub fn build(self, vb: VarBuilder) -> Conv2d {
        let Self { inputs, outputs, kernel, config, form, .. } = self;
        let is_transposed = form == Form::Transposed;
        assert!(config.stride > 0, "a convolution's stride must be at least 1");
        assert!(!(is_transposed && config.reflects), "a transposed convolution pads with zeros");
        assert!(
            self.output_padding < if is_transposed { config.stride } else { 1 },
            "`output_padding` is for transposed convolutions, and must be below their stride"
        );
        let dims = match form {
            Form::Transposed => [inputs, outputs, kernel, kernel],
            _ => [outputs, inputs, kernel, kernel],
        };
        let usual_shape = &dims[..if form == Form::Linear { 2 } else { 4 }];
        let shape = self.stored_shape.as_deref().unwrap_or(usual_shape);
        let fits = shape.iter().product::<usize>() == dims.iter().product();
        assert!(fits, "a weight of {dims:?} cannot be stored as {shape:?}");

        let multiplier = self.lr_multiplier;
        assert!(
            multiplier == 1.0 || (multiplier > 0.0 && self.equalized_gain.is_some()),
            "`lr_multiplier` must be positive, and needs `equalized_lr`"
        );
        let (init, scale) = match self.equalized_gain {
            Some(gain) => (
                Init::Normal(0.0, multiplier.recip()),
                gain * multiplier / (self.fan_in() as f64).sqrt(),
            ),
            None => (vb.weight_init, 1.0),
        };
        let name = if self.has_spectral_norm { "weight_orig" } else { "weight" };
        let weight = vb.declare(shape, dims, name, init, false);
        let vector = |name, dims: Dims| {
            vb.declare(&[dims.iter().product()], dims, name, Init::Orthogonal(1.0), true)
        };
        Conv2d {
            bias: self.has_bias.then(|| vb.get(&[outputs], "bias", vb.bias_init.for_weight(dims))),
            singular_vectors: self.has_spectral_norm.then(|| {
                let [u, v] = SINGULAR_VECTORS;
                [vector(u, [1, outputs, 1, 1]), vector(v, [1, inputs, kernel, kernel])]
            }),
            weight: tensor(weight.clone()),
            param: weight,
            scale,
            options: self,
        }
    }
}

/// A convolution, a transposed convolution or a linear layer.
pub struct Conv2d {
    options: Conv2dConfig,
    param: Param,
    weight: Tensor,
    bias: Option<Tensor>,
    singular_vectors: Option<[Param; 2]>,
    scale: f64,
}

impl Conv2d {
    fn output_dims(&self, x: &Tensor) -> Dims {
        let Conv2dConfig { inputs, outputs, kernel, config, form, output_padding, .. } =
            self.options;
        let ConvConfig { stride, padding, .. } = config;
        let side = |side: usize| match form {
            Form::Transposed => ((side - 1) * stride + kernel + output_padding)
                .checked_sub(2 * padding)
                .filter(|&side| side > 0),
            _ => (side + 2 * padding).checked_sub(kernel).map(|room| room / stride + 1),
        };
        let [rows, channels, height, width] = x.0.dims;
        let name = &self.param.name;
        assert!(channels == inputs, "`{name}` takes {inputs} channels, and got {x:?}");
        match side(height).zip(side(width)) {
            Some((height, width)) => [rows, outputs, height, width],
            None => panic!("`{name}` has a kernel of {kernel}, which is too large for {x:?}"),
        }
    }

    fn convolve(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dims: Dims) -> Tensor {
        let is_transposed = self.options.form == Form::Transposed;
        let op = Op::Conv { config: self.options.config, scale: self.scale, is_transposed };
        let bias = bias.map(|bias| bias * self.options.lr_multiplier);
        x.combine(op, &Vec::from_iter([weight].into_iter().chain(&bias)), dims)
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Tensor {
        let is_transposed = self.options.form == Form::Transposed;
        let x = &if self.options.form == Form::Linear { x.flatten() } else { x.clone() };
        let dims = self.output_dims(x);
        trace::count_conv();

        if let Some([u, v]) = self.singular_vectors.clone() {
            let norm = SpectralNorm { weight: self.param.clone(), u, v, is_transposed };
            let weight = self.weight.map(Op::SpectralNorm(norm.into()));
            trace::note(|step| step.effects.push(weight.clone()));
            return self.convolve(x, &weight, self.bias.as_ref(), dims);
        }

        if self.options.is_standardized {
            let own @ [outputs, inputs, kernel, _] = self.weight.0.dims;
            let filters = self.weight.reshape_all([1, outputs, inputs, kernel * kernel]);
            let weight = super::instance_norm(&filters).reshape_all(own);
            return self.convolve(x, &weight, self.bias.as_ref(), dims);
        }

        // A ReLU keeps its output for backward, so joining two would be a second copy of both.
        if matches!(x.0.op, Op::Cat(Axis::Channels))
            && x.0.inputs.iter().all(|part| matches!(part.0.op, Op::LeakyRelu(_)))
            && x.0.elements() > self.weight.0.elements()
            && !trace::is_for_any_size()
            && let [first, second] = x.bypass()
        {
            let split = first.shape()[0];
            let part = |inputs| self.weight.narrow(usize::from(!is_transposed), inputs);
            return self.convolve(first, &part(0..split), self.bias.as_ref(), dims)
                + self.convolve(second, &part(split..self.options.inputs), None, dims);
        }
        self.convolve(x, &self.weight, self.bias.as_ref(), dims)
    }
}
