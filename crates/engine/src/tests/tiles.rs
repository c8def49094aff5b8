//! Tiles against the whole picture, on networks and sizes that are drawn from a seed.

use gantrain_graph::nn::{self, batch_norm, conv_transpose2d, conv2d};
use gantrain_host::testing::largest_difference;

use super::*;

type Layer = Box<dyn Fn(&Tensor) -> Tensor>;

/// A layer that keeps two channels, and takes any picture.
fn draw_layer(key: RngKey, vb: VarBuilder) -> Layer {
    let below = |name: &str, count: usize| key.named(name).below(count as u64) as usize;
    let (kernel, stride) = (1 + below("kernel", 5), 1 + below("stride", 3));
    let padding = below("padding", kernel + 1);
    let at_least = move |x: &Tensor, least: usize| {
        let [_, size @ ..] = x.shape();
        x.crop_or_pad(size.map(|side| side.clamp(least, 24)))
    };
    match below("kind", 13) {
        kind @ 0..4 => {
            let conv = match kind {
                0 => conv2d(2, 2, kernel).padding(padding),
                1 => conv2d(2, 2, kernel).reflection_padding(padding),
                _ => conv_transpose2d(2, 2, kernel)
                    .padding(padding)
                    .output_padding(below("more", stride)),
            };
            let conv = conv.stride(stride).build(vb);
            Box::new(move |x| at_least(x, 2 * padding + kernel).apply(&conv).leaky_relu(0.2))
        }
        4 => Box::new(move |x| at_least(x, kernel).avg_pool2d(kernel, stride, padding)),
        5 => {
            let size = ["height", "width"].map(|side| 1 + below(side, 30));
            Box::new(move |x| x.crop_or_pad(size))
        }
        6 => Box::new(|x| x.crop_or_pad([10, 6]).avg_pool2x().tanh().upsample2x()),
        7 => Box::new(move |x| nn::instance_norm(&at_least(x, 3).tanh()).dropout(0.2, key)),
        8 => {
            let conv = conv2d(2, 2, 3).padding(1).bias(false).build(vb.pp("conv"));
            let norm = batch_norm(2, vb.pp("norm"));
            Box::new(move |x| x.apply(&conv).apply(&norm).relu() + x)
        }
        9 => {
            let [first, second] = [0, 1].map(|at| conv2d(2, 2, 3).padding(1).build(vb.pp(at)));
            Box::new(move |x| x.apply(&|x: &Tensor| x.apply(&first).silu().apply(&second) + x))
        }
        10 => {
            let taps = Vec::from_iter((0..kernel).map(|at| key.at(at).normal()));
            let (up, padding) =
                (1 + below("up", 3), [padding as isize - 1, below("after", 6) as isize]);
            Box::new(move |x| at_least(x, kernel + 1).upfirdn2d(&taps, up, stride, padding))
        }
        11 => {
            let conv = nn::ModulatedConv2d::new(2, 2, 3, &vb).upsample(&[1.0, 3.0, 3.0, 1.0]);
            let strength = vb.get(&[], "strength", gantrain_graph::Init::Constant(0.5));
            Box::new(move |x| {
                let y = conv.forward(&at_least(x, 1), &(x.spatial_mean() + 1.0));
                let noise = noise(6, [1, y.shape()[1], y.shape()[2]]);
                nn::BiasAct::new(0.2, 1.4).clamp(2.0).with_noise(&y, None, &noise, &strength)
            })
        }
        _ => {
            let conv = conv2d(4, 2, 3).reflection_padding(1).build(vb);
            Box::new(move |x| {
                let x = at_least(x, 2);
                Tensor::cat(&[&x.relu(), &(x.tanh() * noise(5, x.shape())).relu()], 1).apply(&conv)
            })
        }
    }
}

#[test]
fn any_tiling_gives_the_whole_pictures_losses_gradients_and_buffers() {
    let mut tiled = 0;
    for seed in 0..300 {
        let key = RngKey::new(seed);
        let below = |name: &str, count: u64| key.named(name).below(count);
        let vb = VarBuilder::new();
        let first = conv2d(1, 2, 1).build(vb.pp("net.first"));
        let layers = Vec::from_iter((0..3).map(|at| draw_layer(key.at(at), vb.pp("net").pp(at))));
        let shape = [1, 2 + below("height", 20) as usize, 2 + below("width", 8) as usize];
        let step = |step: &mut Step| {
            let x = noise(1, shape);
            let network = |x: &Tensor| layers.iter().fold(x.apply(&first), |x, layer| layer(&x));
            let scores = x.apply(&network).tanh();
            step.minimize("loss", nn::mse_loss(&scores, &noise(2, scores.shape())));
            step.minimize("penalty", nn::gradient_penalty(&scores, &x, 1.0));
            step.optimize("net");
        };
        let model = Model::new(&vb, &[update("net", "net.")], &step);
        let plan = Plan {
            chunk: Some(1 + below("chunk", BATCH as u64) as usize),
            recompute: below("recompute", 3) as u8,
            offload: [Offload::Nothing, Offload::Activations][below("offload", 2) as usize],
            tile: Some(1 + (below("tile", 2000) >> below("small", 4))),
            shards: false,
        };
        let [whole, in_tiles] = [Plan::default(), plan].map(|plan| {
            let outcome = model.attempt(&model.state, 0, plan);
            tiled += usize::from(outcome.has_tiled());
            let gradients = outcome.gradient_values(&model.device).into_values().flatten();
            let buffers = outcome.staged_values(&model.device).into_values().flatten();
            Vec::from_iter(gradients.chain(buffers).chain(outcome.losses.values().copied()))
        });
        let size = whole.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
        let difference = largest_difference(&whole, &in_tiles);
        assert!(difference <= 1e-9 * size, "seed {seed}, {plan}: {difference:e} of {size:e}");
    }
    assert!(tiled > 250, "only {tiled} cases had a tensor larger than their tile");
}
