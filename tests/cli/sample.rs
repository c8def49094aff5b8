//! `gantrain sample`, and the way from training to results.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use image::{DynamicImage, GrayImage, Luma};

use crate::support::{Project, Ran, TINY, interrupt, preset};

fn picture(project: &Project, name: &str) -> DynamicImage {
    image::open(project.path(name)).unwrap()
}

fn draw(project: &Project, name: &str, width: u32, height: u32) {
    fs::create_dir_all(project.path(name).parent().unwrap()).unwrap();
    GrayImage::from_fn(width, height, |x, y| Luma([(x * y * name.len() as u32) as u8]))
        .save(project.path(name))
        .unwrap();
}

fn trained(project: Project) -> Project {
    project.run("run.toml --steps 2 --set train.sample_count=1 --set train.batch_size=4").exits(0);
    project
}

#[test]
fn each_small_preset_goes_through_train_sample_eval_report_and_export() {
    for (name, pictures, networks) in [
        ("quickstart", "3 pictures", "gen gen_ema dis"),
        ("lofgan-small", "12 pictures", "gen dis"),
        ("pix2pix-small", "12 pictures", "G D"),
        ("cyclegan-small", "12 pictures", "G_A G_B D_A D_B"),
        ("hisd-small", "12 pictures", "gen gen_ema dis"),
        ("ddpm-small", "3 pictures", "unet unet_ema"),
        ("stylegan2-small", "3 pictures", "gen gen_ema dis"),
    ] {
        let project = trained(preset(name));
        project.run("sample runs/run --count 3").exits(0).says(pictures);
        let grid = picture(&project, "runs/run/generated/step-00000002.png").into_luma8();
        assert!(BTreeSet::from_iter(grid.iter()).len() > 3, "{name}");

        project.run("eval runs/run --count 4").exits(0).says("4 pictures at step 2");
        let score = project.json_lines("runs/run/eval.jsonl")[0]["swd"].as_f64().unwrap();
        assert!(score > 100.0, "{name}: {score}");
        project.run("report runs/run").exits(0);
        assert!(project.read("runs/run/report.html").contains(&format!("<td>{score:.2}</td>")));

        let exported = project.run("export runs/run --out weights").exits(0).output;
        assert_eq!(
            exported.matches(".safetensors").count(),
            networks.split(' ').count(),
            "{exported}"
        );
        for network in networks.split(' ') {
            let file = fs::read(project.path(&format!("weights/{network}.safetensors"))).unwrap();
            let (_, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
            let fit: toml::Table = header.metadata().as_ref().unwrap()["fit"].parse().unwrap();
            assert_eq!(fit, project.fit("runs/run"));
        }
        if name != "quickstart" {
            let files = Vec::from_iter(
                networks.split(' ').map(|network| format!("weights/{network}.safetensors")),
            );
            project
                .run(&format!(
                    "sample run.toml --count 3 --out again.png --set train.initial_weights={}",
                    format!("{files:?}").replace(' ', "")
                ))
                .exits(0);
            assert!(picture(&project, "again.png").into_luma8() == grid, "{name}");
        }
    }
}

#[test]
fn a_seed_gives_its_picture_alone_in_company_and_at_the_end_of_a_walk() {
    let project = trained(Project::new(TINY));
    project.run("sample runs/run --seed 5 --count 70 --out many").exits(0);
    project.run("sample runs/run --seeds 72 --out one.png").exits(0);
    project.run("sample runs/run --interpolate 5 --out walk").exits(0);
    project
        .run("sample runs/run --seeds 5,72 --interpolate 2 --out walk")
        .exits(0)
        .says("3 pictures");
    let [first, last] =
        ["many/seed-000005.png", "many/seed-000072.png"].map(|name| picture(&project, name));
    let walk = [0, 1, 2].map(|frame| picture(&project, &format!("walk/frame-00000{frame}.png")));
    assert!(picture(&project, "one.png") == last && walk[0] == first && walk[2] == last);
    assert_eq!(project.snapshot("walk").len(), 3);
    assert!(walk[1] != first && walk[1] != last);
}

#[test]
fn a_folder_is_translated_at_its_own_sizes_and_no_input_is_overwritten() {
    let project = trained(preset("cyclegan-small"));
    draw(&project, "in/a.png", 37, 21);
    draw(&project, "in/a.bmp", 5, 3);
    draw(&project, "in/deep/b.v2.png", 16, 64);
    project.write("in/broken.png", b"\x89PNG\r\n\x1a\nnot much more");
    project
        .run("sample runs/run --input in --out out")
        .exits(0)
        .says("broken.png")
        .says("3 pictures");
    for (name, size) in [("a.png", (5, 3)), ("a-2.png", (37, 21)), ("deep/b.v2.png", (16, 64))] {
        assert_eq!(image::image_dimensions(project.path("out").join(name)).unwrap(), size);
    }
    project.run("sample runs/run --input in/a.png --reverse --out back.png").exits(0);
    assert!(picture(&project, "back.png") != picture(&project, "out/a-2.png"));

    fs::copy(project.path("back.png"), project.path("in/link.png")).unwrap();
    let before = project.snapshot("in");
    for flags in
        ["in --out in", "in --out ./in/../in/new", "in/a.png --out in/a.png", "in/a.png --out in"]
    {
        project.run(&format!("sample runs/run --input {flags}")).exits(2).says("among the inputs");
    }
    #[cfg(unix)]
    {
        project.link("in/link.png", "link.png");
        project.run("sample runs/run --input link.png --out in").exits(2).says("among the inputs");
    }
    project
        .run("sample runs/run --input out/a.png --out in")
        .exits(2)
        .says("not a picture of gantrain's");
    assert!(project.snapshot("in") == before);
    project.run("sample runs/run --input in/a.png --out in/beside.png").exits(0);
    project.run("sample runs/run --input in --out grid.png").exits(2).says("give --out a folder");
}

#[test]
fn streamed_frames_equal_translated_files() {
    let project = trained(preset("pix2pix-small"));
    draw(&project, "frame.png", 40, 24);
    project.run("sample runs/run --input frame.png --out file.png").exits(0);
    let [frame, expected] =
        ["frame.png", "file.png"].map(|name| picture(&project, name).into_rgb8().into_raw());
    project.write("in.raw", frame.repeat(3));
    let command = |size| project.command(["sample", "runs/run", "--stream", size]);
    let stream = |size| {
        let input = fs::File::open(project.path("in.raw")).unwrap();
        let output = fs::File::create(project.path("out.raw")).unwrap();
        Ran::of(command(size).stdin(input).stdout(output).spawn().unwrap())
    };
    stream("40x24").exits(0).says("3 frames");
    assert!(fs::read(project.path("out.raw")).unwrap() == expected.repeat(3));
    stream("41x24").exits(2).says("frame 3");
    stream("0x24").exits(2).says("WIDTHxHEIGHT");

    let mut idle = command("8x8").stdin(Stdio::piped()).spawn().unwrap();
    let _silent = idle.stdin.take();
    let mut log = BufReader::new(idle.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("weights from")));
    interrupt(&idle);
    Ran::of(idle).exits(75);
}

#[test]
fn hisd_takes_tags_and_references_and_lofgan_any_few_shots() {
    let project = trained(preset("hisd-small"));
    ["me.png", "other.png"].into_iter().for_each(|name| draw(&project, name, 30, 34));
    let edits = [
        "--tag Sleeves=long",
        "--tag Sleeves=long --tag Shoes=high",
        "--reference Sleeves=other.png",
    ]
    .map(|flags| {
        project.run(&format!("sample runs/run --input me.png --out edit.png {flags}")).exits(0);
        picture(&project, "edit.png")
    });
    assert!(
        edits[0] != edits[1]
            && edits[0] != edits[2]
            && (edits[2].width(), edits[2].height()) == (30, 34)
    );
    project.run("sample runs/run --tag Sleeves=none").exits(2).says("Sleeves=short");
    project
        .run("eval runs/run --tag Shoes=high --count 3 --json")
        .exits(0)
        .says("\"task\":\"Shoes=high\"");

    let project = trained(preset("lofgan-small"));
    ["a.png", "bb.png", "ccc.png", "dddd.png"]
        .into_iter()
        .for_each(|name| draw(&project, &format!("few/{name}"), 50, 40));
    project.run("sample runs/run --input few --count 2 --out fused.png").exits(0);
    assert_eq!(picture(&project, "fused.png").width(), 6 * 66 - 2);
    project.run("sample runs/run --input few/a.png").exits(2).says("at least 2");
}

#[test]
fn sampling_splits_its_batch_to_fit() {
    let project = Project::new(TINY);
    let sample = "sample run.toml --count 64 --set model.resolution=64 --set model.fmap_base=2048 --set model.fmap_max=32";
    project.run(&format!("{sample} --out whole.png")).exits(0).says("untrained");
    project
        .run(&format!("{sample} --out split.png --memory 72M"))
        .exits(0)
        .says("sample ran out of memory");
    let [whole, split] =
        ["whole.png", "split.png"].map(|name| picture(&project, name).into_bytes());
    assert!(whole.len() == split.len() && whole.iter().zip(split).all(|(a, b)| a.abs_diff(b) <= 1));
}

#[test]
fn what_cannot_be_sampled_is_said() {
    let project = trained(Project::new(TINY));
    for (flags, message) in [
        ("nowhere", "not a run folder"),
        ("runs/run --step 7", "choose from 2"),
        ("runs/run --input run.toml", "from noise alone"),
        ("runs/run --reverse", "only CycleGAN"),
        ("runs/run --stream 8x8", "can --stream"),
        ("runs/run --seeds 9-3", "rising ranges"),
        ("runs/run --seeds 0-18446744073709551615", "ask for fewer"),
        ("runs/run --seeds 1 --interpolate 4", "at least 2 seeds"),
        ("runs/run --out picture.jpg", ".png or .tif file, or a folder"),
        ("runs/run --set model.latent_size=16", "cannot change the network"),
    ] {
        project.run(&format!("sample {flags}")).exits(2).says(message);
    }
}

#[test]
fn every_command_has_examples_and_completes() {
    let project = Project::new(TINY);
    let script = project.run("completions bash").exits(0).output;
    for command in
        "init import data verify plan submit status sample eval report export completions"
            .split(' ')
    {
        project
            .run(&format!("{command} --help"))
            .exits(0)
            .says(&format!("Examples:\n  gantrain {command}"));
        assert!(script.contains(&format!("gantrain,{command})")), "{command}");
    }
}

#[test]
fn inputs_whose_names_differ_only_in_case_get_a_picture_each() {
    let project = trained(preset("pix2pix-small"));
    ["in/A.png", "in/a.jpg"].into_iter().for_each(|name| draw(&project, name, 32, 32));
    project.run("sample runs/run --input in --out out").exits(0);
    assert_eq!(project.snapshot("out").len(), 2);
}
