//! The recipes besides PGGAN, from their small presets.

use std::fs;

use image::{Rgb, RgbImage};

use crate::support::{Project, preset};

fn preview_size(project: &Project, step: u64) -> (u32, u32) {
    image::image_dimensions(project.path(&format!("runs/run/samples/step-{step:08}.png"))).unwrap()
}

#[test]
fn each_small_preset_trains_previews_and_resumes() {
    for (name, term, across) in [
        ("lofgan-small", "g_recon", 13),
        ("pix2pix-small", "G_L1", 3),
        ("cyclegan-small", "cycle_B", 6),
        ("hisd-small", "g_sty", 8),
        ("ddpm-small", "loss", 1),
        ("stylegan2-small", "g_adv", 1),
    ] {
        let project = preset(name);
        let train = "run.toml --set train.sample_count=1 --set train.batch_size=2";
        project.run(&format!("{train} --steps 1")).exits(0);
        project.run(&format!("{train} --steps 2")).exits(0).says("resuming");
        assert!(
            project.json_lines("runs/run/metrics.jsonl")[1]["loss"][term].as_f64().unwrap() > 0.0
        );
        let (width, height) = preview_size(&project, 2);
        assert_eq!(width + 2, across * (height + 2), "{name}");
    }
}

#[test]
fn pairs_of_any_size_train_whole() {
    let project = preset("pix2pix-small");
    fs::create_dir_all(project.path("pairs/train")).unwrap();
    for (name, width, height) in [("a", 200, 68), ("b", 9, 5), ("c", 91, 130)] {
        RgbImage::from_fn(width, height, |x, y| Rgb([x as u8, y as u8, 0]))
            .save(project.path(&format!("pairs/train/{name}.png")))
            .unwrap();
    }
    let train = "run.toml --data pairs --set data.preprocess=none --set data.shuffle=false --set train.sample_count=2";
    project
        .run(&format!("{train} --steps 1"))
        .exits(2)
        .says("a.png")
        .says("b.png")
        .says("train.batch_size = 1");
    project
        .run(&format!("{train} --set train.batch_size=1"))
        .exits(0)
        .says("3 pairs")
        .says("Finished at step 30");
    assert_eq!(preview_size(&project, 30), (3 * 102 - 2, 2 * 70 - 2));
}

#[test]
fn verify_compares_two_plans_and_refuses_to_compare_one() {
    for (name, precision) in [
        ("lofgan-small", "f64"),
        ("pix2pix-small", "f32"),
        ("cyclegan-small", "f64"),
        ("quickstart", "f32"),
    ] {
        let verify = format!(
            "verify run.toml --memory 1G --set train.batch_size=4 --set train.precision={precision}"
        );
        let ran =
            preset(name).run(&verify).exits(0).says("against chunks of 1").says("same gradients");
        assert_eq!(ran.output.matches(": ok").count(), 2);
        ran.says(if precision == "f64" { "bound 1.0e-9" } else { "jitter" });
    }
    // Here jitter may move the gradient less than summing in another order does.
    for seed in 1..=3 {
        let verify = "verify run.toml --memory 1G --data synthetic --set train.batch_size=2";
        preset("hisd-small").run(&format!("{verify} --set train.seed={seed}")).exits(0);
    }
    let project = preset("pix2pix-small");
    project
        .run("verify run.toml --set train.batch_size=1 --set fit.remedies=['split']")
        .exits(2)
        .says("prove nothing");
    let plan =
        |stage| format!("format = 1\n[[pass]]\nname = 'generator'\nstage = '{stage}'\nchunk = 1\n");
    project.write("fit.toml", plan("32x32"));
    project
        .run("verify run.toml --fit fit.toml")
        .exits(0)
        .says("generator pass: chunks of 1\n    against the whole batch");
    project.write("fit.toml", plan("64x64"));
    project.run("verify run.toml --fit fit.toml").exits(2).says("no plan for any stage");
    assert!(!project.path("runs").exists());
}
