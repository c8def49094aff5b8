//! A data set as its recipe sees it: groups of items, and the rule that makes a sample of them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::random::RngKey;
use gantrain_image::{Augmentation, Part, Read, Rendering};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::collection::Collection;
use super::lists::ListSchedule;
use super::pairs::Pairing;
use super::{BatchRequest, DataOptions, DatasetKind, Ranges, Sampler, Shape};

pub struct Dataset {
    pub(super) dataset_kind: DatasetKind,
    /// The one group, the two domains, the classes or the lists.
    pub(super) training: Vec<Group>,
    /// The same groups for evaluation, or empty.
    pub(super) held_out: Vec<Group>,
    pub(super) list_schedule: ListSchedule,
    pub(super) options: DataOptions,
    pub(super) pairing: Option<Pairing>,
    pub(super) ranges: Ranges,
    pub(super) range_warnings: Vec<String>,
    /// Doubts about which pictures were found.
    pub(super) warnings: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Group {
    pub collection: Collection,
    pub members: Range<usize>,
    /// The members' condition vectors, of equal length and end to end.
    pub conditions: Arc<[f32]>,
}

/// One item of a sample.
pub(super) struct Item<'d> {
    pub group: &'d Group,
    pub index: usize,
    pub augmentation: Augmentation,
}

/// Recognises a data set wherever it has been moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub synthetic: bool,
    /// The samples in an epoch.
    pub images: usize,
    /// CRC-32 of an IDX file's pixels, or of a folder's file names and sizes.
    pub checksum: u32,
    /// CRC-32 of the sizes of the classes or lists. The first release did not write it.
    pub groups: Option<u32>,
    /// How the run reads the values. That is no part of recognising them.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    pub ranges: Ranges,
}

impl Fingerprint {
    pub fn matches(&self, earlier: &Self) -> bool {
        let groups = earlier.groups.or(self.groups);
        *self == Self { groups, ranges: self.ranges, ..earlier.clone() }
    }
}

impl Group {
    pub fn new(collection: Collection, members: Range<usize>) -> Self {
        Self { collection, members, conditions: Arc::default() }
    }
}

impl Item<'_> {
    /// Fills `parts`, unless that takes more memory than `allowance`.
    pub fn read(
        &self,
        cache: Option<&Cache>,
        renderings: [Rendering; 2],
        allowance: u64,
        parts: &mut [Part],
    ) -> Result<Read> {
        let collection = &self.group.collection;
        let Some(cache) = cache else {
            return collection.read(self.index, renderings, self.augmentation, allowance, parts);
        };
        if !cache.get(self.index, &mut parts[0]) {
            match collection.read(
                self.index,
                renderings,
                Augmentation { flipped: false, ..self.augmentation },
                allowance,
                parts,
            )? {
                Read::Done => cache.put(self.index, &parts[0]),
                undone => return Ok(undone),
            }
        }
        parts[0].flip_if(self.augmentation.flipped);
        Ok(Read::Done)
    }

    /// A damaged item is always replaced by the next one, so the run stays reproducible.
    pub fn skip(&mut self) {
        let members = &self.group.members;
        self.index = if self.index + 1 < members.end { self.index + 1 } else { members.start };
    }
}

impl Dataset {
    pub fn fingerprint(&self) -> Fingerprint {
        // Classes share one source.
        let own_sources = if self.has_classes() { 1 } else { self.training.len() };
        let sources =
            self.training[..own_sources].iter().flat_map(|group| group.collection.sources());
        let conditions =
            self.training.iter().filter(|group| !group.conditions.is_empty()).map(|group| {
                let mut crc = flate2::Crc::new();
                crc.update(bytemuck::cast_slice(&group.conditions));
                crc.sum()
            });
        let mut sizes = flate2::Crc::new();
        for group in &self.training {
            sizes.update(&(group.members.len() as u64).to_le_bytes());
        }
        Fingerprint {
            groups: Some(sizes.sum()),
            ranges: self.ranges,
            synthetic: matches!(self.training[0].collection, Collection::Synthetic(_)),
            images: self.epoch_len(false),
            checksum: sources
                .map(|source| source.checksum())
                .chain(conditions)
                .fold(0, |sum: u32, part| sum.rotate_left(1) ^ part),
        }
    }

    pub(super) fn epoch_len(&self, held_out: bool) -> usize {
        let sizes = self.groups(held_out).iter().map(|group| group.members.len());
        match self.dataset_kind {
            DatasetKind::Unpaired { .. } => sizes.max().unwrap_or(0),
            _ => sizes.sum(),
        }
    }

    pub(super) fn parts(&self) -> usize {
        match self.dataset_kind {
            DatasetKind::Single | DatasetKind::Labeled { .. } | DatasetKind::Lists(_) => 1,
            DatasetKind::Paired { .. } | DatasetKind::Unpaired { .. } => 2,
            DatasetKind::Classes { shots, .. } => shots,
        }
    }

    /// One element of a list member's condition vector. Lists without conditions give zeros.
    pub(super) fn condition(&self, list: usize, member: usize, index: usize) -> f64 {
        let Group { members, conditions, .. } = &self.training[list];
        conditions
            .get(conditions.len() / members.len() * member + index)
            .copied()
            .map_or(0.0, f64::from)
    }

    /// How many images there are, if they are slow to read and all come from one source.
    pub(super) fn worth_caching(&self) -> Option<usize> {
        let is_one_source = self.dataset_kind == DatasetKind::Single || self.has_classes();
        self.training[0]
            .collection
            .sources()
            .first()
            .filter(|source| is_one_source && source.is_slow())
            .map(|source| source.len())
    }

    /// How many damaged files may be skipped. More mean that something else is wrong.
    pub fn most_damaged(&self) -> usize {
        let len = self.epoch_len(false);
        (len / 20).max((len / 4).clamp(1, 10))
    }

    pub(super) fn usual_need(&self, shape: Shape, most: u64) -> u64 {
        let renderings = self.renderings_for(shape);
        let groups = self.training.iter().zip([renderings, [renderings[1]; 2]]);
        groups.map(|(group, own)| group.collection.usual_need(own, most)).max().unwrap_or(0)
    }

    pub(super) fn renderings_for(&self, shape: Shape) -> [Rendering; 2] {
        [0, 1].map(|part| {
            let channels = Some(self.options.channels[part]).filter(|&own| own > 0);
            let shape = Shape { channels: channels.unwrap_or(shape.channels), ..shape };
            Rendering { shape, range: self.ranges.of_part(part) }
        })
    }

    /// How the two sides were told apart, in words.
    pub fn pairing(&self) -> Option<String> {
        self.pairing.as_ref().map(Pairing::to_string)
    }

    /// The number of classes that train, and their sizes.
    pub fn classes(&self) -> Option<String> {
        let sizes =
            self.training.iter().map(|group| group.members.len()).filter(|_| self.has_classes());
        let (least, most) = (sizes.clone().min()?, sizes.max()?);
        Some(format!("{}, of {least} to {most} images", self.training.len()))
    }

    /// What a person should know of how the data is read.
    pub fn describe(&self) -> Vec<String> {
        let pairing = self.pairing().into_iter().map(|pairing| format!("sides: {pairing}"));
        let ranges = (0..self.dataset_kind.sides()).filter_map(|side| {
            let range = self.ranges.of_part(side)?;
            let key = self.dataset_kind.range_key(side);
            Some(format!("{} values, with data.{key} = {range}", range.stored_as))
        });
        pairing
            .chain(ranges)
            .chain(self.warnings.clone())
            .chain(self.range_warnings.clone())
            .collect()
    }

    /// A sample's label and items.
    pub(super) fn pick(
        &self,
        request: BatchRequest,
        key: RngKey,
        sample: usize,
    ) -> (usize, Vec<Item<'_>>) {
        let groups = self.groups(request.held_out);
        let item = request.item(key, sample, self.epoch_len(request.held_out));
        let item_at = |group: usize, place: usize, key| {
            let group = &groups[group];
            Item {
                group,
                index: group.members.start + place % group.members.len(),
                augmentation: request.augmentation(key, sample),
            }
        };
        match self.dataset_kind {
            DatasetKind::Single | DatasetKind::Paired { .. } => (0, vec![item_at(0, item, key)]),
            DatasetKind::Labeled { .. } => {
                let (class, place) = self.class_of(item);
                (class, vec![item_at(class, place, key)])
            }
            DatasetKind::Unpaired { .. } => {
                let other = key.named("second domain");
                let partner = match request.order {
                    Sampler::KeepingLast { shuffled: false } => item,
                    _ => other.with(request.position(sample)).below(groups[1].members.len() as u64)
                        as usize,
                };
                (0, vec![item_at(0, item, key), item_at(1, partner, other)])
            }
            DatasetKind::Lists(ref tags) if request.held_out => {
                let list =
                    ListSchedule::list_of(tags, key.named("preview"), request.position(sample));
                (list, vec![item_at(list, item, key)])
            }
            // Each list goes through its own epochs.
            DatasetKind::Lists(ref tags) => {
                let batch = request.batch_size as u64;
                let turn = request.images_seen / request.batch_size as u64;
                let list = ListSchedule::list_of(tags, key, turn);
                let own = BatchRequest {
                    images_seen: batch * self.list_schedule.earlier_batches(tags, key, turn),
                    ..request
                };
                (
                    list,
                    vec![item_at(
                        list,
                        own.item(key.at(list), sample, groups[list].members.len()),
                        key,
                    )],
                )
            }
            // As in the reference, every epoch replays the same episodes.
            DatasetKind::Classes { shots, .. } => {
                let episode = key.named("episode").at(item);
                let class = episode.below(groups.len() as u64) as usize;
                let shot = |shot| {
                    episode.shuffle(shot as u64, groups[class].members.len() as u64) as usize
                };
                (
                    class,
                    (0..shots).map(|place| item_at(class, shot(place), key.at(place))).collect(),
                )
            }
        }
    }

    /// The group of an item out of all, and its place there.
    pub(super) fn class_of(&self, item: usize) -> (usize, usize) {
        let (mut class, mut place) = (0, item);
        while let Some(rest) = place.checked_sub(self.training[class].members.len()) {
            (class, place) = (class + 1, rest);
        }
        (class, place)
    }

    fn has_classes(&self) -> bool {
        matches!(self.dataset_kind, DatasetKind::Labeled { .. } | DatasetKind::Classes { .. })
    }

    pub(super) fn has_held_out(&self) -> bool {
        !self.held_out.is_empty()
    }

    pub(super) fn groups(&self, held_out: bool) -> &[Group] {
        if held_out && !self.held_out.is_empty() { &self.held_out } else { &self.training }
    }
}
