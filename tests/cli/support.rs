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

pub fn signal(id: u32, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {id} 2>/dev/null")]).status().unwrap();
}

impl Project {
    pub fn new(config: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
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

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs the binary with these space-separated arguments, after the shell command `before`.
    pub fn spawn_after(&self, before: &str, arguments: &str) -> Child {
        self.spawn_words(before, arguments.split_whitespace())
    }

    pub fn spawn_words<'w>(
        &self,
        before: &str,
        arguments: impl IntoIterator<Item = &'w str>,
    ) -> Child {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("{before}; exec \"$@\""), "sh", env!("CARGO_BIN_EXE_gantrain")])
            .args(arguments);
        command
            .current_dir(self.0.path())
            .env("RAYON_NUM_THREADS", "2")
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env_remove("TORCH_HOME")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn spawn(&self, arguments: &str) -> Child {
        self.spawn_after("true", arguments)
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
        Ran::of(self.spawn_words("true", ["status", "--json", runs]))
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
        assert!(self.output.contains(text), "no `{text}` in:\n{}", self.output);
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
