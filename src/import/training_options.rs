//! The `training_options.json` that stylegan2-ada-pytorch writes into a run's folder.

use anyhow::Result;
use gantrain_host::error::bad_input;
use serde_json::Value as Json;
use toml_edit::Value;

use super::KeyUse::{self, ConfigKey, Unused};
use super::stylegan2::{
    look_at_data, new_draft, set_intervals, set_precision, start_from, unknown_augmentation,
};
use super::{Draft, OWN_READERS};

const SPEED: KeyUse = Unused("it changes only the reference's speed");
const SPLIT: KeyUse = Unused(
    "gantrain splits the batch as memory requires, and the step stays that of the whole batch",
);
const KEY_USES: &[(&str, KeyUse)] = &[
    ("random_seed", ConfigKey("train.seed")),
    ("total_kimg", ConfigKey("schedule.total_kimg")),
    ("batch_size", ConfigKey("train.batch_size")),
    ("ema_kimg", ConfigKey("optimizer.ema_kimg")),
    ("ema_rampup", ConfigKey("optimizer.ema_rampup")),
    ("G_reg_interval", ConfigKey("loss.pl_interval")),
    ("D_reg_interval", ConfigKey("loss.r1_interval")),
    ("augment_p", ConfigKey("augment.p")),
    ("ada_target", ConfigKey("augment.target")),
    ("ada_interval", ConfigKey("augment.interval")),
    ("ada_kimg", ConfigKey("augment.kimg")),
    ("allow_tf32", ConfigKey("train.tf32")),
    ("training_set_kwargs.resolution", ConfigKey("model.resolution")),
    ("training_set_kwargs.max_size", ConfigKey("data.max_images")),
    ("training_set_kwargs.xflip", ConfigKey("data.mirror")),
    ("G_kwargs.z_dim", ConfigKey("model.z_dim")),
    ("G_kwargs.w_dim", ConfigKey("model.w_dim")),
    ("G_kwargs.mapping_kwargs.num_layers", ConfigKey("model.mapping_layers")),
    ("G_kwargs.synthesis_kwargs.channel_base", ConfigKey("model.channel_base")),
    ("G_kwargs.synthesis_kwargs.channel_max", ConfigKey("model.channel_max")),
    ("G_kwargs.synthesis_kwargs.conv_clamp", ConfigKey("model.conv_clamp")),
    ("D_kwargs.architecture", ConfigKey("model.discriminator")),
    ("D_kwargs.mapping_kwargs.num_layers", ConfigKey("model.discriminator_mapping_layers")),
    ("D_kwargs.epilogue_kwargs.mbstd_group_size", ConfigKey("model.mbstd_group_size")),
    ("D_kwargs.block_kwargs.freeze_layers", ConfigKey("optimizer.freeze_layers")),
    ("G_opt_kwargs.lr", ConfigKey("optimizer.learning_rate")),
    ("G_opt_kwargs.betas.0", ConfigKey("optimizer.beta1")),
    ("G_opt_kwargs.betas.1", ConfigKey("optimizer.beta2")),
    ("G_opt_kwargs.eps", ConfigKey("optimizer.epsilon")),
    ("D_opt_kwargs.lr", ConfigKey("optimizer.discriminator_rate")),
    ("loss_kwargs.r1_gamma", ConfigKey("loss.r1_gamma")),
    ("loss_kwargs.pl_weight", ConfigKey("loss.pl_weight")),
    ("loss_kwargs.pl_batch_shrink", ConfigKey("loss.pl_batch_shrink")),
    ("loss_kwargs.pl_decay", ConfigKey("loss.pl_decay")),
    ("loss_kwargs.style_mixing_prob", ConfigKey("loss.style_mixing_prob")),
    ("num_gpus", SPLIT),
    ("batch_gpu", SPLIT),
    ("run_dir", Unused("--out names the run folder")),
    ("metrics", Unused("`eval.every` and `eval.metrics` choose the scores")),
    ("data_loader_kwargs", OWN_READERS),
    ("cudnn_benchmark", SPEED),
    ("training_set_kwargs.random_seed", Unused("gantrain draws its own subset")),
];
/// These are read before the others, or say nothing more.
const READ_APART: [&str; 8] = [
    "class_name",
    "num_fp16_res",
    "fp16_channels_last",
    "snapshot_ticks",
    "training_set_kwargs.path",
    "training_set_kwargs.use_labels",
    "augment_kwargs",
    "resume_pkl",
];
/// gantrain has one setting for both networks. Each is the discriminator's key, and the generator's.
const SHARED: [(&str, &str); 2] =
    [("D_kwargs.", "G_kwargs.synthesis_kwargs."), ("D_opt_kwargs.", "G_opt_kwargs.")];
const AUGMENTATIONS: [&[&str]; 3] = [
    &["xflip", "rotate90", "xint"],
    &["scale", "rotate", "aniso", "xfrac"],
    &["brightness", "contrast", "lumaflip", "hue", "saturation"],
];

pub fn import(text: &str) -> Result<Draft> {
    let options: Json =
        serde_json::from_str(text).map_err(|error| bad_input!("it is not valid JSON: {error}"))?;
    let at = |key: &str| {
        options.pointer(&format!("/{}", key.replace('.', "/"))).filter(|own| !own.is_null())
    };
    let count = |key: &str| at(key).and_then(Json::as_u64);
    match at("G_kwargs.class_name").and_then(Json::as_str) {
        Some("training.networks.Generator") => {}
        Some(name) if name.contains("networks_stylegan") => {
            return Err(bad_input!(
                "it is from StyleGAN3's train.py, and gantrain imports those of stylegan2-ada-pytorch"
            ));
        }
        _ if at("G_args").is_some() => {
            return Err(bad_input!(
                "it is from the TensorFlow code, and gantrain imports those of stylegan2-ada-pytorch"
            ));
        }
        _ => {
            return Err(bad_input!(
                "it is not a training_options.json of stylegan2-ada-pytorch, which has `G_kwargs.class_name`"
            ));
        }
    }
    let mut draft = new_draft();
    let data = at("training_set_kwargs.path")
        .and_then(Json::as_str)
        .ok_or_else(|| bad_input!("it has no `training_set_kwargs.path`; add it"))?;
    let data = draft.portable_path(data);
    draft.map("data.path", data.as_str(), "training_set_kwargs.path");
    let resolution =
        count("training_set_kwargs.resolution").map_or(256, |side| side.min(1 << 16) as usize);
    look_at_data(
        &mut draft,
        &data,
        resolution,
        at("training_set_kwargs.use_labels") == Some(&true.into()),
    )?;
    set_precision(&mut draft, count("G_kwargs.synthesis_kwargs.num_fp16_res") > Some(0));
    set_defaults(&mut draft);
    let batch = count("batch_size").unwrap_or(4);
    set_intervals(
        &mut draft,
        count("network_snapshot_ticks").unwrap_or(50),
        batch,
        "network_snapshot_ticks",
    );
    set_augmentation(&mut draft, at("augment_kwargs"), at("ada_target").is_some())?;

    let mut leaves = Vec::new();
    flatten(String::new(), &options, &mut leaves);
    // Without a seed for the subset, it is just the number of images.
    let has_subset = at("training_set_kwargs.random_seed").is_some();
    leaves.retain(|(key, _)| has_subset || key != "training_set_kwargs.max_size");
    for (key, value) in leaves {
        let twin = SHARED
            .iter()
            .find_map(|(own, other)| at(&format!("{other}{}", key.strip_prefix(own)?)));
        let is_known = KEY_USES.iter().any(|own| own.0 == key);
        match (twin, scalar(value)) {
            _ if value.is_null() || twin == Some(value) => {}
            _ if !is_known && READ_APART.iter().any(|own| key.ends_with(own)) => {}
            (Some(other), _) if !is_known => draft.warn(format!(
                "{key} is {value}, and gantrain takes the generator's {other} for both"
            )),
            (_, scalar) => draft.follow(KEY_USES, &key, scalar),
        }
    }
    let group = count("D_kwargs.epilogue_kwargs.mbstd_group_size").unwrap_or(4);
    if let Some(smaller) = count("batch_gpu").filter(|&size| size < group) {
        draft.set(
            "model.mbstd_group_size",
            smaller as i64,
            "batch_gpu, which is below mbstd_group_size",
        );
    }
    at("resume_pkl").and_then(Json::as_str).map_or(Ok(()), |file| start_from(&mut draft, file))?;
    Ok(draft)
}

/// Where the reference's classes have other defaults than gantrain.
fn set_defaults(draft: &mut Draft) {
    let source = "the reference's default";
    draft.set("train.seed", 0, source);
    draft.set("train.batch_size", 4, source);
    draft.set("model.channel_base", 32768, source);
    draft.set("model.conv_clamp", 0.0, source);
    draft.set("model.mbstd_group_size", 4, source);
    draft.set("loss.r1_gamma", 10.0, source);
    draft.set("optimizer.ema_kimg", 10.0, source);
}

fn set_augmentation(draft: &mut Draft, given: Option<&Json>, is_adaptive: bool) -> Result<()> {
    let given = given.and_then(Json::as_object).into_iter().flatten();
    let chosen = Vec::from_iter(
        given.filter(|(key, value)| *key != "class_name" && value.as_f64() != Some(0.0)),
    );
    if chosen.is_empty() {
        draft.set("augment.mode", "none", "there are no augment_kwargs");
        return Ok(());
    }
    let is_on =
        |name: &&str| chosen.iter().any(|(key, value)| key == name && value.as_f64() == Some(1.0));
    let sets = AUGMENTATIONS.map(|set| set.iter().all(is_on));
    let covered: usize =
        AUGMENTATIONS.iter().zip(sets).map(|(set, is_on)| set.len() * usize::from(is_on)).sum();
    let pipeline = match (sets, covered == chosen.len()) {
        ([true, false, false], true) => "blit",
        ([false, true, false], true) => "geom",
        ([false, false, true], true) => "color",
        ([true, true, false], true) => "bg",
        ([true, true, true], true) => "bgc",
        _ => return Err(unknown_augmentation("`augment_kwargs`")),
    };
    draft.map("augment.pipeline", pipeline, "augment_kwargs");
    draft.set(
        "augment.mode",
        if is_adaptive { "ada" } else { "fixed" },
        "by whether there is an ada_target",
    );
    Ok(())
}

/// Lists the values by their dotted names. Those that are taken as a whole are not opened.
fn flatten<'j>(name: String, value: &'j Json, leaves: &mut Vec<(String, &'j Json)>) {
    let join = |inner: &dyn ToString| {
        format!("{name}{}{}", if name.is_empty() { "" } else { "." }, inner.to_string())
    };
    match value {
        _ if ["metrics", "data_loader_kwargs", "augment_kwargs"].contains(&name.as_str()) => {
            leaves.push((name, value))
        }
        Json::Object(entries) => {
            entries.iter().for_each(|(key, inner)| flatten(join(key), inner, leaves))
        }
        Json::Array(items) => {
            items.iter().enumerate().for_each(|(at, inner)| flatten(join(&at), inner, leaves))
        }
        _ => leaves.push((name, value)),
    }
}

fn scalar(value: &Json) -> Value {
    let number = value.as_i64().map(Value::from).or(value.as_f64().map(Value::from));
    number
        .or(value.as_bool().map(Value::from))
        .unwrap_or_else(|| value.as_str().unwrap_or_default().into())
}
