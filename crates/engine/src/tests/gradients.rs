//! Gradients against finite differences, of plain losses and of penalties.

use gantrain_graph::Init;
use gantrain_graph::nn::{
    self, BiasAct, MinibatchStddev, ModulatedConv2d, batch_norm, conv_transpose2d, conv2d,
};

use super::*;

/// Compares the derivative along a random direction in each weight.
#[track_caller]
fn assert_gradients_are_right(what: &str, model: &Model) {
    const STEP: f64 = 1e-6;
    let device = &model.device;
    let by_plan = Vec::from_iter(
        plans().map(|plan| (plan, model.attempt(&model.state, 0, plan).gradient_values(device))),
    );
    for param in model.spec.params.iter().filter(|param| !param.is_buffer) {
        let values = model.values(&param.name);
        let direction = |index| RngKey::new(9).named(&param.name).at(index).normal();
        let loss_at = |distance: f64| {
            let mut state = model.state.clone();
            let moved = device.tensor_from_fn([1, 1, 1, values.len()], |_, index| {
                values[index] + distance * direction(index)
            });
            state.weights.get_mut(&*param.name).unwrap().tensor = moved.unwrap().into();
            model.attempt(&state, 0, Plan::default()).losses.values().sum::<f64>()
        };
        let expected = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
        for (plan, gradients) in &by_plan {
            let gradient = gradients.get(&*param.name).map_or(&[][..], Vec::as_slice);
            let actual: f64 = gradient.iter().zip(0..).map(|(own, at)| own * direction(at)).sum();
            assert!(
                (actual - expected).abs() < 1e-7 * expected.abs().max(1.0),
                "{what}, `{}` with {plan}: {actual} against {expected}",
                param.name
            );
        }
    }
}

/// A layer that takes `[2, 4, 4]` and keeps that shape.
type Layer = fn(&Tensor, &Tensor) -> Tensor;

/// Each layer gets the activations, and a weight with a number for each channel.
const LAYERS: [(&str, Layer); 40] = [
    ("leaky_relu", |x, _| x.leaky_relu(0.2)),
    ("tanh", |x, _| x.tanh()),
    ("sigmoid", |x, _| x.sigmoid()),
    ("silu", |x, _| x.silu()),
    ("gelu", |x, _| x.gelu()),
    ("softplus", |x, _| x.softplus()),
    ("abs", |x, _| x.abs()),
    ("sqrt", |x, _| (x.square() + 0.5).sqrt()),
    ("exp", |x, _| x.exp() / 3.0),
    ("log", |x, _| (x.square() + 0.5).log()),
    ("quotient", |x, _| x / (x.square().sum() + 1.0) + 2.0 / (x.square() + 1.0)),
    ("clamp", |x, _| x.clamp(-0.3, 0.4)),
    ("dropout", |x, _| x.dropout(0.3, RngKey::new(5))),
    ("product", |x, _| x * x.tanh()),
    ("constant term", |x, _| noise(7, [2, 4, 4]) - x),
    ("per channel", |x, weight| x * weight + x.spatial_mean()),
    ("per sample", |x, _| noise(7, [2, 4, 4]) * x.mean() + x.mean()),
    ("broadcast", |x, _| x * x.narrow(1, 0..1)),
    ("scale_shift", |x, weight| x.scale_shift(&x.spatial_mean(), weight)),
    ("rms norm", |x, weight| (nn::pixel_norm(x, 1e-8) * weight).silu()),
    ("instance_norm", |x, _| nn::instance_norm(x)),
    ("skip", |x, _| {
        let x = nn::instance_norm(x);
        x.relu() - x.leaky_relu(0.3).square()
    }),
    ("batch_mean", |x, _| x * (x.batch_mean() + 1.0)),
    ("stddev", |x, _| x.apply(&MinibatchStddev::new(Some(2))).narrow(1, 1..3)),
    ("attention", |x, _| x.transpose().matmul(x).softmax(3).matmul(&x.softmax(2).transpose())),
    ("transpose", |x, _| x.transpose()),
    ("cat", |x, weight| Tensor::cat(&[&weight.expand([2, 4, 1]), x], 3).narrow(3, 0..4)),
    ("resizing", |x, _| x.avg_pool2x().upsample2x().lerp(x, 0.3)),
    ("avg_pool2d", |x, _| x.avg_pool2d(3, 1, 1)),
    ("crop_or_pad", |x, _| x.crop_or_pad([7, 3]).subsample(2).crop_or_pad([4, 4])),
    ("rows", |x, _| nn::instance_norm(&x.channels_to_batch(2)).batch_to_channels()),
    ("argmax", |x, _| x.matmul(&x.one_hot_argmax())),
    ("blur", |x, _| x.upfirdn2d(&[0.1, 0.5, 0.3, -0.2], 1, 1, [2, 1])),
    ("upfirdn2d", |x, _| {
        x.upfirdn2d(&[0.4, 0.9, 0.3], 2, 1, [3, 1]).upfirdn2d(&[0.7, 0.2], 1, 2, [-1, 0])
    }),
    ("warp", |x, _| x.warp_affine(&noise(7, [1, 2, 3]))),
    ("sign", |x, _| x * x.sign()),
    ("bias_act", |x, weight| BiasAct::new(0.2, 1.4).clamp(0.7).forward(x, Some(&(weight - 1.0)))),
    ("moving bias", |x, _| BiasAct::new(0.2, 1.4).forward(x, Some(&x.spatial_mean()))),
    ("noise", |x, weight| {
        let (scaled, strength) = (x * (x.spatial_mean() + 1.0), weight.narrow(1, 0..1));
        BiasAct::new(0.2, 0.5).with_noise(&scaled, Some(weight), &noise(7, [1, 4, 4]), &strength)
    }),
    ("block", |x, _| x.apply(&|x: &Tensor| x.tanh() + x)),
];

#[test]
fn every_operation_has_the_right_first_and_second_derivatives() {
    for (name, layer) in LAYERS {
        let vb = VarBuilder::new();
        let first = conv2d(1, 2, 3).padding(1).build(vb.pp("net.first"));
        let weight = vb.get(&[2], "net.weight", Init::Normal(1.0, 0.3));
        let last = conv2d(2, 1, 3).build(vb.pp("net.last"));
        let step = |step: &mut Step| {
            let x = noise(1, [1, 4, 4]);
            let scores =
                x.apply(&|x: &Tensor| layer(&x.apply(&first), &weight).apply(&last).tanh());
            step.minimize("loss", scores.square());
            step.minimize("penalty", nn::gradient_penalty(&scores, &x, 1.0));
            step.optimize("net");
        };
        assert_gradients_are_right(name, &Model::new(&vb, &[update("net", "net.")], &step));
    }
}

/// The path length penalty: its points come from weights, and its target from the whole batch.
#[test]
fn a_penalty_trains_the_weights_that_its_points_come_from() {
    for is_coupled in [false, true] {
        let vb = VarBuilder::new();
        let mapping =
            nn::linear(3, 2).equalized_lr(1.0).lr_multiplier(0.5).build(vb.pp("net.mapping"));
        let start = vb.get(&[2, 2, 3], "net.start", Init::Normal(0.0, 1.0));
        let up = ModulatedConv2d::new(2, 3, 3, &vb.pp("net.up")).upsample(&[1.0, 3.0, 3.0, 1.0]);
        let last = ModulatedConv2d::new(3, 1, 1, &vb.pp("net.last")).demodulate(false);
        let step = |step: &mut Step| {
            let w = noise(1, [3, 1, 1]).apply(&mapping).tanh();
            let x = w.apply(&|w: &Tensor| up.forward(&start, w).tanh());
            let image = last.forward(&x, &Tensor::cat(&[&w, &w.mean()], 1));
            let lengths = (image * noise(2, [1, 4, 6])).grad(&w).squared_norm().sqrt();
            let target = if is_coupled { lengths.batch_mean() * 0.3 } else { w.mean() };
            step.minimize("penalty", (lengths - target).square());
            step.optimize("net");
        };
        let model = Model::new(
            &vb,
            &[update("net", "net.").batch_shrink(1 + usize::from(is_coupled))],
            &step,
        );
        assert_gradients_are_right("path length", &model);
    }
}

/// A shared weight, blocks with batch norm, a skip, and several losses on one trunk.
#[test]
fn losses_that_share_a_network_have_the_right_gradient() {
    let vb = VarBuilder::new();
    let conv = conv2d(2, 2, 3).padding(1).build(vb.pp("net.conv"));
    let norm = batch_norm(2, vb.pp("net.norm"));
    let up = conv_transpose2d(4, 3, 3).stride(2).equalized_lr(1.0).build(vb.pp("net.up"));
    let style = vb.get(&[2], "net.style", Init::Normal(1.0, 0.3));
    let block = |x: &Tensor| x.apply(&conv).apply(&norm).relu().apply(&conv) + x;
    let step = |step: &mut Step| {
        let skip = noise(1, [2, 9, 9]).apply(&conv);
        let deep = skip.apply(&vec![block, block]);
        let joined = Tensor::cat(&[&skip.relu(), &deep.relu()], 1).apply(&up);
        let targets = Tensor::one_hot(vec![0, 2, 1, 2], 3);
        step.minimize("class", nn::cross_entropy(&joined.spatial_mean(), &targets));
        let styled = nn::adain(&deep, &style, &skip.spatial_mean());
        step.minimize("sum", (nn::mse_loss(&styled, &skip) + joined.squared_norm() * 1e-3) * 0.5);
        step.minimize("decay", style.square());
        step.optimize("net");
    };
    assert_gradients_are_right("shared", &Model::new(&vb, &[update("net", "net.")], &step));
}

/// With converged vectors σ is the largest singular value, so differences of the loss are exact.
#[test]
fn spectral_norm_has_the_right_gradient_however_its_forwards_are_combined() {
    for is_joint in [false, true] {
        let vb = VarBuilder::new();
        let down = conv2d(2, 3, 2).spectral_norm().build(vb.pp("net.down"));
        let up = conv_transpose2d(3, 2, 2).spectral_norm().build(vb.pp("net.up"));
        let step = |step: &mut Step| {
            let [a, b] = [1, 2].map(|seed| noise(seed, [2, 3, 3]).apply(&down).tanh().apply(&up));
            step.minimize("loss", if is_joint { (a * b).tanh() } else { a.square() + b.tanh() });
            step.optimize("net");
        };
        let still = Update::new("net", "net.", Adam::new(0.0, 0.0, 0.9));
        let mut model = Model::new(&vb, &[still], &step);
        (0..150).for_each(|_| drop(model.commit(0, Plan::default())));
        assert_gradients_are_right("spectral norm", &model);
    }
}

#[test]
fn a_penalty_on_a_flat_discriminator_is_finite() {
    let vb = VarBuilder::new().with_init(Init::Constant(0.0), Init::Constant(0.0));
    let conv = conv2d(1, 1, 2).build(vb.pp("net"));
    let step = |step: &mut Step| {
        let x = noise(1, [1, 2, 2]);
        step.minimize("penalty", nn::gradient_penalty(&x.apply(&conv), &x, 1.0));
        step.optimize("net");
    };
    let model = Model::new(&vb, &[update("net", "net.")], &step);
    let outcome = model.attempt(&model.state, 0, Plan::default());
    assert_eq!((outcome.losses["penalty"], outcome.gradient_norm), (1.0, 0.0));
}
