//! The arguments that name an experiment and a device, which several commands take.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Document, Fit, Override, Train};
use gantrain_device::{Device, DeviceChoice, DeviceRequest, Limit, LimitSource};
use gantrain_host::error::bad_input;
use gantrain_host::size::Size;
use gantrain_host::{HostMemory, os};
use gantrain_recipe::Experiment;
use gantrain_train::{CONFIG, is_run};

use super::adopt;
use super::terminal::say;

#[derive(clap::Args)]
pub struct Setup {
    /// The experiment, as a TOML file; or a run folder, to resume it
    #[arg(required = true)]
    config: Option<PathBuf>,

    /// auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,

    /// The device's budget, such as 900M or 1.5GiB; on the CPU, for the whole process [default: what is available]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,

    /// The host's budget in a GPU run; on the CPU, the lower of this and --memory applies
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Size>,

    /// An image folder, a zip, IDX or .npy file, or `synthetic` for random images
    #[arg(long, value_name = "PATH")]
    data: Option<String>,

    /// Set any config key, such as train.batch_size=8; repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,

    /// The run that has settled what a config leaves to its initial weights.
    #[arg(skip)]
    pub run: Option<PathBuf>,
}

impl Setup {
    /// The config's path. The field is optional only so that a subcommand can take its place.
    pub fn config(&self) -> PathBuf {
        self.config.clone().unwrap_or_default()
    }

    /// The run that the argument names, by its folder or by its own config.
    fn named_run(&self) -> Option<PathBuf> {
        let path = self.config();
        let folder = if path.ends_with(CONFIG) { path.parent()? } else { &path };
        let folder = if folder == "" { Path::new(".") } else { folder };
        is_run(folder).then(|| folder.to_owned())
    }

    fn config_file(&self) -> PathBuf {
        self.named_run().map_or_else(|| self.config(), |run| run.join(CONFIG))
    }

    /// The run folder: `named`, or the run that the argument names, or `runs/` and the config's name.
    pub fn folder(&self, named: Option<PathBuf>) -> Result<PathBuf> {
        let config = self.config();
        let default = config.file_stem().map(|name| Path::new("runs").join(name));
        named.or_else(|| self.named_run()).or(default).ok_or_else(|| {
            bad_input!("{} has no name to give the run; pass --out", config.display())
        })
    }

    /// Goes on with the run's own copy of the config, as the user may have edited theirs since.
    pub fn continue_run(&mut self, run: &Path, device: DeviceChoice) {
        self.device = device;
        self.use_resolved(run.join(CONFIG));
    }

    /// Takes a config that has the flags' changes in it already.
    pub fn use_resolved(&mut self, config: PathBuf) {
        (self.config, self.data, self.set) = (Some(config), None, Vec::new());
    }

    /// The flags that choose the device and its budget, to pass to another process.
    pub fn device_flags(&self) -> Vec<String> {
        let flags = [
            (
                "--device",
                Some(self.device.to_string()).filter(|_| self.device != DeviceChoice::Auto),
            ),
            ("--memory", self.memory.map(String::from)),
            ("--host-memory", self.host_memory.map(String::from)),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.to_owned(), value?]))
            .flatten()
            .collect()
    }

    pub fn experiment(&self, run: Option<&Path>, more: &[Override]) -> Result<Experiment> {
        self.read(&self.config_file(), None, run, more)
    }

    /// Whether the flags may have changed what a run's config says.
    pub fn overrides_anything(&self) -> bool {
        !self.overrides_only(&["eval.", "fit."])
    }

    pub fn overrides_only(&self, tables: &[&str]) -> bool {
        self.data.is_none()
            && self.keys_set().all(|key| tables.iter().any(|own| key.starts_with(own)))
    }

    /// What `--set` and `more` say, for a command that has no config.
    pub fn overrides_alone(&self, more: &[Override]) -> Result<Document> {
        Document::parse("".as_ref(), "", &[&self.set, more].concat())
    }

    pub fn open_without_config(&self, fit: &Fit) -> Result<Device> {
        self.open_device(self.device, &Train::default(), fit)
    }

    pub fn keys_set(&self) -> impl Iterator<Item = &str> {
        self.set.iter().map(|change| change.key.as_str())
    }

    /// `text` is what the config holds, if it has been read already.
    fn read(
        &self,
        config: &Path,
        text: Option<&str>,
        run: Option<&Path>,
        more: &[Override],
    ) -> Result<Experiment> {
        let data = self.data.iter().map(|path| Override::from_flag("--data", "data.path", path));
        let overrides =
            Vec::from_iter(self.set.iter().cloned().chain(data).chain(more.iter().cloned()));
        let read = |adopted: &[Override]| {
            let overrides = [&overrides, adopted].concat();
            let document = match text {
                Some(text) => Document::parse(config, text, &overrides)?,
                None => Document::open(config, &overrides)?,
            };
            Experiment::read(crate::registry(), document)
        };
        let experiment = read(&[])?;
        // A checkpoint's or a run's own config states every key.
        let is_settled = text.is_some() || self.named_run().is_some();
        let adopted = if is_settled { Vec::new() } else { adopt::settings(&experiment, run) };
        if adopted.is_empty() { Ok(experiment) } else { read(&adopted) }
    }

    /// Reads the config and opens the device, whose computations a signal then stops.
    pub fn open(&self) -> Result<(Experiment, Device)> {
        self.open_with(&[])
    }

    pub fn open_with(&self, more: &[Override]) -> Result<(Experiment, Device)> {
        self.open_config(&self.config_file(), None, more, false)
    }

    pub fn open_on_cpu(&self) -> Result<(Experiment, Device)> {
        self.open_config(&self.config_file(), None, &[], true)
    }

    /// Opens the CPU as a GPU's host, to which `fit.memory` does not apply.
    pub fn open_on_cpu_for_gpu(&self) -> Result<(Experiment, Device)> {
        let experiment = self.experiment(None, &[])?;
        let device =
            self.open_device(DeviceChoice::Cpu, &experiment.config.train, &Fit::default())?;
        Ok((experiment, device))
    }

    /// Opens the CPU, for work that has no config.
    pub fn plain_cpu(&self) -> Result<Device> {
        self.open_device(DeviceChoice::Cpu, &Train::default(), &Fit::default())
    }

    fn open_device(&self, choice: DeviceChoice, train: &Train, fit: &Fit) -> Result<Device> {
        let limit =
            |size: Option<Size>, source| size.map(|Size(bytes)| Limit::on_host(bytes, source));
        let budget =
            limit(self.memory, LimitSource::Flag).or(limit(fit.memory, LimitSource::Config));
        let request = DeviceRequest {
            choice,
            precision: train.precision,
            budget,
            host_budget: limit(self.host_memory, LimitSource::HostFlag),
            allows_tf32: train.tf32,
            ..DeviceRequest::default()
        };
        let supervisor = os::resident().unwrap_or(0);
        let (ranks, stop) = (super::ranks::current(), os::stop_flag()?);
        ranks.set_stall_limit(fit.stall_seconds, stop.clone());
        let device = Device::open(request, ranks, stop, &mut |note| say(&note))?;
        // Slurm may add up the job's processes. A supervisor is as large as this one is at its start.
        if device.host_limit().source == LimitSource::Slurm {
            device.set_aside(supervisor)?;
        }
        device.with_scratch(fit.scratch_dir.as_deref())
    }

    pub fn open_config(
        &self,
        config: &Path,
        text: Option<&str>,
        more: &[Override],
        on_cpu: bool,
    ) -> Result<(Experiment, Device)> {
        let experiment = self.read(config, text, self.run.as_deref(), more)?;
        let choice = if on_cpu { DeviceChoice::Cpu } else { self.device };
        let device = self.open_device(choice, &experiment.config.train, &experiment.config.fit)?;
        Ok((experiment, device))
    }
}
