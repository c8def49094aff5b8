//! The discriminator, which halves the size in each block from images to scores.

use std::f64::consts::SQRT_2;

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d, linear};

use super::settings::{Settings, Variant};

pub struct Discriminator<'s> {
    settings: &'s Settings,
    from_rgb: Conv2d,
    /// The previous resolution's input layer, and the weight of the new one.
    fade: Option<(Conv2d, f64)>,
    /// Two layers for each resolution, down to 8×8.
    blocks: Vec<[Conv2d; 2]>,
    head: [Conv2d; 3],
}

impl<'s> Discriminator<'s> {
    pub fn new(
        settings: &'s Settings,
        resolution: usize,
        fade: Option<f64>,
        vb: VarBuilder,
    ) -> Self {
        let width = |side| settings.discriminator_width(side);
        let at = |side: usize, name| vb.pp(format!("{side}x{side}.{name}"));
        let layer = |side, name, layer| settings.layer(layer, SQRT_2, at(side, name));
        let conv =
            |side, name, inputs, outputs| layer(side, name, conv2d(inputs, outputs, 3).padding(1));
        let from_rgb =
            |side| layer(side, "FromRGB", conv2d(settings.model.channels, width(side), 1));
        let block = |side| {
            [
                conv(side, "Conv0", width(side), width(side)),
                conv(side, "Conv1", width(side), width(side / 2)),
            ]
        };
        let hidden = width(if settings.variant == Variant::Wgangp { 2 } else { 4 });
        Self {
            settings,
            from_rgb: from_rgb(resolution),
            fade: fade.map(|alpha| (from_rgb(resolution / 2), alpha)),
            blocks: (3..=resolution.ilog2()).rev().map(|power| block(1 << power)).collect(),
            head: [
                conv(4, "Conv", width(4) + 1, width(4)),
                layer(4, "Dense0", linear(16 * width(4), hidden)),
                settings.layer(linear(hidden, 1), 1.0, at(4, "Dense1")),
            ],
        }
    }

    fn layer(&self, x: &Tensor, conv: &Conv2d) -> Tensor {
        x.apply(conv).leaky_relu(self.settings.model.leaky_slope)
    }

    fn block(&self, x: &Tensor, [first, second]: &[Conv2d; 2]) -> Tensor {
        let x = self.layer(x, first);
        match self.settings.model.fused_scale {
            true => x.apply(second).avg_pool2x().leaky_relu(self.settings.model.leaky_slope),
            false => self.layer(&x, second).avg_pool2x(),
        }
    }
}

impl Module for Discriminator<'_> {
    fn forward(&self, images: &Tensor) -> Tensor {
        let mut x = images.apply(&|images: &Tensor| {
            let x = self.layer(images, &self.from_rgb);
            self.blocks.first().map_or(x.clone(), |first| self.block(&x, first))
        });
        if let Some((from_rgb, alpha)) = &self.fade {
            x = self.layer(&images.avg_pool2x(), from_rgb).lerp(&x, *alpha);
        }
        for block in self.blocks.iter().skip(1) {
            x = x.apply(&|x: &Tensor| self.block(x, block));
        }
        let [conv, hidden, last] = &self.head;
        let x = self.layer(&x.apply(&self.settings.stddev()), conv); // [C, 4, 4]
        let scores = self.layer(&x, hidden).apply(last);
        if self.settings.model.sigmoid_scores { scores.sigmoid() } else { scores }
    }
}
