//! `gantrain eval`, and evaluating while training.

use crate::support::{Project, TINY};

const EVERY_SECOND: &str = "--set eval.every=2 --set eval.count=8";

#[test]
fn evaluating_while_training_changes_no_weight_and_agrees_with_the_command() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 5 --out plain").exits(0);
    for steps in [2, 2, 5] {
        project.run(&format!("--auto-fit run.toml --steps {steps} {EVERY_SECOND}")).exits(0);
    }
    assert!(project.weights("plain", 5) == project.weights("runs/run", 5));
    project.run("eval runs/run").exits(0);
    let mut scores = project.json_lines("runs/run/eval.jsonl");
    assert_eq!(
        Vec::from_iter(scores.iter().map(|line| line["step"].as_u64().unwrap())),
        [2, 4, 5, 5]
    );
    scores[3]["in_training"] = true.into();
    assert!(scores[2] == scores[3] && scores[1]["swd"] != scores[2]["swd"]);

    project.run("eval runs/run --data builtin:fashion-mnist").exits(0).says("not added");
    assert_eq!(project.json_lines("runs/run/eval.jsonl").len(), 4);
}

#[test]
fn a_generators_own_pictures_are_much_closer_than_others() {
    let project = Project::new(TINY);
    project.run("sample run.toml --seed 1000 --count 256 --out own").exits(0);
    let [own, other] = ["own", "builtin:fashion-mnist"].map(|data| {
        let output =
            project.run(&format!("eval run.toml --count 256 --json --data {data}")).exits(0).output;
        serde_json::from_str::<serde_json::Value>(output.lines().last().unwrap()).unwrap()["swd"]
            .as_f64()
            .unwrap()
    });
    assert!(3.0 * own < other, "{own} against {other}");
}

#[cfg(unix)]
#[test]
fn missing_or_wrong_inception_weights_are_refused_before_any_training() {
    let project = Project::new(TINY);
    let with_curl = |script: &str, arguments: &str| {
        project.write("bin/curl", format!("#!/bin/sh\n{script}\n"));
        crate::support::Ran::of(
            project.spawn_after("chmod +x bin/curl; PATH=$PWD/bin:$PATH", arguments),
        )
    };
    let train = format!("run.toml --steps 2 {EVERY_SECOND} --set eval.metrics=['fid']");
    with_curl("echo no route >&2; exit 6", &train)
        .exits(2)
        .says("no route")
        .says("eval.inception_weights");
    with_curl("exit 0", "eval run.toml --metrics kid").exits(2).says("SHA-256");
    assert!(project.snapshot("cache").is_empty() && !project.path("runs").exists());

    project.run("export run.toml --out weights").exits(0);
    project
        .run("eval run.toml --metrics fid --inception weights/gen.safetensors")
        .exits(2)
        .says("not pytorch-fid's");
    project.write("cache/torch/hub/checkpoints/pt_inception-2015-12-05-6726825d.pth", "cut short");
    project.run("eval run.toml --metrics fid").exits(2).says("torch/hub").says("Fetch it again");
}

#[test]
fn fid_and_kid_equal_pytorch_fids_on_a_narrow_network_that_has_to_be_split() {
    let project = Project::new(include_str!("../inception/run.toml"));
    project.write("narrow.safetensors", include_bytes!("../inception/narrow.safetensors"));
    project.run("sample run.toml --set train.seed=0 --count 12 --out real").exits(0);
    let ran = project.run("eval run.toml --metrics fid,kid --inception narrow.safetensors --count 12 --json --memory 48M").exits(0).says("may not be comparable").says("inception ran out of memory");
    let [found, expected] =
        [ran.output.lines().last().unwrap(), include_str!("../inception/expected.json")]
            .map(|text| serde_json::from_str::<serde_json::Value>(text).unwrap());
    for metric in ["fid", "kid"] {
        let ratio = found[metric].as_f64().unwrap() / expected[metric].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-3, "{found} against {expected}");
    }
}
