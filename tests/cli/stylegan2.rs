//! StyleGAN2's snapshots, commands, sampling options and controller.

use image::RgbImage;

use crate::support::{Project, TINY};

const SMALL: &str = "recipe = 'stylegan2'\ndata.path = 'synthetic'\n\
    model = { resolution = 8, classes = 3, z_dim = 4, w_dim = 4, mapping_layers = 1, channel_max = 4 }\n\
    train = { batch_size = 4, sample_count = 1, log_every = 1, precision = 'f64' }\n";

const OPTIONS: &str = r#"{
  "num_gpus": 8, "network_snapshot_ticks": 50, "metrics": ["fid50k_full"], "random_seed": 0,
  "training_set_kwargs": {"path": "data/ffhq256.zip", "use_labels": false, "max_size": 70000, "xflip": true, "resolution": 256},
  "G_kwargs": {"class_name": "training.networks.Generator", "z_dim": 512, "w_dim": 512, "mapping_kwargs": {"num_layers": 8},
    "synthesis_kwargs": {"channel_base": 16384, "channel_max": 512, "num_fp16_res": 4, "conv_clamp": 256}},
  "D_kwargs": {"block_kwargs": {}, "epilogue_kwargs": {"mbstd_group_size": 8}, "channel_base": 16384, "conv_clamp": 256},
  "G_opt_kwargs": {"lr": 0.0025, "betas": [0, 0.99], "eps": 1e-08}, "D_opt_kwargs": {"lr": 0.0025, "betas": [0, 0.99]},
  "loss_kwargs": {"r1_gamma": 1}, "total_kimg": 25000, "batch_size": 64, "batch_gpu": 8, "ema_kimg": 20, "ema_rampup": null,
  "ada_target": 0.6, "augment_kwargs": {"xflip": 1, "rotate90": 1, "xint": 1, "scale": 1, "rotate": 1, "aniso": 1, "xfrac": 1,
    "brightness": 1, "contrast": 1, "lumaflip": 1, "hue": 1, "saturation": 1}
}"#;

fn with_snapshot() -> Project {
    let project = Project::new(SMALL);
    project.write("net.pkl", include_bytes!("../weights/network-snapshot.pkl"));
    project
}

fn picture(project: &Project, name: &str) -> RgbImage {
    image::open(project.path(name)).unwrap().into_rgb8()
}

fn tensor(project: &Project, run: &str, step: u64, name: &str) -> Vec<u8> {
    let weights = project.weights(run, step);
    safetensors::SafeTensors::deserialize(&weights).unwrap().tensor(name).unwrap().data().to_vec()
}

#[test]
fn a_snapshot_gives_pytorchs_picture_and_can_be_fine_tuned() {
    let project = with_snapshot();
    project.run("sample net.pkl --seeds 7 --trunc 0.7 --out seven.png").exits(0);
    let expected =
        image::load_from_memory(include_bytes!("../weights/network-snapshot.png")).unwrap();
    let pairs = Vec::from_iter(
        picture(&project, "seven.png").into_raw().into_iter().zip(expected.into_bytes()),
    );
    assert!(pairs.len() == 192 && pairs.iter().all(|&(ours, theirs)| ours.abs_diff(theirs) <= 1));

    project.run("import net.pkl").exits(0).says("model.conv_clamp = 1.5").says("the EMA of gen");
    project.run("net.toml --data synthetic --steps 1 --set train.sample_count=1").exits(0);
    // `--cfg=auto` has 2 mapping layers, and the data is not here.
    let command =
        "import --out resumed.toml -- python train.py --outdir=x --data=y.zip --resume=net.pkl";
    project.run(command).exits(0).says("WARNING: model.mapping_layers = 1, as in the weights");
}

#[test]
fn a_snapshot_with_another_activation_is_not_sampled() {
    let project = with_snapshot();
    let bytes = std::fs::read(project.path("net.pkl")).unwrap();
    let at = bytes.windows(5).position(|own| own == b"lrelu").unwrap();
    project.write("net.pkl", [&bytes[..at], b"swish", &bytes[at + 5..]].concat());
    project.run("sample net.pkl").exits(2).says("net.pkl").says("G.activation");
}

#[test]
fn mixing_truncation_and_classes_change_what_they_should() {
    let project = Project::new(SMALL);
    project.run("run.toml --steps 1").exits(0);
    let sample = |out: &str, flags: &str| {
        project.run(&format!("sample runs/run --out {out}/ {flags}")).exits(0)
    };
    let same = |names: [&str; 2]| {
        names
            .map(|own| picture(&project, &format!("{own}.png")))
            .windows(2)
            .all(|own| own[0] == own[1])
    };
    sample("plain", "--seeds 1,4,5");
    sample("one", "--seeds 1,4,5 --class 1");
    assert!(
        same(["plain/seed-000004", "one/seed-000004"])
            && !same(["plain/seed-000005", "one/seed-000005"])
    );
    sample("mean", "--seeds 1,5 --truncation 0");
    assert!(same(["mean/seed-000001", "mean/seed-000005"]));
    sample("all", "--seeds 1 --mix 4 --styles 0-3");
    assert!(
        same(["all/seed-000001-styles-000004", "plain/seed-000004"])
            && same(["all/seed-000001", "plain/seed-000001"])
    );
    sample("coarse", "--seeds 1 --mix 4");
    sample("fine", "--seeds 4 --mix 1 --styles 2,3");
    let coarse = "coarse/seed-000001-styles-000004";
    assert!(
        same([coarse, "fine/seed-000004-styles-000001"]) && !same([coarse, "plain/seed-000004"])
    );
    sample("walk", "--seeds 1,4 --interpolate 2");
    assert!(
        same(["walk/frame-000002", "plain/seed-000004"])
            && !same(["walk/frame-000001", "plain/seed-000001"])
    );
    project.run("sample runs/run --seeds 1 --mix 4-6 --out grid.png").exits(0);
    let (width, height) = picture(&project, "grid.png").dimensions();
    assert_eq!(width + 2, 2 * (height + 2));

    project.run("export runs/run --out weights").exits(0);
    let import = "import stylegan2-cifar --weights weights/dis.safetensors weights/gen.safetensors";
    project.run(import).exits(0).says("model.classes = 3");
    project.run("sample runs/run --class 3").exits(2).says("from 0 to 2");
    project.run("sample runs/run --mix 1 --styles 4").exits(2).says("to 3");
    Project::new(TINY).run("sample run.toml --truncation 0.5").exits(2).says("only StyleGAN2");
}

#[test]
fn ada_moves_its_probability_towards_the_target_after_each_interval() {
    let project = Project::new(SMALL);
    let settings = "--set augment.p=0.1 --set augment.kimg=0.2 --set augment.interval=2 --set augment.target=0.1 --set loss.r1_gamma=0 --set data.max_images=1e1";
    project.run(&format!("run.toml --steps 24 {settings}")).exits(0);
    let lines = project.json_lines("runs/run/metrics.jsonl");
    let logged = |step: usize, name: &str| lines[step]["loss"][name].as_f64().unwrap();
    let mut expected = 0.1;
    for step in (0..24).step_by(2) {
        assert!(
            [step, step + 1].iter().all(|&own| (logged(own, "ada_p") - expected).abs() < 1e-12)
        );
        let sign = (logged(step, "real_sign") + logged(step + 1, "real_sign")) / 2.0;
        expected = (expected + (sign - 0.1).signum() * 0.04).max(0.0);
        assert_eq!(lines[step]["loss"].get("path_length").is_some(), step % 4 == 0);
    }
}

#[test]
fn a_branch_goes_on_alike_and_may_freeze_or_free_layers() {
    let project = Project::new(SMALL);
    project.run("run.toml --steps 3").exits(0);
    project
        .run("run.toml --from runs/run --out frozen --steps 5 --set optimizer.freeze_layers=2")
        .exits(0);
    project.run("run.toml --from frozen --out free --steps 6").exits(0);
    for (layer, is_frozen) in [("fromrgb", true), ("conv0", true), ("conv1", false)] {
        let weight = |run, step| tensor(&project, run, step, &format!("dis.b8.{layer}.weight"));
        assert_eq!(weight("frozen", 5) == weight("runs/run", 3), is_frozen);
        assert!(weight("free", 6) != weight("frozen", 5));
    }
    project.run("run.toml --from runs/run --out same --steps 6").exits(0);
    project.run("run.toml --steps 6").exits(0);
    assert!(project.weights("same", 6) == project.weights("runs/run", 6));
}

#[test]
fn the_papers_command_and_its_options_import_to_the_preset() {
    let project = crate::support::preset("stylegan2-paper256");
    project.write("training_options.json", format!("\u{feff}{}", OPTIONS.replace('\n', "\r\n")));
    project.run("import training_options.json --out json.toml").exits(0);
    let train = "-- python train.py --outdir runs --data=data/ffhq256.zip --gpus=8 --cfg=paper256 --mirror=1";
    project.run(&format!("import --out line.toml {train}")).exits(0);
    let settings = |name: &str| {
        let mut all = crate::import::settings(&project, name).0;
        let batch = all.remove("train").unwrap()["batch_size"].clone();
        (all, batch)
    };
    assert_eq!([settings("json"), settings("line")], [0; 2].map(|_| settings("run")));

    for (more, words) in
        [("--augpipe=bgcfn", "bgcfn"), ("--cbase=16384", "StyleGAN3"), ("--aug=fixed", "--p")]
    {
        project.run(&format!("import {train} {more}")).exits(2).says(words);
    }
}

#[test]
fn what_is_left_of_a_dropped_penalty_may_still_be_split() {
    let project = Project::new(SMALL);
    let wide = "--set model.resolution=32 --set model.channel_max=16 --set train.batch_size=64";
    let plan =
        format!("plan run.toml --dry-run {wide} --set fit.remedies=['drop-penalty','split']");
    project.run(&format!("{plan} --memory 64M")).says("penalty skipped").says("chunks of");
}

#[test]
fn a_line_of_the_log_has_the_regularisers_since_the_last() {
    let project = Project::new(SMALL);
    project.run("run.toml --steps 9 --set train.log_every=4 --set loss.r1_interval=100").exits(0);
    let lines = project.json_lines("runs/run/metrics.jsonl");
    let eighth = lines.iter().find(|line| line["step"] == 8).unwrap();
    assert!(eighth["loss"]["path_length"].is_number() && eighth["loss"].get("r1").is_none());
    project
        .run("verify run.toml --set train.batch_size=2 --set fit.remedies=['split']")
        .exits(2)
        .says("prove nothing");
}

#[test]
fn one_class_is_scored_against_its_own_images() {
    let project = crate::support::preset("stylegan2-small");
    let labeled =
        "run.toml --set model.classes=10 --set model.resolution=16 --set data.max_images=4";
    project.run(&format!("data {labeled}")).exits(0).says("10, of 0 to");
    let codes =
        (0..10).map(|class| project.run(&format!("eval {labeled} --class {class} --count 8")));
    let empty = codes.filter(|ran| ran.code == 2 && ran.output.contains("no image of that class"));
    assert!((6..10).contains(&empty.count()));
}
