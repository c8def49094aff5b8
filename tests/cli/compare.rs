//! The best checkpoint, sweeps on one machine, and `gantrain compare`.

use serde_json::{Value, json};

use crate::support::{Project, Ran, TINY, interrupt};

const SCORED: &str = "--set eval.every=1 --set eval.count=8";

fn saved(project: &Project, run: &str) -> Vec<u64> {
    gantrain_train::saved_steps(&project.path(run))
}

fn best(project: &Project, run: &str) -> u64 {
    let lines = project.json_lines(&format!("{run}/eval.jsonl"));
    let score = |line: &&Value| line["swd"].as_f64().unwrap();
    lines.iter().min_by(|a, b| score(a).total_cmp(&score(b))).unwrap()["step"].as_u64().unwrap()
}

#[test]
fn the_best_checkpoint_and_milestones_outlast_retention_and_a_forgotten_setting() {
    // At one size, and with a rate that soon makes things worse.
    let project = Project::new(&TINY.replace(
        "[schedule]",
        "[optimizer]\nlearning_rate = 0.05\nema_decay = 0.0\n[schedule]\nstart_resolution = 8",
    ));
    let train = "run.toml --set train.keep_checkpoints=1 --set train.checkpoint_every=3";
    project
        .run(&format!("{train} --steps 11 {SCORED} --set eval.best=swd --set train.keep_every=8"))
        .exits(0);
    let step = best(&project, "runs/run");
    assert!(![8, 11].contains(&step), "{step} would be kept anyway");
    // One evaluation of another kind, however good, does not displace it.
    project.run("eval runs/run --count 64").exits(0);
    project.run(&format!("{train} --steps 14 --set eval.count=8")).exits(0);
    let mut expected = [step, 8, 14];
    expected.sort_unstable();
    assert_eq!(saved(&project, "runs/run"), expected);

    for command in
        ["sample runs/run --step best", "export runs/run@best", "eval runs/run --step BEST"]
    {
        project.run(command).exits(0).says(&format!("step-{step:08}"));
    }
    project
        .run("run.toml --from runs/run@best --out b --steps 15")
        .exits(0)
        .says(&format!("run@{step}"));
    project.run("sample b --step best").exits(2).says("choose from");
}

#[test]
fn a_sweep_stops_resumes_and_goes_past_a_run_that_fails() {
    let project = Project::new(TINY);
    let sweep = "run.toml --steps 60 --sweep optimizer.learning_rate=1e-3,1e30,2e-3 --set train.log_every=1";
    let child = project.spawn(sweep);
    let log = project.path("runs/run/learning_rate=1e-3/metrics.jsonl");
    project.wait_until(|| log.metadata().is_ok_and(|file| file.len() > 0));
    interrupt(&child);
    Ran::of(child).exits(75).says("sweep is stopped");
    assert!(!project.path("runs/run/learning_rate=2e-3").exists());
    project.run(sweep).exits(1).says("diverged").says("1e30 ended with exit code 1");
    for rate in ["1e-3", "2e-3"] {
        project
            .run(&format!("run.toml --steps 60 --set optimizer.learning_rate={rate} --out {rate}"))
            .exits(0);
        assert!(
            project.weights(rate, 60)
                == project.weights(&format!("runs/run/learning_rate={rate}"), 60)
        );
    }
    project
        .run("run.toml --sweep train.batch_size=4,0 --out s")
        .exits(2)
        .says("--sweep train.batch_size=0");
    project.run("run.toml --sweep train.seed=1,2 --out 1e-3").exits(2).says("holds a run");
    assert!(!project.path("s").exists());
}

#[test]
fn all_runs_of_a_sweep_branch_from_one_step_though_the_parent_goes_on() {
    let project = Project::new(TINY);
    for (steps, seeds) in [(2, "1"), (4, "1,2")] {
        project.run(&format!("run.toml --steps {steps}")).exits(0);
        project
            .run(&format!("run.toml --from runs/run --out s --steps 5 --sweep train.seed={seeds}"))
            .exits(0);
    }
    assert_eq!(
        Vec::from_iter(project.status("s").iter().map(|run| run["parent"]["step"].clone())),
        [2, 2]
    );
}

#[test]
fn runs_are_compared_as_a_table_json_csv_and_a_page_in_which_names_stay_text() {
    let project = Project::new(&TINY.replace("[schedule]", "[schedule]\nstart_resolution = 8"));
    let name = if cfg!(windows) { "=1+1,&amp;" } else { "=1+1,\"<b>&amp;" };
    project.run(&format!("run.toml --steps 3 {SCORED} --set eval.best=swd --out {name}")).exits(0);
    project
        .run(&format!("run.toml --from {name} --steps 5 {SCORED} --set train.seed=7 --out b"))
        .exits(0);
    let compare = |flags: &str| project.run(&format!("compare {name} b {flags}"));
    let table =
        compare("").exits(0).says("train.seed").says("best swd").says("Lower is better").output;
    assert!(!table.contains("eval.best") && !table.contains("batch_size"), "{table}");

    let lines = Vec::from_iter(
        compare("--json").exits(0).output.lines().map(|own| own.parse::<Value>().unwrap()),
    );
    let last = project.json_lines("b/eval.jsonl").pop().unwrap();
    assert!(lines[0]["run"] == name && lines[1]["settings"] == json!({"train.seed": 7}));
    assert!(lines[1]["scores"][0]["score"] == last["swd"] && lines[1]["parent"]["step"] == 3);
    assert_eq!(lines[0]["scores"][0]["best_step"], best(&project, name));

    let csv = compare("--csv").exits(0).output;
    let rows =
        Vec::from_iter(csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap));
    assert_eq!([&rows[0][0], &rows[1][0], &rows[1][5]], [&format!("'{name}"), "b", "7"]);

    // Both have the same weights at step 3, and another `train.seed`.
    compare("--html page.html --step 3 --samples 2").exits(0);
    let page = project.read("page.html");
    let pictures = Vec::from_iter(page.split("base64,").skip(1).map(|rest| rest.split('"').next()));
    assert!(pictures.len() == 2 && pictures[0] == pictures[1]);
    assert!(page.contains("&amp;amp;") && !page.contains("<b>") && page.contains("<svg"));

    compare("--html run.toml").exits(2).says("would be overwritten");
    compare("--step 4").exits(2).says("choose from 1, 2, 3");
    compare("c").exits(2).says("not a gantrain run");
}
