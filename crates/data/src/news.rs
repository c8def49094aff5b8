//! What a rank has found out from its share of a batch, which the other ranks have to know too.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::loader::differing_sizes;
use super::source::Source;
use super::{ImageBatch, Loader};

#[derive(Serialize, Deserialize)]
pub struct LoaderNews {
    /// The number of a source, an image that was read for the first time, and its checksum.
    checksums: Vec<(usize, usize, u32)>,
    damaged: Vec<(String, String)>,
    /// The sizes in the first sample of the share, and its place in the batch.
    sizes: (Vec<[usize; 2]>, usize),
}

impl Loader {
    pub fn take_news(&self, images: &ImageBatch) -> LoaderNews {
        let checksums = self.sources().enumerate().flat_map(|(number, source)| {
            let fresh =
                source.on_disk().map(|own| own.checksums().take_fresh()).unwrap_or_default();
            fresh.into_iter().map(move |(index, checksum)| (number, index, checksum))
        });
        let sizes = images.first_read().parts.iter().map(|part| part.size);
        LoaderNews {
            checksums: checksums.collect(),
            damaged: self.newly_damaged.clone(),
            sizes: (sizes.collect(), images.rank.computed(images.len()).start),
        }
    }

    /// Takes every rank's news, and fails where one process that had read it all would.
    pub fn merge_news(&mut self, images: &ImageBatch, all: &[LoaderNews]) -> Result<()> {
        let sources = Vec::from_iter(self.sources());
        for &(number, index, checksum) in all.iter().flat_map(|news| &news.checksums) {
            if let Some(source) = sources[number].on_disk() {
                source.checksums().note(source, index, checksum)?;
            }
        }
        for (name, cause) in all.iter().flat_map(|news| &news.damaged) {
            self.note_damage(name, cause, false)?;
        }
        match all.iter().find(|news| news.sizes.0 != all[0].sizes.0) {
            Some(odd) => Err(differing_sizes(&self.reader, images.request, [0, odd.sizes.1])),
            None => Ok(()),
        }
    }

    fn sources(&self) -> impl Iterator<Item = &dyn Source> {
        let groups = self.reader.dataset.training.iter();
        groups.flat_map(|group| group.collection.sources()).map(|source| &**source)
    }
}
