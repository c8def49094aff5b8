//! Reads the items of a batch's samples, on whichever thread asks.

use std::sync::Arc;

use anyhow::Result;
use gantrain_host::random::RngKey;
use gantrain_host::{PixelFile, meter};
use gantrain_image::{Part, Read, Rendering};
use rayon::prelude::*;

use super::dataset::Item;
use super::images::Sample;
use super::source::Source;
use super::{BatchRequest, Dataset, ImageBatch};

pub(super) struct Reader {
    pub dataset: Arc<Dataset>,
    pub key: RngKey,
}

impl Reader {
    /// The source that a part of a sample was picked from, and its index there.
    pub fn source_of(
        &self,
        request: BatchRequest,
        place: usize,
        part: usize,
    ) -> Option<(&dyn Source, usize)> {
        let items = self.dataset.pick(request, self.key, place).1;
        let mut found = items.iter().flat_map(|item| {
            let (collection, sources) = (&item.group.collection, item.group.collection.sources());
            sources.iter().cycle().take(collection.parts()).map(|own| (&**own, item.index))
        });
        found.nth(part)
    }

    pub fn name(&self, request: BatchRequest, place: usize, part: usize) -> String {
        self.source_of(request, place, part)
            .map_or_else(String::new, |(own, index)| own.name(index))
    }

    /// Reads the samples that fit in `allowance`. One that fails is left unread too: the training
    /// thread meets it again, and reports it.
    pub fn read_what_fits(
        &self,
        ImageBatch { request, samples, cache, file, .. }: &mut ImageBatch,
        allowance: u64,
    ) {
        samples.par_iter_mut().enumerate().for_each(|(place, sample)| {
            let _ = self.read(*request, place, sample, file.as_ref(), |item, renderings, parts| {
                let mut allowance = allowance;
                for (part, own) in parts.iter_mut().zip(renderings).filter(|_| file.is_some()) {
                    let Some(left) = allowance.checked_sub(meter::footprint(own.bytes())) else {
                        return Ok(None);
                    };
                    (allowance, part.pixels) = (left, Vec::with_capacity(own.bytes()));
                }
                let read = item.read(cache.as_deref(), renderings, allowance, parts)?;
                Ok((read == Read::Done).then_some(item.index))
            });
        });
    }

    /// Hands each of a sample's items to `read`, with its parts, and stops when that returns `None`
    /// in place of the index that it read. With a `file`, parts have buffers only while `read` fills them.
    pub fn read(
        &self,
        request: BatchRequest,
        place: usize,
        sample: &mut Sample,
        file: Option<&Arc<PixelFile>>,
        mut read: impl FnMut(Item, [Rendering; 2], &mut [Part]) -> Result<Option<usize>>,
    ) -> Result<()> {
        let (label, items) = self.dataset.pick(request, self.key, place);
        sample.label = label;
        if !sample.is_wanted {
            return Ok(());
        }
        let mut next = 0;
        sample.on_disk.clear();
        for item in items {
            let parts = next..next + item.group.collection.parts();
            next = parts.end;
            let renderings = [0, 1].map(|own| self.dataset.rendering(request, parts.start + own));
            let parts = &mut sample.parts[parts];
            let member = read(item, renderings, parts);
            let filled = parts.iter_mut().filter(|_| file.is_some());
            let filled = Vec::from_iter(filled.map(|part| std::mem::take(&mut part.pixels)));
            let Some(member) = member? else { return Ok(()) };
            for (file, pixels) in file.iter().cycle().zip(filled) {
                sample.on_disk.push(file.store(&pixels)?);
            }
            sample.member = member;
        }
        sample.is_read = true;
        Ok(())
    }
}
