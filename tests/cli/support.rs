use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;

pub const TINY: &str = r#"recipe = "pggan"

[data]
path = "synthetic"

[model]
resolution = 8
latent_size = 8
fmap_base = 32
fmap_max = 8

[schedule]
steady_kimg = 0.008
fade_kimg = 0.016
total_kimg = 1000
read_every = 1

[train]
batch_size = 4
sample_count = 4
"#;

/// It holds about 70 MiB when it is whole, and under 40 in chunks.
#[cfg(any(target_os = "linux", windows))]
pub const HUNGRY: &str = "recipe = 'pggan'\ndata.path = 'synthetic'\nschedule.start_resolution = 64\n\
    model = { resolution = 64, latent_size = 8, fmap_base = 512, fmap_max = 16 }\ntrain = { batch_size = 16, sample_count = 1 }\n";

/// A scratch folder with `run.toml` in it.
pub struct Project(TempDir);

pub struct Ran {
    pub code: i32,
    pub output: String,
}

pub fn preset(name: &str) -> Project {
    Project::new(
        &fs::read_to_string(format!("{}/configs/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap(),
    )
}

#[cfg(unix)]
pub fn signal(id: u32, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {id} 2>/dev/null")]).status().unwrap();
}

/// Asks a child to stop, as a user or a scheduler would.
pub fn interrupt(child: &Child) {
    cfg_select! {
        unix => signal(child.id(), "TERM"),
        windows => crate::windows::interrupt(child),
    }
}

impl Project {
    pub fn new(config: &str) -> Self {
        // gantrain names files by their real paths, and on macOS the temporary folder is a link.
        let temporary = gantrain_host::files::real_path(&std::env::temp_dir()).unwrap();
        let project = Self(tempfile::tempdir_in(temporary).unwrap());
        project.write("run.toml", config);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Copies a folder's files into the folder `name`.
    pub fn copy_in(&self, folder: &std::path::Path, name: &str) {
        for path in walkdir::WalkDir::new(folder).into_iter().map(|own| own.unwrap().into_path()) {
            if path.is_file() {
                let inside = path.strip_prefix(folder).unwrap().to_str().unwrap();
                self.write(&format!("{name}/{inside}"), fs::read(&path).unwrap());
            }
        }
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Where links need no privilege.
    #[cfg(unix)]
    pub fn link(&self, target: impl AsRef<std::path::Path>, name: &str) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    fn prepared(&self, mut command: Command) -> Command {
        command
            .current_dir(self.0.path())
            .env("RAYON_NUM_THREADS", "2")
            .env("XDG_CACHE_HOME", self.path("cache"))
            .envs(
                ["TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"].map(|name| (name, "")),
            )
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn command<'w>(&self, arguments: impl IntoIterator<Item = &'w str>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gantrain"));
        command.args(arguments);
        self.prepared(command)
    }

    /// Runs the binary with these space-separated arguments, after the shell command `before`.
    #[cfg(unix)]
    pub fn spawn_after(&self, before: &str, arguments: &str) -> Child {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("{before}; exec \"$@\""), "sh", env!("CARGO_BIN_EXE_gantrain")])
            .args(arguments.split_whitespace());
        self.prepared(command).spawn().unwrap()
    }

    pub fn spawn_words<'w>(&self, arguments: impl IntoIterator<Item = &'w str>) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    pub fn spawn(&self, arguments: &str) -> Child {
        self.spawn_words(arguments.split_whitespace())
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(self.spawn(arguments))
    }

    #[track_caller]
    pub fn wait_until(&self, happened: impl Fn() -> bool) {
        (0..15_000)
            .take_while(|_| !happened())
            .for_each(|_| std::thread::sleep(Duration::from_millis(20)));
        assert!(happened());
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn events(&self, run: &str, kind: &str) -> Vec<Value> {
        self.json_lines(&format!("{run}/events.jsonl"))
            .into_iter()
            .filter(|event| event["event"] == kind)
            .collect()
    }

    pub fn fit(&self, run: &str) -> toml::Table {
        self.read(&format!("{run}/fit.toml")).parse().unwrap()
    }

    /// Each pass's peak in the last stage that ran it.
    pub fn peaks(&self, run: &str) -> BTreeMap<String, u64> {
        let peak = |pass: &toml::Value| {
            (
                pass["name"].as_str().unwrap().to_owned(),
                pass["peak_bytes"].as_integer().unwrap() as u64,
            )
        };
        self.fit(run)["pass"].as_array().unwrap().iter().map(peak).collect()
    }

    pub fn weights(&self, run: &str, step: u64) -> Vec<u8> {
        fs::read(self.path(&format!("{run}/checkpoints/step-{step:08}/weights.safetensors")))
            .unwrap()
    }

    /// From `gantrain status`.
    pub fn status(&self, runs: &str) -> Vec<Value> {
        Ran::of(self.spawn_words(["status", "--json", runs]))
            .output
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// Every file under `name`, with its contents.
    pub fn snapshot(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let entries = walkdir::WalkDir::new(self.path(name))
            .into_iter()
            .map(|entry| entry.unwrap().into_path());
        entries
            .filter(|path| path.is_file())
            .map(|path| (path.clone(), fs::read(path).unwrap()))
            .collect()
    }
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            output: String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned(),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(
            self.code == code && !self.output.contains("panicked"),
            "exit {}, not {code}:\n{}",
            self.code,
            self.output
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        // Tests write paths with forward slashes.
        let says = |output: &str| output.contains(text);
        let is_said =
            says(&self.output) || says(&self.output.replace(std::path::MAIN_SEPARATOR, "/"));
        assert!(is_said, "no `{text}` in:\n{}", self.output);
        self
    }

    /// By the kernel's count of resident memory, which the summary quotes.
    #[track_caller]
    pub fn stays_within(self, budget: u64) -> Self {
        let peak: f64 = self
            .output
            .split_once("peak ")
            .unwrap()
            .1
            .split_once(" MiB")
            .unwrap()
            .0
            .parse()
            .unwrap();
        assert!(peak * MIB as f64 <= budget as f64, "over {budget} bytes:\n{}", self.output);
        self
    }
}
