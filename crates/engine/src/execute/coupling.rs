//! The operations that look across samples. They run on the whole batch under every plan, so their
//! inputs have to be small.

use std::ops::Range;

use gantrain_device::{Affine, Dims, Function, Result, UnaryOp};
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Op, node};

use super::Context;
use crate::Pass;
use crate::chunked::ChunkedTensor;
use crate::tape::{DualTensor, Tape, Variable};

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
        let is_shared_out = tape.has_other_ranks();
        let whole = if is_shared_out { whole.map_linear(|x| tape.all_gather(x))? } else { whole };
        let output = Stddev::new(group_size, per_pixel, whole.dims()).forward(tape, whole)?;
        let output = if is_shared_out { output.map_linear(|x| tape.own_part(x))? } else { output };
        let chunks = rechunk(tape, vec![output], &all, &ranges)?;
        return Ok(ChunkedTensor::of(chunks.into_iter().map(DualTensor::save).collect()));
    }
    let mean = whole.map_linear(|x| tape.batch_mean(x, own.dims))?;
    tape.tap(tensor, &mean.primal)?;
    context.statistics.borrow_mut().entry(own.id).or_insert_with(|| mean.primal.tensor.clone());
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

    /// It works on a row of features for each member, which mixed precision does not round.
    fn forward(self, tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
        let features = self.input.iter().product::<usize>() / self.members;
        let (rows, row) = ([self.members, features, 1, 1], [1, features, 1, 1]);
        let primal = tape.reshape(x.primal, rows);
        let center = Some(tape.mean_to(primal.clone(), row)?);
        let centered = tape.affine(primal, Affine { center, scale: None, shift: None })?;
        let squares = tape.unary(centered.clone(), UnaryOp::Square)?;
        let variance = tape.mean_to(squares, row)?;
        let inverse =
            tape.unary(variance.clone(), UnaryOp::Function(Function::Rsqrt(STDDEV_EPSILON)))?;
        let epsilon = tape.full([1; 4], STDDEV_EPSILON)?;
        let shifted = tape.affine(variance, Affine::shift(epsilon))?;
        let stddev = tape.unary(shifted, UnaryOp::Function(Function::Sqrt))?;
        let primal = self.summarize(tape, stddev)?;
        // The layer is not piecewise linear, so the tangent depends on the activation too.
        let carry = |tangent| {
            let tangent = tape.reshape(tangent, rows);
            let products = tape.mul(centered, tangent)?;
            let covariance = tape.mean_to(products, row)?;
            let moved = tape.mul(covariance, inverse)?;
            self.summarize(tape, moved)
        };
        Ok(DualTensor { primal, tangent: x.tangent.map(carry).transpose()? })
    }

    /// Gives each sample its group's mean over the features, or over each pixel's.
    fn summarize(self, tape: &mut Tape, per_feature: Variable) -> Result<Variable> {
        let [samples, channels, height, width] = self.input;
        let (groups, pixels) = (samples / self.members, height * width);
        let maps = tape.reshape(per_feature, [1, groups, channels, pixels]);
        let summary = match self.per_pixel {
            true => tape.mean_to(maps, [1, groups, 1, pixels])?,
            false => tape.spatial_means(maps)?,
        };
        let repeated = tape.expand(summary, [self.members, groups, 1, pixels])?;
        Ok(tape.reshape(repeated, [samples, 1, height, width]))
    }
}
