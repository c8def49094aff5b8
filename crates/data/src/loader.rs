//! Prefetches the next batch on background threads while the current one trains.
//!
//! The training thread owns the two batches' pixels, and the readers share a fixed allowance. An
//! image that needs more is left for the training thread, which asks the budget first.
//! Large pictures go to the scratch disk as they are decoded, so a batch of them takes no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Context, Result};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_host::size::KIB;
use gantrain_host::{HostMemory, LARGE_PICTURE, PixelFile, Rank, meter};
use gantrain_image::{Part, Read, Remark, Rendering};

use super::cache::Cache;
use super::dataset::Item;
use super::images::Sample;
use super::reader::Reader;
use super::{
    BatchRequest, DataOptions, Dataset, DatasetKind, ImageBatch, Ranges, Resize, ResizeTo, Sampler,
    Shape,
};

const MOST_READERS: usize = 8;
/// The readers together get at most one part in this many of the budget.
const SHARE_OF_BUDGET: u64 = 8;
const READER_STACK: u64 = 128 * KIB;

/// How much of a budget the readers take.
#[derive(Clone, Copy)]
struct ReaderShare {
    each: u64,
    most: u64,
}

impl ReaderShare {
    fn readers(self, budget: u64) -> u64 {
        (budget / (SHARE_OF_BUDGET * self.each)).min(self.most)
    }

    /// The next reader's memory is set aside bit by bit, before it starts. A larger budget then never
    /// leaves less for training.
    fn set_aside(self, budget: u64) -> u64 {
        let readers = self.readers(budget);
        let next_starts = SHARE_OF_BUDGET * self.each * (readers + 1);
        let for_next =
            if readers < self.most { (budget + self.each).saturating_sub(next_starts) } else { 0 };
        (readers * self.each + for_next).max(READER_STACK)
    }
}

pub struct Loader {
    share: ReaderShare,
    pub(super) reader: Arc<Reader>,
    jobs: SyncSender<ImageBatch>,
    results: Receiver<ImageBatch>,
    in_flight: bool,
    cache: Option<Arc<Cache>>,
    /// The most bytes that an image has turned out to take, where each keeps its own size.
    largest_part: usize,
    /// The names of the files that could not be decoded.
    damaged: BTreeSet<String>,
    pub(super) newly_damaged: Vec<(String, String)>,
    /// The first file that each remark was made on, until that has been reported.
    remarks: BTreeMap<Remark, Option<String>>,
}

impl Loader {
    /// `largest` is the biggest shape that will be asked for.
    pub fn start(
        dataset: Dataset,
        key: RngKey,
        largest: Shape,
        host: &dyn HostMemory,
    ) -> Result<Self> {
        let budget = host.host_limit().bytes;
        let pictures = dataset.renderings_for(largest).map(Rendering::bytes);
        let buffers = pictures.iter().map(|&bytes| meter::footprint(bytes)).sum();
        let is_large = pictures.iter().any(|&bytes| bytes >= LARGE_PICTURE);
        let need =
            dataset.usual_need(largest, host.room_on_host()) + if is_large { buffers } else { 0 };
        let share = ReaderShare {
            each: need + READER_STACK,
            most: host.threads().min(MOST_READERS) as u64,
        };
        host.set_aside(share.set_aside(budget))?;
        let (threads, allowance) = match share.readers(budget) {
            0 => (1, 0),
            readers => (readers as usize, need),
        };

        let reader = Arc::new(Reader { dataset: dataset.into(), key });
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .start_handler(|_| meter::count_thread_as_background());
        let pool = pool.build().context("cannot start the data loader")?;
        let (jobs, inbox) = sync_channel::<ImageBatch>(1);
        let (outbox, results) = sync_channel(1);
        let shared = reader.clone();
        let serve = move || {
            meter::count_thread_as_background();
            for mut job in inbox {
                pool.install(|| shared.read_what_fits(&mut job, allowance));
                if outbox.send(job).is_err() {
                    break;
                }
            }
        };
        std::thread::Builder::new()
            .name("loader".into())
            .spawn(serve)
            .context("cannot start the data loader")?;
        Ok(Self {
            share,
            reader,
            jobs,
            results,
            in_flight: false,
            cache: None,
            largest_part: 0,
            damaged: BTreeSet::new(),
            newly_damaged: Vec::new(),
            remarks: BTreeMap::new(),
        })
    }

    /// The budget to ask for in place of `budget`, so that `needed` is left with more readers too.
    pub fn budget_for(&self, needed: u64, budget: u64) -> u64 {
        let at_most = self.share.set_aside(needed + needed / (SHARE_OF_BUDGET - 1));
        needed + at_most.saturating_sub(self.share.set_aside(budget))
    }

    /// Loads a rank's share of a batch, and prefetches the next on the assumption that the request
    /// stays the same.
    pub fn load_share(
        &mut self,
        request: BatchRequest,
        rank: Rank,
        host: &dyn HostMemory,
    ) -> Result<ImageBatch> {
        let mut images = loop {
            if !self.in_flight {
                self.submit(request, rank, host)?;
            }
            self.in_flight = false;
            let images = self.results.recv().context("the data loader has stopped")?;
            if (images.request, images.rank) == (request, rank) {
                break images;
            }
        };
        self.complete(&mut images, host)?;
        self.submit(request.next(self.reader.dataset.epoch_len(request.held_out)), rank, host)?;
        Ok(images)
    }

    pub fn load(&mut self, request: BatchRequest, host: &dyn HostMemory) -> Result<ImageBatch> {
        self.load_share(request, Rank::ALONE, host)
    }

    /// The label of a batch's first sample, for which nothing has to be read.
    pub fn label_of(&self, request: BatchRequest) -> usize {
        self.reader.dataset.pick(request, self.reader.key, 0).0
    }

    /// Loads a batch for a preview, without disturbing the prefetch. If sizes vary, every image
    /// takes the first one's.
    pub fn load_preview(
        &mut self,
        mut request: BatchRequest,
        host: &dyn HostMemory,
    ) -> Result<ImageBatch> {
        if request.shape.follows_size() && matches!(request.shape.resize, Resize::Whole(_)) {
            let mut first =
                self.allocate(BatchRequest { batch_size: 1, ..request }, Rank::ALONE, host)?;
            self.complete(&mut first, host)?;
            let size = first.samples[0].parts[0].size;
            request.shape =
                Shape { size, resize: Resize::Whole(ResizeTo::Fixed(size)), ..request.shape };
        }
        let mut images = self.allocate(request, Rank::ALONE, host)?;
        self.complete(&mut images, host).map(|()| images)
    }

    /// How many different images a part of the samples can be, and the sampler that goes through
    /// them.
    pub fn epoch_of(&self, held_out: bool, part: usize) -> (usize, Sampler) {
        let dataset = &self.reader.dataset;
        match dataset.dataset_kind {
            DatasetKind::Unpaired { .. } => (
                dataset.groups(held_out)[part].members.len(),
                Sampler::KeepingLast { shuffled: false },
            ),
            _ => (dataset.epoch_len(held_out), Sampler::Epochs),
        }
    }

    pub fn count_with(&self, held_out: bool, labels: &[usize]) -> usize {
        labels.iter().map(|&label| self.reader.dataset.groups(held_out)[label].members.len()).sum()
    }

    pub fn has_held_out(&self) -> bool {
        self.reader.dataset.has_held_out()
    }

    /// The files that were skipped for the first time since the last call, and why.
    pub fn take_newly_damaged(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.newly_damaged)
    }

    /// Warnings about what did not reach the network. Each kind is given once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.remarks.iter_mut().filter_map(|(own, name)| Some(own.warning(&name.take()?))).collect()
    }

    pub fn ranges(&self) -> Ranges {
        self.reader.dataset.ranges
    }

    pub fn options(&self) -> &DataOptions {
        &self.reader.dataset.options
    }

    /// Reads, on the training thread, the samples that the background readers left unread.
    fn complete(
        &mut self,
        ImageBatch { request, samples, cache, file, .. }: &mut ImageBatch,
        host: &dyn HostMemory,
    ) -> Result<()> {
        let reader = self.reader.clone();
        for (place, sample) in
            samples.iter_mut().enumerate().filter(|(_, sample)| sample.is_wanted && !sample.is_read)
        {
            reader.read(*request, place, sample, file.as_ref(), |item, renderings, parts| {
                if file.is_some() {
                    let bytes = renderings[..parts.len()].iter().map(|own| own.bytes());
                    Read::Outgrows(bytes.fold(self.largest_part, usize::max))
                        .reserve(&mut 0, parts, host)?;
                }
                self.read_here(item, cache.as_deref(), renderings, parts, host).map(Some)
            })?;
        }
        for (place, sample) in samples.iter().enumerate() {
            for (part, remark) in
                (0..).zip(&sample.parts).filter_map(|(at, own)| Some((at, own.remark?)))
            {
                self.remarks
                    .entry(remark)
                    .or_insert_with(|| Some(reader.name(*request, place, part)));
            }
        }
        let sizes = |place: usize| samples[place].parts.iter().map(|part| part.size);
        let mut read = (0..samples.len()).filter(|&place| samples[place].is_read);
        let first = read.next().expect("a batch is never empty");
        match read.find(|&place| !sizes(place).eq(sizes(first))) {
            Some(odd) => Err(differing_sizes(&reader, *request, [first, odd])),
            None => Ok(()),
        }
    }

    /// Fails if that is one file too many, or if `is_last` says that no other is left.
    pub(super) fn note_damage(&mut self, name: &str, cause: &str, is_last: bool) -> Result<()> {
        if self.damaged.insert(name.to_owned()) {
            self.newly_damaged.push((name.to_owned(), cause.to_owned()));
        }
        if self.damaged.len() > self.reader.dataset.most_damaged() || is_last {
            return Err(bad_input!(
                "{} of the {} images cannot be decoded, which is too many to skip. The latest is {name}: {cause}. `gantrain data` lists them all. Mend the data, and start in a new folder",
                self.damaged.len(),
                self.reader.dataset.epoch_len(false)
            ));
        }
        Ok(())
    }

    pub(super) fn read_here(
        &mut self,
        mut item: Item,
        cache: Option<&Cache>,
        renderings: [Rendering; 2],
        parts: &mut [Part],
        host: &dyn HostMemory,
    ) -> Result<usize> {
        let collection = &item.group.collection;
        let mut allowance = 0;
        let first = item.index;
        loop {
            match item.read(cache, renderings, allowance, parts)? {
                Read::Done => return Ok(item.index),
                Read::Damaged(name, cause) => {
                    item.skip();
                    self.note_damage(&name, &cause, item.index == first)?;
                }
                lack => {
                    lack.reserve(&mut allowance, parts, host)
                        .with_context(|| format!("decoding {}", collection.name(item.index)))?;
                    if let Read::Outgrows(bytes) = lack {
                        self.largest_part = self.largest_part.max(bytes);
                    }
                }
            }
        }
    }

    fn allocate(
        &self,
        request: BatchRequest,
        rank: Rank,
        host: &dyn HostMemory,
    ) -> Result<ImageBatch> {
        let dataset = &self.reader.dataset;
        let count = request.samples(dataset.epoch_len(request.held_out));
        let parts = 0..dataset.parts();
        let bytes = |part| dataset.rendering(request, part).bytes().max(self.largest_part);
        let mut own = rank.computed(count);
        // HiSD gives each sample the next one's image too.
        own.end += usize::from(matches!(dataset.dataset_kind, DatasetKind::Lists(_)));
        let is_wanted = |place: usize| own.contains(&place) || own.contains(&(place + count));
        let file = PixelFile::for_pictures_of(parts.clone().map(bytes).max().unwrap_or(0), host);
        let bytes = |part| if file.is_some() { 0 } else { bytes(part) };
        let pixels: u64 = parts.clone().map(|part| meter::footprint(bytes(part))).sum();
        let records = parts.len() * (size_of::<Part>() + size_of::<Sample>());
        host.reserve_on_host(pixels * own.len().min(count) as u64 + (records * count) as u64)?;
        let sample = |place| {
            let is_wanted = is_wanted(place);
            let pixels = |part| Vec::with_capacity(if is_wanted { bytes(part) } else { 0 });
            let parts = parts.clone().map(|part| Part { pixels: pixels(part), ..Part::default() });
            let on_disk = Vec::with_capacity(if file.is_some() { parts.len() } else { 0 });
            Sample {
                parts: parts.collect(),
                on_disk,
                label: 0,
                member: 0,
                is_wanted,
                is_read: false,
            }
        };
        Ok(ImageBatch {
            cache: self
                .cache
                .clone()
                .filter(|cache| cache.rendering == dataset.rendering(request, 0)),
            dataset: dataset.clone(),
            request,
            rank,
            samples: (0..count).map(sample).collect(),
            file,
        })
    }

    fn submit(&mut self, request: BatchRequest, rank: Rank, host: &dyn HostMemory) -> Result<()> {
        let rendering = self.reader.dataset.rendering(request, 0);
        if self.cache.as_ref().is_none_or(|cache| cache.rendering != rendering) {
            self.cache = self
                .reader
                .dataset
                .worth_caching()
                .and_then(|count| Cache::open(rendering, count, host))
                .map(Arc::new);
        }
        self.jobs
            .send(self.allocate(request, rank, host)?)
            .ok()
            .context("the data loader has stopped")?;
        self.in_flight = true;
        Ok(())
    }
}

pub(super) fn differing_sizes(
    reader: &Reader,
    request: BatchRequest,
    places: [usize; 2],
) -> anyhow::Error {
    let [first, second] = places.map(|place| {
        let items = reader.dataset.pick(request, reader.key, place).1.into_iter();
        Vec::from_iter(items.map(|item| item.group.collection.name(item.index))).join(" with ")
    });
    bad_input!(
        "{first} and {second} are in one batch, but their sizes differ. Choose a `data.preprocess` that crops, or set `train.batch_size = 1`"
    )
}

#[test]
fn a_larger_budget_never_leaves_less_for_training() {
    let share = ReaderShare { each: 5000 * KIB, most: 3 };
    let left = Vec::from_iter((1..1500).map(|at| at * 100 * KIB).map(|budget| {
        assert!(share.set_aside(budget) >= share.readers(budget) * share.each);
        budget.saturating_sub(share.set_aside(budget))
    }));
    assert!(left.is_sorted());
    assert_eq!(share.set_aside(u64::MAX / 2), 3 * share.each);
}
