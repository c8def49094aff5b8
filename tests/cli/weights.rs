//! Initial weights as people have them: under prefixes, and trained with other settings.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::Project;

const PIX2PIX: &str = r#"recipe = "pix2pix"
data = { path = "synthetic", load_size = 16, crop_size = 16 }
model = { generator = "resnet_1blocks", discriminator = "pixel", ndf = 2 }
"#;
const DDPM: &str = r#"recipe = "ddpm"
data = { path = "synthetic" }
model = { resolution = 8, width = 8, multipliers = [1] }
train = { batch_size = 1, sample_count = 1 }
"#;

/// Joins files under prefixes, with some more vectors.
fn join(project: &Project, name: &str, parts: &[(&str, &str)], more: &[(&str, Vec<f32>)]) {
    let files = Vec::from_iter(parts.iter().map(|(_, file)| fs::read(project.path(file)).unwrap()));
    let files = Vec::from_iter(files.iter().map(|file| SafeTensors::deserialize(file).unwrap()));
    let renamed = files.iter().zip(parts).flat_map(|(file, (prefix, _))| {
        file.iter().map(move |(name, tensor)| (format!("{prefix}{name}"), tensor))
    });
    let bytes = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|own| own.to_le_bytes()));
    let more = Vec::from_iter(more.iter().map(|(name, values)| (name, bytes(values))));
    let more = more.iter().map(|(name, bytes)| {
        (name.to_string(), TensorView::new(Dtype::F32, vec![bytes.len() / 4], bytes).unwrap())
    });
    project.write(name, safetensors::serialize(renamed.chain(more), None).unwrap());
}

#[test]
fn prefixes_are_seen_through_and_a_mismatch_is_adopted_or_named() {
    let project = Project::new(PIX2PIX);
    let trained = "--set model.ngf=3 --set model.norm=instance --set model.dropout=false";
    project.run(&format!("export run.toml {trained} --set train.seed=9 --out w")).exits(0);
    let prefixes = ["state_dict.generator.module._orig_mod.", "state_dict.critic."];
    join(
        &project,
        "all",
        &[(prefixes[0], "w/G.safetensors"), (prefixes[1], "w/D.safetensors")],
        &[],
    );
    let from = "--set train.initial_weights=['all']".replace('\'', "\"");
    project.run(&format!("export run.toml {from} --out again")).exits(0).says("model.ngf = 3");
    for network in ["G", "D"] {
        let files = ["w", "again"]
            .map(|own| fs::read(project.path(&format!("{own}/{network}.safetensors"))).unwrap());
        let [before, after] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
        assert!(before.iter().all(|(name, tensor)| after.tensor(name).unwrap() == tensor));
    }
    let refusal = project.run(&format!("sample run.toml {from} --set model.norm=batch")).exits(2);
    refusal.says("It fits with `model.norm = \"instance\"`");
}

#[test]
fn a_diffusion_checkpoints_own_network_process_and_ema_are_kept() {
    let project = Project::new(DDPM);
    for seed in [1, 2] {
        let flags = format!("--set model.variant=group_norm --set train.seed={seed}");
        project.run(&format!("export run.toml {flags} --out {seed}")).exits(0);
    }
    let betas = Vec::from_iter((0..50).map(|t| (0.1 + 19.9 * t as f32 / 49.0) / 50.0));
    let parts =
        [("model.model.", "1/unet.safetensors"), ("ema.ema_model.model.", "2/unet.safetensors")];
    let more =
        [("model.betas", betas), ("model.loss_weight", vec![1.0; 50]), ("ema.step", vec![5e4])];
    join(&project, "model.pt", &parts, &more);
    project.write(
        "run.toml",
        DDPM.replace("sample_count = 1", "sample_count = 1, initial_weights = [\"model.pt\"]"),
    );
    let differing = project.run("sample run.toml --set diffusion.schedule=cosine").exits(0);
    differing
        .says("WARNING: the initial weights were trained with `diffusion.schedule = \"linear\"`");

    project.run("run.toml --steps 1").exits(0);
    let config = project.read("runs/run/config.toml");
    for line in [
        "variant = \"group_norm\"",
        "timesteps = 50",
        "schedule = \"linear\"",
        "objective = \"pred_noise\"",
    ] {
        assert!(config.contains(line), "{line}");
    }
    project.run("export runs/run --out after").exits(0);
    let [weights, average, after] = ["1/unet", "2/unet", "after/unet_ema"].map(|name| {
        let file = fs::read(project.path(&format!("{name}.safetensors"))).unwrap();
        let bias = SafeTensors::deserialize(&file).unwrap().tensor("final_conv.bias").unwrap();
        f32::from_le_bytes(*bias.data().first_chunk().unwrap())
    });
    assert!((after - (0.995 * average + 0.005 * weights)).abs() < 1e-5);
    fs::remove_file(project.path("model.pt")).unwrap();
    project.run("run.toml --steps 2").exits(0).says("resuming");
}

/// The file is `torch.save({"bias": torch.zeros(1)}, NAME)`.
#[test]
fn a_pytorch_file_loads_whatever_it_was_called() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/weights/a_name_of_21_letters_.pth");
    let project = Project::new(PIX2PIX);
    fs::copy(file, project.path("G.pth")).unwrap();
    project.run("import pix2pix-small --weights G.pth").exits(2).says("its first tensor is `bias`");
}

#[test]
fn twin_networks_are_told_apart_by_name_or_else_with_a_warning() {
    let project = Project::new(&PIX2PIX.replace("pix2pix", "cyclegan"));
    project.run("export run.toml --out w").exits(0);
    let sample = |name: &str, prefixes: &[&str]| {
        let parts = Vec::from_iter(prefixes.iter().map(|&own| (own, "w/G_A.safetensors")));
        join(&project, name, &parts, &[]);
        project.run(&format!("sample run.toml --set train.initial_weights=[\"{name}\"]")).exits(0)
    };
    for name in ["g_b", "IMG_AUG_net_G_B"] {
        sample(name, &[""]).says(&format!("G_B starts from {}\n", project.path(name).display()));
    }
    sample("paper", &["F.", "G."]).says("`G.` fits G_B too").says("`F.` fits G_A too");
}
