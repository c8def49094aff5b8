//! Kernels that evaluate a [`Program`] for each element, and store or sum its values.

use std::rc::Rc;

use cubecl::prelude::*;

use super::{BLOCK, addressing, block_for, grid, half, over_block};
use crate::gpu::buffers::Buffer;
use crate::gpu::expr::Op;
use crate::gpu::program::{Job, Program, Step};

/// Each job of a launch is compiled by itself, which takes time.
pub const MOST_JOBS: usize = 16;

#[derive(CubeLaunch, CubeType)]
struct Window {
    row: usize,
    first: usize,
    columns: usize,
    terms: usize,
}

/// One [`Job`]'s arguments.
#[derive(CubeLaunch, CubeType)]
struct Operands<N: Size> {
    whole: Sequence<Box<[Vector<f32, N>]>>,
    repeated: Sequence<Box<[f32]>>,
    constants: Sequence<f32>,
    times: Sequence<usize>,
    lens: Sequence<usize>,
    windows: Sequence<Window>,
    vectors: usize,
}

fn operands<N: Size>(job: &Job, width: usize) -> OperandsLaunch<N> {
    OperandsLaunch::new(
        job.whole.iter().map(|buffer| buffer.arg()).collect(),
        job.repeated.iter().map(|buffer| buffer.arg()).collect(),
        job.constants.iter().copied().collect(),
        job.repeats.iter().map(|repeat| repeat.times).collect(),
        job.repeats.iter().map(|repeat| repeat.len).collect(),
        job.windows
            .iter()
            .map(|own| WindowLaunch::new(own.row, own.first, own.columns, own.terms))
            .collect(),
        job.len / width,
    )
}

#[cube]
fn apply<N: Size>(
    values: &Sequence<Vector<f32, N>>,
    #[comptime] op: Op,
    #[comptime] operands: [usize; 4],
) -> Vector<f32, N> {
    let a = values[comptime![operands[0]]];
    let b = values[comptime![operands[1]]];
    match comptime![op] {
        Op::Abs => a.abs(),
        Op::Sqrt => a.sqrt(),
        Op::Exp => a.exp(),
        Op::Log => a.ln(),
        Op::Tanh => a.tanh(),
        Op::Erf => Vector::erf(a),
        Op::Round(format) => half::round(a, format),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::IfGreater => select_many(
            a.greater_than(&b),
            values[comptime![operands[2]]],
            values[comptime![operands[3]]],
        ),
    }
}

#[cube]
fn through(window: &Window, matrix: &[f32], index: usize) -> f32 {
    let first = index / window.columns * window.row + window.first + index % window.columns;
    let mut sum = matrix[first];
    for term in 1..window.terms {
        sum += matrix[first + term * window.row];
    }
    sum
}

/// The value of every step, at the vector with this number.
#[cube]
fn evaluate<N: Size>(
    operands: &Operands<N>,
    place: usize,
    #[comptime] program: &Program,
) -> Sequence<Vector<f32, N>> {
    let mut indices = Sequence::<usize>::new();
    #[unroll]
    for repeat in 0..operands.times.len() {
        indices.push(place * N::value() / operands.times[repeat] % operands.lens[repeat]);
    }
    let mut values = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for step in 0..comptime![program.steps.len()] {
        let value = match comptime![program.steps[step]] {
            Step::Constant(constant) => Vector::new(operands.constants[constant]),
            Step::Load(buffer) => operands.whole[buffer][place],
            Step::LoadRepeated(buffer, repeat) => {
                Vector::new(operands.repeated[buffer][indices[repeat]])
            }
            Step::LoadMaps(buffer, sizes) => {
                let map = operands.lens[sizes] / N::value();
                operands.whole[buffer]
                    [place * N::value() / operands.times[sizes] * map + place % map]
            }
            Step::Window(buffer, window, repeat) => {
                let index = if comptime![repeat.is_some()] {
                    indices[comptime![repeat.unwrap_or(0)]]
                } else {
                    place
                };
                Vector::new(through(&operands.windows[window], &operands.repeated[buffer], index))
            }
            Step::Apply(op, steps) => apply(&values, op, steps),
        };
        values.push(value);
    }
    values
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn elementwise<N: Size>(
    jobs: &Sequence<Operands<N>>,
    outputs: &mut Sequence<Box<[Vector<f32, N>]>>,
    #[comptime] program: Program,
) {
    let results = comptime![program.results.len()];
    #[unroll]
    for job in 0..jobs.len() {
        let operands = &jobs[job];
        if ABSOLUTE_POS < operands.vectors {
            let values = evaluate(operands, ABSOLUTE_POS, &program);
            #[unroll]
            for result in 0..results {
                let output = outputs.index_mut(comptime![job * results + result]);
                output[ABSOLUTE_POS] = values[comptime![program.results[result]]];
            }
        }
    }
}

/// Runs jobs that have the same program.
pub fn store(client: &Client, jobs: &[Job]) {
    let Some(Job { program, whole, repeated, .. }) = jobs.first() else { return };
    let outputs = jobs.iter().enumerate().flat_map(|(number, job)| {
        job.outputs.iter().map(move |output| {
            match job.whole.iter().position(|input| Rc::ptr_eq(input, output)) {
                Some(input) => {
                    BufferArg::alias(number * (whole.len() + repeated.len()) + input, output.len)
                }
                None => output.arg(),
            }
        })
    });
    let longest = jobs.iter().map(|job| job.len).max().unwrap_or(0);
    let (count, dim) = grid(client, longest / program.width, BLOCK);
    // SAFETY: a job's outputs and whole operands have `len` elements, or else a map for each sample,
    // and a repeated operand has as many as its index is taken modulo.
    unsafe {
        elementwise::launch_unchecked(
            client,
            count,
            dim,
            addressing(jobs.iter().map(|job| &*job.outputs[0])),
            program.width,
            jobs.iter().map(|job| operands(job, program.width)).collect(),
            outputs.collect(),
            program.clone(),
        )
    }
}

/// A tensor as `[any, sums, run]`, to be summed over the first and the last.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub sums: usize,
    pub run: usize,
    pub factor: f32,
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn reduce<N: Size>(
    jobs: &Sequence<Operands<N>>,
    output: &mut [f32],
    sums: usize,
    parts: usize,
    run: usize,
    factor: f32,
    #[comptime] program: Program,
    #[comptime] block: usize,
) {
    let sum = CUBE_POS / parts;
    let mut lanes = Vector::<f32, N>::new(0.0);
    if sum < sums {
        #[unroll]
        for job in 0..jobs.len() {
            let operands = &jobs[job];
            let terms = operands.vectors / sums;
            let mut term = CUBE_POS % parts * block + UNIT_POS as usize;
            while term < terms {
                let place = (term / run * sums + sum) * run + term % run;
                let values = evaluate(operands, place, &program);
                lanes += values[comptime![program.results[0]]];
                term += parts * block;
            }
        }
    }
    let total = over_block(lanes.vector_sum(), block, 1usize, false);
    if UNIT_POS == 0 && sum < sums {
        output[CUBE_POS % parts * sums + sum] = total * factor;
    }
}

/// Sums over all the jobs, which have the same steps. `output` gets a row of partial sums for as
/// many as it has room for.
pub fn sum(client: &Client, jobs: &[Job], reduction: Reduction, output: &Buffer) {
    let Reduction { sums, run, factor } = reduction;
    let widths = jobs.iter().map(|job| job.program.width);
    let width = widths.min().filter(|&width| run.is_multiple_of(width)).unwrap_or(1);
    let longest = jobs.iter().map(|job| job.len).max().unwrap_or(0);
    let block = block_for(longest / output.len);
    let (count, dim) = grid(client, output.len * block, block);
    // SAFETY: `len` is a multiple of `sums · run` unless there is one sum, so `place` stays below
    // the job's vectors. Blocks past the output's end read and write nothing.
    unsafe {
        reduce::launch_unchecked(
            client,
            count,
            dim,
            AddressType::from_len(2 * longest),
            width,
            jobs.iter().map(|job| operands(job, width)).collect(),
            output.arg(),
            sums,
            output.len / sums,
            run / width,
            factor,
            Program { width, ..jobs[0].program.clone() },
            block,
        )
    }
}
