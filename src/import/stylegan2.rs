//! stylegan2-ada-pytorch's `train.py` commands, and the settings that go with a snapshot.

use std::path::Path;

use anyhow::Result;
use gantrain_data::{Overview, expand_home};
use gantrain_device::{Device, Precision};
use gantrain_host::error::bad_input;
use gantrain_weights::WeightFile;

use super::KeyUse::{self, ConfigKey, Unused};
use super::command_line::typed;
use super::{Draft, OWN_READERS};

const SPEED: KeyUse = Unused("it changes only the reference's speed");
const KEY_USES: &[(&str, KeyUse)] = &[
    ("--data", ConfigKey("data.path")),
    ("--subset", ConfigKey("data.max_images")),
    ("--mirror", ConfigKey("data.mirror")),
    ("--seed", ConfigKey("train.seed")),
    ("--gamma", ConfigKey("loss.r1_gamma")),
    ("--kimg", ConfigKey("schedule.total_kimg")),
    ("--batch", ConfigKey("train.batch_size")),
    ("--aug", ConfigKey("augment.mode")),
    ("--p", ConfigKey("augment.p")),
    ("--target", ConfigKey("augment.target")),
    ("--augpipe", ConfigKey("augment.pipeline")),
    ("--freezed", ConfigKey("optimizer.freeze_layers")),
    ("--allow-tf32", ConfigKey("train.tf32")),
    ("--outdir", Unused("--out names the run folder")),
    ("--metrics", Unused("`eval.every` and `eval.metrics` choose the scores")),
    ("--dry-run", Unused("`gantrain plan` forecasts a run")),
    ("--workers", OWN_READERS),
    ("--nhwc", SPEED),
    ("--nobench", SPEED),
];
const OWN_OPTIONS: [&str; 6] = ["--cfg", "--gpus", "--cond", "--snap", "--resume", "--fp32"];
const OF_STYLEGAN3: [&str; 8] = [
    "--batch-gpu",
    "--cbase",
    "--cmax",
    "--glr",
    "--dlr",
    "--map-depth",
    "--mbstd-group",
    "--tick",
];
const PUBLISHED: [(&str, usize); 5] = [
    ("ffhq256", 256),
    ("ffhq512", 512),
    ("ffhq1024", 1024),
    ("celebahq256", 256),
    ("lsundog256", 256),
];
const IMAGES_PER_TICK: u64 = 4000;

/// What `--cfg` chooses.
struct Preset {
    batch: u64,
    group: u64,
    channel_base: i64,
    rate: f64,
    gamma: f64,
    ema_kimg: f64,
}

/// The reference resumes whichever of a snapshot's layers its settings have, and gantrain all.
pub(super) fn new_draft() -> Draft {
    let mut draft = Draft::new("stylegan2");
    draft.guessed.extend(["model.mapping_layers", "model.channel_base", "model.channel_max"]);
    draft
}

pub fn is_command(words: &[String]) -> bool {
    words
        .iter()
        .filter_map(|word| word.split('=').next())
        .any(|name| ["--outdir", "--kimg", "--cfg"].contains(&name))
}

pub fn command(words: &[String]) -> Result<Draft> {
    let options = parse(words)?;
    let get = |name: &str| options.iter().rfind(|own| own.0 == name).map(|own| own.1);
    if get("--network").is_some() {
        return Err(bad_input!(
            "this command does not train; for pictures, use `gantrain sample FILE.pkl`"
        ));
    }
    let cfg = get("--cfg").unwrap_or("auto");
    let of_stylegan3 = OF_STYLEGAN3.into_iter().find(|name| get(name).is_some());
    if let Some(sign) = of_stylegan3.or(cfg.starts_with("stylegan3").then_some(cfg)) {
        return Err(bad_input!(
            "{sign} belongs to StyleGAN3's train.py, and gantrain imports that of stylegan2-ada-pytorch"
        ));
    }
    let count = |name: &str, default: u64| match get(name).map(str::parse) {
        None => Ok(default),
        Some(Ok(count @ 1..=0xFFFF)) => Ok(count),
        Some(_) => Err(bad_input!("{name} must be a whole number from 1 to 65535")),
    };
    let switch = |name: &str| get(name).map_or(Ok(false), |text| boolean(name, text));
    if get("--aug") == Some("fixed") && get("--p").is_none() {
        return Err(bad_input!("--aug=fixed needs its probability; add --p"));
    }
    let mut draft = new_draft();
    let data = draft.portable_path(
        get("--data").ok_or_else(|| bad_input!("the command has no --data; add it"))?,
    );
    let published = PUBLISHED.into_iter().find(|own| get("--resume") == Some(own.0));
    let usual = match cfg {
        "cifar" => 32,
        "paper512" => 512,
        "paper1024" | "stylegan2" => 1024,
        _ => 256,
    };
    let resolution =
        look_at_data(&mut draft, &data, published.map_or(usual, |own| own.1), switch("--cond")?)?;
    let gpus = count("--gpus", 1)?;
    let preset = apply_preset(&mut draft, cfg, resolution, gpus)?;
    let batch = count("--batch", preset.batch)?;
    if get("--batch").is_some() && batch / gpus < preset.group {
        draft.set(
            "model.mbstd_group_size",
            (batch / gpus).max(1) as i64,
            "each GPU's share of --batch",
        );
    }
    set_intervals(&mut draft, count("--snap", 50)?, batch, "--snap");
    draft.set("train.seed", 0, "the default of --seed");
    set_precision(&mut draft, !switch("--fp32")?);

    for &(name, text) in options.iter().filter(|own| !OWN_OPTIONS.contains(&own.0)) {
        let value = match name {
            "--data" => data.as_str().into(),
            "--mirror" | "--allow-tf32" => boolean(name, text)?.into(),
            "--augpipe" if !["blit", "geom", "color", "bg", "bgc"].contains(&text) => {
                return Err(unknown_augmentation(&format!("--augpipe={text}")));
            }
            _ => typed(text),
        };
        draft.follow(KEY_USES, name, value);
    }
    if let Some(file) = get("--resume").filter(|&own| own != "noresume") {
        fine_tune(&mut draft, "--resume");
        start_from(&mut draft, file)?;
    }
    Ok(draft)
}

/// The settings that `train.py` would choose for fine-tuning this snapshot.
pub fn snapshot(path: &Path) -> Result<Draft> {
    let file = WeightFile::open(path)?;
    let sides = file
        .tensors
        .iter()
        .filter(|own| own.0.ends_with(".noise_const"))
        .filter_map(|own| own.1.shape.first());
    let resolution = sides.copied().max().unwrap_or(256).clamp(8, 1 << 14);
    let mut draft = Draft::new("stylegan2");
    draft.set(
        "data.path",
        "data",
        "a folder or zip of images, relative to this file; or pass --data",
    );
    let batch = apply_preset(&mut draft, "auto", resolution, 1)?.batch;
    set_intervals(&mut draft, 50, batch, "the default of --snap");
    fine_tune(&mut draft, "as for --resume");
    draft.start_from(&[path.to_owned()])?;
    draft.name = path.file_stem().map_or(draft.name, |stem| stem.to_string_lossy().into_owned());
    draft.mapped = 0;
    Ok(draft)
}

fn parse(words: &[String]) -> Result<Vec<(&str, &str)>> {
    let (mut words, mut options) = (words.iter().map(String::as_str).peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (name, value) = match word.split_once('=') {
            _ if ["-n", "--dry-run"].contains(&word) => ("--dry-run", ""),
            _ if !word.starts_with("--") => {
                return Err(bad_input!(
                    "`{word}` in the command is neither an option nor the value of one; quote a value that has spaces"
                ));
            }
            Some(pair) => pair,
            None => (
                word,
                words
                    .next_if(|next| !next.starts_with("--"))
                    .ok_or_else(|| bad_input!("{word} needs a value"))?,
            ),
        };
        // Notebooks write a variable in braces.
        if name != "--outdir" && value.contains(['$', '%', '{']) {
            return Err(bad_input!("{name} {value} has a variable in it; write out its value"));
        }
        options.push((name, value));
    }
    Ok(options)
}

fn boolean(name: &str, text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => Err(bad_input!("{name} must be 1 or 0, and is {text}")),
    }
}

/// Sets what the reference reads from the data, and returns the resolution. `resolution` stands in
/// if the data is not here.
pub(super) fn look_at_data(
    draft: &mut Draft,
    data: &str,
    resolution: usize,
    has_labels: bool,
) -> Result<usize> {
    let path = expand_home(Path::new(""), data.as_ref());
    let (found, source) = if path.exists() {
        let host = Device::unlimited(Precision::F32)?;
        (Overview::of(&path, has_labels, &host)?, "as in the data")
    } else {
        draft.guessed.extend(["model.resolution", "model.channels", "model.classes"]);
        let classes = if has_labels { ", with 10 classes" } else { "" };
        draft.warn(format!("{data} is not here, so it is taken to hold colour images of {resolution} px{classes}. If it does not, import again where it is"));
        (
            Overview { size: [resolution; 2], channels: 3, classes: 10 * usize::from(has_labels) },
            "assumed",
        )
    };
    let [height, width] = found.size;
    let side = 1 << height.min(width).max(8).ilog2();
    if found.size != [side; 2] {
        draft.warn(format!("the first image is {width}x{height}; each is cropped to a square and resized to {side} px"));
    }
    for (key, value) in [
        ("model.resolution", side),
        ("model.channels", found.channels),
        ("model.classes", found.classes),
    ] {
        draft.set(key, value as i64, if value == 0 { "labels are not used" } else { source });
    }
    Ok(side)
}

fn apply_preset(draft: &mut Draft, cfg: &str, resolution: usize, gpus: u64) -> Result<Preset> {
    let row = |batch, group, channel_base, rate, gamma, ema_kimg| Preset {
        batch,
        group,
        channel_base,
        rate,
        gamma,
        ema_kimg,
    };
    let preset = match cfg {
        "stylegan2" => row(32, 4, 32768, 0.002, 10.0, 10.0),
        "paper256" => row(64, 8, 16384, 0.0025, 1.0, 20.0),
        "paper512" => row(64, 8, 32768, 0.0025, 0.5, 20.0),
        "paper1024" => row(32, 4, 32768, 0.002, 2.0, 10.0),
        "cifar" => row(64, 32, 32768, 0.0025, 0.01, 500.0),
        "auto" => {
            let side = resolution as u64;
            let batch = (gpus * (4096 / side).min(32)).min(64).max(gpus);
            let (base, rate) =
                (if side < 512 { 16384 } else { 32768 }, if side < 1024 { 0.0025 } else { 0.002 });
            let gamma = (2 * side * side) as f64 / (10_000 * batch) as f64;
            row(batch, (batch / gpus).min(4), base, rate, gamma, batch as f64 * 10.0 / 32.0)
        }
        _ => {
            return Err(bad_input!(
                "--cfg={cfg} is not one of auto, stylegan2, paper256, paper512, paper1024 and cifar"
            ));
        }
    };
    let source = &format!("--cfg={cfg}");
    let is_shallow = ["auto", "cifar"].contains(&cfg);
    draft.map("train.batch_size", preset.batch as i64, source);
    draft.set("model.mapping_layers", if is_shallow { 2 } else { 8 }, source);
    draft.set("model.channel_base", preset.channel_base, source);
    draft.set("model.mbstd_group_size", preset.group as i64, source);
    draft.set("loss.r1_gamma", preset.gamma, source);
    draft.set("optimizer.learning_rate", preset.rate, source);
    draft.set("optimizer.ema_kimg", preset.ema_kimg, source);
    draft.set("optimizer.ema_rampup", if is_shallow { 0.05 } else { 0.0 }, source);
    if cfg == "cifar" {
        draft.set("model.discriminator", "orig", source);
        draft.set("loss.pl_weight", 0.0, source);
        draft.set("loss.style_mixing_prob", 0.0, source);
        draft.set("schedule.total_kimg", 100_000, source);
    }
    Ok(preset)
}

pub(super) fn set_intervals(draft: &mut Draft, ticks: u64, batch: u64, source: &str) {
    let steps = ticks.saturating_mul(IMAGES_PER_TICK.div_ceil(batch.max(1))).min(1 << 40) as i64;
    for key in ["train.sample_every", "train.checkpoint_every", "train.keep_every"] {
        draft.set(key, steps, &format!("{source}, in steps"));
    }
}

pub(super) fn set_precision(draft: &mut Draft, has_fp16: bool) {
    if has_fp16 {
        draft.remark("the reference computes its four highest resolutions in fp16, and this config everything in f32; see `train.precision`".to_owned());
    }
    draft.set(
        "model.conv_clamp",
        if has_fp16 { 256.0 } else { 0.0 },
        "the reference clamps unless it has --fp32",
    );
}

fn fine_tune(draft: &mut Draft, source: &str) {
    draft.set("augment.kimg", 100.0, source);
    draft.set("optimizer.ema_rampup", 0.0, source);
}

pub(super) fn start_from(draft: &mut Draft, file: &str) -> Result<()> {
    let path = expand_home(Path::new(""), file.replace('\\', "/").as_ref());
    if path.is_file() {
        return draft.start_from(&[path]);
    }
    draft.awaits_weights = Some(format!(
        "training starts from {file}, which is not a file here. Fetch it (the reference's train.py has the addresses of those it knows by name), and import again with --weights FILE"
    ));
    Ok(())
}

pub(super) fn unknown_augmentation(what: &str) -> anyhow::Error {
    bad_input!(
        "{what} asks for augmentations that gantrain does not have; it has blit, geom, color, bg and bgc"
    )
}
