//! Translates a golden case into PGGAN's settings, weights and draws.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use gantrain_graph::{ModelSpec, Param, Step, Tensor};
use gantrain_recipe::Stage;
use serde_json::Value;

use super::schedule::Growth;
use super::settings::{LeastSquares, Loss, Settings, Variant};
use super::stage::{GrowthStage, StepInputs};
use crate::golden::{Case, Computed, Subject, TensorSpec};

struct Golden {
    settings: Settings,
    growth: Growth,
    inputs: StepInputs,
    /// Our name and the case's shape for each weight, by the case's name.
    weights: BTreeMap<String, (String, Vec<usize>)>,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    let mut settings = settings(case)?;
    let growth = growth(case, &settings)?;
    let batch_size = settings.batch_size.at(growth.resolution);
    ensure!(settings.stddev().accepts(batch_size), "the batch does not fall into whole groups");
    let mut real = case.input("images")?;
    let mut mix = Tensor::from_fn([1; 3], |_, _| 0.0);
    if settings.variant == Variant::Wgangp {
        real = GrowthStage::new(&settings, growth).faded(real);
        mix = case.input("mix")?;
    } else {
        // The case gives the noise's strength, in place of the running mean that sets it.
        settings.loss = Loss::LeastSquares(LeastSquares { noise_on_reals: false });
        if let Some(strength) = case.draw::<Option<f64>>("noise_strength")?.filter(|&own| own > 0.0)
        {
            real = real + case.input("noise")? * strength;
        }
    }
    let inputs = StepInputs { real, latents: [case.input("z")?, case.input("z")?], mix };
    let mut names = our_names(case, &settings)?;
    let weights = case.tensors.iter().filter_map(|tensor| {
        Some((tensor.name.clone(), (names.remove(&tensor.name)?, tensor.shape.clone())))
    });
    Ok(Box::new(Golden { settings, growth, inputs, weights: weights.collect() }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        GrowthStage::new(&self.settings, self.growth).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        GrowthStage::new(&self.settings, self.growth).losses(step, &self.inputs)
    }

    fn weight<'p>(
        &self,
        tensor: &TensorSpec,
        params: &'p [Rc<Param>],
    ) -> Result<(&'p Param, Vec<f64>)> {
        let name = &tensor.name;
        let param = params.iter().find(|param| *param.name == self.weights[name].0);
        let param = param.with_context(|| format!("`{name}` is not used"))?;
        let values = tensor.values();
        let len: usize = param.shape.iter().product();
        ensure!(values.len() == len, "`{name}` should be {:?}", param.shape);
        Ok((param, swap_fused_layout(name, values, [param.dims[1], param.dims[0]])))
    }

    fn translate(&self, computed: &mut Computed) {
        let mut ours = std::mem::take(&mut computed.grads);
        computed.grads.extend(self.weights.iter().filter_map(|(name, (own, shape))| {
            let rows_and_columns = [*shape.get(1).unwrap_or(&1), shape[0]];
            Some((name.clone(), swap_fused_layout(name, ours.remove(own)?, rows_and_columns)))
        }));
        computed.drop_prefixes();
        computed.add_input_gradient_norms(self.settings.batch_size.at(self.growth.resolution));
    }
}

fn settings(case: &Case) -> Result<Settings> {
    let translate = |key: &str, value: &Value| {
        let width = value.as_u64().unwrap_or(0);
        let slope = if value == true { 0.2 } else { 0.0 };
        Some(match key {
            "variant" | "resolution" | "latent_size" | "fmap_base" | "fmap_max" | "fmap_decay"
            | "mbstd_group_size" | "fused_scale" | "normalize_latents" => {
                vec![format!("model.{key}={value}")]
            }
            "batch_size" => vec![format!("train.batch_size={value}")],
            "num_channels" | "nc" => vec![format!("model.channels={value}")],
            "nz" => vec![format!("model.latent_size={value}")],
            "ngf" => {
                vec![format!("model.fmap_max={width}"), format!("model.fmap_base={}", 16 * width)]
            }
            "ndf" => vec![
                format!("model.discriminator_fmap_max={width}"),
                format!("model.discriminator_fmap_base={}", 16 * width),
            ],
            "use_wscale" | "flag_wn" => vec![format!("model.equalized_lr={value}")],
            "use_pixelnorm" | "flag_pixelwise" => vec![format!("model.pixel_norm={value}")],
            "use_leakyrelu" | "flag_leaky" => vec![format!("model.leaky_slope={slope}")],
            "flag_tanh" => vec![format!("model.tanh_output={value}")],
            "flag_sigmoid" => vec![format!("model.sigmoid_scores={value}")],
            "flag_norm_latent" => vec![format!("model.normalize_latents={value}")],
            "wgan_lambda" => vec![format!("loss.penalty_weight={value}")],
            "wgan_epsilon" => vec![format!("loss.drift_weight={value}")],
            "wgan_target" => vec![format!("loss.penalty_target={value}")],
            "flag_bn" if value == false => vec![],
            _ => return None,
        })
    };
    case.settings(translate, Settings::read)
}

/// A network fades if the case lists its old RGB layer.
fn growth(case: &Case, settings: &Settings) -> Result<Growth> {
    case.allow_draws(&["alpha", "alpha_gen", "alpha_dis", "noise_strength"])?;
    let fade = |network: &str, own_key: &str| {
        let is_rgb_bias = |name: &str| {
            name.starts_with(network)
                && name.ends_with(".bias")
                && name.to_lowercase().contains("rgb")
        };
        let fading = case.tensors.iter().filter(|tensor| is_rgb_bias(&tensor.name)).count() > 1;
        let alpha = case.draws.get(own_key).or(case.draws.get("alpha")).and_then(Value::as_f64);
        fading.then(|| alpha.context("the case fades but has no alpha")).transpose()
    };
    Ok(Growth {
        resolution: settings.model.resolution,
        generator_fade: fade("gen.", "alpha_gen")?,
        discriminator_fade: fade("dis.", "alpha_dis")?,
    })
}

/// Our name for each of the case's parameters.
fn our_names(case: &Case, settings: &Settings) -> Result<BTreeMap<String, String>> {
    let theirs = case
        .tensors
        .iter()
        .map(|tensor| tensor.name.as_str())
        .filter(|name| !name.starts_with("input."));
    if settings.variant == Variant::Wgangp {
        return Ok(theirs
            .map(|name| (name.to_owned(), name.replace("_up.", ".").replace("_down.", ".")))
            .collect());
    }
    let layers: BTreeSet<_> = theirs.clone().filter_map(numbered_layer).collect();
    let translate = |name: &str| {
        let (block, number) = numbered_layer(name)?;
        // Options shift a layer's number in its block, but never the layers' order.
        let place = layers.iter().filter(|layer| layer.0 == block && layer.1 < number).count();
        let network = name.get(..4)?;
        let kind = name.rsplit('.').next()?;
        let (side, layer) = variant_layer(block, place, settings.model.resolution)?;
        Some(format!("{network}{side}x{side}.{layer}.{kind}"))
    };
    theirs
        .map(|name| {
            Ok((
                name.to_owned(),
                translate(name).with_context(|| format!("cannot place `{name}`"))?,
            ))
        })
        .collect()
}

/// Splits `<block>.<number>.conv.weight` and the like.
fn numbered_layer(name: &str) -> Option<(&str, usize)> {
    let layer = name.rsplit_once('.')?.0.trim_end_matches(".conv").trim_end_matches(".linear");
    let (block, number) = layer.rsplit_once('.')?;
    Some((block, number.parse().ok()?))
}

fn variant_layer(block: &str, place: usize, resolution: usize) -> Option<(usize, &'static str)> {
    let rgb_side = if block.contains("low_resl") { resolution / 2 } else { resolution };
    let (side, layers): (_, &[_]) = match block {
        _ if block.contains("to_rgb") => (rgb_side, &["ToRGB"]),
        _ if block.contains("from_rgb") => (rgb_side, &["FromRGB"]),
        "gen.model.first_block" => (4, &["Dense", "Conv"]),
        "dis.model.last_block" => (4, &["Conv", "Dense0", "Dense1"]),
        _ if block.contains("concat_block") => (resolution, &["Conv0", "Conv1"]),
        _ => (
            block.split(['_', 'x', '.']).filter_map(|part| part.parse().ok()).max()?,
            &["Conv0", "Conv1"],
        ),
    };
    Some((side, layers.get(place)?))
}

/// The fused upsampling layer stores its kernel flipped, with the channel axes swapped. Given the
/// shape of `values`, this converts either way.
fn swap_fused_layout(name: &str, values: Vec<f64>, [rows, columns]: [usize; 2]) -> Vec<f64> {
    if !name.ends_with("_up.weight") {
        return values;
    }
    let source =
        |index: usize| values[(index / 9 % rows * columns + index / 9 / rows) * 9 + 8 - index % 9];
    (0..values.len()).map(source).collect()
}
