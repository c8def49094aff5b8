//! A script that trains with denoising-diffusion-pytorch's `Unet`, `GaussianDiffusion` and `Trainer`.

use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_host::error::bad_input;
use py_literal::Value as Literal;
use toml_edit::Value;

use super::Draft;
use super::KeyUse::{self, ConfigKey, Unused};
use super::python::{Argument, Script};

const METRICS: KeyUse = Unused("`[eval]` chooses the metrics");
const KEY_USES: &[(&str, KeyUse)] = &[
    ("dim", ConfigKey("model.width")),
    ("dim_mults", ConfigKey("model.multipliers")),
    ("channels", ConfigKey("model.channels")),
    ("dropout", ConfigKey("model.dropout")),
    ("attn_heads", ConfigKey("model.attention_heads")),
    ("attn_dim_head", ConfigKey("model.attention_head_size")),
    ("resnet_block_groups", ConfigKey("model.groups")),
    ("flash_attn", Unused("it changes only the speed")),
    ("image_size", ConfigKey("model.resolution")),
    ("timesteps", ConfigKey("diffusion.timesteps")),
    ("sampling_timesteps", ConfigKey("sample.timesteps")),
    ("ddim_sampling_eta", ConfigKey("sample.eta")),
    ("objective", ConfigKey("diffusion.objective")),
    ("beta_schedule", ConfigKey("diffusion.schedule")),
    ("loss_type", ConfigKey("diffusion.loss")),
    ("offset_noise_strength", ConfigKey("diffusion.offset_noise")),
    ("folder", ConfigKey("data.path")),
    ("augment_horizontal_flip", ConfigKey("data.mirror")),
    ("train_lr", ConfigKey("optimizer.learning_rate")),
    ("train_num_steps", ConfigKey("schedule.steps")),
    ("ema_decay", ConfigKey("optimizer.ema_decay")),
    ("ema_update_every", ConfigKey("optimizer.ema_every")),
    ("max_grad_norm", ConfigKey("optimizer.max_grad_norm")),
    ("num_samples", ConfigKey("train.sample_count")),
    ("results_folder", Unused("--out names the run folder")),
    ("convert_image_to", Unused("`model.channels` decides that")),
    ("save_best_and_latest_only", Unused("`train.keep_checkpoints` limits the checkpoints")),
    ("calculate_fid", METRICS),
    ("num_fid_samples", METRICS),
    ("inception_block_idx", METRICS),
];
/// Arguments that gantrain's network has only one value of.
const FIXED: [(&str, &str); 12] = [
    ("self_condition", "false"),
    ("learned_variance", "false"),
    ("learned_sinusoidal_cond", "false"),
    ("random_fourier_features", "false"),
    ("sinusoidal_pos_emb_theta", "10000"),
    ("auto_normalize", "true"),
    ("immiscible", "false"),
    ("p2_loss_weight_gamma", "0"),
    ("init_dim", "None"),
    ("out_dim", "None"),
    ("full_attn", "None"),
    ("schedule_fn_kwargs", "None"),
];
/// Each class, and the names of its positional arguments. The empty ones are the other objects.
const CLASSES: [(&str, &[&str]); 3] =
    [("Unet", &["dim"]), ("GaussianDiffusion", &[""]), ("Trainer", &["", "folder"])];
const OBJECTS: [&str; 4] = ["", "model", "denoise_fn", "diffusion_model"];

/// `processes` is how many of the script a launcher starts.
pub fn import(text: &str, processes: u64) -> Result<Draft> {
    let script = Script::parse(text)?;
    let mut draft = Draft::new("ddpm");
    let mut given = BTreeMap::new();
    for (class, positional) in CLASSES {
        let Some(arguments) = script.call(class)? else {
            if class == "Trainer" {
                draft.warn(
                    "there is no Trainer(...), so training takes gantrain's defaults".to_owned(),
                );
                continue;
            }
            return Err(bad_input!(
                "it has no {class}(...). gantrain imports scripts that use Unet, GaussianDiffusion and Trainer of denoising-diffusion-pytorch; for pix2pix or CycleGAN, give the command line"
            ));
        };
        for (place, Argument { keyword, line, text, value }) in arguments.into_iter().enumerate() {
            let by_place = positional.get(place).filter(|_| !text.starts_with('*'));
            match (keyword.as_deref().or(by_place.copied()), value) {
                (Some(name), _) if OBJECTS.contains(&name) => {}
                (Some(_), Some(Literal::None)) => {}
                (name, value) => match name.zip(value.as_ref().and_then(convert)) {
                    Some((name, value)) => _ = given.insert(name.to_owned(), value),
                    None => draft.warn(format!(
                        "line {line}: `{}{text}` in {class}(...) is not a plain value, and is left out; set it in the config",
                        name.map_or(String::new(), |name| format!("{name} = "))
                    )),
                },
            }
        }
    }
    let is_other = |name: &str| name.ends_with("Diffusion") && name != "GaussianDiffusion";
    if let Some((name, line)) = script.called().find(|(name, _)| is_other(name)) {
        draft.warn(format!(
            "line {line}: gantrain has no {name}. The settings are those of GaussianDiffusion(...)"
        ));
    }
    set_defaults(&mut draft, &given);
    combine(&mut draft, &mut given, processes)?;
    for (name, value) in given {
        match FIXED.iter().find(|(fixed, _)| *fixed == name) {
            Some((_, only)) if value.to_string().trim_end_matches(".0") == *only => {}
            Some(_) => draft
                .warn(format!("{name} = {value} is left out: gantrain's DDPM does not have it")),
            None => draft.follow(KEY_USES, &name, value),
        }
    }
    Ok(draft)
}

/// The package's defaults where they are not gantrain's. Some arguments date a script to 2022.
fn set_defaults(draft: &mut Draft, given: &BTreeMap<String, Value>) {
    draft.set("data.path", "data/images", "a folder of images; or pass --data");
    draft.set("train.sample_count", 25, "the default of num_samples");
    let of_2022 = ["loss_type", "resnet_block_groups", "p2_loss_weight_gamma", "fp16"];
    let Some(sign) = of_2022.into_iter().find(|name| given.contains_key(*name)) else { return };
    draft.remark(format!(
        "{sign} is an argument of the 2022 releases, so the network and the defaults are theirs"
    ));
    let why = "as in the 2022 releases";
    draft.set("model.variant", "group_norm", why);
    draft.set("diffusion.schedule", "cosine", why);
    draft.set("diffusion.objective", "pred_noise", why);
    draft.set("diffusion.loss", "l1", why);
    draft.set("data.crop", true, why);
}

/// Takes the arguments that do not map to one key each.
fn combine(draft: &mut Draft, given: &mut BTreeMap<String, Value>, processes: u64) -> Result<()> {
    let mut count = |name: &str, default: i64| match given.remove(name) {
        Some(value) => {
            value.as_integer().ok_or_else(|| bad_input!("{name} must be a whole number"))
        }
        None => Ok(default),
    };
    let batch =
        count("train_batch_size", 16)?.saturating_mul(count("gradient_accumulate_every", 1)?);
    let every = count("save_and_sample_every", 1000)?;
    let mut flag = |name: &str| given.remove(name).and_then(|value| value.as_bool());
    let copies = if flag("split_batches") == Some(false) { processes as i64 } else { 1 };
    let is_mixed = (flag("amp") == Some(true)) | (flag("fp16") == Some(true));
    let weighs_by_snr = flag("min_snr_loss_weight") == Some(true);
    let source = "train_batch_size times gradient_accumulate_every, over all processes";
    draft.map("train.batch_size", batch.saturating_mul(copies), source);
    draft.map("train.sample_every", every, "save_and_sample_every");
    draft.set("train.checkpoint_every", every, "save_and_sample_every");
    let precision = given.remove("mixed_precision_type").unwrap_or("fp16".into());
    if is_mixed {
        draft.map("train.precision", precision, "amp");
    }
    let gamma = given.remove("min_snr_gamma").unwrap_or(5.into());
    if weighs_by_snr {
        draft.map("diffusion.min_snr_gamma", gamma, "min_snr_loss_weight");
    }
    let mut pair = |name: &str| match given.get(name).and_then(Value::as_array) {
        Some(pair) if pair.len() == 2 => {
            let pair = [0, 1].map(|own| pair.get(own).cloned());
            given.remove(name);
            pair[0].clone().zip(pair[1].clone())
        }
        _ => None,
    };
    if let Some((first, second)) = pair("adam_betas") {
        draft.map("optimizer.beta1", first, "adam_betas");
        draft.set("optimizer.beta2", second, "adam_betas");
    }
    match pair("image_size") {
        Some((height, width)) if height.as_integer() != width.as_integer() => {
            return Err(bad_input!(
                "image_size is not square, and gantrain's DDPM takes only squares"
            ));
        }
        Some((side, _)) => draft.map("model.resolution", side, "image_size"),
        None => {}
    }
    if let Some(folder) = given.get_mut("folder") {
        *folder = folder.as_str().map_or(folder.clone(), |path| draft.portable_path(path).into());
    }
    Ok(())
}

fn convert(literal: &Literal) -> Option<Value> {
    Some(match literal {
        Literal::String(text) => text.into(),
        Literal::Integer(number) => i64::try_from(number).ok()?.into(),
        &Literal::Float(number) => number.into(),
        &Literal::Boolean(flag) => flag.into(),
        Literal::Tuple(items) | Literal::List(items) => {
            items.iter().map(convert).collect::<Option<Value>>()?
        }
        _ => return None,
    })
}
