//! The papers' metrics and protocols. `tests/perceptual/make.py` has scored the same files with the
//! public implementations.

use std::path::Path;

use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::support::{Project, Ran, TINY, preset};

const NETWORKS: &str = "--set eval.dinov2=p/dinov2 --set eval.vgg=p/vgg.safetensors";

fn with_fixtures(project: Project) -> Project {
    project.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/perceptual"), "p");
    project
}

fn scores(ran: Ran) -> Value {
    ran.exits(0).output.lines().last().unwrap().parse().unwrap()
}

#[test]
fn two_folders_score_as_in_transformers_lpips_prdc_and_scikit_image() {
    let project = with_fixtures(Project::new(""));
    let expected: Value = project.read("p/expected.json").parse().unwrap();
    let all =
        "fd_dinov2,precision,recall,lpips,psnr,ssim --features dinov2 --set eval.neighbours=1";
    let command = format!("eval --real p/real --fake p/fake --json --metrics {all} {NETWORKS}");
    let found = scores(project.run(&format!("{command} --save-features saved")));
    for (metric, score) in expected.as_object().unwrap() {
        let ratio = found[metric].as_f64().unwrap() / score.as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-4, "{found} against {expected}");
    }
    assert!(found["pairs"] == 10 && found["real"] == 10 && found["neighbours"] == 1);
    assert_eq!(found["weights"]["vgg"]["sha256"].as_str().unwrap().len(), 64);
    assert_eq!(project.snapshot("saved").len(), 2);
    project.run(&format!("{command} --save-features saved")).exits(2).says("would be overwritten");

    let same = scores(project.run(&command.replace("p/fake", "p/real")));
    assert!(same["psnr"] == 100.0 && same["lpips"] == 0.0 && same["recall"] == 1.0, "{same}");
}

#[test]
fn folders_that_cannot_be_compared_are_refused_with_the_cause() {
    let project = with_fixtures(Project::new(""));
    let eval = |rest: &str| project.run(&format!("eval --real p/real {rest}")).exits(2);
    project.write("other/x.png", std::fs::read(project.path("p/fake/0.png")).unwrap());
    eval("--fake other --metrics psnr").says("nothing called x");
    eval(&format!("--fake other --metrics fd_dinov2 {NETWORKS}")).says("at least 2");
    project.write("small/0.png", "");
    eval("--fake small --metrics ssim").says("small");
    RgbImage::new(5, 5).save(project.path("small/0.png")).unwrap();
    eval("--fake small --metrics ssim").says("is 22x19").says("is 5x5");
    eval("--fake small").says("SWD compares pictures of one size");
    eval("--fake missing").says("missing");
    eval("--fake p/fake --set eval.count=1").says("eval.count");
    eval("--fake p/fake --protocol few-shot").says("pooled");
    eval("--fake p/fake --metrics lpips --set eval.vgg=p/dinov2").says("not VGG-16");
    eval("--fake p/fake --metrics fd_dinov2 --dinov2 ./nowhere").says("no such folder");
    let config = project.read("p/dinov2/config.json");
    project.write("p/dinov2/config.json", config.replace("layers\": 2", "layers\": 3"));
    eval("--fake p/fake --metrics fd_dinov2 --dinov2 p/dinov2").says("encoder.layer.2");
    project.write("p/dinov2/config.json", config.replace("heads\": 2", "heads\": 0"));
    eval("--fake p/fake --metrics fd_dinov2 --dinov2 p/dinov2").says("out of range");
}

#[cfg(unix)]
#[test]
fn a_model_comes_from_the_hub_once_or_from_its_clients_cache() {
    let project = with_fixtures(Project::new(""));
    let with_curl = |script: &str, model: &str| {
        project.write("bin/curl", format!("#!/bin/sh\nshift $(($# - 2))\n{script}\n"));
        let eval = format!(
            "eval --real p/real --fake p/fake --count 2 --metrics fd_dinov2 --dinov2 {model}"
        );
        Ran::of(project.spawn_after("chmod +x bin/curl; PATH=$PWD/bin:$PATH", &eval))
    };
    with_curl("exit 22", "some/model").exits(2).says("hf download some/model");
    with_curl("echo '<html>' >$1", "some/model").exits(2).says("could not be downloaded");
    assert!(project.snapshot("cache").is_empty());
    with_curl("cp p/dinov2/${2##*/some/model/resolve/main/} $1", "some/model").exits(0);
    with_curl("exit 22", "some/model").exits(0);

    let cached = "cache/huggingface/hub/models--other--model";
    project.write(&format!("{cached}/refs/main"), "abc");
    project.copy_in(&project.path("p/dinov2"), &format!("{cached}/snapshots/abc"));
    with_curl("exit 22", "other/model").exits(0);
}

#[test]
fn a_split_is_sampled_under_its_names_and_scores_as_those_files_do() {
    let project = with_fixtures(preset("pix2pix-small"));
    for (index, name) in
        ["train/a", "train/b", "val/v", "test/one", "test/two", "test/z"].iter().enumerate()
    {
        for (side, step) in [("A", 3), ("B", 5)] {
            let (phase, name) = name.split_once('/').unwrap();
            std::fs::create_dir_all(project.path(&format!("data/{phase}{side}"))).unwrap();
            RgbImage::from_fn(32, 32, |x, y| Rgb([(step * x + y * index as u32) as u8; 3]))
                .save(project.path(&format!("data/{phase}{side}/{name}.png")))
                .unwrap();
        }
    }
    let enlarged =
        "--set data.load_size=40 --set model.generator=unet_64 --set train.sample_count=1";
    let scored =
        format!("--set eval.every=1 --set eval.best=ssim --set eval.metrics=['lpips'] {NETWORKS}");
    project.run(&format!("--auto-fit run.toml --data data --steps 1 {enlarged} {scored}")).exits(0);
    project.run("sample runs/run --split test --out results").exits(0).says("3 pictures");
    assert!(project.path("results/two.png").exists());
    let metrics = format!("--json --metrics psnr,ssim,lpips {NETWORKS}");
    let of_run = scores(project.run(&format!("eval runs/run --split test {metrics}")));
    let of_files = scores(project.run(&format!("eval --real data/testB --fake results {metrics}")));
    for metric in ["psnr", "ssim", "lpips"] {
        let [a, b] = [&of_run, &of_files].map(|own| own[metric].as_f64().unwrap());
        assert!((a - b).abs() < 1e-9, "{of_run} against {of_files}");
    }
    let lines = project.json_lines("runs/run/eval.jsonl");
    assert!(lines[0]["pairs"] == 1 && lines[0]["ssim"].is_number() && lines[1]["split"] == "test");

    project
        .run("sample runs/run --split test --out data/results")
        .exits(2)
        .says("among the inputs");
    for side in ["A", "B"] {
        std::fs::remove_dir_all(project.path(&format!("data/test{side}"))).unwrap();
    }
    project.run("sample runs/run --split test").exits(2).says("choose --split from train, val");
}

#[test]
fn the_few_shot_protocol_scores_the_pictures_that_its_split_writes() {
    let project = with_fixtures(preset("lofgan-small"));
    let run = format!("run.toml --set model.classes=8 --set eval.per_class=3 {NETWORKS}");
    let metrics = "--json --metrics fd_dinov2,lpips";
    let found =
        scores(project.run(&format!("eval {run} {metrics} --protocol few-shot --save-features a")));
    assert!(found["generated"] == 6 && found["few_shot"]["classes"] == 2, "{found}");
    assert!(found["protocol"] == "few-shot" && found["lpips"].as_f64().unwrap() > 0.0);
    project.run(&format!("sample {run} --split test --out all")).exits(0).says("6 pictures");
    let folders = format!("eval --real all --fake all --metrics fd_dinov2 {NETWORKS}");
    project.run(&format!("{folders} --save-features b")).exits(0);
    let features = |folder: &str| {
        std::fs::read(project.path(&format!("{folder}/dinov2-generated.npy"))).unwrap()
    };
    assert!(features("a") == features("b"));

    project.run(&format!("eval {run} {metrics}")).exits(2).says("--protocol few-shot");
    project.run("eval run.toml --protocol few-shot").exits(2).says("model.classes");
    let greedy = format!("{run} --set eval.protocol=few-shot --set eval.support=9999");
    project.run(&format!("{greedy} --set eval.every=5")).exits(2).says("eval.support");
    assert!(!project.path("runs").exists());
}

#[test]
fn a_metric_that_does_not_suit_the_recipe_is_refused_with_the_choices() {
    let project = Project::new(TINY);
    let choices = "Choose from swd, fid, kid, fd_dinov2, precision, recall";
    project.run("eval run.toml --metrics psnr").exits(2).says(choices);
    project.run("run.toml --set eval.every=1 --set eval.best=ssim").exits(2).says(choices);
    project.run("run.toml --set eval.best=fdi").exits(2).says("the choices are swd");
    project.run("sample run.toml --split test").exits(2).says("pix2pix and CycleGAN");
    assert!(!project.path("runs").exists());
}

#[test]
fn no_file_is_silently_left_out_or_misread() {
    let project = with_fixtures(Project::new(""));
    let compare =
        |metric: &str| project.run(&format!("eval --real p/real --fake p/fake --metrics {metric}"));
    std::fs::remove_file(project.path("p/fake/9.png")).unwrap();
    compare("psnr").exits(0).says("1 of the 10 pictures");
    RgbImage::new(40, 40).save(project.path("p/fake/8.png")).unwrap();
    compare("swd").exits(2).says("8.png is 40x40");
    let deep = image::ImageBuffer::from_fn(22, 19, |x, y| image::Luma([(x * y) as u16]));
    deep.save(project.path("p/fake/8.png")).unwrap();
    compare("psnr").exits(2).says("data.range");
}
