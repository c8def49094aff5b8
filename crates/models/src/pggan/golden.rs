//! Translates a golden case into PGGAN's settings, weights and draws.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use gantrain_device::Device;
use gantrain_engine::{Attempt, Outcome, RunMode, State, StateEntry};
use serde_json::Value;

use super::discriminator::DIS;
use super::generator::GEN;
use super::schedule::Growth;
use super::settings::{Loss, Settings, Variant};
use super::stage::{Draws, GrowthStage};
use crate::golden::{Case, Computed, PlanFor, plans_of};

pub fn compute(case: &Case, phase: &str, device: &Device, plan_for: PlanFor) -> Result<Computed> {
    let settings = settings(case)?;
    let growth = growth(case, &settings)?;
    let stage = GrowthStage::new(&settings, growth);
    let names = our_names(case, &settings)?;
    let state = state(case, &names, &stage, device)?;

    let batch_size = settings.batch_size.at(growth.resolution);
    let input = |name: &str| {
        let values = case
            .tensors
            .iter()
            .find(|tensor| tensor.name == name)
            .map(|tensor| tensor.values())
            .unwrap_or_default();
        move |sample: usize, index: usize| values[sample * values.len() / batch_size + index]
    };
    let draws = Draws {
        images: &input("input.images"),
        latents: &input("input.z"),
        mix: &input("input.mix"),
        noise: &input("input.noise"),
        noise_strength: case.draws.get("noise_strength").and_then(Value::as_f64).unwrap_or(0.0),
        blur: growth
            .generator_fade
            .filter(|_| settings.variant == Variant::Wgangp)
            .map(|alpha| 1.0 - alpha),
    };

    let plans = plans_of(plan_for);
    let run = |observe: bool| {
        let start = |network| {
            Attempt::new(device, &state, &plans, RunMode::Training { network }, batch_size)
        };
        let attempt = start(if phase == "generator" { GEN } else { DIS });
        let mut attempt = if observe { attempt.observing() } else { attempt };
        match (phase, &settings.loss) {
            ("discriminator", _) => drop(stage.discriminator_losses(&mut attempt, &draws)?),
            ("generator", _) => stage.networks.fool(&mut attempt, draws.latents)?,
            ("penalty", Loss::Wasserstein(loss)) => {
                let real = stage.networks.reals(&mut attempt, draws.images, draws.blur)?;
                let (fake, _) = stage.networks.judge_fakes(&mut start(DIS), draws.latents)?;
                stage.networks.penalise(&mut attempt, loss, real, fake, draws.mix)?;
            }
            _ => bail!("there is no such phase"),
        }
        Ok(attempt.finish()?)
    };
    // Observing keeps arrays alive, which changes what a card fuses. So the rest comes from a run without.
    let outputs = run(true)?.observed(device);
    Ok(in_their_terms(&run(false)?, outputs, case, &names, device))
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
        generator_fade: fade(GEN, "alpha_gen")?,
        discriminator_fade: fade(DIS, "alpha_dis")?,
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
        let (network, kind) = (name.get(..4)?, name.rsplit('.').next()?);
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

fn state(
    case: &Case,
    names: &BTreeMap<String, String>,
    stage: &GrowthStage,
    device: &Device,
) -> Result<State> {
    let (mut state, params) = (State::default(), stage.networks.params());
    for tensor in case.tensors.iter().filter(|tensor| names.contains_key(&tensor.name)) {
        let ours = &names[&tensor.name];
        let param = params
            .iter()
            .find(|param| *param.name == **ours)
            .with_context(|| format!("`{}` is not used", tensor.name))?;
        let values =
            swap_fused_layout(&tensor.name, tensor.values(), [param.dims[1], param.dims[0]]);
        ensure!(
            values.len() == param.shape.iter().product::<usize>(),
            "`{}` should be {:?}",
            tensor.name,
            param.shape
        );
        let array =
            device.generate(StateEntry::dims_for(&param.shape), |_, index| values[index])?.into();
        state.weights.insert(ours.clone(), StateEntry { shape: param.shape.clone(), array });
    }
    match params.iter().find(|param| !state.weights.contains_key(&*param.name)) {
        Some(missing) => bail!("the case has no tensor for `{}`", missing.name),
        None => Ok(state),
    }
}

fn in_their_terms(
    outcome: &Outcome,
    outputs: BTreeMap<String, Vec<f64>>,
    case: &Case,
    names: &BTreeMap<String, String>,
    device: &Device,
) -> Computed {
    let losses = outcome.losses.iter().map(|(name, &value)| (name.to_string(), value)).collect();
    let mut gradients = outcome.gradient_values(device);
    let grads = case.tensors.iter().filter_map(|tensor| {
        let values = gradients.remove(names.get(&tensor.name)?)?;
        Some((
            tensor.name.clone(),
            swap_fused_layout(
                &tensor.name,
                values,
                [*tensor.shape.get(1).unwrap_or(&1), tensor.shape[0]],
            ),
        ))
    });
    let mut computed = Computed { losses, outputs, grads: grads.collect() };
    computed.drop_prefixes();
    computed.add_input_gradient_norms(case.batch_size().unwrap());
    computed
}
