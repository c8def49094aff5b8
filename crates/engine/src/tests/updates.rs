//! What commits do to the state, and what crosses from one update to the next.

use std::cell::Cell;

use gantrain_graph::Init;
use gantrain_graph::nn::{ImagePool, batch_norm, conv2d, r1_penalty};

use super::*;

#[test]
fn commits_follow_adam_as_each_framework_defines_it() {
    for is_tensorflow in [true, false] {
        let vb = VarBuilder::new();
        let conv = conv2d(2, 2, 3).build(vb.pp("net"));
        let buffer = vb.buffer(&[1], "buffer", Init::Constant(0.0));
        let step = |step: &mut Step| {
            step.minimize("loss", noise(1, [2, 3, 3]).apply(&conv).square());
            step.update_running_mean(&buffer, &Tensor::from_fn([1; 3], |_, _| 8.0), 0.5);
            step.optimize("net");
        };
        let adam = Adam::new(0.1, 0.5, 0.9).eps(0.01).weight_decay(0.125);
        let adam = if is_tensorflow { adam.like_tensorflow() } else { adam };
        let mut model =
            Model::new(&vb, &[Update::new("net", "net.", adam).ema("net.", 0.75)], &step);

        let mut weight = model.values("net.weight")[0];
        let [mut ema, mut m, mut v] = [weight, 0.0, 0.0];
        for count in 1..=3 {
            let outcome = model.attempt(&model.state, 0, Plan::default());
            let gradient = outcome.gradient_values(&model.device)["net.weight"][0] + 0.125 * weight;
            model.commit(0, Plan::default());

            m = 0.5 * m + 0.5 * gradient;
            v = 0.9 * v + 0.1 * gradient * gradient;
            let [first, second] = [0.5f64, 0.9].map(|beta| 1.0 - beta.powi(count));
            weight -= match is_tensorflow {
                true => 0.1 * second.sqrt() / first * m / (v.sqrt() + 0.01),
                false => 0.1 * (m / first) / ((v / second).sqrt() + 0.01),
            };
            ema = 0.75 * ema + 0.25 * weight;
            assert!((model.values("net.weight")[0] - weight).abs() < 1e-14);
            assert!((model.values("ema.net.weight")[0] - ema).abs() < 1e-14);
            assert_eq!(model.values("buffer"), [8.0 - 8.0 * 0.5f64.powi(count)]);
        }
    }
}

fn constant(value: f64) -> Tensor {
    Tensor::from_fn([1; 3], move |_, _| value)
}

/// Two networks of one weight each, which start at 2 and 3.
fn scalars() -> (VarBuilder, [Tensor; 2], [Update; 2]) {
    let vb = VarBuilder::new();
    let weights =
        [("a.w", 2.0), ("b.w", 3.0)].map(|(name, at)| vb.get(&[1], name, Init::Constant(at)));
    (vb, weights, [update("first", "a."), update("second", "b.")])
}

#[test]
fn a_tensor_keeps_its_value_when_an_update_changes_its_weights() {
    let (vb, [a, b], updates) = scalars();
    let step = |step: &mut Step| {
        let before = constant(5.0) * &a;
        step.minimize("first", before.square());
        step.optimize("first");
        step.minimize("before", before * &b);
        step.minimize("after", constant(5.0) * &a * &b);
        step.optimize("second");
    };
    for plan in plans() {
        let mut model = Model::new(&vb, &updates, &step);
        model.commit(0, plan);
        assert_eq!(model.state.weights.len(), 2 + BATCH);
        let losses = model.commit(1, plan);
        assert_eq!(losses["before"], 30.0);
        assert!((losses["after"] - 28.5).abs() < 1e-6, "{losses:?}");
        model.state.end_step();
        assert_eq!(model.state.weights.len(), 2);
    }
}

#[test]
fn a_penalty_its_scores_and_a_part_of_a_convolution_keep_their_values_too() {
    let (vb, [a, b], updates) = scalars();
    let vb = vb.with_init(Init::Constant(7.0), Init::Default);
    let conv = conv2d(1, 2, 1).bias(false).build(vb.pp("a.conv"));
    let step = |step: &mut Step| {
        let x = constant(5.0);
        let [scores, both] = [&x * &a, x.apply(&conv)];
        let penalty = r1_penalty(&scores, &x);
        step.minimize("first", &penalty + both.mean());
        step.optimize("first");
        step.minimize("penalty", penalty * &b);
        step.minimize("scores", scores * &b);
        step.minimize("part", both.narrow(1, 0..1) * &b);
        step.optimize("second");
    };
    for plan in plans() {
        let mut model = Model::new(&vb, &updates, &step);
        assert!(model.attempt(&model.state, 1, plan).missing_stash().is_some());
        model.commit(0, plan);
        assert_eq!(model.attempt(&model.state, 1, plan).missing_stash(), None);
        let expected = [("part", 105.0), ("penalty", 12.0), ("scores", 30.0)];
        assert_eq!(model.commit(1, plan), expected.into(), "{plan}");
    }
}

#[test]
#[should_panic(expected = "weights alone was made before the update `first`")]
fn a_tensor_of_weights_that_have_changed_is_refused() {
    let (vb, [a, b], updates) = scalars();
    let step = |step: &mut Step| {
        let doubled = &a * 2.0;
        step.minimize("first", constant(1.0) * &doubled);
        step.optimize("first");
        step.minimize("second", constant(1.0) * doubled * &b);
        step.optimize("second");
    };
    Model::new(&vb, &updates, &step).commit(0, Plan::default());
}

#[test]
fn dropping_penalties_keeps_a_term_that_holds_an_ordinary_loss() {
    let (vb, [a, _], _) = scalars();
    let step = |step: &mut Step| {
        let x = constant(5.0);
        let scores = &x * &a;
        step.minimize("penalty", r1_penalty(&scores, &x));
        step.minimize("mixed", r1_penalty(&scores, &x) + scores + 1.0);
        step.optimize("net");
    };
    let Model { device, spec, state, .. } = Model::new(&vb, &[update("net", "")], &step);
    let (plans, mode) = (Plans::new(), (&spec.updates[0]).into());
    let mut attempt = Attempt::new(&device, &state, &plans, mode, BATCH).dropping_penalty(true);
    attempt.train(&spec.updates, "net", &step).unwrap();
    assert_eq!(attempt.finish().unwrap().losses, [("mixed", 15.0)].into());
}

#[test]
fn the_ema_of_a_singular_vector_stays_a_unit_vector() {
    let vb = VarBuilder::new();
    let conv = conv2d(2, 3, 1).spectral_norm().build(vb.pp("net"));
    let step = |step: &mut Step| {
        step.minimize("loss", noise(1, [2, 1, 1]).apply(&conv).square());
        step.optimize("net");
    };
    let mut model = Model::new(&vb, &[update("net", "net.").ema("net.", 0.5)], &step);
    (0..2).for_each(|_| drop(model.commit(0, Plan::default())));
    let squares: f64 = model.values("ema.net.weight_u").iter().map(|value| value * value).sum();
    assert!((squares - 1.0).abs() < 1e-12, "{squares}");
}

#[test]
#[should_panic(expected = "`second` needs a gradient through weights that `first` has changed")]
fn a_gradient_through_changed_weights_is_refused() {
    let (vb, [a, b], updates) = scalars();
    let step = |step: &mut Step| {
        let scores = constant(1.0) * &b * &a;
        for update in ["first", "second"] {
            step.minimize(update, scores.clone());
            step.optimize(update);
        }
    };
    Model::new(&vb, &updates, &step).commit(0, Plan::default());
}

#[test]
#[should_panic(expected = "no loss of the update `first` has a gradient for the weights `a.`")]
fn an_update_of_the_wrong_network_is_refused() {
    let (vb, [a, b], updates) = scalars();
    let step = |step: &mut Step| {
        for (update, weight) in [("first", &b), ("second", &a)] {
            step.minimize(update, constant(1.0) * weight);
            step.optimize(update);
        }
    };
    Model::new(&vb, &updates, &step).commit(0, Plan::default());
}

#[test]
fn running_statistics_advance_once_for_each_forward_that_the_step_describes() {
    let (vb, [_, b], updates) = scalars();
    let norm = batch_norm(1, vb.pp("b.norm"));
    let a = vb.get(&[1], "a.other", Init::Constant(1.0));
    let step = |step: &mut Step| {
        let shared = constant(10.0).apply(&norm);
        step.minimize("first", &shared * &a);
        step.optimize("first");
        // No loss depends on this forward.
        constant(20.0).apply(&norm);
        step.minimize("second", shared * &b);
        step.optimize("second");
    };
    for plan in plans() {
        let mut model = Model::new(&vb, &updates, &step);
        (0..2).for_each(|index| drop(model.commit(index, plan)));
        let mean = model.values("b.norm.running_mean")[0];
        assert!((mean - (0.9 * 1.0 + 2.0)).abs() < 1e-12, "{mean} with {plan}");
    }
}

#[test]
fn a_full_pool_swaps_half_of_the_images_whatever_the_batch_and_loses_none() {
    let run = |batch_size: u64| {
        let vb = VarBuilder::new();
        let weight = vb.get(&[1], "net.w", Init::Constant(1.0));
        let pool = ImagePool::new("A", 5, [1; 3], &vb);
        let seen = Cell::new(0);
        let step = |step: &mut Step| {
            let first = seen.get();
            let images = Tensor::from_fn([1; 3], move |sample, _| (first + sample as u64) as f64);
            let shown = pool.query(step, &images, first..first + batch_size, RngKey::new(1));
            step.minimize("loss", (shown * 1.5).named("shown") * &weight);
            step.optimize("net");
        };
        let Model { device, spec, mut state, .. } =
            Model::new(&vb, &[update("net", "net.")], &step);
        let plans = Plans::new();
        let mut shown = Vec::new();
        while seen.get() < 1200 {
            let mode = (&spec.updates[0]).into();
            let mut attempt =
                Attempt::new(&device, &state, &plans, mode, batch_size as usize).observing(true);
            attempt.train(&spec.updates, "net", &step).unwrap();
            let outcome = attempt.finish().unwrap();
            shown.extend(outcome.observed()["shown"].iter().map(|image| (image / 1.5) as usize));
            Commit::new(spec.updates[0], outcome, &state).apply(&device, &mut state).unwrap();
            seen.set(seen.get() + batch_size);
        }
        let held =
            (0..5).map(|slot| state.weight(&format!("pool.A.{slot}")).to_vec(&device)[0] as usize);
        (shown, Vec::from_iter(held))
    };

    let (shown, held) = run(1);
    assert_eq!(run(8), (shown.clone(), held.clone()));
    assert_eq!(shown[..5], [0, 1, 2, 3, 4]);
    let swapped = shown.iter().enumerate().filter(|(place, image)| *image < place).count();
    assert!((540..660).contains(&swapped), "{swapped}");
    let mut all = [&shown[5..], &held].concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..1200));
}

#[test]
fn updates_of_one_network_share_adam_and_a_step_keeps_its_own_state() {
    let vb = VarBuilder::new();
    let [used, unused] =
        ["net.used", "net.unused"].map(|name| vb.get(&[], name, Init::Constant(1.0)));
    let [total, count] =
        ["net.total", "count"].map(|name| vb.buffer(&[], name, Init::Constant(0.0)));
    let updates = [
        update("main", "net.").ema_of_weights("net.", 0.5),
        update("lazy", "net.").batch_shrink(2).zero_missing_grads(),
    ];
    let step = |step: &mut Step| {
        let places = Tensor::from_fn([1; 3], |sample, _| sample as f64);
        step.minimize("main", constant(1.0) * &used * &unused);
        step.set_buffer(&total, &(&total + places.batch_mean()));
        step.optimize("main");
        let round = step.item(&count) + 1.0;
        step.minimize("lazy", constant(round) * &used);
        step.log("places", &places);
        step.set_buffer(&count, &(&count + 1.0));
        step.optimize("lazy");
    };
    for plan in plans() {
        let mut model = Model::new(&vb, &updates, &step);
        for round in [1.0, 2.0] {
            model.commit(0, plan);
            let expected = [("lazy", round * model.values("net.used")[0]), ("places", 0.5)];
            assert_eq!(model.commit(1, plan), expected.into());
            assert_eq!(
                [model.values("ema.net.total"), model.values("count")],
                [[1.5 * round], [round]]
            );
        }
        assert!(model.state.moments.values().all(|moments| moments.steps == 4));
    }
}
