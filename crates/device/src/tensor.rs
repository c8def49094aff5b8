//! The values that the engine computes with.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor, TensorData};

#[cfg(feature = "gpu")]
use super::gpu::Expr;
use super::stored::Offloaded;
use super::{Dims, Half};

/// `f32` or `f64`.
pub(super) trait Element: burn::tensor::Element + bytemuck::Pod {}

impl Element for f32 {}
impl Element for f64 {}

/// Evaluates `$body` with `$T` as the element type of `$precision`.
macro_rules! with_element {
    ($precision:expr, $T:ident => $body:expr) => {
        match $precision {
            $crate::Precision::Bf16 | $crate::Precision::Fp16 | $crate::Precision::F32 => {
                type $T = f32;
                $body
            }
            $crate::Precision::F64 => {
                type $T = f64;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// A tensor that no holder ever sees change. Clones share their memory.
#[derive(Clone)]
pub struct RawTensor {
    dims: Dims,
    pub(super) contents: Rc<Contents>,
}

pub(super) struct Contents {
    storage: Storage,
    charge: OnceCell<Charge>,
    /// A copy off the device, so that offloading the tensor again is free.
    pub offloaded: OnceCell<Rc<Offloaded>>,
    /// A 16-bit copy of half the size, so that packing the tensor again is free.
    pub packed: OnceCell<Rc<Offloaded>>,
    /// A format that holds every element exactly.
    pub rounded_to: Cell<Option<Half>>,
    /// The value of a tensor of one element, once the host has read it.
    pub item: Cell<Option<f64>>,
}

enum Storage {
    /// Always contiguous, and never a view that pins something larger.
    Host(FlexTensor),
    #[cfg(feature = "gpu")]
    Gpu(std::cell::RefCell<Expr>),
    /// A meta tensor, on a dry run.
    Nothing,
}

/// Counts the tensors that the host's allocator does not see.
#[derive(Clone, Default)]
pub struct ByteCounter(Rc<Cell<u64>>);

pub(super) struct Charge {
    bytes: u64,
    counter: ByteCounter,
}

impl ByteCounter {
    pub fn total(&self) -> u64 {
        self.0.get()
    }

    /// Counts `bytes` until the tensor and its clones are gone.
    pub(super) fn charge(&self, tensor: RawTensor, bytes: u64) -> RawTensor {
        tensor.contents.charge.get_or_init(|| self.hold(bytes));
        tensor
    }

    /// Counts `bytes` until the result is dropped.
    pub(super) fn hold(&self, bytes: u64) -> Charge {
        self.0.set(self.total().saturating_add(bytes));
        Charge { bytes, counter: self.clone() }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.counter.0.set(self.counter.total().saturating_sub(self.bytes));
    }
}

impl RawTensor {
    pub fn dims(&self) -> Dims {
        self.dims
    }

    pub fn samples(&self) -> usize {
        self.dims[0]
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn reshape(self, dims: Dims) -> Self {
        assert_eq!(self.elements(), dims.iter().product::<usize>(), "reshaping to {dims:?}");
        Self { dims, ..self }
    }

    fn new(dims: Dims, storage: Storage) -> Self {
        let contents = Contents {
            storage,
            charge: OnceCell::new(),
            offloaded: OnceCell::new(),
            packed: OnceCell::new(),
            rounded_to: Cell::new(None),
            item: Cell::new(None),
        };
        Self { dims, contents: Rc::new(contents) }
    }

    pub(super) fn sharing(contents: Rc<Contents>, dims: Dims) -> Self {
        Self { dims, contents }
    }

    pub(super) fn meta(dims: Dims) -> Self {
        Self::new(dims, Storage::Nothing)
    }

    pub(super) fn is_meta(&self) -> bool {
        matches!(self.contents.storage, Storage::Nothing)
    }

    /// Whether nothing else holds the tensor, so that it may be overwritten. If so, it forgets its
    /// copies.
    pub(super) fn claim(&mut self) -> bool {
        Rc::get_mut(&mut self.contents)
            .map(|contents| {
                contents.item.take();
                (contents.offloaded.take(), contents.packed.take(), contents.rounded_to.take())
            })
            .is_some()
    }

    pub(super) fn from_vec<T: Element>(values: Vec<T>, dims: Dims) -> Self {
        Self::on_host(FlexTensor::from_data(TensorData::new(values, dims)), dims)
    }

    pub(super) fn on_host(tensor: FlexTensor, dims: Dims) -> Self {
        Self::new(dims, Storage::Host(tensor.to_contiguous()))
    }

    #[cfg(feature = "gpu")]
    pub(super) fn on_gpu(value: Expr, dims: Dims) -> Self {
        Self::new(dims, Storage::Gpu(value.into()))
    }

    /// The value of a tensor on a GPU. Once computed, it is replaced by a load of the result.
    #[cfg(feature = "gpu")]
    pub(super) fn gpu(&self) -> &std::cell::RefCell<Expr> {
        match &self.contents.storage {
            Storage::Gpu(value) => value,
            _ => unreachable!("the tensor is not on a card"),
        }
    }

    pub(super) fn host_to_burn(&self) -> Tensor<4> {
        Tensor::from_primitive::<Flex>(self.host().reshape(self.dims.into()))
    }

    pub(super) fn slice<T: Element>(&self) -> &[T] {
        self.host().storage()
    }

    /// The tensor must have been [claimed](Self::claim).
    pub(super) fn slice_mut<T: Element>(&mut self) -> &mut [T] {
        match Rc::get_mut(&mut self.contents).map(|contents| &mut contents.storage) {
            Some(Storage::Host(tensor)) => tensor.storage_mut(),
            _ => unreachable!("the tensor is shared, or not on the host"),
        }
    }

    pub(super) fn host(&self) -> &FlexTensor {
        match &self.contents.storage {
            Storage::Host(tensor) => tensor,
            _ => unreachable!("the tensor is not on the host"),
        }
    }
}

/// A tensor's elements on the host, verified. A dry run's has none.
pub struct HostTensor(pub(super) RawTensor);

impl HostTensor {
    /// The elements, in native byte order.
    pub fn bytes(&self) -> &[u8] {
        self.0.host().bytes()
    }

    pub fn for_each(&self, mut visit: impl FnMut(f64)) {
        match &self.0.contents.storage {
            Storage::Nothing => {}
            _ if self.0.host().dtype() == DType::F32 => {
                self.0.slice::<f32>().iter().for_each(|&value| visit(value.into()))
            }
            _ => self.0.slice::<f64>().iter().for_each(|&value| visit(value)),
        }
    }

    /// The largest absolute value, or NaN if there is one.
    pub fn largest_magnitude(&self) -> f64 {
        // Without their signs, floats are ordered as their bits are, and NaN comes last.
        match &self.0.contents.storage {
            Storage::Nothing => 0.0,
            _ if self.0.host().dtype() == DType::F32 => {
                let bits = self.0.slice::<f32>().iter().map(|x| x.abs().to_bits().cast_signed());
                f32::from_bits(bits.fold(0, i32::max).cast_unsigned()).into()
            }
            _ => f64::from_bits(
                self.0.slice::<f64>().iter().map(|x| x.abs().to_bits()).fold(0, u64::max),
            ),
        }
    }

    pub fn sum(&self) -> f64 {
        let mut sum = 0.0;
        self.for_each(|value| sum += value);
        sum
    }
}
