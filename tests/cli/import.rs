//! `gantrain import`.

use crate::support::{Project, Ran, preset};

const LOFGAN: &str = "model: LoFGAN
data_root: datasets/flower_c8189_s128_data_rgb.npy
batch_size: 8
n_sample_train: 3
num_generate: 10
num_workers: 2
gen: {nf: 32, rate: 0.5}
dis: {nf: 64, n_res_blks: 4, num_classes: 85}
init: kaiming
max_iter: 100_000
lr_gen: &rate 1e-4
lr_dis: *rate
weight_decay: 0.0001
w_adv_g: 1
w_adv_d: 1
w_recon: 0.5
w_cls: 1
w_gp: 10
snapshot_log_iter: 200
snapshot_val_iter: 2000
snapshot_save_iter: 20000
";

const HISD: &str = "total_iterations: 200000
log_iter: 10
image_save_iter: 1000
snapshot_save_iter: 10000
batch_size: 8
lr_gen_mappers: 0.000001
new_size: 128
extractors: &wide {channels: [64, 128, 256, 512, 1024, 2048]}
discriminators: {<<: *wide}
mappers: {pre_channels: [256, 256, 256], post_channels: [256, 256, 256]}
tags:
- name: Bangs
  tag_irrelevant_conditions_dim: 2
  attributes: [{name: with, filename: datasets/Bangs_with.txt}, {name: without, filename: datasets/Bangs_without.txt}]
- name: Eyeglasses
  tag_irrelevant_conditions_dim: 2
  attributes: [{name: with, filename: datasets/Eyeglasses_with.txt}, {name: without, filename: datasets/Eyeglasses_without.txt}]
- name: HairColor
  tag_irrelevant_conditions_dim: 2
  attributes:
  - {name: black, filename: datasets/HairColor_black.txt}
  - {name: blond, filename: datasets/HairColor_blond.txt}
  - {name: brown, filename: datasets/HairColor_brown.txt}
";

/// Every setting, as a run folder records them. Only `data.path` is as the file has it.
pub fn settings(project: &Project, config: &str) -> (toml::Table, toml::Value) {
    project
        .run(&format!("plan {config}.toml --dry-run --steps 1 --data synthetic --memory 2G"))
        .exits(0);
    let own: toml::Table = project.read(&format!("{config}.toml")).parse().unwrap();
    (
        project.read(&format!("runs/{config}/config.toml")).parse().unwrap(),
        own["data"]["path"].clone(),
    )
}

#[test]
fn the_papers_settings_import_to_the_presets() {
    for (name, source, text) in [
        ("lofgan-flowers", "in.yaml", LOFGAN),
        ("hisd-celebahq", "in.yaml", HISD),
        (
            "pix2pix-facades",
            "in.sh",
            "set -ex\npython -u train.py --dataroot datasets/facades --model=pix2pix \\\n --which_direction BtoA --lambda_L1 100 --pool_size 0 --gpu_ids -1 > log\n",
        ),
        (
            "cyclegan-horse2zebra",
            "in.sh",
            "python train.py --datar x --dataroot 'datasets/horse2zebra' --niter 100 --no_dropout; python test.py --dataroot y",
        ),
    ] {
        let project = preset(name);
        project.write(source, format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let ran = project.run(&format!("import {source} --out new.toml")).exits(0);
        assert!(!ran.output.contains("WARNING"), "{}", ran.output);
        assert_eq!(settings(&project, "new"), settings(&project, "run"), "{name}");
    }
}

#[test]
fn every_key_is_mapped_or_reported() {
    let project = Project::new("");
    project.write(
        "in.yaml",
        format!("{LOFGAN}w_reconn: 2\n\"a\\nb\": {{c: 1}}\nempty:\n")
            .replace("w_gp: 10", "w_gp: 7"),
    );
    project
        .run("import in.yaml")
        .exits(0)
        .says("note: gen.nf")
        .says("note: num_workers")
        .says("did you mean w_recon?")
        .says("b.c is not")
        .says("empty has no value");
    assert!(
        project.read("in.toml").contains("penalty_weight = 7 # w_gp")
            && project.read("in.toml").contains("# w_reconn is not")
    );

    let command = "import --out - -- python train.py --dataroot 2024 --batch_size 8 --print_freq 100 --no_flip --lr 1e-3 --colour red blue --lambda_L1 5";
    project
        .run(command)
        .exits(0)
        .says("path = \"2024\"")
        .says("log_every = 13")
        .says("mirror = false")
        .says("learning_rate = 0.001")
        .says("WARNING: --colour")
        .says("WARNING: --lambda_L1");
    Ran::of(project.spawn_words([
        "import",
        "python train.py --dataroot maps --name a/b",
        "--out",
        "configs/",
    ]))
    .exits(0);
    assert!(project.read("configs/a-b.toml").contains(project.path("maps").to_str().unwrap()));
}

#[test]
fn what_cannot_be_imported_is_said_and_writes_nothing() {
    let project = Project::new("mine");
    let bomb = (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
    });
    for (text, message) in [
        (LOFGAN.replace("batch_size: 8", "batch_size: many"), "train.batch_size"),
        (LOFGAN.replace("model: LoFGAN", "model: WaveGAN"), "WaveGAN"),
        (HISD.replace("filename", "file"), "no `filename`"),
        ("tags: 3".to_owned(), "must be a list"),
        ("epochs: 3".to_owned(), "neither LoFGAN nor HiSD"),
        ("a: [".to_owned(), "not a YAML file"),
        (String::new(), "not a YAML file"),
        (bomb, "too large"),
        ("- ".repeat(10_000), "too deeply"),
    ] {
        project.write("in.yaml", text);
        project.run("import in.yaml").exits(2).says(message);
    }
    for (flags, message) in [
        ("--model colorization", "no recipe"),
        ("--n 3", "could be any of"),
        ("--lr", "needs a value"),
        ("--ngf $WIDTH", "shell variable"),
        ("--netG vit", "model.generator"),
    ] {
        project.run(&format!("import -- train.py --dataroot x {flags}")).exits(2).says(message);
    }
    project.run("import ddpm-small --out run.toml").exits(2).says("already exists");
    project.run("import ddpm-small --weights run.toml").exits(2).says("not a whole PyTorch");
    assert_eq!((project.snapshot(".").len(), project.read("run.toml")), (2, "mine".to_owned()));
}

#[test]
fn training_starts_from_imported_weights_that_must_fit_the_networks() {
    let project = preset("pix2pix-small");
    let brief = "--steps 1 --set train.sample_count=1";
    project.run("export run.toml --set train.seed=9 --out weights").exits(0);
    project
        .run("import pix2pix-small --weights weights/G.safetensors --out new.toml")
        .exits(0)
        .says("G.safetensors");
    project.run(&format!("new.toml {brief} --set optimizer.learning_rate=1e-30")).exits(0);
    project.run("export runs/new --out after").exits(0);
    let first_kernel = |file: &str| {
        let file = std::fs::read(project.path(file)).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
        tensors
            .iter()
            .filter(|(_, tensor)| tensor.shape().len() == 4)
            .min_by_key(|(name, _)| *name)
            .unwrap()
            .1
            .data()
            .to_vec()
    };
    assert!(first_kernel("after/G.safetensors") == first_kernel("weights/G.safetensors"));
    assert!(first_kernel("after/D.safetensors") != first_kernel("weights/D.safetensors"));
    project
        .run(&format!("new.toml {brief} --out wider --set model.ngf=32"))
        .exits(2)
        .says("G.safetensors");

    project.write("mine/D.safetensors", "mine");
    let before = project.snapshot(".");
    for (flags, message) in [
        ("--out weights", "started from"),
        ("--out mine", "not a gantrain export"),
        ("--set train.seed=1", "leave out --set"),
    ] {
        project.run(&format!("export runs/new {flags}")).exits(2).says(message);
    }
    assert!(project.snapshot(".") == before);
}
