//! The Laplacian pyramid of one channel, with OpenCV's filter and mirrored edges.

const TAPS: [f32; 5] = [0.0625, 0.25, 0.375, 0.25, 0.0625];

pub struct Plane {
    pub size: [usize; 2],
    pub values: Vec<f32>,
}

/// Brings a coordinate inside by reflection about the first and last pixels.
pub fn mirror(coordinate: isize, len: usize) -> usize {
    let period = (2 * len - 2).max(1);
    let folded = coordinate.unsigned_abs() % period;
    folded.min(period - folded)
}

impl Plane {
    /// Keeps only the fine detail in `self`, and returns the rest at half the size.
    pub fn split(&mut self) -> Self {
        let [height, width] = self.size;
        let coarse = self.reduce(width).reduce(height);
        for (value, smooth) in
            self.values.iter_mut().zip(coarse.expand(width).expand(height).values)
        {
            *value -= smooth;
        }
        coarse
    }

    fn reduce(&self, len: usize) -> Self {
        self.filter_rows(len.div_ceil(2), |place, offset| (mirror(2 * place + offset, len), 1.0))
    }

    /// Upsamples the rows, as if zeros stood between the pixels.
    fn expand(&self, len: usize) -> Self {
        self.filter_rows(len, |place, offset| {
            let source = mirror(place + offset, len.max(2));
            (source / 2, if source.is_multiple_of(2) { 2.0 } else { 0.0 })
        })
    }

    /// The result is transposed, so that a second call filters the columns.
    fn filter_rows(&self, len: usize, source: impl Fn(isize, isize) -> (usize, f32)) -> Self {
        let mut values = Vec::with_capacity(len * self.size[0]);
        for place in 0..len as isize {
            let taps = [-2, -1, 0, 1, 2].map(|offset| source(place, offset));
            let filtered = |row: &[f32]| {
                taps.iter()
                    .zip(TAPS)
                    .map(|(&(column, gain), tap)| row[column] * gain * tap)
                    .sum::<f32>()
            };
            values.extend(self.values.chunks_exact(self.size[1]).map(filtered));
        }
        Self { size: [len, self.size[0]], values }
    }
}
