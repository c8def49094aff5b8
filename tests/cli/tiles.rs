//! Pictures that are too large for the budget, and large enough to be kept on disk.

use gantrain_host::testing::largest_difference;
use image::{Rgb, RgbImage};

use crate::support::{MIB, Project};

const BUDGET: u64 = 96 * MIB;

fn project(recipe: &str, side: u32, model: &str) -> Project {
    Project::new(&format!(
        "recipe = '{recipe}'\ndata = {{ path = 'synthetic', load_size = {side}, crop_size = {side} }}\n\
         model = {{ ngf = 2, ndf = 2, {model} }}\ntrain = {{ sample_count = 1, log_every = 1 }}\n"
    ))
}

fn losses(project: &Project, run: &str) -> Vec<f64> {
    let lines = project.json_lines(&format!("{run}/metrics.jsonl"));
    let values = lines.iter().flat_map(|line| line["loss"].as_object().unwrap().values());
    values.map(|loss| loss.as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_within_a_shade(project: &Project, names: [&str; 2]) {
    let [whole, tiled] = names.map(|name| image::open(project.path(name)).unwrap().into_rgb8());
    assert_eq!(whole.dimensions(), tiled.dimensions());
    assert!(whole.iter().zip(tiled.iter()).all(|(a, b)| a.abs_diff(*b) <= 1));
    assert!(whole.iter().max().unwrap() - whole.iter().min().unwrap() > 20, "it is flat");
}

#[test]
fn a_large_pair_trains_and_translates_in_tiles_as_it_does_whole() {
    let project = project("pix2pix", 1696, "generator = 'unet_32', init_gain = 0.2");
    project.run("run.toml --steps 1 --out whole").exits(0);
    let tight = format!("--memory {BUDGET}");
    let without = "--set fit.remedies=['split','recompute','offload']";
    project
        .run(&format!("--auto-fit run.toml --steps 1 --out none {tight} {without}"))
        .exits(3)
        .says("add \"tile\" to `fit.remedies`");
    project
        .run(&format!("--auto-fit run.toml --steps 1 --out tiled {tight}"))
        .exits(0)
        .says("in tiles of")
        .stays_within(BUDGET);
    assert_eq!(project.fit("tiled")["exact"].as_bool(), Some(true));
    assert!(project.read("tiled/fit.toml").contains("tile_bytes = "));
    assert!(largest_difference(&losses(&project, "whole"), &losses(&project, "tiled")) < 1e-3);

    let picture =
        RgbImage::from_fn(1701, 1655, |x, y| Rgb([x as u8, (y / 3) as u8, (x ^ y) as u8]));
    picture.save(project.path("input.png")).unwrap();
    let sample = "sample whole --input input.png --out";
    project.run(&format!("{sample} whole.png")).exits(0);
    let untiled = format!("{sample} none.png {tight} {without}");
    project.run(&untiled).exits(3).says("add \"tile\" to `fit.remedies`");
    project.run(&format!("{sample} tiled.png {tight}")).exits(0).says("in tiles of");
    assert_within_a_shade(&project, ["whole.png", "tiled.png"]);
}

#[test]
fn a_pool_of_large_pictures_is_saved_and_restored_in_pieces() {
    let project = project("cyclegan", 840, "generator = 'resnet_0blocks'");
    let train = "--auto-fit run.toml --set loss.pool_size=1 --set loss.identity_share=0";
    project.run(&format!("{train} --steps 2 --out whole")).exits(0);
    for steps in [1, 2] {
        let arguments = format!("{train} --steps {steps} --out tiled --memory {}", 64 * MIB);
        project.run(&arguments).exits(0).stays_within(64 * MIB);
    }
    assert!(project.read("tiled/fit.toml").contains("tile_bytes = "));
    let [whole, tiled] = ["whole", "tiled"].map(|run| {
        let weights = project.weights(run, 2);
        let tensors = safetensors::SafeTensors::deserialize(&weights).unwrap();
        let slot = tensors.tensor("pool.B.0").unwrap();
        Vec::from_iter(
            slot.data().as_chunks().0.iter().map(|&own| f64::from(f32::from_le_bytes(own))),
        )
    });
    assert!(whole.iter().any(|value| value.abs() > 0.1));
    assert!(largest_difference(&whole, &tiled) < 1e-2);
    assert!(largest_difference(&losses(&project, "whole"), &losses(&project, "tiled")) < 1e-3);
}
