//! Goes through the data set one sample at a time, held-out images first if a recipe keeps any.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use gantrain_data::{BatchRequest, ChwImage, Loader, Resize, ResizeTo, Sampler};
use gantrain_device::Device;
use gantrain_host::error::bad_input;

use crate::pipeline::Pipeline;

pub struct EvalSamples {
    request: BatchRequest,
    parts: Range<usize>,
    labels: Option<Vec<usize>>,
    /// How many distinct samples there are.
    pub different: usize,
    pub is_held_out: bool,
}

impl EvalSamples {
    /// Iterates over the generator's inputs.
    pub fn of_inputs(pipeline: &Pipeline, loader: &Loader) -> Self {
        Self::new(pipeline, loader, pipeline.generator.input_parts.clone(), 0)
    }

    /// Iterates over real images. If the inputs come from the same images, it skips the first
    /// `inputs`.
    pub(super) fn of_reals(pipeline: &Pipeline, loader: &Loader, inputs: usize) -> Self {
        let part = pipeline.generator.real_part;
        let mut samples = Self::new(pipeline, loader, part..part + 1, 1);
        if pipeline.generator.input_parts.contains(&part) {
            samples.request.images_seen = inputs as u64;
        }
        samples
    }

    /// Iterates over both images of each pair, as a test script would.
    pub(super) fn of_pairs(pipeline: &Pipeline, loader: &Loader) -> Self {
        Self::new(pipeline, loader, 0..2, 0).for_testing()
    }

    /// Takes the samples in order. An image that training would enlarge and crop is resized to the
    /// crop's size instead, as pix2pix's `test.py` does. Any other is taken whole.
    fn for_testing(mut self) -> Self {
        let shape = &mut self.request.shape;
        shape.resize = match shape.resize {
            Resize::Crop(ResizeTo::Fixed(_)) => Resize::Whole(ResizeTo::Fixed(shape.size)),
            Resize::Crop(size) => Resize::Whole(size),
            whole => whole,
        };
        self.request.order = Sampler::KeepingLast { shuffled: false };
        self
    }

    fn new(pipeline: &Pipeline, loader: &Loader, parts: Range<usize>, side: usize) -> Self {
        let request = pipeline.stage.example();
        let (different, order) = loader.epoch_of(request.held_out, parts.start);
        let labels = pipeline.generator.labels.as_ref().map(|labels| labels[side].clone());
        let different =
            labels.as_ref().map_or(different, |labels| loader.count_with(request.held_out, labels));
        let samples = Self {
            request: BatchRequest {
                images_seen: 0,
                batch_size: 1,
                order,
                mirror: false,
                jitter: 0.0,
                ..request
            },
            parts,
            labels,
            different,
            is_held_out: request.held_out && loader.has_held_out(),
        };
        if loader.options().split.is_some() { samples.for_testing() } else { samples }
    }

    /// The path of the next sample's file, inside the folder that all of them share.
    pub fn next_name(&self, loader: &Loader) -> PathBuf {
        let name = |images_seen| {
            loader.relative_path(BatchRequest { images_seen, ..self.request }, self.parts.start)
        };
        let [own, first, last] = [self.request.images_seen, 0, self.different as u64 - 1].map(name);
        let shared = first.ancestors().skip(1).find(|folder| last.starts_with(folder));
        shared.and_then(|folder| own.strip_prefix(folder).ok()).unwrap_or(&own).to_owned()
    }

    pub fn next(
        &mut self,
        pipeline: &mut Pipeline,
        loader: &mut Loader,
        device: &Device,
    ) -> Result<Vec<ChwImage>> {
        if self.different == 0 {
            return Err(bad_input!("the data has no image of that class; choose another --class"));
        }
        let request = self.advance(loader);
        pipeline.retry("loading an image", |_| {
            let images = loader.load_preview(request, device)?;
            // The loader has taken the next file in its place, which would then count twice.
            if loader.options().split.is_some()
                && let Some((path, cause)) = loader.take_newly_damaged().pop()
            {
                return Err(bad_input!("{path} cannot be decoded: {cause}; mend or remove it"));
            }
            self.parts.clone().map(|part| Ok(images.image(0, part, device)?)).collect()
        })
    }

    /// Passes over samples without reading them.
    pub fn skip(&mut self, count: usize, loader: &Loader) {
        (0..count).for_each(|_| _ = self.advance(loader));
    }

    /// The request for the next sample that has a wanted label.
    fn advance(&mut self, loader: &Loader) -> BatchRequest {
        loop {
            let request = self.request;
            self.request.images_seen += 1;
            if self.labels.as_ref().is_none_or(|own| own.contains(&loader.label_of(request))) {
                return request;
            }
        }
    }
}
