//! Finds single images by their place in the data set, for evaluation.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_image::Part;

use super::chw_image::plain;
use super::dataset::Item;
use super::{BatchRequest, ChwImage, Dataset, Loader, Split};

impl Dataset {
    /// Whether the data set, which was opened for this split, has it.
    pub fn has_split(&self, split: Split) -> bool {
        split == Split::Train || self.has_held_out()
    }

    /// The number of items in each held-out class or domain.
    pub fn held_out_sizes(&self) -> Vec<usize> {
        self.held_out.iter().map(|group| group.members.len()).collect()
    }
}

impl Loader {
    pub fn dataset(&self) -> &Dataset {
        &self.reader.dataset
    }

    /// Loads one image of a class, in the shape of the request.
    pub fn load_member(
        &mut self,
        request: BatchRequest,
        class: usize,
        member: usize,
        host: &dyn HostMemory,
    ) -> Result<ChwImage> {
        let dataset = self.reader.dataset.clone();
        let group = &dataset.groups(request.held_out)[class];
        let item = Item { group, index: group.members.start + member, augmentation: plain() };
        let mut parts = [Part::default()];
        self.read_here(item, None, [dataset.rendering(request, 0); 2], &mut parts, host)?;
        let [part] = parts;
        Ok(ChwImage::of(part, request.shape.channels, host)?)
    }

    /// A relative path for writing one part of a batch's first sample under another folder.
    pub fn relative_path(&self, request: BatchRequest, part: usize) -> PathBuf {
        let found = self.reader.source_of(request, 0, part);
        found.map_or_else(
            || format!("{:06}", request.images_seen).into(),
            |(source, index)| source.relative(index),
        )
    }
}
