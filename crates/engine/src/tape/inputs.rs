//! A chunk's part of the data and of the random draws. Each value depends only on its place in the
//! whole batch and picture.

use std::borrow::Cow;
use std::ops::Range;

use gantrain_device::{Draw, Result};
use gantrain_graph::ir::{Input, Node, Pixels};

use super::{Mode, Tape, Variable};

/// Gives the index in a whole sample for each index in these rows of it.
fn index_in_whole(own: &Node, rows: &Range<usize>) -> impl Fn(usize) -> usize + use<> {
    let [.., height, width] = own.dims;
    let (first, run) = (rows.start * width, rows.len() * width);
    let skipped = height * width - run;
    move |index| if skipped == 0 { index } else { first + index + index / run * skipped }
}

impl Tape<'_> {
    /// This chunk's part of `element(place of the sample in the whole batch, index within the
    /// sample)`, which `verify` may move by its last digit.
    pub fn input(
        &self,
        shape: [usize; 3],
        element: &dyn Fn(usize, usize) -> f64,
    ) -> Result<Variable> {
        self.jittered(shape, &|index| index, element)
    }

    /// These rows of an input. The device makes noise and converts pixels itself, unless they jitter.
    pub(crate) fn input_from(
        &mut self,
        own: &Node,
        rows: Range<usize>,
        source: &Input,
    ) -> Result<Variable> {
        let shape = [own.dims[1], rows.len(), own.dims[3]];
        let place = &index_in_whole(own, &rows);
        match source {
            Input::Elements(element) => {
                self.jittered(shape, place, &|sample, index| element(sample, place(index)))
            }
            Input::Lookup(lookup) => self.jittered(shape, place, &|sample, index| {
                (lookup.element)((lookup.row)(sample), place(index))
            }),
            &Input::Normal(key) if self.produced.jitter.is_some() => {
                self.jittered(shape, place, &|sample, index| {
                    Draw::Normal(key).element(sample, place(index))
                })
            }
            &Input::Normal(key) => self.draw(own, rows, Draw::Normal(key)),
            Input::Pixels(pixels) => self.pixels(own, rows, &**pixels),
        }
    }

    /// Random values in the shape of these rows of a tensor.
    pub(crate) fn draw(&self, own: &Node, rows: Range<usize>, draw: Draw) -> Result<Variable> {
        let Mode { first_sample, samples, .. } = self.mode;
        let [count, channels, height, width] = own.dims;
        let dims = [samples, count * channels, rows.len(), width];
        let place = index_in_whole(own, &rows);
        let values = match rows.len() == height {
            true => self.device.draw(dims, first_sample, draw)?,
            false => self.device.tensor_from_fn(dims, |sample, index| {
                draw.element(first_sample + sample, place(index))
            })?,
        };
        Ok(Variable::constant(values.reshape([samples * count, channels, rows.len(), width])))
    }

    /// `element` gets an index within `shape`, and `place` says where that is in the whole sample.
    fn jittered(
        &self,
        [channels, height, width]: [usize; 3],
        place: &dyn Fn(usize) -> usize,
        element: &dyn Fn(usize, usize) -> f64,
    ) -> Result<Variable> {
        let Mode { first_sample, samples, .. } = self.mode;
        let last_digit = self.device.precision().last_digit();
        let dims = [samples, channels, height, width];
        let values = self.device.tensor_from_fn(dims, |sample, index| {
            let sample = first_sample + sample;
            let direction =
                self.produced.jitter.map(|key| key.at(sample).at(place(index)).uniform() - 0.5);
            element(sample, index) * direction.map_or(1.0, |own| 1.0 + last_digit.copysign(own))
        });
        values.map(Variable::constant)
    }

    fn pixels(&mut self, own: &Node, rows: Range<usize>, pixels: &dyn Pixels) -> Result<Variable> {
        let Mode { first_sample, samples, .. } = self.mode;
        let [_, channels, height, width] = own.dims;
        let device = self.device;
        // The rows of one channel are in one piece, and so is a whole image.
        let (runs, run) = match rows.len() < height {
            true => (channels, rows.len() * width),
            false => (1, channels * height * width),
        };
        let read = (0..samples * runs).map(|index| {
            let start = (index % runs * height + rows.start) * width;
            let range = if device.is_dry_run() { 0..0 } else { start..start + run };
            pixels.read(first_sample + index / runs, range, device)
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        // A dry run reads nothing, and only counts what would come from the disk.
        let is_copied = matches!(read[0].bytes, Cow::Owned(_)) && !device.is_on_gpu();
        let bytes = read.len() * run * if read[0].is_float { size_of::<f32>() } else { 1 };
        let copies = [1, 1, 1, bytes.div_ceil(device.precision().bytes([1; 4]))];
        let _copies =
            (is_copied && device.is_dry_run()).then(|| device.full(copies, 0.0)).transpose()?;
        if read[0].is_float || self.produced.jitter.is_some() {
            let element = |sample: usize, index: usize| {
                read[(sample - first_sample) * runs + index / run].at(index % run)
            };
            return self.jittered(
                [channels, rows.len(), width],
                &index_in_whole(own, &rows),
                &element,
            );
        }
        // An input is made again for each use. A pass with memory to spare uploads it once.
        let mut once = None;
        let uploaded = match self.has_room {
            true => self.produced.uploaded.entry(own.id).or_default(),
            false => &mut once,
        };
        let bytes = Vec::from_iter(read.iter().map(|values| &*values.bytes));
        device
            .pixels([samples, channels, rows.len(), width], &bytes, uploaded)
            .map(Variable::constant)
    }
}
