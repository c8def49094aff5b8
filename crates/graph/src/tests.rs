//! A recipe's mistakes end in a message that names them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gantrain_host::random::RngKey;

use crate::ir::node;
use crate::nn::{self, VarBuilder, conv_transpose2d, conv2d};
use crate::{Adam, Buffers, Init, ModelSpec, Step, Tensor, Update, trace_step};

struct Ones;

impl Buffers for Ones {
    fn shape(&self, _: &str) -> [usize; 3] {
        [1; 3]
    }

    fn number(&self, _: &str) -> f64 {
        1.0
    }
}

fn images() -> Tensor {
    Tensor::randn([2, 4, 4], RngKey::new(0))
}

fn update(name: &'static str, network: &'static str) -> Update {
    Update::new(name, network, Adam::new(0.1, 0.0, 0.9))
}

#[track_caller]
fn assert_refused<T>(words: &str, mistake: impl FnOnce() -> T) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(mistake)) else { panic!("no `{words}`") };
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or(panic.downcast_ref::<&str>().copied()).unwrap();
    assert!(message.contains(words), "{message}");
}

#[test]
fn mistakes_of_shape_are_refused() {
    let vb = VarBuilder::new();
    let x = images();
    let conv = conv2d(3, 1, 1).build(vb.pp("a"));
    assert_refused("`a.weight` takes 3 channels, and got [batch, 2, 4, 4]", || x.apply(&conv));
    assert_refused("too large", || x.apply(&conv2d(2, 1, 5).build(vb.pp("b"))));
    assert_refused("`c.weight` takes 1", || x.apply(&nn::batch_norm(1, vb.pp("c"))));
    assert_refused("cannot be broadcast", || &x + x.avg_pool2x());
    assert_refused("cannot be broadcast", || &x * vb.get(&[3, 2], "d", Init::Default));
    assert_refused("cannot make 0 images", || x.channels_to_batch(0));
    let fused = x.transpose();
    assert_refused("is fused", || (fused.matmul(&x) + &fused).grad(&fused));
    assert_refused("cannot be reshaped", || x.reshape([3, 3, 3]));
    assert_refused("cannot work along the batch", || x.narrow(0, 0..1));
    assert_refused("cannot work along the batch", || Tensor::cat(&[&x, &x], 0));
    assert_refused("not computed from", || x.detach().grad(&x));
    assert_refused("no second derivative", || x.squared_norm().grad(&x));
    assert_refused("label 3", || Tensor::one_hot(vec![3], 3));
}

#[test]
fn mistakes_of_naming_are_refused() {
    let vb = VarBuilder::new();
    let _ = conv2d(2, 1, 1).build(vb.pp("gen"));
    let spec = |updates: &[Update]| ModelSpec::new(&vb, updates);
    assert_refused("two weights are called `gen.weight`", || conv2d(2, 1, 1).build(vb.pp("gen")));
    assert_refused("names `gne.`", || spec(&[update("g", "gne.")]));
    assert_refused("names `ema`", || spec(&[update("g", "gen.").ema("ema", 0.9)]));
    assert_refused("0 updates train `gen.bias`", || spec(&[update("g", "gen.w")]));
    assert_refused("2 updates train", || spec(&[update("g", "gen."), update("h", "g")]));
    assert_refused("already has an EMA", || update("g", "gen.").ema("a", 0.9).ema("b", 0.9));
    assert_refused("does not train `dis.`", || update("g", "gen.").lr_for("dis.", 0.1));
    assert_refused("second learning rate", || update("g", "").lr_for("a", 0.1).lr_for("b", 0.1));
    assert_refused("reserved", || spec(&[update("sample", "gen.")]));

    let trace = |describe: &dyn Fn(&mut Step)| trace_step(&[update("g", "")], &Ones, describe);
    assert_refused("never calls `optimize(\"g\")`", || trace(&|_| ()));
    assert_refused("has no loss", || trace(&|step| step.optimize("g")));
    assert_refused("`gg` out of turn", || trace(&|step| step.optimize("gg")));
    assert_refused("`late` comes after", || {
        trace(&|step| {
            step.minimize("early", images());
            step.optimize("g");
            step.minimize("late", images());
        })
    });
    assert_refused("`VarBuilder::buffer`", || {
        trace(&|step| step.update_running_mean(&images(), &images(), 0.9))
    });
    assert_refused("every step", || spec(&[update("g", "gen.").every(2)]));
    let buffer = vb.buffer(&[], "p", Init::Constant(0.0));
    assert_refused("only the step's last update may change it", || {
        trace_step(&[update("g", ""), update("h", "")], &Ones, &|step| {
            let doubled = &buffer * step.item(&buffer);
            step.set_buffer(&buffer, &doubled);
            for name in ["g", "h"] {
                step.minimize(name, images());
                step.optimize(name);
            }
        })
    });
}

#[test]
fn a_weight_broadcasts_and_starts_as_in_pytorch() {
    let vb = VarBuilder::new();
    let get = |shape: &[usize]| vb.get(shape, &format!("{shape:?}"), Init::Default);
    assert_eq!(get(&[2]).shape(), [2, 1, 1]);
    assert_eq!(get(&[2, 1, 1]).shape(), [2, 1, 1]);
    assert_eq!(get(&[1, 4, 3]).shape(), [1, 4, 3]);
    assert_eq!(get(&[9, 4]).shape(), [1, 9, 4]);
    assert!(matches!(vb.params().pop().unwrap().init, Init::Uniform(0.5)));
}

#[test]
fn a_transposed_convolution_has_pytorchs_output_size() {
    let vb = VarBuilder::new();
    let up = conv_transpose2d(2, 3, 3).stride(2).padding(1);
    assert_eq!(images().apply(&up.clone().build(vb.pp(0))).shape(), [3, 7, 7]);
    assert_eq!(images().apply(&up.output_padding(1).build(vb.pp(1))).shape(), [3, 8, 8]);
}

#[test]
fn a_block_is_the_innermost_part_of_a_network_with_several_convolutions() {
    let vb = VarBuilder::new();
    let pair =
        |name| Vec::from_iter((0..2).map(|index| conv2d(2, 2, 1).build(vb.pp(name).pp(index))));
    let block_of = |network: &dyn nn::Module| node(&images().apply(network)).block();
    assert!(block_of(&pair("flat")).is_none());

    let output = images().apply(&vec![vec![pair("first"), pair("second")]]);
    let inputs = std::iter::successors(Some(&output), |x| node(x).inputs.first());
    let blocks = Vec::from_iter(inputs.filter_map(|x| node(x).block()));
    assert!(matches!(blocks[..], [a, b, c, d] if a == b && b != c && c == d), "{blocks:?}");
}
