//! A pass over one batch, in chunks of the plan's size.

use std::ops::Range;

use gantrain_device::{RawTensor, Result};

use super::attempt::PassOutputs;
use super::batch::{ChunkedTensor, SavedDual, try_map};
use super::join::gather;
use super::region::Body;
use super::tape::{DualTensor, Mode, Tape, Variable};

pub struct Pass<'a> {
    pub(super) tape: Tape<'a>,
    pub(super) produced: &'a mut PassOutputs,
    batch_size: usize,
    /// The chunks in view. That is all of them, except inside [`Self::chunk_by_chunk`].
    ranges: Vec<Range<usize>>,
    may_couple: bool,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        tape: Tape<'a>,
        produced: &'a mut PassOutputs,
        batch_size: usize,
        chunk: usize,
    ) -> Self {
        let ranges =
            (0..batch_size).step_by(chunk).map(|start| start..batch_size.min(start + chunk));
        Self { tape, produced, batch_size, ranges: ranges.collect(), may_couple: true }
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Of a long loop that needs the same memory in each turn, a dry run or a rehearsal takes only the first few.
    pub fn turns(&self, count: usize) -> usize {
        if self.produced.memory_only || self.tape.device.is_dry_run() {
            count.min(2)
        } else {
            count
        }
    }

    /// Constants, from `element(place of the sample in the whole batch, index within the sample)`.
    pub fn input(
        &self,
        [channels, height, width]: [usize; 3],
        element: impl Fn(usize, usize) -> f64,
    ) -> Result<ChunkedTensor> {
        let last_digit = if self.tape.mode.in_half { 2f64.powi(-8) } else { f32::EPSILON.into() };
        let element = |sample, index| match self.produced.jitter {
            None => element(sample, index),
            Some(key) => {
                element(sample, index)
                    * (1.0 + last_digit.copysign(key.at(sample).at(index).uniform() - 0.5))
            }
        };
        self.constants(|range| {
            self.tape.device.generate([range.len(), channels, height, width], |sample, index| {
                element(range.start + sample, index)
            })
        })
    }

    /// Takes over a whole batch from an earlier pass, as constants.
    pub fn adopt(&mut self, batch: ChunkedTensor) -> Result<ChunkedTensor> {
        let (arrays, held) = (Vec::from_iter(batch.arrays()), batch.ranges());
        self.constants(|range| gather(self.tape.device, &arrays, &held, range))
    }

    /// Runs `body`, in which samples are independent, on each chunk.
    pub fn per_sample<const I: usize, const O: usize>(
        &mut self,
        inputs: [ChunkedTensor; I],
        body: impl Body<'a, I, O> + Clone,
    ) -> Result<[ChunkedTensor; O]> {
        self.map_chunks(inputs, body, |tape, inputs, body| body(tape, inputs))
    }

    /// [`Self::per_sample`] from one batch to one.
    pub fn map(
        &mut self,
        input: &ChunkedTensor,
        body: impl Fn(&mut Tape<'a>, DualTensor) -> Result<DualTensor> + Clone + 'a,
    ) -> Result<ChunkedTensor> {
        self.per_sample([input.clone()], move |tape: &mut Tape<'a>, [x]: [DualTensor; 1]| {
            Ok([body(tape, x)?])
        })
        .map(|[y]| y)
    }

    /// [`Self::per_sample`] as a region of its own.
    pub fn layers<const I: usize, const O: usize>(
        &mut self,
        inputs: [ChunkedTensor; I],
        body: impl Body<'a, I, O> + Clone,
    ) -> Result<[ChunkedTensor; O]> {
        self.map_chunks(inputs, body, Tape::region)
    }

    /// If `independent`, `work` sees one chunk at a time, and each goes forward and backward before
    /// the next. Nothing in it may then couple samples. Its results come back as constants.
    pub fn chunk_by_chunk<const O: usize>(
        &mut self,
        independent: bool,
        mut work: impl FnMut(&mut Self) -> Result<[ChunkedTensor; O]>,
    ) -> Result<[ChunkedTensor; O]> {
        let (all, may_couple) = (self.ranges.clone(), self.may_couple);
        let mut outputs = [(); O].map(|()| ChunkedTensor::default());
        self.may_couple &= !independent;
        for ranges in all.chunks(if independent { 1 } else { all.len() }) {
            self.ranges = ranges.to_vec();
            let mark = self.tape.mark();
            for (output, part) in outputs.iter_mut().zip(work(self)?) {
                output.chunks.extend(part.detached().chunks);
            }
            self.unwind(mark)?;
        }
        (self.ranges, self.may_couple) = (all, may_couple);
        Ok(outputs)
    }

    /// Runs `work` and at once goes backward through it, which frees what it kept. Nothing that it
    /// computes may be used later.
    pub fn branch(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mark = self.tape.mark();
        work(self)?;
        self.unwind(mark)
    }

    /// [`Self::chunk_by_chunk`] without results.
    pub fn each_chunk(
        &mut self,
        independent: bool,
        mut work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.chunk_by_chunk(independent, |pass| work(pass).map(|()| [])).map(drop)
    }

    /// [`Self::each_chunk`] for work that starts from batches of this pass. Their gradients are
    /// gathered, and go upstream once.
    pub fn each_chunk_of<const I: usize>(
        &mut self,
        inputs: [ChunkedTensor; I],
        mut work: impl FnMut(&mut Self, [ChunkedTensor; I]) -> Result<()>,
    ) -> Result<()> {
        let mut chunks = self.side_by_side(inputs);
        self.each_chunk(true, |pass| {
            let (_, inputs) = chunks.next().expect("both go through the same ranges");
            work(pass, inputs.map(|chunk| ChunkedTensor { chunks: vec![chunk] }))
        })
    }

    /// Runs `body`, which couples samples, on the whole batch under every plan. Keep it small.
    pub fn whole_batch(
        &mut self,
        input: ChunkedTensor,
        body: impl FnOnce(&mut Tape<'a>, DualTensor) -> Result<DualTensor>,
    ) -> Result<ChunkedTensor> {
        let output = self.summarise(input, body)?;
        let all = 0..self.batch_size;
        let chunks = self.rechunk(vec![output], vec![all], &self.ranges.clone())?;
        Ok(ChunkedTensor {
            chunks: chunks.into_iter().map(|chunk| self.tape.keep(chunk)).collect::<Result<_>>()?,
        })
    }

    /// Like [`Self::whole_batch`], for a result that all samples share. Later bodies may capture it.
    pub fn summarise(
        &mut self,
        input: ChunkedTensor,
        body: impl FnOnce(&mut Tape<'a>, DualTensor) -> Result<DualTensor>,
    ) -> Result<DualTensor> {
        assert!(self.may_couple, "a layer couples samples that were said to be independent");
        let (held, all) = (input.ranges(), 0..input.rows());
        let chunks = input
            .chunks
            .into_iter()
            .map(|chunk| self.tape.restore(chunk))
            .collect::<Result<_>>()?;
        let whole = self.rechunk(chunks, held, &[all])?.remove(0);
        self.tape.mode.first_sample = 0;
        body(&mut self.tape, whole)
    }

    /// Adds the batch means of named losses, given per sample, to what the update minimises.
    ///
    /// Each chunk goes forward and backward at once, so nothing in `body` is repeated. The
    /// gradient of `inputs` is gathered, and goes upstream once when the pass ends.
    pub fn minimise<const I: usize, const TERMS: usize>(
        &mut self,
        inputs: [ChunkedTensor; I],
        body: impl Fn(&mut Tape<'a>, [DualTensor; I]) -> Result<[(&'static str, Variable); TERMS]>,
    ) -> Result<()> {
        self.minimise_weighted(1.0, inputs, body)
    }

    /// The losses count `weight` times as much as they are reported.
    pub fn minimise_weighted<const I: usize, const TERMS: usize>(
        &mut self,
        weight: f64,
        inputs: [ChunkedTensor; I],
        body: impl Fn(&mut Tape<'a>, [DualTensor; I]) -> Result<[(&'static str, Variable); TERMS]>,
    ) -> Result<()> {
        for (range, inputs) in self.side_by_side(inputs) {
            let (mark, inputs) = (self.tape.mark(), self.enter(&range, inputs)?);
            for (name, losses) in self.tape.in_full_precision(|tape| body(tape, inputs))? {
                assert_eq!(
                    losses.dims(),
                    [range.len(), 1, 1, 1],
                    "`{name}` must have one value for each sample"
                );
                self.tape.seed(&losses, weight / self.batch_size as f64)?;
                let total = self.add_share(self.produced.losses.get(name), &losses.array)?;
                self.produced.losses.insert(name, total);
            }
            self.unwind(mark)?;
        }
        Ok(())
    }

    /// Shows the batch's elements to `visit`, in order.
    pub fn show(&self, batch: &ChunkedTensor, mut visit: impl FnMut(f64)) -> Result<()> {
        batch.arrays().try_for_each(|chunk| {
            chunk.fetch(self.tape.device).map(|chunk| chunk.for_each(&mut visit))
        })
    }

    /// The batch mean of each sample's sum, as one element. It stays on the device.
    pub fn mean(&self, batch: &ChunkedTensor) -> Result<RawTensor> {
        let mut total = None;
        for chunk in batch.arrays() {
            total = Some(self.add_share(total.as_ref(), &chunk.load(self.tape.device)?)?);
        }
        Ok(total.expect("a batch has a chunk"))
    }

    /// Names a value that the golden tests compare with the reference. It costs nothing otherwise.
    #[cfg_attr(not(any(test, feature = "testing")), expect(unused_variables))]
    pub fn observe(&mut self, name: &'static str, batch: &ChunkedTensor) {
        #[cfg(any(test, feature = "testing"))]
        if let Some(observed) = &mut self.produced.observed {
            observed.entry(name).or_default().extend(batch.arrays());
        }
    }

    /// Runs backward through everything recorded since `mark`, freeing it on the way.
    pub(super) fn unwind(&mut self, mark: usize) -> Result<()> {
        while self.tape.mark() > mark {
            if let Some(node) = self.tape.nodes.pop() {
                node(self)?;
            }
        }
        Ok(())
    }

    pub(super) fn in_mode<T>(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.tape.mode, mode);
        let result = work(self);
        self.tape.mode = outer;
        result
    }

    fn constants(
        &self,
        make: impl Fn(&Range<usize>) -> Result<RawTensor>,
    ) -> Result<ChunkedTensor> {
        let chunk = |range| self.tape.keep(DualTensor::constant(make(range)?));
        Ok(ChunkedTensor { chunks: self.ranges.iter().map(chunk).collect::<Result<_>>()? })
    }

    fn map_chunks<const I: usize, const O: usize, B: Body<'a, I, O> + Clone>(
        &mut self,
        inputs: [ChunkedTensor; I],
        body: B,
        unsplit: impl Fn(&mut Tape<'a>, [DualTensor; I], B) -> Result<[DualTensor; O]>,
    ) -> Result<[ChunkedTensor; O]> {
        let mut outputs = [(); O].map(|()| ChunkedTensor::default());
        for (range, inputs) in self.side_by_side(inputs) {
            let inputs = self.enter(&range, inputs)?;
            // Keeping every chunk's activations would save nothing over not splitting.
            let results = match self.ranges.len() {
                1 => unsplit(&mut self.tape, inputs, body.clone())?,
                _ => self.tape.recomputed(inputs, body.clone())?,
            };
            for (batch, chunk) in outputs.iter_mut().zip(results) {
                batch.chunks.push(self.tape.keep(chunk)?);
            }
        }
        Ok(outputs)
    }

    /// The batches' first chunks, then their second chunks, and so on.
    fn side_by_side<const N: usize>(
        &self,
        batches: [ChunkedTensor; N],
    ) -> impl Iterator<Item = (Range<usize>, [SavedDual; N])> + use<N> {
        let mut chunks = batches.map(|batch| batch.chunks.into_iter());
        self.ranges.clone().into_iter().map(move |range| {
            (
                range,
                chunks
                    .each_mut()
                    .map(|chunks| chunks.next().expect("a batch from another pass needs `adopt`")),
            )
        })
    }

    fn enter<const N: usize>(
        &mut self,
        range: &Range<usize>,
        inputs: [SavedDual; N],
    ) -> Result<[DualTensor; N]> {
        self.tape.mode.first_sample = range.start;
        try_map(inputs, |input| self.tape.restore(input))
    }

    fn add_share(&self, total: Option<&RawTensor>, chunk: &RawTensor) -> Result<RawTensor> {
        let (device, share) = (self.tape.device, 1.0 / self.batch_size as f64);
        let sum = device.sum(chunk)?;
        match total {
            Some(total) => device.weighted_sum((total, 1.0), (&sum, share)),
            None => device.scale(sum, share),
        }
    }

    fn rechunk(
        &mut self,
        chunks: Vec<DualTensor>,
        from: Vec<Range<usize>>,
        to: &[Range<usize>],
    ) -> Result<Vec<DualTensor>> {
        let (primals, tangents): (Vec<_>, Vec<_>) =
            chunks.into_iter().map(|chunk| (chunk.primal, chunk.tangent)).unzip();
        let primals = self.tape.rechunk(primals, from.clone(), to)?;
        let mut tangents = match tangents.into_iter().collect() {
            Some(tangents) => self.tape.rechunk(tangents, from, to)?.into_iter(),
            None => Vec::new().into_iter(),
        };
        Ok(primals
            .into_iter()
            .map(|primal| DualTensor { primal, tangent: tangents.next() })
            .collect())
    }
}
