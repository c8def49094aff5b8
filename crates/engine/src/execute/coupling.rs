//! The operations that look across samples. They run on the whole batch under every plan, so their
//! inputs have to be small.

use std::ops::Range;

use gantrain_device::burn_tensor::Tensor as BurnTensor;
use gantrain_device::{Dims, Result};
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Op, node};

use super::Context;
use super::functions::sqrt;
use crate::Pass;
use crate::chunked::ChunkedTensor;
use crate::tape::{DualTensor, Tape};

const STDDEV_EPSILON: f64 = 1e-8;

pub fn run(
    pass: &mut Pass,
    context: &Context,
    tensor: &Tensor,
    input: ChunkedTensor,
) -> Result<ChunkedTensor> {
    let own = node(tensor);
    let tape = &mut pass.tape;
    let ranges = input.ranges();
    let all = [Range { start: 0, end: ranges.last().map_or(0, |last| last.end) }];
    let chunks = input.chunks.into_iter().map(|chunk| chunk.load(tape.device));
    let chunks = chunks.collect::<Result<_>>()?;
    let whole = rechunk(tape, chunks, &ranges, &all)?.remove(0);
    tape.enter(&(0..tape.batch_size));
    tape.set_precision_for(own);

    if let Op::MinibatchStddev { group_size, per_pixel } = own.op {
        let output = Stddev::new(group_size, per_pixel, whole.dims()).forward(tape, whole)?;
        let chunks = rechunk(tape, vec![output], &all, &ranges)?;
        return Ok(ChunkedTensor::of(chunks.into_iter().map(DualTensor::save).collect()));
    }
    let mean = whole.map_linear(|x| tape.custom_op([x], own.dims, |[x]| x.mean_dim(0)))?;
    tape.tap(tensor, &mean.primal)?;
    context.batch_means.borrow_mut().entry(own.id).or_insert_with(|| mean.primal.tensor.clone());
    Ok(ChunkedTensor { chunks: vec![mean.save()], is_shared: true })
}

fn rechunk(
    tape: &mut Tape,
    chunks: Vec<DualTensor>,
    from: &[Range<usize>],
    to: &[Range<usize>],
) -> Result<Vec<DualTensor>> {
    let (primals, tangents): (Vec<_>, Vec<_>) =
        chunks.into_iter().map(|chunk| (chunk.primal, chunk.tangent)).unzip();
    let primals = tape.rechunk(primals, from.to_vec(), to)?;
    let mut tangents = match tangents.into_iter().collect() {
        Some(tangents) => tape.rechunk(tangents, from.to_vec(), to)?.into_iter(),
        None => Vec::new().into_iter(),
    };
    Ok(primals.into_iter().map(|primal| DualTensor { primal, tangent: tangents.next() }).collect())
}

/// Groups are strided: samples whose indices are equal modulo the number of groups.
#[derive(Clone, Copy)]
struct Stddev {
    members: usize,
    per_pixel: bool,
    input: Dims,
}

impl Stddev {
    fn new(group_size: Option<usize>, per_pixel: bool, input: Dims) -> Self {
        let samples = input[0];
        let members = group_size.map_or(samples, |size| size.min(samples));
        assert!(
            samples.is_multiple_of(members),
            "minibatch stddev cannot make groups of {members} from a batch of {samples}; \
             see `Stage::accepts_batch`"
        );
        Self { members, per_pixel, input }
    }

    fn forward(self, tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
        let [samples, _, height, width] = self.input;
        let output = [samples, 1, height, width];
        let primal = tape.custom_op([x.primal.clone()], output, move |[x]| {
            self.summarize(self.deviations(x).1)
        })?;
        // The layer is not piecewise linear, so the tangent depends on the activation too.
        let carry = |tangent| {
            tape.custom_op([x.primal, tangent], output, move |[x, tangent]| {
                let (centered, stddev) = self.deviations(x);
                self.summarize((centered * self.grouped(tangent)).mean_dim(0) / stddev)
            })
        };
        Ok(DualTensor { primal, tangent: x.tangent.map(carry).transpose()? })
    }

    fn grouped(self, x: BurnTensor<4>) -> BurnTensor<4> {
        let [samples, channels, height, width] = self.input;
        x.reshape([self.members, samples / self.members, channels, height * width])
    }

    fn deviations(self, x: BurnTensor<4>) -> (BurnTensor<4>, BurnTensor<4>) {
        let x = self.grouped(x); // [member, group, C, pixel]
        let centered = x.clone() - x.mean_dim(0);
        let stddev = sqrt(centered.clone().square().mean_dim(0) + STDDEV_EPSILON);
        (centered, stddev)
    }

    fn summarize(self, per_feature: BurnTensor<4>) -> BurnTensor<4> {
        let [samples, _, height, width] = self.input;
        let map = per_feature.mean_dim(2); // [1, group, 1, pixel]
        let summary = if self.per_pixel { map } else { map.mean_dim(3) };
        summary
            .expand([self.members, samples / self.members, 1, height * width])
            .reshape([samples, 1, height, width])
    }
}
