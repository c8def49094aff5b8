//! Decodes every image of a data set, to find out now what training would find out later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use gantrain_host::{DeviceError, HostMemory, meter};
use gantrain_image::{DecodedImage, Read, Remark, SampleType, Survey, ValueRange};
use image::RgbImage;
use rayon::prelude::*;

use super::ranges::{View, warn_of_outlier};
use super::{Dataset, DatasetKind};

/// How many images are decoded between progress reports and checks for signals.
const BATCH: usize = 64;

#[derive(Default)]
pub struct DataReport {
    pub accepted: usize,
    /// The number of images of each width and height.
    pub sizes: BTreeMap<(u32, u32), usize>,
    pub formats: BTreeMap<&'static str, usize>,
    /// The number of images with each number of bands, in words.
    pub bands: BTreeMap<String, usize>,
    /// The bands of an image that is not a grey or colour picture, if there is one.
    pub unusual_bands: Option<usize>,
    /// For each side, the values of its 8-bit images and of its deeper ones.
    surveys: [[Survey; 2]; 2],
    /// The first image that each remark was made on, and how many there are.
    remarks: BTreeMap<Remark, (String, usize)>,
    /// The name of each damaged file, and the cause.
    pub skipped: Vec<(String, String)>,
}

/// What one side's values are.
pub struct SideReport {
    pub survey: Survey,
    /// The range that training would use, unless the data is 8-bit.
    pub range: Option<ValueRange>,
    /// The line to add under `[data]`, if the values call for one.
    pub proposal: Option<String>,
}

impl Dataset {
    /// Decodes every image. `advance` is called with the number done and the total. With `dump`,
    /// each image is also written there.
    pub fn report(
        &self,
        dump: Option<&Path>,
        host: &dyn HostMemory,
        advance: &dyn Fn(usize, usize),
    ) -> Result<DataReport> {
        let views = [self.views(false), self.views(true)].concat();
        let all = views.iter().flat_map(|view| view.members.clone().map(move |own| (view, own)));
        let may_overlap = matches!(self.dataset_kind, DatasetKind::Lists(_));
        let mut seen = BTreeSet::new();
        let images = Vec::from_iter(
            all.filter(|(view, index)| !may_overlap || seen.insert(view.source.name(*index))),
        );
        let look = |&(view, index): &(&View, usize), allowance| {
            let mut seen = DataReport::default();
            let workspace = |width, height| {
                if dump.is_some() { 8 * u64::from(width) * u64::from(height) } else { 0 }
            };
            let read = view.source.read(index, &workspace, allowance, &mut |image| {
                seen = self.report_on(view, index, &image)?;
                let path = |folder: &Path| folder.join(view.source.relative(index));
                dump.map_or(Ok(()), |folder| self.dump(view, &image, &path(folder)))?;
                Ok(Read::Done)
            });
            read.map(|read| (read, seen))
        };
        let mut report = DataReport::default();
        for (done, batch) in (0..).step_by(BATCH).zip(images.chunks(BATCH)) {
            if host.stop_requested() {
                return Err(DeviceError::Stopped.into());
            }
            advance(done, images.len());
            meter::set_ceiling(0);
            let allowance = host.room_on_host() / (2 * host.threads() as u64);
            let looked: Vec<_> = batch.par_iter().map(|image| look(image, allowance)).collect();
            for (image, looked) in batch.iter().zip(looked) {
                let mut looked = looked?;
                while let Read::Needs(bytes) = looked.0 {
                    host.reserve_on_host(bytes)
                        .with_context(|| format!("decoding {}", image.0.source.name(image.1)))?;
                    looked = look(image, bytes)?;
                }
                match looked {
                    (Read::Damaged(name, cause), _) => report.skipped.push((name, cause)),
                    (_, seen) => report.add(seen),
                }
            }
        }
        Ok(report)
    }

    fn report_on(&self, view: &View, index: usize, image: &DecodedImage) -> Result<DataReport> {
        let name = || view.source.name(index);
        let mut report = DataReport {
            accepted: 1,
            sizes: [((image.width, image.height), 1)].into(),
            formats: [(image.format, 1)].into(),
            bands: [(image.describe_bands(), 1)].into(),
            unusual_bands: (image.colours == 0).then_some(image.bands),
            ..DataReport::default()
        };
        let is_deep = image.stored_as > SampleType::Uint8;
        for (side, columns) in view.columns(image) {
            let channels = match self.options.channels[side] {
                0 => report.unusual_bands.unwrap_or(3),
                channels => channels,
            };
            image.check_bands(channels, &name)?;
            let range = self.ranges.of_part(side);
            let survey = Survey::of(image, columns, channels, range);
            report.surveys[side][usize::from(is_deep)] = survey;
            let reduced = (is_deep && range.is_none()).then_some(Remark::ReducedToBytes);
            let clipped = (survey.outside > 0).then_some(Remark::Clipped);
            let units = range.and_then(|range| image.remark_on_units(range));
            let remarks =
                [image.remark_on_bands(channels), reduced, clipped, units].into_iter().flatten();
            report.remarks.extend(remarks.map(|remark| (remark, (name(), 1))));
        }
        Ok(report)
    }

    /// What the report says of each side's values, and the warnings that it gives rise to.
    pub fn assess(&self, report: &DataReport) -> (Vec<SideReport>, Vec<String>) {
        let mut warnings =
            Vec::from_iter(report.remarks.iter().map(|(remark, (name, count))| match count {
                1 => remark.warning(name),
                _ => remark.warning(&format!("{name}, like {} more,", count - 1)),
            }));
        warnings.extend(self.warnings.clone());
        let sides = (0..self.dataset_kind.sides()).map(|side| {
            let survey = Survey::of_both(report.surveys[side]);
            let range = self.ranges.of_part(side);
            let little = self.warn_of_little(side, &survey, range.unwrap_or(ValueRange::BYTES));
            let is_stated = self.dataset_kind.stated_range(&self.options, side).is_some();
            let is_needed =
                survey.outside > 0 || (survey.deepest() > SampleType::Uint8 && !is_stated);
            let proposed = match little {
                Some(_) => Some(survey.tight_range()),
                None => is_needed.then(|| survey.default_range()),
            };
            warnings.extend(little.or_else(|| warn_of_outlier(&survey, range?)));
            let key = self.dataset_kind.range_key(side);
            let proposal = proposed.map(|[black, white]| format!("{key} = [{black}, {white}]"));
            SideReport { survey, range, proposal }
        });
        (sides.collect(), warnings)
    }

    /// Writes the picture, or else the first bands, as the network's range shows them.
    fn dump(&self, view: &View, image: &DecodedImage, path: &Path) -> Result<()> {
        let mut picture = RgbImage::new(image.width, image.height);
        for (side, columns) in view.columns(image) {
            let range = self.ranges.of_part(side);
            let shades = (range.is_none() && image.colours > 0).then(|| image.shades());
            for channel in 0..3 {
                let mut places =
                    (0..image.height).flat_map(|y| columns.clone().map(move |x| (x, y)));
                if let Some(shades) = &shades {
                    for (x, y) in places {
                        let first =
                            (y as usize * image.width as usize + x as usize) * image.colours;
                        picture[(x, y)][channel] = shades[first + channel % image.colours];
                    }
                    continue;
                }
                let which = match image.colours {
                    0 => [if image.bands < 3 { 0 } else { channel }, image.bands],
                    _ => [channel, 3],
                };
                let range = range.unwrap_or(ValueRange::BYTES);
                image.for_each_in_channel(which, columns.clone(), range, |value| {
                    let place = places.next().expect("there is a place for each value");
                    picture[place][channel] = gantrain_host::shade(value.into());
                });
            }
        }
        let path = path.with_added_extension("png");
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).map_err(Into::into);
        written
            .and_then(|()| picture.save(&path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

impl DataReport {
    fn add(&mut self, other: Self) {
        fn count<K: Ord>(counts: &mut BTreeMap<K, usize>, more: BTreeMap<K, usize>) {
            more.into_iter().for_each(|(key, count)| *counts.entry(key).or_default() += count)
        }
        self.accepted += other.accepted;
        count(&mut self.sizes, other.sizes);
        count(&mut self.formats, other.formats);
        count(&mut self.bands, other.bands);
        self.unusual_bands = self.unusual_bands.or(other.unusual_bands);
        let surveys = self.surveys.as_flattened_mut().iter_mut().zip(other.surveys.as_flattened());
        surveys.for_each(|(own, other)| own.add(*other));
        for (remark, (name, count)) in other.remarks {
            self.remarks.entry(remark).or_insert((name, 0)).1 += count;
        }
    }
}
