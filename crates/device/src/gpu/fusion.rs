//! Keeps burn 0.22's fused kernels from silently computing wrong values.
//!
//! A dimension of size one may have any stride. An odd one stops burn from reading that tensor in
//! vectors, and if the kernel then takes its positions from that tensor, as when it overwrites it,
//! it misreads every operand that does come in vectors. Such strides come from convolutions, and
//! from fusion itself when unrelated operations share a kernel. Only a fused operation sees them
//! all, so each of burn's is wrapped in one that normalises its inputs' strides first.

use std::marker::PhantomData;

use burn::backend::fusion::stream::Context;
use burn::backend::fusion::{FuserProperties, FuserStatus, NumOperations, OperationFuser};
use burn::backend::ir::OperationIr;
use burn_cubecl::fusion::{
    BUILTIN_NAMES, CubeFuser, CubeFusionHandle, CubeOptimization, CubeOptimizationState,
    FallbackOperation, FusedOperation, OptimizationProvider, register, remove,
};
use burn_cubecl_fusion::optim::elemwise::{ElementWiseFuser, ElemwiseOptimization};
use burn_cubecl_fusion::optim::matmul::{MatmulFuser, MatmulOptimization};
use burn_cubecl_fusion::optim::nhwc_relayout::{NHWCRelayoutFuser, NHWCRelayoutOptimization};
use burn_cubecl_fusion::optim::reduce::{ReduceFuser, ReduceOptimization, ReduceSettings};
use burn_cubecl_fusion::optim::reduce_broadcasted::{
    ReduceBroadcastedFuser, ReduceBroadcastedOptimization,
};
use cubecl::Device;

type Fuser = Box<dyn OperationFuser<CubeOptimization>>;

/// Must be called before the first operation on a GPU.
pub fn install() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        BUILTIN_NAMES.into_iter().try_for_each(remove).expect("fusion has not started");
        provide::<ElemwiseOptimization>(|gpu| Box::new(ElementWiseFuser::new(gpu)));
        provide::<MatmulOptimization>(|gpu| Box::new(MatmulFuser::new(gpu)));
        provide::<ReduceOptimization>(|gpu| {
            Box::new(ReduceFuser::new(gpu, ReduceSettings::Always))
        });
        provide::<ReduceBroadcastedOptimization>(|gpu| Box::new(ReduceBroadcastedFuser::new(gpu)));
        provide::<NHWCRelayoutOptimization>(|gpu| Box::new(NHWCRelayoutFuser::new(gpu)));
    });
}

fn provide<O: FusedOperation>(fuser: fn(Device) -> Fuser) {
    register(Guarded::<_, O>::new(fuser)).expect("fusion has not started");
}

/// Gives canonical strides to the inputs that are contiguous. Others with an odd stride cannot be
/// overwritten for as long as the returned handles live.
fn secure_inputs(context: &mut Context<CubeFusionHandle>) -> Vec<CubeFusionHandle> {
    let mut held = Vec::new();
    for tensor in context.tensors.values().filter(|tensor| tensor.shape.contains(&1)) {
        let Some(handle) = context.handles.get_handle_ref(&tensor.id) else { continue };
        let mut plain = handle.strides.clone();
        let mut size = 1;
        for (stride, side) in plain.iter_mut().zip(tensor.shape.iter()).rev() {
            *stride = size;
            size *= side;
        }
        let sides = || tensor.shape.iter().zip(handle.strides.iter().zip(plain.iter()));
        let innermost = sides().find(|(side, (stride, _))| **side > 1 && **stride == 1);
        let is_odd =
            |stride: &usize| innermost.is_some_and(|(side, _)| !stride.is_multiple_of(*side));
        if sides().all(|(side, (stride, plain))| *side == 1 || stride == plain) {
            let handle = CubeFusionHandle { strides: plain, ..handle.clone() };
            context.handles.register_handle(tensor.id, handle);
        } else if sides().any(|(side, (stride, _))| *side == 1 && is_odd(stride)) {
            held.push(handle.clone());
        }
    }
    held
}

/// The provider, the fuser or an instance of burn's fused operation `O`.
struct Guarded<T, O>(T, PhantomData<fn() -> O>);

impl<T, O> Guarded<T, O> {
    fn new(inner: T) -> Self {
        Self(inner, PhantomData)
    }
}

impl<O: FusedOperation> OptimizationProvider for Guarded<fn(Device) -> Fuser, O> {
    type Operation = Guarded<CubeOptimization, O>;

    fn fuser(&self, gpu: &Device) -> CubeFuser {
        CubeFuser::new(Guarded::<_, O>::new(self.0(gpu.clone())))
    }
}

impl<O: FusedOperation> OperationFuser<CubeOptimization> for Guarded<Fuser, O> {
    fn fuse(&mut self, operation: &OperationIr) {
        self.0.fuse(operation);
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(Guarded::<_, O>::new(self.0.finish()))
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn status(&self) -> FuserStatus {
        self.0.status()
    }

    fn properties(&self) -> FuserProperties {
        self.0.properties()
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn clone_dyn(&self) -> Fuser {
        Box::new(Self::new(self.0.clone_dyn()))
    }
}

impl<O: FusedOperation> FusedOperation for Guarded<CubeOptimization, O> {
    const NAME: &'static str = O::NAME;
    type State = CubeOptimizationState;

    fn run(
        &mut self,
        context: &mut Context<CubeFusionHandle>,
        fallback: &dyn Fn(usize) -> Box<dyn FallbackOperation>,
    ) {
        let _held = secure_inputs(context);
        self.0.run(context, fallback);
    }

    fn num_ops_fused(&self) -> usize {
        self.0.num_ops_fused()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.0.max_relative_shape_id()
    }

    fn to_state(&self) -> Self::State {
        self.0.to_state()
    }

    fn from_state(gpu: &Device, state: Self::State) -> Self {
        Self::new(CubeOptimization::new(O::from_state(gpu, state.decode())))
    }
}
