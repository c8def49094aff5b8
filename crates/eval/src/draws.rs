//! Goes through the data set one sample at a time, held-out images first if a recipe keeps any.

use std::ops::Range;

use anyhow::Result;
use gantrain_data::{BatchRequest, ChwImage, Loader};
use gantrain_device::Device;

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

    fn new(pipeline: &Pipeline, loader: &Loader, parts: Range<usize>, side: usize) -> Self {
        let request = pipeline.stage.example();
        let (different, order) = loader.epoch_of(request.held_out, parts.start);
        let labels = pipeline.generator.labels.as_ref().map(|labels| labels[side].clone());
        let different =
            labels.as_ref().map_or(different, |labels| loader.count_with(request.held_out, labels));
        Self {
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
        }
    }

    pub fn next(
        &mut self,
        pipeline: &mut Pipeline,
        loader: &mut Loader,
        device: &Device,
    ) -> Result<Vec<ChwImage>> {
        let request = self.advance(loader);
        pipeline.retry("loading an image", |_| {
            let images = loader.load_preview(request, device)?;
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
