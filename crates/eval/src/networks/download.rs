//! Finds published weights in a cache, or downloads them into one.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gantrain_device::{Device, DeviceError};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use sha2::{Digest, Sha256};

pub const INCEPTION_FILE: &str = "pt_inception-2015-12-05-6726825d.pth";
const INCEPTION_RELEASE: &str =
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights";
const HUB: &str = "https://huggingface.co";

/// By PyTorch Hub's convention, a file's name ends in the start of its SHA-256.
pub fn is_standard_inception(sha256: &str) -> bool {
    sha256.starts_with("6726825d")
}

pub fn sha256(path: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hash))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!("{:x}", hash.finalize()))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn cache() -> PathBuf {
    let home = || Some(std::env::home_dir()?.join(".cache"));
    variable("XDG_CACHE_HOME").or_else(home).unwrap_or_else(std::env::temp_dir)
}

pub struct Downloader<'d> {
    pub device: &'d Device,
    pub say: &'d mut dyn FnMut(&str),
}

impl Downloader<'_> {
    pub fn inception(&mut self) -> Result<PathBuf> {
        let folder = cache().join("gantrain");
        let torch = variable("TORCH_HOME").unwrap_or(cache().join("torch"));
        let [ours, theirs] =
            [&folder, &torch.join("hub/checkpoints")].map(|own| own.join(INCEPTION_FILE));
        if let Some(found) = [&ours, &theirs].into_iter().find(|place| place.is_file()) {
            return Ok(found.clone());
        }
        let address = format!("{INCEPTION_RELEASE}/{INCEPTION_FILE}");
        let check = |file: &Path| {
            ensure!(is_standard_inception(&sha256(file)?), "what arrived has the wrong SHA-256");
            Ok(())
        };
        self.download(&address, &ours, &check).map(|()| ours).map_err(|error| {
            self.unless_stopped(bad_input!(
                "these metrics need the Inception weights, which could not be downloaded: {error:#}. Fetch {address} elsewhere, then put it in {} or name it in `eval.inception_weights`. SWD needs no download",
                folder.display()
            ))
        })
    }

    /// A file of a model's main branch. The config names the model under `key`.
    pub fn hub_file(&mut self, key: &str, model: &str, file: &str) -> Result<PathBuf> {
        let ours = cache().join("gantrain/hub").join(model).join(file);
        if let Some(found) = [Some(ours.clone()), in_hub_cache(model, file)]
            .into_iter()
            .flatten()
            .find(|own| own.is_file())
        {
            return Ok(found);
        }
        let hub = std::env::var("HF_ENDPOINT").ok().filter(|own| !own.is_empty());
        let hub = hub.as_deref().unwrap_or(HUB).trim_end_matches('/');
        let is_offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|own| ["1", "on", "yes", "true"].contains(&own.to_lowercase().as_str()));
        // A proxy's own page must not stay in the cache.
        let check = |arrived: &Path| match file.ends_with(".json") {
            true => Ok(serde_json::from_reader::<_, serde_json::Value>(io::BufReader::new(
                File::open(arrived)?,
            ))
            .map(drop)?),
            false => gantrain_weights::WeightFile::open(arrived).map(drop),
        };
        let fetched = match is_offline {
            true => Err(anyhow::anyhow!("HF_HUB_OFFLINE is set")),
            false => self.download(&format!("{hub}/{model}/resolve/main/{file}"), &ours, &check),
        };
        fetched.map(|()| ours).map_err(|error| {
            self.unless_stopped(bad_input!(
                "{file} of {model} could not be downloaded: {error:#}. Check the name in `{key}`. On a machine that is offline, run `hf download {model} --local-dir FOLDER` elsewhere, and set `{key}` to that folder"
            ))
        })
    }

    fn unless_stopped(&self, error: anyhow::Error) -> anyhow::Error {
        if self.device.stop_requested() { DeviceError::Stopped.into() } else { error }
    }

    /// Downloads with curl or wget, which know the system's proxies and certificates.
    fn download(
        &mut self,
        address: &str,
        target: &Path,
        check: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        let folder = target.parent().unwrap_or(target);
        (self.say)(&format!("downloading {address} to {}", folder.display()));
        fs::create_dir_all(folder)?;
        let partial = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
        let tools = [
            (
                "curl",
                "--fail --location --silent --show-error --connect-timeout 20 --speed-time 60 --output",
            ),
            ("wget", "--quiet --timeout=60 --tries=1 -O"),
        ];
        let attempt = |(tool, flags): (&'static str, &str)| {
            let mut command = Command::new(tool);
            command.args(flags.split(' ')).arg(&partial).arg(address);
            Some((tool, command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().ok()?))
        };
        let Some((tool, mut child)) = tools.into_iter().find_map(attempt) else {
            bail!("neither curl nor wget is installed")
        };
        while child.try_wait()?.is_none() {
            if self.device.stop_requested() {
                child.kill()?;
                bail!("stopped");
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        let output = child.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{tool} ended with {} {}",
            output.status,
            complaint.trim()
        );
        check(&partial)?;
        Ok(gantrain_host::files::rename(&partial, target)?)
    }
}

/// Where Hugging Face's own clients would have put the file.
fn in_hub_cache(model: &str, file: &str) -> Option<PathBuf> {
    let home = || variable("HF_HOME").unwrap_or(cache().join("huggingface")).join("hub");
    let folder = variable("HF_HUB_CACHE").unwrap_or_else(home);
    let folder = folder.join(format!("models--{}", model.replace('/', "--")));
    let commit = fs::read_to_string(folder.join("refs/main")).ok()?;
    Some(folder.join("snapshots").join(commit.trim()).join(file))
}
