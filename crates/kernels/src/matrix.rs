//! Bounds-checked views of matrices, to read and to write.

use std::marker::PhantomData;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    values: &'a [T],
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a, T> Matrix<'a, T> {
    #[inline]
    pub fn new(values: &'a [T], rows: usize, columns: usize, row_stride: usize) -> Self {
        assert!(extent(rows, columns, row_stride) <= values.len());
        Self { values, rows, columns, row_stride, column_stride: 1 }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            values: self.values,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    #[inline]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(is_part(&rows, self.rows) && is_part(&columns, self.columns));
        let start = rows.start * self.row_stride + columns.start * self.column_stride;
        Self { values: &self.values[start..], rows: rows.len(), columns: columns.len(), ..self }
    }

    /// The underlying slice, from the first element on.
    #[inline]
    pub fn values(self) -> &'a [T] {
        self.values
    }
}

/// A matrix with contiguous rows, to be written. What lies between its rows may be another thread's.
pub struct Target<'a, T> {
    start: *mut T,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T> Target<'a, T> {
    #[inline]
    pub fn new(values: &'a mut [T], rows: usize, columns: usize, row_stride: usize) -> Self {
        // SAFETY: the slice is borrowed mutably for as long as the target lives.
        unsafe { SharedOutput::new(values).block(0, rows, columns, row_stride) }
    }

    #[inline]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Target<'_, T> {
        assert!(is_part(&rows, self.rows) && is_part(&columns, self.columns));
        let start = self.start.wrapping_add(rows.start * self.row_stride + columns.start);
        Target { start, rows: rows.len(), columns: columns.len(), ..*self }
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row is in bounds, and belongs to this target alone.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.row_stride), self.columns)
        }
    }

    #[inline]
    pub fn start(&mut self) -> *mut T {
        self.start
    }
}

/// An output whose tasks write interleaved parts, which `split_at_mut` cannot express.
pub struct SharedOutput<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `block`, whose callers keep the blocks disjoint.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    #[inline]
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other part or block that overlaps this one may be in use at the same time.
    #[inline]
    pub unsafe fn block(
        &self,
        start: usize,
        rows: usize,
        columns: usize,
        row_stride: usize,
    ) -> Target<'a, T> {
        assert!(columns <= row_stride && start + extent(rows, columns, row_stride) <= self.len);
        let start = self.start.wrapping_add(start);
        Target { start, rows, columns, row_stride, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// As for [`Self::block`].
    #[inline]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the part is in bounds, and the caller guarantees that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

/// A vector that `write` fills, which saves a pass to zero it.
///
/// # Safety
///
/// `write` must write every element, and read none before that.
pub unsafe fn written_by<T: Copy>(len: usize, write: impl FnOnce(&SharedOutput<T>)) -> Vec<T> {
    let mut values = Vec::with_capacity(len);
    write(&SharedOutput { start: values.as_mut_ptr(), len, borrow: PhantomData });
    // SAFETY: the capacity is `len`, and the caller guarantees that all of it was written.
    unsafe { values.set_len(len) };
    values
}

#[inline]
fn extent(rows: usize, columns: usize, row_stride: usize) -> usize {
    assert!(rows > 0 && columns > 0);
    (rows - 1) * row_stride + columns
}

#[inline]
fn is_part(part: &Range<usize>, len: usize) -> bool {
    part.start < part.end && part.end <= len
}
