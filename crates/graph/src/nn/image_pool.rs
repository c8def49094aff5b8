//! A history of generated images.

use gantrain_host::random::RngKey;

use super::VarBuilder;
use crate::ir::{Exchange, Op};
use crate::{Init, POOL_PREFIX, Step, Tensor};

/// Earlier fakes, which a discriminator sees in place of half of the new ones, as in CycleGAN.
pub struct ImagePool {
    prefix: String,
    capacity: u64,
}

impl ImagePool {
    /// Every slot exists from the start, so that the first step needs as much memory as any.
    #[track_caller]
    pub fn new(name: &str, capacity: usize, shape: [usize; 3], vb: &VarBuilder) -> Self {
        let prefix = format!("{POOL_PREFIX}{name}");
        for slot in 0..capacity {
            vb.root().pp(&prefix).buffer(&shape, &slot.to_string(), Init::Constant(0.0));
        }
        Self { prefix, capacity: capacity as u64 }
    }

    /// Takes the images one at a time. `positions` counts them from the start of the run.
    pub fn query(
        &self,
        step: &Step,
        images: &Tensor,
        positions: std::ops::Range<u64>,
        key: RngKey,
    ) -> Tensor {
        let slot = |slot: u64| format!("{}.{slot}", self.prefix);
        let exchanges = Vec::from_iter(positions.map(|position| {
            let key = key.with(position);
            if position < self.capacity {
                Exchange::Store(slot(position))
            } else if self.capacity > 0 && key.named("swaps").below(2) == 1 {
                Exchange::Swap(slot(key.named("slot").below(self.capacity)))
            } else {
                Exchange::Pass
            }
        }));
        // Only an image that is alone in its batch can give way to one of another size.
        let [channels, height, width] = match &exchanges[..] {
            [Exchange::Swap(name)] => step.buffers.shape(name),
            _ => images.shape(),
        };
        assert!(images.0.dims[0] == 1, "an image pool takes one image for each sample");
        images.map_to(Op::ImagePool(exchanges), [1, channels, height, width])
    }
}
