//! Decodes every image of a data set, to find out now what training would find out later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use gantrain_host::{DeviceError, HostMemory, meter};
use gantrain_image::{DecodedImage, Read};
use image::{DynamicImage, GrayImage, RgbImage};
use rayon::prelude::*;

use super::Dataset;
use super::source::Source;

/// How many images are decoded between progress reports and checks for signals.
const BATCH: usize = 64;

#[derive(Default)]
pub struct DataReport {
    pub accepted: usize,
    /// The number of images of each width and height.
    pub sizes: BTreeMap<(u32, u32), usize>,
    pub formats: BTreeMap<&'static str, usize>,
    /// The name of each damaged file, and the cause.
    pub skipped: Vec<(String, String)>,
}

enum Seen {
    Accepted((u32, u32), &'static str),
    Other(Read),
}

impl Dataset {
    /// Lists each image once, though classes share a source and lists may overlap.
    fn images(&self) -> Vec<(&Arc<dyn Source>, usize)> {
        let groups = self.training.iter().chain(&self.held_out);
        let all = groups.flat_map(|group| {
            group
                .collection
                .sources()
                .iter()
                .flat_map(|source| group.members.clone().map(move |index| (source, index)))
        });
        let may_overlap = matches!(self.dataset_kind, super::DatasetKind::Lists(_));
        let mut seen = BTreeSet::new();
        all.filter(|(source, index)| !may_overlap || seen.insert(source.name(*index))).collect()
    }

    /// Decodes every image. `advance` is called with the number done and the total. With `dump`,
    /// each image is also written there.
    pub fn report(
        &self,
        dump: Option<&Path>,
        host: &dyn HostMemory,
        advance: &dyn Fn(usize, usize),
    ) -> Result<DataReport> {
        let images = self.images();
        let mut report = DataReport::default();
        let look = |&(source, index): &(&Arc<dyn Source>, usize), allowance| {
            let mut seen = None;
            let workspace = |width, height| {
                if dump.is_some() { 8 * u64::from(width) * u64::from(height) } else { 0 }
            };
            let read = source.read(index, &workspace, allowance, &mut |image| {
                seen = Some(Seen::Accepted((image.width, image.height), image.format));
                dump.map_or(Ok(()), |folder| {
                    write(image, &folder.join(source.relative(index)).with_added_extension("png"))
                })
                .map(|()| Read::Done)
            });
            read.map(|read| seen.unwrap_or(Seen::Other(read)))
        };
        for (done, batch) in (0..).step_by(BATCH).zip(images.chunks(BATCH)) {
            if host.stop_requested() {
                return Err(DeviceError::Stopped.into());
            }
            advance(done, images.len());
            meter::set_ceiling(0);
            let allowance = host.room_on_host() / (2 * host.threads() as u64);
            for (image, seen) in batch
                .iter()
                .zip(batch.par_iter().map(|image| look(image, allowance)).collect::<Vec<_>>())
            {
                let mut seen = seen?;
                while let Seen::Other(Read::Needs(bytes)) = seen {
                    host.reserve_on_host(bytes)
                        .with_context(|| format!("decoding {}", image.0.name(image.1)))?;
                    seen = look(image, bytes)?;
                }
                report.add(seen);
            }
        }
        Ok(report)
    }
}

impl DataReport {
    fn add(&mut self, seen: Seen) {
        match seen {
            Seen::Accepted(size, format) => {
                self.accepted += 1;
                *self.sizes.entry(size).or_default() += 1;
                *self.formats.entry(format).or_default() += 1;
            }
            Seen::Other(Read::Damaged(name, cause)) => self.skipped.push((name, cause)),
            Seen::Other(_) => {}
        }
    }
}

fn write(
    DecodedImage { width, height, channels, values, .. }: DecodedImage,
    path: &Path,
) -> Result<()> {
    let image = match channels {
        1 => GrayImage::from_raw(width, height, values.to_vec()).map(DynamicImage::from),
        _ => RgbImage::from_raw(width, height, values.to_vec()).map(DynamicImage::from),
    };
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .map_err(Into::into)
        .and_then(|()| image.unwrap_or_default().into_rgb8().save(path));
    written.with_context(|| format!("cannot write {}", path.display()))
}
