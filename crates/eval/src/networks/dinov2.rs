//! DINOv2 (Oquab et al., 2023) up to its class token, with the weights of `transformers`.
//!
//! Tokens are `[features, 1, tokens]`, so that a linear layer is a 1×1 convolution. Layers are called
//! outside any module, where mixed precision leaves them alone.

use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_fit::DINOV2;
use gantrain_graph::nn::{Module, VarBuilder, conv2d, pixel_norm};
use gantrain_graph::{Init, Param, Tensor};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::files::read_small_text;
use gantrain_weights::WeightFile;
use serde::Deserialize;

use super::{Loaded, params_of, standardized};
use crate::pipeline::Runner;

const SIDE: usize = 224;
const BATCH: usize = 4;
/// No recipe's weight starts with this.
const PREFIX: &str = ":dinov2";
const POSITIONS: &str = "embeddings.position_embeddings";
const CLASS_TOKEN: &str = "embeddings.cls_token";

/// What `config.json` says.
#[derive(Deserialize)]
pub struct Shape {
    model_type: String,
    hidden_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    mlp_ratio: usize,
    patch_size: usize,
    layer_norm_eps: f64,
    hidden_act: String,
    #[serde(default)]
    use_swiglu_ffn: bool,
}

impl Shape {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem: &dyn std::fmt::Display| {
            bad_input!(
                "{} is not the config of DINOv2 small, base or large: {problem}. Set `eval.dinov2` to a model such as facebook/dinov2-large",
                path.display()
            )
        };
        let shape: Self =
            serde_json::from_str(&read_small_text(path)?).map_err(|own| refuse(&own))?;
        let is_sound = (1..=8192).contains(&shape.hidden_size)
            && shape.hidden_size.is_multiple_of(shape.num_attention_heads)
            && (1..=128).contains(&shape.num_hidden_layers)
            && (1..=16).contains(&shape.mlp_ratio)
            && SIDE.is_multiple_of(shape.patch_size)
            && shape.layer_norm_eps > 0.0;
        match &*shape.model_type {
            "dinov2" if shape.use_swiglu_ffn || shape.hidden_act != "gelu" => {
                Err(refuse(&"its layers do not use GELU"))
            }
            "dinov2" if is_sound => Ok(shape),
            "dinov2" => Err(refuse(&"its sizes are out of range")),
            other => Err(refuse(&format!("its `model_type` is {other}"))),
        }
    }
}

pub struct Dinov2 {
    shape: Shape,
    file: WeightFile,
    /// The side of the grid of positions that it was trained with.
    stored_grid: usize,
}

impl Dinov2 {
    pub fn new(shape: Shape, file: WeightFile) -> Result<Self> {
        let positions = file.tensors.get(POSITIONS).and_then(|entry| entry.shape.get(1));
        let stored_grid = positions.map_or(1, |count| count.saturating_sub(1).isqrt().max(1));
        let network = Self { shape, file, stored_grid };
        let width = network.features();
        for param in network.params() {
            let key = key_of(&param);
            let expected = match key {
                POSITIONS => vec![1, 1 + stored_grid * stored_grid, width],
                CLASS_TOKEN => vec![1, 1, width],
                _ => param.shape.clone(),
            };
            if network.file.tensors.get(key).is_none_or(|entry| entry.shape != expected) {
                return Err(bad_input!(
                    "{} does not hold the DINOv2 of its config.json: `{key}` is missing, or not {expected:?}",
                    network.file.path.display()
                ));
            }
        }
        Ok(network)
    }

    pub fn features(&self) -> usize {
        self.shape.hidden_size
    }

    fn grid(&self) -> usize {
        SIDE / self.shape.patch_size
    }

    fn params(&self) -> Vec<Param> {
        params_of(&[self.forward(&Tensor::from_fn([3, SIDE, SIDE], |_, _| 0.0))])
    }

    pub(super) fn load(&self, loaded: &mut Loaded) -> Result<()> {
        self.params().iter().try_for_each(|param| {
            let key = key_of(param);
            loaded.add(param, &self.file, key, &|stored, index| match key {
                POSITIONS => self.position(stored, index),
                _ => stored(index),
            })
        })
    }

    /// One value of the position embeddings, which are resized to this grid as PyTorch's bicubic
    /// mode does it.
    fn position(&self, stored: &dyn Fn(usize) -> f64, index: usize) -> f64 {
        let (grid, from) = (self.grid(), self.stored_grid);
        let (feature, token) = (index / (1 + grid * grid), index % (1 + grid * grid));
        let Some(cell) = token.checked_sub(1) else { return stored(feature) };
        let taps = |place: usize| {
            let source = (place as f64 + 0.5) * from as f64 / grid as f64 - 0.5;
            [-1.0, 0.0, 1.0, 2.0].map(|offset| {
                let at = source.floor() + offset;
                ((at.max(0.0) as usize).min(from - 1), cubic((source - at).abs()))
            })
        };
        let row = |y: usize| {
            let value = |(x, tap)| tap * stored((1 + y * from + x) * self.features() + feature);
            taps(cell % grid).map(value).iter().sum::<f64>()
        };
        taps(cell / grid).map(|(y, tap)| tap * row(y)).iter().sum()
    }

    /// The features of each image, concatenated.
    pub fn describe(&self, runner: &mut Runner, images: &[ChwImage]) -> Result<Vec<f32>> {
        let mut features = Vec::new();
        for batch in images.chunks(BATCH) {
            let planes: Vec<Vec<f32>> = runner.retry("resizing the pictures", |device| {
                device
                    .reserve_on_host((size_of::<f32>() * images.len() * self.features()) as u64)?;
                let planes = batch.iter().flat_map(|image| [0, 1, 2].map(|colour| (image, colour)));
                let resize = |(image, colour): (&ChwImage, usize)| {
                    image.resized_plane(colour.min(image.dims[0] - 1), [SIDE; 2], device)
                };
                planes.map(resize).collect()
            })?;
            let planes = Rc::new(planes);
            let output = || {
                let (planes, area) = (planes.clone(), SIDE * SIDE);
                let pixel = move |sample: usize, index: usize| {
                    f64::from(planes[3 * sample + index / area][index % area])
                };
                vec![self.forward(&Tensor::from_fn([3, SIDE, SIDE], pixel))]
            };
            features.extend(runner.infer(DINOV2, batch.len(), &output)?.concat());
        }
        Ok(features)
    }

    fn forward(&self, images: &Tensor) -> Tensor {
        let Shape { hidden_size: width, num_attention_heads: heads, patch_size, .. } = self.shape;
        let vb = VarBuilder::new().pp(PREFIX);
        let tokens = 1 + self.grid().pow(2);
        let weight = |vb: &VarBuilder, name: &str| vb.get(&[width], name, Init::Default);
        let linear = |x: &Tensor, outputs: usize, vb: VarBuilder| {
            let inputs = x.shape()[0];
            conv2d(inputs, outputs, 1).stored_as(&[outputs, inputs]).build(vb).forward(x)
        };
        let layer_norm = |x: &Tensor, vb: VarBuilder| {
            let shares = Tensor::from_fn([1, 1, width], move |_, _| (width as f64).recip());
            let mean = shares.matmul(&x.reshape([1, width, x.shape()[2]]));
            let unit = pixel_norm(&(x - mean), self.shape.layer_norm_eps);
            unit.scale_shift(&weight(&vb, "weight"), &weight(&vb, "bias"))
        };
        let attention = |x: &Tensor, vb: VarBuilder| {
            let [queries, keys, values] = ["query", "key", "value"].map(|name| {
                linear(x, width, vb.pp("attention").pp(name)).reshape([
                    heads,
                    width / heads,
                    tokens,
                ])
            });
            let scores = queries.transpose().matmul(&keys) / ((width / heads) as f64).sqrt();
            let attended = values.matmul(&scores.softmax(3).transpose());
            linear(&attended.reshape([width, 1, tokens]), width, vb.pp("output.dense"))
        };

        let patches = conv2d(3, width, patch_size).stride(patch_size);
        let patches = patches.build(vb.pp("embeddings.patch_embeddings.projection"));
        let patches = patches.forward(&standardized(images)).reshape([width, 1, tokens - 1]);
        let mut x = Tensor::cat(&[&weight(&vb, CLASS_TOKEN), &patches], 3)
            + vb.get(&[width, 1, tokens], POSITIONS, Init::Default);
        for layer in 0..self.shape.num_hidden_layers {
            let vb = vb.pp("encoder.layer").pp(layer);
            let attended = attention(&layer_norm(&x, vb.pp("norm1")), vb.pp("attention"));
            x = x + attended * weight(&vb, "layer_scale1.lambda1");
            let inner = width * self.shape.mlp_ratio;
            let hidden = linear(&layer_norm(&x, vb.pp("norm2")), inner, vb.pp("mlp.fc1")).gelu();
            x = x + linear(&hidden, width, vb.pp("mlp.fc2")) * weight(&vb, "layer_scale2.lambda1");
        }
        layer_norm(&x.narrow(3, 0..1), vb.pp("layernorm"))
    }
}

fn key_of(param: &Param) -> &str {
    &param.name[PREFIX.len() + 1..]
}

/// The cubic convolution kernel with a = −0.75.
fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance {
        ..=1.0 => ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0,
        _ => A * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}
