//! Decodes every picture of a data set, to find out now what training would find out later.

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

/// Pictures between two looks at the progress, and at the signals.
const BATCH: usize = 64;

#[derive(Default)]
pub struct DataReport {
    pub accepted: usize,
    /// By width and height.
    pub sizes: BTreeMap<(u32, u32), usize>,
    pub formats: BTreeMap<&'static str, usize>,
    /// Names and causes.
    pub skipped: Vec<(String, String)>,
}

enum Seen {
    Accepted((u32, u32), &'static str),
    Other(Read),
}

impl Dataset {
    /// Each picture once, though classes share a source and lists may overlap.
    fn pictures(&self) -> Vec<(&Arc<dyn Source>, usize)> {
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

    /// `advance` hears how many are done, and of how many. With `dump`, each is also written there.
    pub fn report(
        &self,
        dump: Option<&Path>,
        host: &dyn HostMemory,
        advance: &dyn Fn(usize, usize),
    ) -> Result<DataReport> {
        let pictures = self.pictures();
        let mut report = DataReport::default();
        let look = |&(source, index): &(&Arc<dyn Source>, usize), allowance| {
            let mut seen = None;
            let workspace = |width, height| {
                if dump.is_some() { 8 * u64::from(width) * u64::from(height) } else { 0 }
            };
            let read = source.read(index, &workspace, allowance, &mut |picture| {
                seen = Some(Seen::Accepted((picture.width, picture.height), picture.format));
                dump.map_or(Ok(()), |folder| {
                    write(picture, &folder.join(source.relative(index)).with_added_extension("png"))
                })
                .map(|()| Read::Done)
            });
            read.map(|read| seen.unwrap_or(Seen::Other(read)))
        };
        for (done, batch) in (0..).step_by(BATCH).zip(pictures.chunks(BATCH)) {
            if host.stop_requested() {
                return Err(DeviceError::Stopped.into());
            }
            advance(done, pictures.len());
            meter::set_ceiling(0);
            let allowance = host.room_on_host() / (2 * host.threads() as u64);
            for (picture, seen) in batch
                .iter()
                .zip(batch.par_iter().map(|picture| look(picture, allowance)).collect::<Vec<_>>())
            {
                let mut seen = seen?;
                while let Seen::Other(Read::Needs(bytes)) = seen {
                    host.reserve_on_host(bytes)
                        .with_context(|| format!("decoding {}", picture.0.name(picture.1)))?;
                    seen = look(picture, bytes)?;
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
