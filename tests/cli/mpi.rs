//! Several ranks on a real MPI. `scripts/test-mpi` names its launcher in `GANTRAIN_MPIRUN`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::releases::{assert_same_tensors, copy_run};
use crate::slurm::{is_training, job_state, logs, slurm, submit, until};
use crate::support::{MIB, Project, Ran, TINY, preset, signal};

const EVERY_STEP: &str = "--set train.log_every=1 --set train.checkpoint_every=5";

fn weights(project: &Project, run: &str, step: u64) -> PathBuf {
    project.path(&format!("{run}/checkpoints/step-{step:08}/weights.safetensors"))
}

/// The processes that run in the project's folder, with their environments.
fn processes(project: &Project) -> Vec<(u32, String)> {
    let folder = project.path("").canonicalize().unwrap();
    let read = |entry: PathBuf| {
        fs::read_link(entry.join("cwd")).ok().filter(|own| *own == folder)?;
        let environment =
            String::from_utf8_lossy(&fs::read(entry.join("environ")).ok()?).into_owned();
        Some((entry.file_name()?.to_str()?.parse().ok()?, environment))
    };
    fs::read_dir("/proc").unwrap().filter_map(|entry| read(entry.ok()?.path())).collect()
}

fn worker(project: &Project, rank: usize) -> u32 {
    let is_it = |(_, own): &(u32, String)| {
        own.contains("GANTRAIN_WORKER=")
            && ["PMI_RANK", "PMIX_RANK"]
                .iter()
                .any(|name| own.contains(&format!("{name}={rank}\0")))
    };
    processes(project).into_iter().find(is_it).unwrap().0
}

/// Waits until the run has logged some more steps.
fn progress(project: &Project) {
    let logged = || {
        fs::read_to_string(project.path("runs/run/metrics.jsonl"))
            .map_or(0, |own| own.lines().count())
    };
    let before = logged();
    project.wait_until(|| logged() > before + 12);
}

/// Starts gantrain as a user's own `mpirun` does.
fn launch(project: &Project, before: &str, ranks: usize, arguments: &str) -> Child {
    project
        .spawn_after(&format!("{before}; set -- \"$GANTRAIN_MPIRUN\" -n {ranks} \"$@\""), arguments)
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn quick_stored_runs_go_on_with_two_ranks_then_three_then_alone() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases/format-1");
    for recipe in ["pggan", "pggan-lsgan", "pix2pix", "cyclegan", "lofgan", "hisd", "ddpm"] {
        let stored = stored.join(recipe);
        let project = copy_run(&stored);
        let last =
            fs::read_to_string(stored.join("later/metrics.jsonl")).unwrap().lines().count() as u64;
        let batch = project.json_lines("run/metrics.jsonl")[0]["batch_size"].as_u64().unwrap();
        for (ranks, steps) in [(2, last - 2), (batch.min(3), last - 1), (1, last)] {
            project.run(&format!("run --ranks {ranks} --steps {steps}")).exits(0).says("resuming");
        }
        assert_same_tensors(
            &weights(&project, "run", last),
            &stored.join("later/weights.safetensors"),
            1e-9,
        );
        assert!(processes(&project).is_empty());
    }
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn quick_a_killed_rank_a_stalled_rank_and_a_signal_change_no_bit() {
    let project = Project::new(TINY);
    let train = format!("run.toml --ranks 3 {EVERY_STEP} --set fit.stall_seconds=8");
    let supervisor = project.spawn(&train);
    for (rank, name) in [(2, "KILL"), (1, "STOP"), (0, "KILL")] {
        progress(&project);
        signal(worker(&project, rank), name);
        let restarts = project.events("runs/run", "restart").len();
        project.wait_until(|| project.events("runs/run", "restart").len() > restarts);
    }
    progress(&project);
    signal(supervisor.id(), "TERM");
    let ran = Ran::of(supervisor).exits(75).says("Stopped by a signal").says("error: rank 1 on ");
    ran.says("did not answer rank").says("was killed, so all ranks start again");
    assert_eq!(project.events("runs/run", "restart")[0]["rank"], 2);
    assert!(processes(&project).is_empty());

    let steps = project.json_lines("runs/run/metrics.jsonl").len() as u64 + 3;
    project.run(&format!("{train} --steps {steps}")).exits(0);
    project.run(&format!("run.toml --ranks 3 --steps {steps} --out calm")).exits(0);
    assert!(project.weights("runs/run", steps) == project.weights("calm", steps));
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn each_rank_fits_its_own_budget_and_all_agree_with_one_process() {
    for (name, changes) in [
        ("quickstart", "--set schedule.start_resolution=32 --set fit.memory=9G"),
        ("pix2pix-small", "--set loss.gan_mode=wgangp"),
        ("cyclegan-small", ""),
        ("lofgan-small", ""),
        ("hisd-small", ""),
        ("stylegan2-small", "--set augment.p=0.5 --set model.classes=10"),
        ("ddpm-small", "--set sample.timesteps=2"),
    ] {
        let project = preset(name);
        let train = format!(
            "run.toml --auto-fit --steps 2 --set train.precision=f64 --set train.batch_size=16 --set train.sample_count=2 {changes}"
        );
        project.run(&format!("{train} --out alone")).exits(0);
        project.run(&format!("{train} --out roomy --ranks 2")).exits(0);
        let peaks = project.peaks("roomy");
        let most = peaks.values().max().unwrap();
        // The launcher gives each rank a command of its own.
        for (out, budgets) in [("two", &[120, 88][..]), ("three", &[88, 120, 92])] {
            let commands = budgets
                .iter()
                .map(|percent| format!("-n 1 \"$@\" --memory {}", most * percent / 100));
            let before =
                format!("set -- \"$GANTRAIN_MPIRUN\" {}", Vec::from_iter(commands).join(" : "));
            Ran::of(project.spawn_after(&before, &format!("{train} --out {out}")))
                .exits(0)
                .says("exact       yes");
            assert_same_tensors(&weights(&project, out, 2), &weights(&project, "alone", 2), 1e-9);
            assert_eq!(project.fit(out)["rank"].as_array().unwrap().len(), budgets.len() - 1);
        }
        let remedies = project.events("two", "remedy");
        assert!(
            !remedies.is_empty() && remedies.iter().all(|remedy| remedy["rank"] == 1),
            "{name}: {remedies:?}"
        );
    }
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn an_inexact_remedy_of_one_rank_holds_for_all() {
    let project = preset("lofgan-small");
    let train = "run.toml --auto-fit --steps 1 --set train.precision=f64 --set train.batch_size=8 --set train.sample_count=1";
    project.run(&format!("{train} --ranks 2 --out roomy")).exits(0);
    let peaks = project.peaks("roomy");
    for (remedies, pass, change) in [
        ("'shrink-batch'", "generator", "batch size lowered"),
        ("'drop-penalty','split'", "penalty", "gradient penalty skipped"),
    ] {
        let train = format!("{train} --set fit.remedies=[{remedies}]");
        let before = format!(
            "set -- \"$GANTRAIN_MPIRUN\" -n 1 \"$@\" : -n 1 \"$@\" --memory {}",
            peaks[pass] - 3 * MIB
        );
        let ran = Ran::of(project.spawn_after(&before, &format!("{train} --out {pass}"))).exits(0);
        ran.says("rank 1 on ").says(&format!("NO: {change}"));
        project.run(&format!("{train} --fit {pass}/fit.toml --out alone-{pass}")).exits(0);
        let [shared, alone] = [pass, &format!("alone-{pass}")].map(|run| weights(&project, run, 1));
        assert_same_tensors(&shared, &alone, 1e-9);
    }
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn a_state_that_no_rank_can_hold_is_sharded_and_one_process_opens_it() {
    let project = Project::new(TINY);
    let wide = "--set model.fmap_base=4096 --set model.fmap_max=384 --set optimizer.beta1=0.5 --set schedule.start_resolution=8";
    let train = format!("run.toml --auto-fit --steps 3 {wide}");
    project.run(&format!("{train} --ranks 3 --out whole")).exits(0);
    let budget = project.peaks("whole").into_values().max().unwrap() - 30 * MIB;
    let tight = format!("{train} --ranks 3 --memory {budget}");
    project
        .run(&format!("{tight} --set fit.remedies=['split','recompute'] --out refused"))
        .exits(3);
    project
        .run(&format!("{tight} --set fit.remedies=['shard'] --out sharded"))
        .exits(0)
        .stays_within(budget);
    assert_eq!(project.fit("sharded")["sharded"].as_bool(), Some(true));
    let checkpoint = |run| {
        Vec::from_iter(
            project
                .snapshot(&format!("{run}/checkpoints"))
                .into_iter()
                .filter(|own| own.0.extension().unwrap() == "safetensors")
                .map(|own| own.1),
        )
    };
    assert!(checkpoint("sharded") == checkpoint("whole"));
    project.run("sharded --steps 4").exits(0).says("resuming");
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn sampling_and_evaluation_give_what_one_process_does() {
    for (name, sample) in [("quickstart", "--count 150"), ("pix2pix-small", "--examples 5")] {
        let project = preset(name);
        project.run("run.toml --steps 1 --memory 1G").exits(0);
        let [alone, shared] = [1, 3].map(|ranks| {
            project
                .run(&format!("sample runs/run {sample} --memory 1G --ranks {ranks} --out made"))
                .exits(0);
            let scores = project
                .run(&format!("eval runs/run --count 70 --json --memory 1G --ranks {ranks}"))
                .exits(0);
            let pictures = project.snapshot("made");
            fs::remove_dir_all(project.path("made")).unwrap();
            (pictures, scores.output.lines().find(|line| line.contains("swd")).unwrap().to_owned())
        });
        assert!(alone.0.len() >= 5 && alone == shared, "{} and {}", alone.1, shared.1);
        project.run("run.toml --steps 2 --memory 1G --out other").exits(0);
        let apart = "set -- \"$GANTRAIN_MPIRUN\" -n 1 \"$@\" runs/run : -n 1 \"$@\" other";
        Ran::of(project.spawn_after(apart, "eval --memory 1G")).exits(2).says("has another");
        assert_eq!(project.json_lines("runs/run/eval.jsonl").len(), 2);
    }
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn under_the_users_own_launcher_a_dead_rank_ends_the_job_and_is_named() {
    let project = Project::new(TINY);
    // MPICH 4.0's launcher may fail to end the others when a host's last rank dies.
    let train = format!("run.toml {EVERY_STEP} --set fit.stall_seconds=8");
    let launcher = launch(&project, "true", 2, &train);
    progress(&project);
    signal(worker(&project, 1), "KILL");
    let ran =
        Ran::of(launcher).says("error: rank 1 on ").says("was killed").says("resumes from step");
    assert_ne!(ran.code, 0);
    project.wait_until(|| processes(&project).is_empty());

    let launcher = launch(&project, "true", 3, &train);
    progress(&project);
    signal(worker(&project, 2), "USR1");
    Ran::of(launcher).exits(75).says("3 ranks").says("Stopped by a signal");
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn nothing_outlives_a_killed_supervisor() {
    let project = Project::new(TINY);
    let mut supervisor = project.spawn(&format!("run.toml --ranks 2 {EVERY_STEP}"));
    progress(&project);
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    project.wait_until(|| processes(&project).is_empty());
}

#[test]
#[ignore = "needs MPI; see scripts/test-mpi"]
fn what_one_rank_cannot_do_ends_all_with_its_name_and_its_exit_code() {
    let project = Project::new(TINY);
    for number in 0..8u8 {
        for folder in ["data", "copy"] {
            project.write(
                &format!("{folder}/{number}.pgm"),
                [&b"P5 8 8 255 "[..], &[number; 64]].concat(),
            );
        }
    }
    let apart = |arguments: &str| {
        let before = format!(
            "set -- \"$GANTRAIN_MPIRUN\" -n 1 \"$@\" --data data : -n 1 \"$@\" {arguments}"
        );
        Ran::of(project.spawn_after(&before, "run.toml --steps 9"))
    };
    apart("--data nowhere").exits(2).says("error: rank 1 on ").says("nowhere");
    apart("--data data --memory 1M").exits(3).says("error: rank 1 on ");
    project.write("copy/3.pgm", [&b"P5 8 8 255 "[..], &[200; 64]].concat());
    apart("--data copy").exits(2).says("3.pgm has changed");

    project
        .run("run.toml --ranks 5 --out five")
        .exits(2)
        .says("5 ranks cannot share the batch of 4");
    let missing =
        project.spawn_after("export GANTRAIN_MPI=nowhere.so", "run.toml --ranks 2 --out none");
    Ran::of(missing).exits(2).says("cannot load GANTRAIN_MPI=nowhere.so");
    let other =
        launch(&project, "export GANTRAIN_MPI=$GANTRAIN_TEST_OTHER_MPI", 2, "run.toml --out none");
    assert_ne!(Ran::of(other).says("does not match it").code, 0);
    assert!(!project.path("none").exists());
}

#[test]
fn without_mpi_nothing_trains_and_the_error_says_what_to_install() {
    let project = Project::new(TINY);
    let run = |before, arguments| Ran::of(project.spawn_after(before, arguments));
    run("unset GANTRAIN_MPIRUN; PATH=/nowhere", "run.toml --ranks 2").exits(2).says("apt install");
    let srun = "export SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0";
    run(srun, "run.toml").exits(2).says("--mpi=pmix").says("--ranks 1");
    run(srun, "run.toml --ranks 3").exits(2).says("leave out one");
    assert!(!project.path("runs").exists());
    run(srun, "run.toml --ranks 1 --steps 1").exits(0);
}

#[test]
fn ranks_are_planned_and_submitted_without_mpi() {
    let project = preset("ddpm-small");
    let peak = |ranks: usize| {
        let plan = format!("plan run.toml --dry-run --ranks {ranks} --out {ranks}");
        let ran = project.run(&plan).exits(0);
        assert_eq!(ran.output.contains("collectives at each step"), ranks > 1);
        project.peaks(&ranks.to_string())["denoiser"]
    };
    assert!(peak(4) < peak(1));
    let ran = project.run("submit run.toml --nodes 2 --gpus a100:4 --dry-run").exits(0);
    ran.says("--nodes=2").says("--ntasks-per-node=4").says("--gres=gpu:a100:4").says("--ranks 8");
    project.run("submit run.toml --nodes 64 --gpus 8 --dry-run").exits(2).says("512 ranks cannot");
    project.run("submit run.toml --gpus 2 --dry-run").exits(0).says("Add --nodes 1");
}

#[test]
#[ignore = "needs Slurm and MPI; see scripts/test-mpi"]
fn slurm_a_job_of_ranks_survives_a_kill_and_a_requeue_and_saves_when_cancelled() {
    let project =
        Project::new(&format!("{TINY}\n[cluster]\nmemory = '900M'\nranks_per_node = 3\n"));
    let run = "runs/run";
    let id = submit(&project, run, EVERY_STEP);
    until(&project, run, is_training);
    progress(&project);
    signal(worker(&project, 1), "KILL");
    until(&project, run, |status| status["restarts"] == 1);
    progress(&project);
    slurm(&format!("scancel -b -s USR1 {id}"));
    project.wait_until(|| project.events(run, "resume").len() == 2);
    progress(&project);
    assert!(slurm(&format!("scontrol show job {id}")).contains("Restarts=1"));
    assert_eq!(
        project.fit(run)["limit_bytes"].as_integer(),
        Some((900 * MIB / 32 * 31 / 3) as i64)
    );
    slurm(&format!("scancel {id}"));
    project
        .wait_until(|| logs(&project).contains("is not resumed") && job_state(&id) == "CANCELLED");
    assert_eq!(logs(&project).matches("Stopped by a signal").count(), 2, "{}", logs(&project));
    project.wait_until(|| processes(&project).is_empty());

    // A user's own srun goes on with it, and ends with the bits of a run that nothing disturbed.
    let steps = project.json_lines("runs/run/metrics.jsonl").len() as u64 + 3;
    for out in [run, "calm"] {
        let mut srun = Command::new("srun");
        srun.args([
            "--mem=900M",
            "-K1",
            "-n3",
            env!("CARGO_BIN_EXE_gantrain"),
            "run.toml",
            "--out",
            out,
        ]);
        srun.env("SLURM_MPI_TYPE", std::env::var("GANTRAIN_TEST_PMI").unwrap())
            .env("RAYON_NUM_THREADS", "2");
        assert!(
            srun.arg(format!("--steps={steps}"))
                .current_dir(project.path(""))
                .status()
                .unwrap()
                .success()
        );
    }
    assert!(project.weights(run, steps) == project.weights("calm", steps));
}
