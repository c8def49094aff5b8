//! Convolutions that a step would compute twice.

use std::cell::Cell;
use std::rc::Rc;

use gantrain_device::{ConvPass, ConvShape, Precision};

use super::*;

#[test]
fn a_forward_that_two_updates_or_a_penalty_share_is_computed_once_with_the_same_bits() {
    let experiment = others(&["model.ngf=8", "model.ndf=8"]).next().unwrap();
    let [with, without] = [false, true].map(|forgets| {
        let forwards = Rc::new([Cell::new(0), Cell::new(0)]);
        let (counts, plain) = (forwards.clone(), Device::for_tests(Precision::F32));
        let device = plain.clone().on_conv(move |pass, ConvShape { input, weight, config }| {
            if forgets {
                plain.forget_results();
            }
            // The U-Net's second layer, and the discriminator's last but one.
            let is_it = [
                weight == [16, 8, 4, 4] && input[2] == 32,
                weight == [64, 32, 4, 4] && config.stride == 1,
            ];
            for (count, is_it) in counts.iter().zip(is_it) {
                count.update(|count| count + u32::from(is_it && pass == ConvPass::Forward));
            }
        });
        let out = tempfile::tempdir().unwrap();
        let mut trainer = start(&experiment, options(out.path(), 2), &device);
        trainer.take_step().unwrap();
        let before = forwards.each_ref().map(Cell::get);
        trainer.take_step().unwrap();
        ([0, 1].map(|at| forwards[at].get() - before[at]), bits(&trainer.state, &device))
    });
    // The U-Net's mirror of that layer has two halves of the same shape, whose backward counts too.
    assert_eq!([with.0[0], without.0[0]], [3, 4]);
    assert_eq!(with.0[1] + 1, without.0[1]);
    assert!(with.1 == without.1);
}
