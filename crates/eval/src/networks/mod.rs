//! The pretrained networks that some metrics need, and their weights.

mod dinov2;
mod download;
mod inception;
mod lpips;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Eval, Features, Metric, is_hub_name};
use gantrain_device::Device;
use gantrain_engine::StateEntry;
use gantrain_graph::ir::{Op, ancestors, node};
use gantrain_graph::{Param, Tensor};
use gantrain_host::PixelValues;
use gantrain_host::error::bad_input;
use gantrain_recipe::Experiment;
use gantrain_weights::WeightFile;

use crate::scores::WeightsUsed;
use dinov2::Dinov2;
use download::{Downloader, INCEPTION_FILE, sha256};
pub use inception::Inception;
pub use lpips::Diversity;
use lpips::Lpips;

const HUB_WEIGHTS: &str = "model.safetensors";
/// ImageNet's mean and standard deviation of each colour, from 0 to 1.
const COLOURS: [[f64; 2]; 3] = [[0.485, 0.229], [0.456, 0.224], [0.406, 0.225]];

/// The files that the metrics need. Their shapes are checked, and no values are read.
#[derive(Default)]
pub struct MetricWeights {
    pub(crate) inception: Option<(WeightFile, WeightsUsed)>,
    pub(crate) dinov2: Option<(Dinov2, WeightsUsed)>,
    pub(crate) lpips: Option<(Lpips, WeightsUsed)>,
}

impl MetricWeights {
    /// None if training never evaluates.
    pub fn for_training(
        Experiment { config, recipe, .. }: &Experiment,
        device: &Device,
        say: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        if config.eval.every == 0 {
            config.eval.best.inspect(|_| {
                say("WARNING: `eval.best` needs `eval.every`, or training scores no checkpoint")
            });
            return Ok(Self::default());
        }
        let settings = config.eval.in_training();
        crate::check_metrics(&settings, Some(&recipe.dataset_kind()))?;
        Self::find(&settings, device, say)
    }

    /// Opens the files, and downloads any that are not at hand.
    pub fn find(settings: &Eval, device: &Device, say: &mut dyn FnMut(&str)) -> Result<Self> {
        let mut downloader = Downloader { device, say };
        let mut weights = Self::default();
        let used = |source: &str, file: &WeightFile| {
            anyhow::Ok(WeightsUsed { source: source.to_owned(), sha256: sha256(&file.path)? })
        };
        if settings.needs(Features::Inception) {
            let path =
                settings.inception_weights.clone().map_or_else(|| downloader.inception(), Ok)?;
            let file = WeightFile::open(&path)?;
            inception::walk(&mut |name, inputs, kernel| {
                inception::outputs_of(&file, name, inputs, kernel)
            })?;
            let used = used(&path.to_string_lossy(), &file)?;
            weights.inception = Some((file, used));
        }
        if weights.has_standard_inception() == Some(false) {
            (downloader.say)(&format!(
                "WARNING: the Inception weights are not {INCEPTION_FILE}, so scores may not be comparable with published figures"
            ));
        }
        let mut fetch = |key: &str, model: &str, file: &str| match Path::new(model) {
            _ if is_hub_name(model) => downloader.hub_file(key, model, file),
            folder if folder.is_dir() => Ok(folder.join(file)),
            path if path.is_file() && file == HUB_WEIGHTS => Ok(path.to_owned()),
            path if path.is_file() => Ok(path.with_file_name(file)),
            _ => Err::<PathBuf, _>(bad_input!(
                "`{key}` names {model}, and there is no such folder. Name one that holds {file}, or a model on the Hugging Face hub as owner/name"
            )),
        };
        if settings.needs(Features::Dinov2) {
            let model = &settings.dinov2;
            let shape = dinov2::Shape::read(&fetch("eval.dinov2", model, "config.json")?)?;
            let file = WeightFile::open(&fetch("eval.dinov2", model, HUB_WEIGHTS)?)?;
            let used = used(model, &file)?;
            weights.dinov2 = Some((Dinov2::new(shape, file)?, used));
        }
        if settings.has(Metric::Lpips) {
            let file = WeightFile::open(&fetch("eval.vgg", &settings.vgg, HUB_WEIGHTS)?)?;
            let used = used(&settings.vgg, &file)?;
            weights.lpips = Some((Lpips::new(file)?, used));
        }
        Ok(weights)
    }

    /// The entries to add to the state that is evaluated. Past `room`, they are offloaded.
    pub fn load(&self, device: &Device, room: u64) -> Result<BTreeMap<String, StateEntry>> {
        let mut loaded = Loaded { device, room, entries: BTreeMap::new() };
        self.dinov2.iter().try_for_each(|(network, _)| network.load(&mut loaded))?;
        self.lpips.iter().try_for_each(|(network, _)| network.load(&mut loaded))?;
        Ok(loaded.entries)
    }

    pub(crate) fn has_standard_inception(&self) -> Option<bool> {
        self.inception.as_ref().map(|(_, used)| download::is_standard_inception(&used.sha256))
    }

    pub(crate) fn used(&self) -> BTreeMap<String, WeightsUsed> {
        let all = [
            ("inception", self.inception.as_ref().map(|own| &own.1)),
            ("dinov2", self.dinov2.as_ref().map(|own| &own.1)),
            ("vgg", self.lpips.as_ref().map(|own| &own.1)),
        ];
        all.into_iter().filter_map(|(name, used)| Some((name.to_owned(), used?.clone()))).collect()
    }
}

struct Loaded<'l> {
    device: &'l Device,
    room: u64,
    entries: BTreeMap<String, StateEntry>,
}

/// Gives a weight's value from the stored values and its own index.
type Arrangement<'a> = &'a dyn Fn(&dyn Fn(usize) -> f64, usize) -> f64;

impl Loaded<'_> {
    /// Makes `param` of the file's tensor `key`. A dry run reads nothing.
    fn add(
        &mut self,
        param: &Param,
        file: &WeightFile,
        key: &str,
        arrange: Arrangement,
    ) -> Result<()> {
        let device = self.device;
        let dims = StateEntry::dims_for(&param.shape);
        let tensor = if device.is_dry_run() {
            device.full(dims, 0.0)?
        } else {
            let values = file.values(key, &file.tensors[key].shape, device)?;
            device.tensor_from_fn(dims, |_, index| arrange(&|at| values.at(at), index))?
        };
        device.verify(&[&tensor])?;
        let entry = StateEntry { shape: param.shape.clone(), tensor: tensor.into() };
        entry.tensor.offload_beyond(device, self.room)?;
        self.entries.insert(param.name.to_string(), entry);
        Ok(())
    }
}

/// The weights that these outputs are computed from.
fn params_of(outputs: &[Tensor]) -> Vec<Param> {
    let param = |tensor| match &node(tensor).op {
        Op::Param(param) => Some(param.clone()),
        _ => None,
    };
    ancestors(outputs, &|_| false).into_iter().filter_map(param).collect()
}

/// One value of the image resized to a square: bilinear without antialiasing, as in pytorch-fid and
/// OpenCV. Grey fills all three channels.
fn resampled(
    [channels, height, width]: [usize; 3],
    image: &PixelValues,
    side: usize,
    index: usize,
) -> f64 {
    let taps = |place: usize, len: usize| {
        let source = ((place as f64 + 0.5) * len as f64 / side as f64 - 0.5).max(0.0);
        let share = source - (source as usize) as f64;
        [(source as usize, 1.0 - share), ((source as usize + 1).min(len - 1), share)]
    };
    let plane = (index / (side * side)).min(channels - 1);
    let columns = taps(index % side, width);
    let row = |y: usize| {
        let start = (plane * height + y) * width;
        columns.iter().map(|(x, share)| share * image.at(start + x)).sum::<f64>()
    };
    taps(index / side % side, height).iter().map(|&(y, share)| share * row(y)).sum()
}

/// Takes colours from −1 to 1 to what a network that was trained on ImageNet expects.
fn standardized(images: &Tensor) -> Tensor {
    let by_colour = |value: fn([f64; 2]) -> f64| {
        Tensor::from_fn([3, 1, 1], move |_, colour| value(COLOURS[colour]))
    };
    let scale = by_colour(|[_, deviation]| 0.5 / deviation);
    images.scale_shift(&scale, &by_colour(|[mean, deviation]| (0.5 - mean) / deviation))
}
