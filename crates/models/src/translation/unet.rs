//! pix2pix's generator: each level halves the image, and hands it across to the level that doubles it.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::Pass;
use gantrain_engine::nn::{self, Chain, Conv};
use gantrain_host::random::RngKey;

use super::layers::{Builder, DROPOUT, Kind, Normed, SLOPE};

const DOWN: Kind = Kind::plain(4, ConvConfig::zeros(2, 1));
const UP: Kind = DOWN.transposed();
const FIRST_DROPOUT_LEVEL: usize = 5;

pub struct Unet {
    outermost: [Conv; 2],
    /// Down and up, from level 2.
    middle: Vec<[Normed; 2]>,
    innermost: (Conv, Normed),
    dropout: bool,
}

impl Unet {
    pub fn new(
        builder: &mut Builder,
        name: &str,
        [inputs, outputs]: [usize; 2],
        levels: usize,
    ) -> Self {
        let (model, has_bias) = (builder.model, builder.has_optional_bias());
        let width = |level: usize| model.ngf << (level - 1).min(3);
        let top = format!("{name}.model.model");
        let prefix = |level: usize| format!("{top}.1.model{}", ".3.model".repeat(level - 2));
        let outermost = [
            builder.conv((&top, 0), [inputs, width(1)], DOWN, has_bias),
            builder.conv((&top, 3), [2 * width(1), outputs], UP, true),
        ];
        let level = |level| {
            let (prefix, outer, inner) = (prefix(level), width(level - 1), width(level));
            [
                builder.normed((&prefix, 1), [outer, inner], DOWN),
                builder.normed((&prefix, 5), [2 * inner, outer], UP),
            ]
        };
        let middle = (2..levels).map(level).collect();
        let (prefix, outer, inner) = (prefix(levels), width(levels - 1), width(levels));
        let innermost = (
            builder.conv((&prefix, 1), [outer, inner], DOWN, has_bias),
            builder.normed((&prefix, 3), [inner, outer], UP),
        );
        Self { outermost, middle, innermost, dropout: model.dropout }
    }

    /// Up to the tanh.
    pub fn forward<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        x: Chain<'a>,
        dropout: RngKey,
    ) -> Result<Chain<'a>> {
        let first = Chain::from(x.conv(&self.outermost[0]).run(pass)?);
        let (mut x, mut skips) = (first.clone(), Vec::new());
        for [down, _] in &self.middle {
            x = x.leaky_relu(SLOPE).conv(&down.conv).norm(pass, &down.norm)?;
            skips.push(x.clone());
        }
        let (down, up) = &self.innermost;
        x = x.leaky_relu(SLOPE).conv(down).relu().conv(&up.conv).norm(pass, &up.norm)?;
        for (index, ([_, up], skip)) in self.middle.iter().zip(skips).enumerate().rev() {
            x = rise(pass, skip, x, &up.conv)?.norm(pass, &up.norm)?;
            if self.dropout && index + 2 >= FIRST_DROPOUT_LEVEL {
                x = x.then(move |tape, x| nn::dropout(tape, x, DROPOUT, dropout.at(index)));
            }
        }
        rise(pass, first, x, &self.outermost[1])
    }
}

fn rise<'a>(
    pass: &mut Pass<'a>,
    skip: Chain<'a>,
    x: Chain<'a>,
    conv: &'a Conv,
) -> Result<Chain<'a>> {
    skip.relu().merge(pass, x.relu(), |tape, skip, x| conv.forward_joined(tape, skip, x))
}
