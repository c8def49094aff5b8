//! `--from`.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;

use crate::releases::copy_run;
use crate::support::{Project, TINY, preset};

const SLOW: &str = "--set optimizer.learning_rate=1e-4";

fn checkpoint(project: &Project, run: &str, step: u64, file: &str) -> Vec<u8> {
    fs::read(project.path(&format!("{run}/checkpoints/step-{step:08}/{file}.safetensors"))).unwrap()
}

fn manifest(project: &Project, run: &str, step: u64) -> serde_json::Value {
    project.read(&format!("{run}/checkpoints/step-{step:08}/manifest.json")).parse().unwrap()
}

#[test]
fn a_branch_with_no_change_is_its_parents_continuation_for_every_released_run() {
    let stored =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases/format-1"));
    for stored in stored.unwrap() {
        let project = copy_run(&stored.unwrap().path());
        // The first parent is as the release stored it, and the second is this version's.
        for (branch, steps) in [("first", 10), ("second", 12)] {
            let before = project.snapshot("run");
            project.run(&format!("run.toml --from run --out {branch} --steps {steps}")).exits(0);
            assert!(project.snapshot("run") == before);
            project.run(&format!("run --steps {steps}")).exits(0);
            for file in ["weights", "optimizer"] {
                assert!(
                    checkpoint(&project, branch, steps, file)
                        == checkpoint(&project, "run", steps, file)
                );
            }
        }
    }
}

#[test]
fn a_branch_records_its_changes_and_outlives_its_parent() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 6 --set train.checkpoint_every=2").exits(0);
    project.run(&format!("run.toml {SLOW}")).exits(2).says("--from runs/run");
    let branch = format!("run.toml --from runs/run@4 {SLOW} --set train.log_every=1");
    project.run(&format!("{branch} --steps 8 --out whole")).exits(0).says("is now 0.0001");
    project.run(&format!("{branch} --steps 6 --out b")).exits(0);
    assert!(project.weights("b", 4) == project.weights("runs/run", 4));
    assert!(project.weights("b", 6) != project.weights("runs/run", 6));
    project.run(&format!("run.toml --from runs/run@2 {SLOW} --out b")).exits(2).says("runs/run@4");

    fs::remove_dir_all(project.path("runs")).unwrap();
    project.run(&format!("{branch} --steps 7 --out b")).exits(0).says("resuming");
    project.run("b --steps 8").exits(0);
    assert!(project.weights("b", 8) == project.weights("whole", 8));
    let (parent, first) =
        (&project.status("b")[0]["parent"], &project.json_lines("b/metrics.jsonl")[0]);
    assert!(parent["step"] == 4 && parent["changes"][0]["key"] == "optimizer.learning_rate");
    assert!(first["step"] == 5 && first["learning_rate"]["generator"] == 1e-4);
    assert!(first["images_per_second"].as_f64().unwrap() > 0.0);
    assert!(
        project.events("b", "branch").len() == 1 && project.read("b/report.html").contains("run@4")
    );
}

#[test]
fn resetting_both_is_the_same_as_starting_from_the_exported_weights() {
    let project = preset("pix2pix-small");
    let small = "run.toml --set train.batch_size=2 --set train.sample_count=1 --steps 2";
    project.run(small).exits(0);
    project.run("export runs/run --out w").exits(0);
    let tune = format!("{small} --data synthetic");
    project
        .run(&format!(
            "{tune} --out a --set train.initial_weights=['w/G.safetensors','w/D.safetensors']"
        ))
        .exits(0);
    project
        .run(&format!("{tune} --out b --from runs/run --reset-optimizer --reset-schedule"))
        .exits(0)
        .says("data.path: was");
    project.run(&format!("{tune} --out c --from runs/run --reset-schedule")).exits(0);
    assert!(project.weights("a", 2) == project.weights("b", 2));
    assert!(project.weights("a", 2) != project.weights("c", 2));
    assert_eq!(manifest(&project, "c", 2)["optimizer_steps"]["G.model.model.0.weight"], 4);
}

#[test]
fn the_state_follows_what_the_branchs_optimizer_and_precision_call_for() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 2 --set optimizer.ema_decay=0.0").exits(0);
    let changes = "--set optimizer.beta1=0.5 --set train.precision=f64";
    project.run(&format!("run.toml --from runs/run --out b --steps 3 {changes}")).exits(0);
    let [old, new, moments] = [("runs/run", "weights"), ("b", "weights"), ("b", "optimizer")]
        .map(|(run, file)| checkpoint(&project, run, 2, file));
    let [old, new, moments] =
        [&old, &new, &moments].map(|own| SafeTensors::deserialize(own).unwrap());
    let name = "gen.4x4.Conv.weight";
    let widened = old.tensor(name).unwrap().data().as_chunks().0.iter();
    let widened =
        Vec::from_iter(widened.flat_map(|&own| f64::from(f32::from_le_bytes(own)).to_le_bytes()));
    assert!(new.tensor(&format!("ema.{name}")).unwrap().data() == widened);
    assert!(moments.tensor(&format!("first.{name}")).unwrap().data() == vec![0; widened.len()]);

    project.run("run.toml --from b --out c --steps 4 --set optimizer.ema_decay=0.0").exits(0);
    let [weights, moments] =
        ["weights", "optimizer"].map(|file| checkpoint(&project, "c", 4, file));
    let has = |file: &[u8], start: &str| {
        SafeTensors::deserialize(file).unwrap().names().iter().any(|own| own.starts_with(start))
    };
    assert!(!has(&weights, "ema.") && !has(&moments, "first."));
}

#[test]
fn another_batch_size_or_image_size_keeps_the_place_in_the_schedule() {
    let project = preset("lofgan-small");
    let short = "run.toml --set schedule.steps=4 --set train.sample_count=1";
    project.run(&format!("{short} --set train.batch_size=4 --steps 3")).exits(0);
    project
        .run(&format!("{short} --set train.batch_size=2 --from runs/run --out b"))
        .exits(0)
        .says("Finished at step 4");
    assert_eq!(project.json_lines("b/metrics.jsonl")[0]["learning_rate"]["generator"], 5e-4);
    project.run("b --from b --out c").exits(2).says("--reset-schedule");
    assert!(!project.path("c").exists());

    let project = preset("cyclegan-small");
    let pooled =
        "run.toml --set loss.pool_size=2 --set train.batch_size=2 --set train.sample_count=1";
    project.run(&format!("{pooled} --steps 1")).exits(0);
    project
        .run(&format!("{pooled} --steps 4 --from runs/run --out b --set data.crop_size=24"))
        .exits(0);
}

#[test]
fn a_branch_inherits_inexactness_but_a_changed_one_not_the_remedy() {
    let project = Project::new(TINY);
    project.write("fit.toml", "format = 1\n[[deviations]]\nstep = 1\nstage = '4x4'\nremedy = 'drop-penalty'\nchange = 'gradient penalty skipped'\n");
    project.run("run.toml --fit fit.toml --steps 1").exits(0);
    for (run, flags, has_penalty) in
        [("same", "--steps 2", false), ("tuned", "--reset-schedule --steps 1", true)]
    {
        project
            .run(&format!("run.toml --from runs/run --out {run} {flags}"))
            .exits(0)
            .says("penalty skipped");
        assert_eq!(project.status(run)[0]["exact"], false);
        assert_eq!(
            project.json_lines(&format!("{run}/metrics.jsonl"))[0]["loss"]["penalty"].is_number(),
            has_penalty
        );
    }
}

#[test]
fn a_branch_that_cannot_be_is_refused_with_the_choices_and_writes_nothing() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 4 --set train.checkpoint_every=2").exits(0);
    project.run("run.toml --steps 1 --out other").exits(0);
    project.run("init pix2pix-small").exits(0);
    let before = project.snapshot("");
    for (arguments, cause) in [
        ("run.toml --out b --from runs/rnu", "include runs/run"),
        ("run.toml --out b --from runs/run@3", "choose from 2, 4"),
        ("run.toml --out b --from runs/run@last", "or `best`"),
        ("run.toml --out b --from runs/run@best", "`eval.best`"),
        ("run.toml --out b --from run.toml", "train.initial_weights"),
        ("run.toml --out b --from runs/run --set model.latent_size=4", "model.latent_size: was 8"),
        ("pix2pix-small.toml --from runs/run", "recipe: was"),
        ("run.toml --from runs/run", "--out"),
        ("run.toml --from runs/run/checkpoints/step-00000002 --out runs/run/b", "--out"),
        ("run.toml --from runs/run --out other", "a run of its own"),
        ("run.toml --out b --reset-optimizer", "--from"),
    ] {
        project.run(arguments).exits(2).says(cause);
    }
    assert!(project.snapshot("") == before && !project.path("b").exists());

    let mut damaged = project.weights("runs/run", 4);
    *damaged.last_mut().unwrap() ^= 1;
    project.write("runs/run/checkpoints/step-00000004/weights.safetensors", damaged);
    project.run("run.toml --out b --from runs/run").exits(2).says("damaged");
    project.run("run.toml --out b --from runs/run@2 --steps 3").exits(0);
}

#[test]
fn a_namesake_of_the_parent_is_not_taken_for_it_and_an_untrained_branch_may_begin_again() {
    let project = Project::new(TINY);
    for parent in ["a/run", "b/run"] {
        project.run(&format!("run.toml --out {parent} --steps 2")).exits(0);
    }
    project.run("run.toml --from a/run --out c --steps 2").exits(2).says("nothing to train");
    assert!(!project.path("c").exists());
    let huge = "--set train.batch_size=65536 --memory 64M";
    project.run(&format!("run.toml --from a/run --out c --steps 3 {huge}")).exits(3);
    assert_eq!(project.status("c")[0]["step"], 2);
    project.run("run.toml --from a/run --out c --steps 3").exits(0);
    project.run("run.toml --from b/run --out c --steps 4").exits(2).says("already holds a branch");

    fs::remove_file(project.path("b/run/checkpoints/step-00000002/optimizer.safetensors")).unwrap();
    project.run("run.toml --from b/run --out d").exits(2).says("--reset-optimizer");
    assert!(!project.path("d").exists());
}

#[test]
fn a_sweep_outlives_its_parents_checkpoint_and_edits_to_its_config() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 2").exits(0);
    let sweep = project.spawn("run.toml --from runs/run --out s --steps 12 --sweep train.seed=1,2");
    project.wait_until(|| project.path("s/seed=1/checkpoints/step-00000002").exists());
    project.write("run.toml", "not a config");
    fs::remove_dir_all(project.path("runs")).unwrap();
    crate::support::Ran::of(sweep).exits(0);
    assert!(project.status("s").iter().all(|run| run["step"] == 12 && run["parent"]["step"] == 2));
    assert_eq!(fs::read_dir(project.path("s")).unwrap().count(), 2);
}

#[test]
fn an_evaluation_of_another_kind_does_not_unseat_the_best_checkpoint() {
    let project = preset("pix2pix-small");
    let scored = "--set eval.best=ssim --set eval.count=2 --set train.keep_checkpoints=1 --set train.sample_count=1";
    project.run(&format!("run.toml {scored} --set eval.every=9 --steps 1")).exits(0).says("no val");
    project.run(&format!("run.toml {scored} --steps 2")).exits(0);
    project.run("eval runs/run --metrics ssim --set eval.ssim_window=gaussian").exits(0);
    project.run(&format!("run.toml {scored} --steps 3")).exits(0);
    project.run("sample runs/run --step best").exits(0).says("step 1 is the best by ssim");
}
