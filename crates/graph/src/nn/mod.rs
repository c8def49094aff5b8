//! Layers and losses, with PyTorch's names for their weights.

mod bias_act;
mod conv;
mod image_pool;
mod loss;
mod modulated;
mod norm;
mod var_builder;

pub use bias_act::BiasAct;
pub use conv::{Conv2d, Conv2dConfig, conv_transpose2d, conv2d, linear};
pub use image_pool::ImagePool;
pub use loss::{GanLoss, cross_entropy, gradient_penalty, l1_loss, mse_loss, r1_penalty};
pub use modulated::ModulatedConv2d;
pub use norm::{BatchNorm, MinibatchStddev, adain, batch_norm, instance_norm, pixel_norm};
pub use var_builder::VarBuilder;

use crate::Tensor;

/// A layer, a block or a network. Call it with [`Tensor::apply`].
///
/// A closure is a module too, which is how one takes further inputs:
/// `x.apply(&|x: &Tensor| block.forward(x, &time))`.
pub trait Module {
    /// Describes the output for this input.
    fn forward(&self, x: &Tensor) -> Tensor;
}

impl<F: Fn(&Tensor) -> Tensor> Module for F {
    fn forward(&self, x: &Tensor) -> Tensor {
        self(x)
    }
}

/// Applies each module in turn, as `nn.Sequential` does.
impl<M: Module> Module for Vec<M> {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.iter().fold(x.clone(), |x, module| x.apply(module))
    }
}

/// `None` is `nn.Identity`.
impl<M: Module> Module for Option<M> {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.as_ref().map_or_else(|| x.clone(), |module| module.forward(x))
    }
}
