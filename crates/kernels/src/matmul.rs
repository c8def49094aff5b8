//! Matrix products on one thread, from the `gemm` crate's micro-kernels.
//!
//! The crate's own driver repacks both operands on the heap for every call. Convolutions make
//! thousands of small products whose operands are already in cache, and mostly in the right layout.

use std::mem::MaybeUninit;

use gemm_common::microkernel::MicroKernelFn;

use super::Real;
use super::copy::copy;
use super::matrix::{Matrix, Target};
use super::threads::runs;

/// The columns in a packed panel: a multiple of every micro-kernel's width.
pub const PANEL: usize = 64;
/// A multiple of every processor's SIMD width.
pub const LANES: usize = 16;
const DEPTH: usize = 256;
/// Rows of a left operand that are packed together.
const BAND: usize = 48;
/// With no more rows than this, the right operand is read once, so packing it would not pay.
pub const FEW_ROWS: usize = 24;
/// As many rows of a matrix in main memory as the processor prefetches at once.
const STREAMS: usize = 16;

/// For each number of vectors across, the kernels for each number of rows down.
#[derive(Clone, Copy)]
pub struct MicroKernels<T: 'static> {
    table: &'static [MicroKernelFn<T>],
    lanes: usize,
    vectors: usize,
    rows: usize,
}

macro_rules! micro_kernels {
    ($name:ident, $family:ident, $T:ident) => {
        /// The micro-kernels that this processor can run, the fastest first.
        pub fn $name() -> impl Iterator<Item = MicroKernels<$T>> {
            macro_rules! of {
                ($set:ident, $bytes:expr) => {{
                    use $family::microkernel::$set::$T::{MR_DIV_N, NR, UKR};
                    let lanes = $bytes / size_of::<$T>();
                    MicroKernels { table: UKR.as_flattened(), lanes, vectors: MR_DIV_N, rows: NR }
                }};
            }
            [
                #[cfg(target_arch = "x86_64")]
                is_x86_feature_detected!("avx512f").then_some(of!(avx512f, 64)),
                #[cfg(target_arch = "x86_64")]
                is_x86_feature_detected!("fma").then_some(of!(fma, 32)),
                #[cfg(target_arch = "aarch64")]
                Some(of!(neon, 16)),
                Some(of!(scalar, size_of::<$T>())),
            ]
            .into_iter()
            .flatten()
        }
    };
}
micro_kernels!(kernels_for_f32, gemm_f32, f32);
micro_kernels!(kernels_for_f64, gemm_f64, f64);

#[repr(align(64))]
struct Aligned<T>(T);

/// Values on a worker's stack. Small products use few of them, so they are zeroed only when asked for.
struct Room<T, const N: usize> {
    values: Aligned<[MaybeUninit<T>; N]>,
    zeroed: usize,
}

impl<T: Real, const N: usize> Room<T, N> {
    #[inline(always)]
    fn new() -> Self {
        Self { values: Aligned([const { MaybeUninit::uninit() }; N]), zeroed: 0 }
    }

    fn first(&mut self, len: usize) -> &mut [T] {
        self.values.0[self.zeroed.min(len)..len].fill(MaybeUninit::new(T::zero()));
        self.zeroed = self.zeroed.max(len);
        // SAFETY: the first `zeroed` values have been written.
        unsafe { self.values.0[..len].assume_init_mut() }
    }
}

/// Room for the operands that need packing.
pub struct Packing<T> {
    panel: Room<T, { DEPTH * PANEL }>,
    band: Room<T, { DEPTH * BAND }>,
}

impl<T: Real> Packing<T> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { panel: Room::new(), band: Room::new() }
    }

    /// Writes `scale · left · right` to `output`, or adds it to what is there.
    pub fn multiply(
        &mut self,
        mut output: Target<T>,
        add: bool,
        scale: T,
        left: Matrix<T>,
        right: Matrix<T>,
    ) {
        let rows = 0..left.rows;
        let all = 0..right.columns;
        if left.rows <= FEW_ROWS && right.column_stride == 1 && all.end.is_multiple_of(LANES) {
            for depth in runs(0..left.columns, STREAMS) {
                let left = left.part(rows.clone(), depth.clone());
                let add = add || depth.start > 0;
                let output = output.part(rows.clone(), all.clone());
                multiply_in_place(output, add, scale, left, right.part(depth, all.clone()));
            }
            return;
        }
        let even_depth = left.columns.div_ceil(left.columns.div_ceil(DEPTH));
        for columns in runs(all, PANEL) {
            for depth in runs(0..left.columns, even_depth) {
                let panel = self.panel.first(depth.len() * PANEL);
                let packed = Target::new(panel, depth.len(), columns.len(), PANEL);
                copy(right.part(depth.clone(), columns.clone()), packed, false);
                let right = Matrix::new(panel, depth.len(), columns.len(), PANEL);
                // Columns far apart would fight over the same lines of the cache.
                let is_scattered = left.column_stride > PANEL;
                for rows in runs(rows.clone(), if is_scattered { BAND } else { left.rows }) {
                    let mut left = left.part(rows.clone(), depth.clone());
                    if is_scattered {
                        let band = self.band.first(depth.len() * BAND);
                        let packed = Target::new(band, depth.len(), rows.len(), BAND);
                        copy(left.transposed(), packed, false);
                        left = Matrix::new(band, depth.len(), rows.len(), BAND).transposed();
                    }
                    let output = output.part(rows, columns.clone());
                    multiply_in_place(output, add || depth.start > 0, scale, left, right);
                }
            }
        }
    }
}

/// [`Packing::multiply`] for a right operand whose rows are contiguous, and can be read in whole
/// vectors.
#[inline]
pub fn multiply_in_place<T: Real>(
    output: Target<T>,
    add: bool,
    scale: T,
    left: Matrix<T>,
    right: Matrix<T>,
) {
    T::micro_kernels().multiply(output, add, scale, left, right)
}

impl<T: Real> MicroKernels<T> {
    fn multiply(
        self,
        mut output: Target<T>,
        add: bool,
        scale: T,
        left: Matrix<T>,
        right: Matrix<T>,
    ) {
        assert!(
            [left.rows, left.columns, right.columns] == [output.rows, right.rows, output.columns]
        );
        let read = (right.rows - 1) * right.row_stride + right.columns.next_multiple_of(self.lanes);
        assert!(right.column_stride == 1 && read <= right.values().len());
        for columns in runs(0..right.columns, self.lanes * self.vectors) {
            let kernels = &self.table[(columns.len() - 1) / self.lanes * self.rows..];
            for rows in runs(0..left.rows, self.rows) {
                // SAFETY: the processor has this kernel's instructions. It works on the transposes,
                // inside the views' checked bounds and the whole vectors asserted above.
                unsafe {
                    kernels[rows.len() - 1](
                        columns.len(),
                        rows.len(),
                        left.columns,
                        output.start().add(rows.start * output.row_stride + columns.start),
                        right.values().as_ptr().add(columns.start),
                        left.values().as_ptr().add(rows.start * left.row_stride),
                        output.row_stride as isize,
                        1,
                        right.row_stride as isize,
                        left.column_stride as isize,
                        left.row_stride as isize,
                        T::one(),
                        scale,
                        u8::from(add),
                        false,
                        false,
                        false,
                        std::ptr::null(),
                    );
                }
            }
        }
    }
}

#[test]
fn every_set_of_micro_kernels_gives_the_same_product() {
    fn check<T: Real>(kernels: MicroKernels<T>) {
        // Small whole numbers, so that every order of summing is exact.
        let values =
            Vec::from_iter((0..999).map(|index| T::of(f64::from(index * index % 7) - 3.0)));
        let left = Matrix::new(&values, 9, 13, 14).transposed();
        let right = Matrix::new(&values, 9, 75, 80);
        let mut product = vec![T::one(); 13 * 75];
        kernels.multiply(Target::new(&mut product, 13, 75, 75), true, T::of(2.0), left, right);
        for (index, actual) in product.into_iter().enumerate() {
            let terms =
                (0..9).map(|k| (values[k * 14 + index / 75] * values[k * 80 + index % 75]).widen());
            assert_eq!(actual.widen(), 1.0 + 2.0 * terms.sum::<f64>());
        }
    }
    kernels_for_f32().for_each(check);
    kernels_for_f64().for_each(check);
    if cfg!(target_arch = "aarch64") {
        assert_eq!(
            [f32::micro_kernels().lanes, f64::micro_kernels().lanes],
            [4, 2],
            "NEON is used"
        );
    }
}
