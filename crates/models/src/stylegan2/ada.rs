//! ADA's controller, which augments more while the discriminator is too sure of real images.

use gantrain_graph::nn::VarBuilder;
use gantrain_graph::{Init, Step, Tensor};

use super::settings::{Augment, Mode};

pub struct Controller<'s> {
    settings: &'s Augment,
    p: Tensor,
    /// Since `p` last moved: the sum of the batches' mean signs of real scores, and their number.
    signs: Tensor,
    batches: Tensor,
}

impl<'s> Controller<'s> {
    pub fn new(settings: &'s Augment, vb: VarBuilder) -> Self {
        let [p, signs, batches] = [("p", settings.p), ("signs", 0.0), ("batches", 0.0)]
            .map(|(name, first)| vb.buffer(&[], name, Init::Constant(first)));
        Self { settings, p, signs, batches }
    }

    /// The probability of each augmentation, if there is any.
    pub fn probability(&self, step: &mut Step) -> Option<f64> {
        match self.settings.mode {
            Mode::Ada => Some(step.item(&self.p)),
            Mode::Fixed => Some(self.settings.p),
            Mode::None => None,
        }
    }

    pub fn log(&self, step: &mut Step) {
        if self.settings.mode == Mode::Ada {
            step.log("ada_p", &self.p);
        }
    }

    /// Counts a batch of real scores. After an interval's last, `p` moves by its `images`.
    pub fn observe(&self, step: &mut Step, scores: &Tensor, images: Option<usize>) {
        let Augment { mode: Mode::Ada, target, kimg, .. } = *self.settings else { return };
        let (signs, batches) = (&self.signs + scores.sign().batch_mean(), &self.batches + 1.0);
        let Some(images) = images else {
            step.set_buffer(&self.signs, &signs);
            return step.set_buffer(&self.batches, &batches);
        };
        let direction = (signs - batches * target).sign();
        step.set_buffer(&self.p, &(&self.p + direction * (images as f64 / (1000.0 * kimg))).relu());
        for total in [&self.signs, &self.batches] {
            step.set_buffer(total, &(total * 0.0));
        }
    }
}
