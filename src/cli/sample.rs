//! `gantrain sample`: images from a trained generator.

use std::cell::LazyCell;
use std::io::{IsTerminal, stdin, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{MOST_IMAGES, expand_home};
use gantrain_data::{DataPath, Files, InputRule, Rendering};
use gantrain_eval::{MetricWeights, UnseenClass};
use gantrain_fit::SAMPLE;
use gantrain_host::error::bad_input;
use gantrain_host::os::exit_on_signals;
use gantrain_recipe::{GeneratorInfo, Inputs, SampleOptions};
use gantrain_train::Display;

use super::model::{Model, ModelFlags, SplitFlag, TaskFlags, pair, warn_of_damage};
use super::ranks::RankFlags;
use super::terminal::{Terminal, say};
use crate::sample::{
    Encoding, Format, FrameSize, Output, SampleJob, SampleSource, SeedRange, Seeds, stream,
};

const EXAMPLES: &str = "\
Examples:
  gantrain sample runs/quickstart                            a grid of pictures
  gantrain sample runs/faces --count 5000 --out fakes/       a file for each seed
  gantrain sample runs/faces --seeds 3,8 --interpolate 15 --out walk.png
  gantrain sample network-snapshot-000400.pkl --seeds 85,265 --truncation 0.7
  gantrain sample runs/faces --seeds 85,100 --mix 55,821 --styles 0-6 --out mix.png
  gantrain sample runs/zebra --input horses/ --out zebras/   each at its own size
  gantrain sample runs/facades --split test --out results/   every test picture
  gantrain sample runs/heights --input scenes/ --format tiff32   floats in the data's units
  gantrain sample runs/hisd --input me.jpg --tag Bangs=with --reference Eyeglasses=her.jpg
  gantrain sample runs/flowers --input a.jpg b.jpg c.jpg --count 8
  ffmpeg -i in.mp4 -s 320x240 -f rawvideo -pix_fmt rgb24 - |
    gantrain sample runs/zebra --stream 320x240 |
    ffplay -f rawvideo -pixel_format rgb24 -video_size 320x240 -";

fn how_many() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=MOST_IMAGES as u64).into()
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("split", |flag| flag.conflicts_with_all(["input", "stream"])))]
pub struct Arguments {
    /// A .png file for one grid, a .tif file for one image, or a folder for a file per image [default: in RUN/generated]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,

    /// The format of single images; all but png are in the data's units [default: one that holds the data]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// How many images to generate, in all or for each input [default: the recipe's]
    #[arg(long, value_name = "N", value_parser = how_many())]
    count: Option<usize>,

    /// The first seed; the others count up from it
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// The seeds themselves, such as 3,7,10-19
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with_all = ["seed", "count"])]
    seeds: Vec<SeedRange>,

    /// Go from each seed's image to the next one's in N steps
    #[arg(long, value_name = "N", value_parser = how_many())]
    interpolate: Option<usize>,

    /// StyleGAN2: make a style-mixing grid, in which each of these seeds gives styles to the others
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "interpolate")]
    mix: Vec<SeedRange>,

    /// The styles that --mix or --interpolate changes, from 0, the coarsest [default: the coarser half for --mix]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    styles: Vec<SeedRange>,

    /// Images, folders or zips to translate or edit; for LoFGAN, the few images to fuse
    #[arg(long, value_name = "PATH", num_args = 1..)]
    input: Vec<PathBuf>,

    /// Resize the inputs as previews do, instead of keeping their size
    #[arg(long, requires = "input")]
    resize: bool,

    /// pix2pix: each input holds a pair side by side. That goes without saying inside the run's data
    #[arg(long, requires = "input")]
    pairs: bool,

    /// Without --input, start from N samples of the run's data [default: 4]
    #[arg(long, value_name = "N", value_parser = how_many(), conflicts_with = "input")]
    examples: Option<usize>,

    #[command(flatten)]
    split: SplitFlag,

    #[command(flatten)]
    task: TaskFlags,

    /// HiSD: take this tag's style from an image; repeatable
    #[arg(long, value_name = "TAG=FILE", value_parser = pair)]
    reference: Vec<(String, String)>,

    /// Translate raw rgb24 frames of this size from standard input to standard output
    #[arg(long, value_name = "WxH", conflicts_with_all = ["out", "format", "count", "seeds", "interpolate", "input", "examples"])]
    stream: Option<FrameSize>,

    #[command(flatten)]
    source: ModelFlags,

    #[command(flatten)]
    pub ranks: RankFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut model = arguments.source.open(&[], false)?;
    arguments.split.apply(&mut model.experiment)?;
    let (split, no_metrics) = (arguments.split.split, &MetricWeights::default());
    let references = Vec::from_iter(
        arguments.reference.iter().map(|(_, file)| expand_home(Path::new(""), file.as_ref())),
    );
    let options = arguments.options(&model, &references)?;
    let generator = model.trained.stage(&model.experiment).generator_for(&options)?;
    arguments.check(&generator)?;
    let seeds = arguments.seeds(&model, &generator)?;
    if let Some(size) = arguments.stream {
        if model.device.rank().count > 1 {
            return Err(bad_input!(
                "--stream runs in one process; leave out --ranks, or the launcher"
            ));
        }
        exit_on_signals(super::STOPPED)?;
        let frames = model.with_pipeline(SAMPLE, &options, no_metrics, |pipeline| {
            stream(pipeline, size, seeds.at(0), stdin().lock(), stdout().lock())
        })?;
        say(&format!("Translated {frames} frames."));
        return Ok(());
    }

    let kind =
        split.map(|own| own.to_string()).or((!arguments.mix.is_empty()).then(|| "mix".into()));
    let task = format!("{} {}", kind.unwrap_or_default(), options.describe());
    let default = model.default_place("generated", task.trim());
    let is_grid = split.is_none()
        && (arguments.input.is_empty() || generator.inputs == Inputs::Episode)
        && arguments.format.is_none_or(|format| format == Format::Png);
    let (files, named_out) = (arguments.files(&model)?, arguments.out.is_some());
    let out =
        arguments.out.unwrap_or(if is_grid { default.with_extension("png") } else { default });
    let mut loader = (generator.inputs != Inputs::None && arguments.input.is_empty())
        .then(|| model.loader())
        .transpose()?;
    let ranges = loader.as_ref().map_or_else(|| model.ranges(), |loader| loader.ranges());
    let range = ranges.of_part(generator.real_part);
    // A split's pictures have its files' names, and would pass for more data.
    let data = match &model.experiment.config.data {
        DataPath::Path(data) if split.is_some() && named_out => Some(data),
        _ => None,
    };
    let mut output = Output::new(
        out.clone(),
        &Vec::from_iter(arguments.input.iter().chain(data).cloned()),
        files.iter().map(|file| file.path()).chain(references),
        &|extension| Encoding::choose(arguments.format, extension, range, generator.channels),
        &model.experiment.config.data_options,
    )?;
    let origin = match &mut loader {
        Some(loader) if split.is_some() && generator.inputs == Inputs::Episode => {
            let settings = &model.experiment.config.eval;
            let classes = UnseenClass::all(settings, loader.dataset())?;
            SampleSource::Unseen(loader, classes, settings.per_class)
        }
        Some(loader) => {
            SampleSource::Data(loader, arguments.examples.or(split.is_none().then_some(4)))
        }
        None if arguments.input.is_empty() => SampleSource::Noise,
        None => SampleSource::Files(&files, arguments.resize),
    };
    let made = model.with_pipeline(SAMPLE, &options, no_metrics, |pipeline| {
        let terminal = Terminal::new();
        SampleJob {
            origin,
            seeds: &seeds,
            ranges,
            is_paired: InputRule::side_by_side(&model.experiment.recipe.dataset_kind()).is_some(),
            on_progress: &terminal.on_progress("sampling".to_owned()),
            warn: &say,
            ranks: model.device.ranks(),
        }
        .fill(pipeline, &mut output)
    })?;
    warn_of_damage(loader.as_mut(), &model.device)?;
    say(&format!("Wrote {made} picture{} to {}.", if made == 1 { "" } else { "s" }, out.display()));
    Ok(())
}

impl Arguments {
    /// Inputs inside the run's own data are laid out as that is.
    fn files(&self, Model { experiment, device, .. }: &Model) -> Result<Files> {
        let joined = InputRule::side_by_side(&experiment.recipe.dataset_kind());
        if self.pairs && joined.is_none() {
            return Err(bad_input!("only pix2pix trains on pairs; leave out --pairs"));
        }
        let is_own = |path: &Path| match (&experiment.config.data, path.canonicalize()) {
            (DataPath::Path(data), Ok(path)) => {
                joined.is_some() && data.canonicalize().is_ok_and(|data| path.starts_with(data))
            }
            _ => false,
        };
        let own = LazyCell::new(|| InputRule::of(&experiment.dataset(device).ok()?));
        let rule_for = |path: &Path| match self.pairs {
            true => joined.clone(),
            false => is_own(path).then(|| own.clone()).flatten(),
        };
        Files::open(&self.input, &rule_for, device)
    }

    fn options(
        &self,
        Model { trained, experiment, device }: &Model,
        references: &[PathBuf],
    ) -> Result<SampleOptions> {
        let mut options = SampleOptions::from(self.task.clone());
        let stage = trained.stage(experiment);
        options.style.mixed = self.styles.iter().map(|range| range.0.clone()).collect();
        if options.style.mixed.is_empty() && !self.mix.is_empty() {
            options.style.mixed.push(0..=(stage.generator().styles as u64 / 2).saturating_sub(1));
        }
        let range = trained.ranges(experiment).of_part(0);
        let rendering = Rendering { shape: stage.example().shape, range };
        for ((tag, _), path) in self.reference.iter().zip(references) {
            let files = Files::open(std::slice::from_ref(path), &|_| None, device)?;
            let [file] = Vec::from_iter(files.iter().take(2))[..] else {
                return Err(bad_input!("--reference {tag}={} must name one image", path.display()));
            };
            options.references.push((tag.clone(), file.read_required(rendering, device)?));
        }
        Ok(options)
    }

    fn check(&self, generator: &GeneratorInfo) -> Result<()> {
        let problem = match generator.inputs {
            Inputs::None if !self.input.is_empty() || self.examples.is_some() => {
                "this recipe makes pictures from noise alone; leave out --input and --examples"
            }
            Inputs::None | Inputs::Episode if self.stream.is_some() => {
                "only a recipe that translates one image can --stream"
            }
            _ if self.stream.is_some() && (stdin().is_terminal() || stdout().is_terminal()) => {
                "--stream reads and writes raw frames; pipe them in and out, as in `gantrain sample --help`"
            }
            Inputs::Episode if self.split.split.is_some() && self.chooses_pictures() => {
                "the few-shot protocol chooses the episodes and their seeds; set `eval.per_class`, or leave out --split"
            }
            _ if self.interpolate.is_some() && !generator.has_latent => {
                "--interpolate needs a latent, which PGGAN, StyleGAN2 and DDPM have, and HiSD with --tag"
            }
            _ if !self.styles.is_empty() && self.mix.is_empty() && self.interpolate.is_none() => {
                "--styles says what a second seed changes; add --mix or --interpolate"
            }
            _ => return Ok(()),
        };
        Err(bad_input!("{problem}"))
    }

    fn chooses_pictures(&self) -> bool {
        self.count.or(self.examples).is_some() || !self.seeds.is_empty() || self.seed != 0
    }

    fn seeds(&self, model: &Model, generator: &GeneratorInfo) -> Result<Seeds> {
        let count = self.count.unwrap_or(match generator.inputs {
            _ if self.interpolate.is_some() => 2,
            _ if !self.mix.is_empty() => 4,
            _ if self.split.split.is_some() => 1,
            Inputs::None => model.experiment.config.train.sample_count,
            _ => generator.variations,
        });
        let counted =
            vec![SeedRange(self.seed..=self.seed.saturating_add(count.max(1) as u64 - 1))];
        Seeds::new(
            if self.seeds.is_empty() { &counted } else { &self.seeds },
            self.interpolate,
            &self.mix,
        )
    }
}
