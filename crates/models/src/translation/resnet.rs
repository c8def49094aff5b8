//! CycleGAN's generator: residual blocks at a quarter of the size.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Chain, Conv};
use gantrain_engine::{ChunkedTensor, Pass};
use gantrain_host::random::RngKey;

use super::layers::{Builder, DROPOUT, Kind, Normed};

const WIDE: Kind = Kind::plain(7, ConvConfig::reflecting(1, 3));
const DOWN: Kind = Kind::plain(3, ConvConfig::zeros(2, 1));
const LEVEL: Kind = Kind::plain(3, ConvConfig::reflecting(1, 1));

pub struct Resnet {
    down: [Normed; 3],
    blocks: Vec<[Normed; 2]>,
    up: [Normed; 2],
    last: Conv,
    dropout: bool,
}

impl Resnet {
    pub fn new(
        builder: &mut Builder,
        name: &str,
        [inputs, outputs]: [usize; 2],
        blocks: usize,
    ) -> Self {
        let (prefix, width, dropout) =
            (&format!("{name}.model"), builder.model.ngf, builder.model.dropout);
        let down = [
            (1, [inputs, width], WIDE),
            (4, [width, 2 * width], DOWN),
            (7, [2 * width, 4 * width], DOWN),
        ];
        let up = [(10, [4 * width, 2 * width]), (13, [2 * width, width])];
        Self {
            down: down.map(|(index, widths, kind)| builder.normed((prefix, index), widths, kind)),
            blocks: Vec::from_iter((0..blocks).map(|block| {
                let prefix = format!("{prefix}.{}.conv_block", 10 + block);
                [1, 5 + usize::from(dropout)]
                    .map(|index| builder.normed((&prefix, index), [4 * width; 2], LEVEL))
            })),
            up: up.map(|(index, widths)| {
                builder.normed((prefix, index + blocks), widths, DOWN.transposed())
            }),
            last: builder.conv((prefix, 17 + blocks), [width, outputs], WIDE, true),
            dropout,
        }
    }

    /// Up to the tanh.
    pub fn forward<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        x: Chain<'a>,
        dropout: RngKey,
    ) -> Result<Chain<'a>> {
        let mut x = stack(pass, x, &self.down)?.run(pass)?;
        for index in 0..self.blocks.len() {
            x = pass.region(x, move |pass, x| self.block(pass, x, index, dropout.at(index)))?;
        }
        Ok(stack(pass, x.into(), &self.up)?.conv(&self.last))
    }

    fn block<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        input: ChunkedTensor,
        index: usize,
        dropout: RngKey,
    ) -> Result<ChunkedTensor> {
        let [first, second] = &self.blocks[index];
        let mut x = Chain::from(input.clone()).conv(&first.conv).norm(pass, &first.norm)?.relu();
        if self.dropout {
            x = x.then(move |tape, x| nn::dropout(tape, x, DROPOUT, dropout));
        }
        x.conv(&second.conv).norm(pass, &second.norm)?.merge(pass, input.into(), nn::add)?.run(pass)
    }
}

fn stack<'a>(pass: &mut Pass<'a>, x: Chain<'a>, layers: &'a [Normed]) -> Result<Chain<'a>> {
    layers.iter().try_fold(x, |x, layer| Ok(x.conv(&layer.conv).norm(pass, &layer.norm)?.relu()))
}
