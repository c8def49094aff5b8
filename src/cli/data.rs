//! `gantrain data`: checks a data set before a job waits in a queue for it.

use std::fs;
use std::iter::repeat;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_config::DataPath;
use gantrain_data::{
    BatchRequest, DataOptions, DataReport, Dataset, DatasetKind, Loader, Resize, Sampler, Shape,
    SideReport,
};
use gantrain_device::Device;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_recipe::{Experiment, SchedulePoint};
use gantrain_train::Grid;
use indicatif::{ProgressBar, ProgressStyle};

use super::setup::Setup;
use super::terminal::{print, say, table};

const PREVIEWED: usize = 16;
const PLAIN_SHAPE: Shape =
    Shape { channels: 3, size: [128; 2], resize: Resize::Pyramid { full_side: 128 } };
const SIZES_LISTED: usize = 5;

const EXAMPLES: &str = "\
Examples:
  gantrain data ~/photos
  gantrain data paper.toml --data ~/photos --preview seen.png";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("config", |config| config.value_name("PATH|CONFIG").help("A data set, or a config whose data to check as its recipe reads it")))]
pub struct Arguments {
    #[command(flatten)]
    setup: Setup,

    /// Write each accepted image, upright and at its own size, to DIR/<its relative path>.png
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,

    /// Where to draw what the model will see [default: a file in the temporary folder]
    #[arg(long, value_name = "FILE")]
    preview: Option<PathBuf>,
}

pub fn run(Arguments { setup, dump, preview }: Arguments) -> Result<()> {
    let given = setup.config();
    let is_config = given.extension().is_some_and(|own| own.eq_ignore_ascii_case("toml"));
    let (experiment, device) = match is_config {
        true => setup.open_on_cpu().map(|(experiment, device)| (Some(experiment), device))?,
        false => (None, setup.plain_cpu()?),
    };
    let path = experiment.as_ref().map_or(DataPath::named(&given), |own| own.config.data.clone());
    if let (DataPath::Path(root), Some(dump)) = (&path, &dump)
        && is_inside(dump, root)
    {
        return Err(bad_input!(
            "--dump {} is inside the data, which it would add to; choose another folder",
            dump.display()
        ));
    }

    let dataset = match &experiment {
        Some(experiment) => experiment.dataset(&device)?,
        None => Dataset::open(&path, &DataOptions::default(), DatasetKind::Single, &device)?,
    };
    let bar = ProgressBar::new(0)
        .with_style(ProgressStyle::with_template("{bar:30} {pos} of {len} images, {eta} left")?);
    let report = dataset.report(dump.as_deref(), &device, &|done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64)
    });
    bar.finish_and_clear();
    let report = report?;
    let data = dataset.fingerprint();
    let most_damaged = dataset.most_damaged();
    report.skipped.iter().for_each(|(name, cause)| {
        say(&format!("WARNING: skipping {name}, which cannot be decoded: {cause}"))
    });
    let (sides, warnings) = dataset.assess(&report);
    warnings.iter().for_each(|warning| say(warning));
    let mut rows = describe(&report, data.images);
    rows.extend(dataset.pairing().map(|pairing| vec!["sides".to_owned(), pairing]));
    rows.extend(dataset.classes().map(|classes| vec!["classes".to_owned(), classes]));
    rows.extend(describe_values(&sides));
    if report.skipped.len() > most_damaged || (report.accepted == 0 && !data.synthetic) {
        print(&table(&rows));
        return Err(bad_input!(
            "{} images cannot be decoded, which is too many to skip; mend or remove them",
            report.skipped.len()
        ));
    }

    let (request, seed) = match &experiment {
        Some(Experiment { recipe, config, .. }) => {
            let last = SchedulePoint::after(recipe.stage_starts(1).pop().unwrap_or(0), 1);
            (recipe.stage(last).request(), config.train.seed)
        }
        None => {
            let shape = Shape { channels: report.unusual_bands.unwrap_or(3), ..PLAIN_SHAPE };
            (BatchRequest::new(PREVIEWED, shape, Sampler::KeepingLast { shuffled: true }), 0)
        }
    };
    let mut loader =
        Loader::start(dataset, RngKey::new(seed).named("data"), request.shape, &device)?;
    // Sizes that differ can spoil a pair or a batch, which only putting them together shows.
    let mut images_seen = 0;
    while request.shape.follows_size() && report.sizes.len() > 1 && images_seen < data.images as u64
    {
        images_seen += loader.load(BatchRequest { images_seen, ..request }, &device)?.len() as u64;
    }
    let path = preview.map_or_else(
        || {
            tempfile::Builder::new()
                .prefix("gantrain-data-")
                .suffix(".png")
                .tempfile()?
                .into_temp_path()
                .keep()
                .context("cannot keep the preview")
        },
        Ok,
    )?;
    draw(&mut loader, request, &path, &device)?;
    rows.push(vec!["preview".to_owned(), path.display().to_string()]);
    rows.extend(dump.map(|folder| vec!["dumped to".to_owned(), folder.display().to_string()]));
    print(&table(&rows));
    let proposals = Vec::from_iter(sides.iter().filter_map(|side| side.proposal.as_deref()));
    if !proposals.is_empty() {
        print(&format!("For these values, add under [data]:\n  {}", proposals.join("\n  ")));
    }
    print(match warnings.is_empty() {
        true => "The data set is usable.",
        false => "The data set is usable, but see the warnings above.",
    });
    Ok(())
}

fn is_inside(path: &Path, root: &Path) -> bool {
    let existing = std::path::absolute(path)
        .ok()
        .and_then(|path| path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()));
    existing
        .zip(root.canonicalize().ok())
        .is_some_and(|(existing, root)| existing.starts_with(root))
}

fn describe(report: &DataReport, epoch: usize) -> Vec<Vec<String>> {
    let mut sizes = Vec::from_iter(&report.sizes);
    sizes.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let mut listed = Vec::from_iter(
        sizes
            .iter()
            .take(SIZES_LISTED)
            .map(|((width, height), count)| format!("{width}x{height} ({count})")),
    );
    let by_area = || {
        report.sizes.keys().map(|&(width, height)| {
            (u64::from(width) * u64::from(height), format!("{width}x{height}"))
        })
    };
    if let (true, Some((_, smallest)), Some((_, largest))) =
        (sizes.len() > SIZES_LISTED, by_area().min(), by_area().max())
    {
        listed
            .push(format!("and {} more, from {smallest} to {largest}", sizes.len() - SIZES_LISTED));
    }
    let formats =
        Vec::from_iter(report.formats.iter().map(|(format, count)| format!("{format} ({count})")));
    let bands =
        Vec::from_iter(report.bands.iter().map(|(bands, count)| format!("{bands} ({count})")));
    let rows = [
        ("images", report.accepted.to_string()),
        ("skipped", report.skipped.len().to_string()),
        ("sizes", listed.join(", ")),
        ("formats", formats.join(", ")),
        ("bands", bands.join(", ")),
        ("epoch", format!("{epoch} samples")),
    ];
    rows.map(|(label, text)| vec![label.to_owned(), text]).into()
}

fn describe_values(sides: &[SideReport]) -> impl Iterator<Item = Vec<String>> {
    let labels = if sides.len() == 1 { ["values"; 2] } else { ["input values", "target values"] };
    sides.iter().zip(labels).filter_map(|(SideReport { survey, range, .. }, label)| {
        let [least, most] = survey.extremes?;
        let share = |count: u64| 100.0 * count as f64 / (survey.values + survey.missing) as f64;
        let parts = [
            Some(format!("{}, from {least} to {most}", survey.deepest())),
            range.map(|range| format!("read in the range {range}")),
            (survey.outside > 0).then(|| format!("{:.2}% outside it", share(survey.outside))),
            (survey.missing > 0).then(|| format!("{:.2}% no data", share(survey.missing))),
        ];
        Some(vec![label.to_owned(), Vec::from_iter(parts.into_iter().flatten()).join("; ")])
    })
}

fn draw(loader: &mut Loader, request: BatchRequest, path: &Path, device: &Device) -> Result<()> {
    let images = loader.load_preview(BatchRequest { batch_size: PREVIEWED, ..request }, device)?;
    let [_, height, width] = images.dims(0);
    let strip = Vec::from_iter((0..images.parts()).map(|part| images.dims(part)[0]));
    let mut grid =
        Grid::new(images.len(), [height, width], &strip, device)?.showing(loader.options());
    for (sample, part) in (0..images.len()).flat_map(|own| repeat(own).zip(0..strip.len())) {
        grid.put(part, &images.image(sample, part, device)?, device)?;
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    grid.write(path, device)
}
