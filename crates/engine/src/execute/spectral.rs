//! Spectral norm, without ever building a normalized weight.
//!
//! A layer convolves with W and divides by σ = uᵀWv. If A is the gradient that W gets that way, the
//! gradient through σ adds −(⟨A, W⟩/σ)·uvᵀ. That leaves the sum orthogonal to W, so a forward can
//! accumulate on top of earlier ones. Only forwards that go backward together need separate slots.

use std::rc::Rc;

use foldhash::HashMap;
use gantrain_device::burn_tensor::Tensor as BurnTensor;
use gantrain_device::{Affine, ConvConfig, Device, RawTensor, Result};
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Node, Op, SpectralNorm, node};

use super::Context;
use crate::schedule::Group;
use crate::tape::{Slot, Tape, Variable};

const LEAST_NORM: f64 = 1e-12;
/// A kernel that covers its whole input is a matrix, and that input a vector.
const AS_MATRIX: ConvConfig = ConvConfig::zeros(1, 0);

/// What one forward of a layer uses, however many chunks and sweeps it takes.
pub struct Singular {
    u: RawTensor,
    v: RawTensor,
    sigma: f64,
    /// The name of the slot in which its gradient accumulates.
    account: Rc<str>,
}

fn norm_of(tensor: &Tensor) -> &SpectralNorm {
    match &node(tensor).op {
        Op::SpectralNorm(norm) => norm,
        _ => unreachable!("the schedule lists only spectral norms here"),
    }
}

/// Makes each forward's power iteration, in order, and stages those that are marked. It waits for
/// the device once.
pub fn iterate(tape: &mut Tape, context: &Context, forwards: &[(Tensor, bool)]) -> Result<()> {
    let device = tape.device;
    let mut unstaged = HashMap::<&str, RawTensor>::default();
    let mut found = Vec::new();
    for (tensor, is_staged) in forwards {
        let norm = norm_of(tensor);
        let name = &*norm.weight.name;
        assert!(
            !(*is_staged && unstaged.contains_key(name)),
            "`{name}` is run again between a forward and a later update's use of that forward. \
             With spectral norm, run the forward again for that update"
        );
        let matrix = matrix(tape, norm)?;
        let u = unstaged.remove(name).map_or_else(|| tape.read(&norm.u), Ok)?;
        let v =
            unit(device, device.conv_input_gradient(norm.v.dims, &matrix, &u, AS_MATRIX, 1.0)?)?;
        let product = device.conv(&v, &matrix, None, AS_MATRIX, 1.0)?;
        let u = unit(device, product.clone())?;
        if *is_staged {
            tape.set_buffer(&norm.u.name, &norm.u.shape, u.clone().into());
            tape.set_buffer(&norm.v.name, &norm.v.shape, v.clone().into());
        } else {
            unstaged.insert(name, u.clone());
        }
        found.push((dot(device, &u, &product)?, u, v));
    }
    if found.is_empty() {
        return Ok(());
    }
    let sigmas = device.fetch(&Vec::from_iter(found.iter().map(|(sigma, ..)| sigma)))?;
    for (((tensor, _), (_, u, v)), sigma) in forwards.iter().zip(found).zip(sigmas) {
        let account = norm_of(tensor).weight.name.clone();
        let singular = Singular { u, v, sigma: sigma.sum(), account };
        context.singular.borrow_mut().insert(node(tensor).id, singular);
    }
    Ok(())
}

/// Lists, for each group, the forwards whose backward is complete after it. A forward that overlaps
/// an earlier one of its layer gets its own gradient slot.
pub fn completions<'g>(context: &Context, groups: &'g [Group]) -> Vec<Vec<&'g Tensor>> {
    let mut last_groups = HashMap::default();
    let uses = || {
        let with_losses = groups.iter().enumerate().filter(|(_, group)| group.has_loss());
        with_losses
            .flat_map(|(index, group)| group.spectral_norms.iter().map(move |own| (index, own)))
    };
    last_groups.extend(uses().map(|(index, tensor)| (node(tensor).id, index)));

    let mut completions = vec![Vec::new(); groups.len()];
    let mut busy_until = HashMap::<&str, usize>::default();
    for (first, tensor) in uses() {
        let id = node(tensor).id;
        let Some(last) = last_groups.remove(&id) else { continue };
        completions[last].push(tensor);
        let name = &*norm_of(tensor).weight.name;
        if busy_until.get(name).is_some_and(|&until| until >= first) {
            let mut singular = context.singular.borrow_mut();
            singular.entry(id).and_modify(|own| own.account = format!("{name}#{id}").into());
        } else {
            busy_until.insert(name, last);
        }
    }
    completions
}

/// The raw weight, whose gradient goes to this forward's slot.
pub fn weight(
    tape: &mut Tape,
    context: &Context,
    id: u64,
    norm: &SpectralNorm,
) -> Result<Variable> {
    if !context.singular.borrow().contains_key(&id) {
        // Sampling takes the vectors as training left them.
        let [u, v] = [tape.read(&norm.u)?, tape.read(&norm.v)?];
        let product = tape.device.conv(&v, &matrix(tape, norm)?, None, AS_MATRIX, 1.0)?;
        let sigma = tape.device.fetch_one(&dot(tape.device, &u, &product)?)?.sum();
        let singular = Singular { u, v, sigma, account: norm.weight.name.clone() };
        context.singular.borrow_mut().insert(id, singular);
    }
    let weight = tape.param(&norm.weight)?;
    let account = || Slot::Param(context.singular.borrow()[&id].account.clone());
    Ok(Variable { slot: weight.slot.map(|_| account()), ..weight })
}

/// The factor by which a convolution with this weight has to multiply its result.
pub fn factor(context: &Context, weight: &Node) -> f64 {
    context.singular.borrow().get(&weight.id).map_or(1.0, |singular| singular.sigma.recip())
}

/// Adds the gradient through σ, once all of this forward has been through backward.
pub fn complete(tape: &mut Tape, context: &Context, tensor: &Tensor) -> Result<()> {
    let device = tape.device;
    let norm = norm_of(tensor);
    let singular = context.singular.borrow();
    let Singular { u, v, sigma, account } = &singular[&node(tensor).id];
    let Some(gradient) = tape.take_gradient(&Slot::Param(account.clone()))? else { return Ok(()) };
    let overlap = dot(device, &gradient, &tape.read(&norm.weight)?)?;
    let u = device.affine(u.clone(), Affine::scale(&overlap))?;
    let gradient = as_matrix(device, gradient, norm)?;
    let corrected = device.add_conv_weight_gradient(gradient, v, &u, AS_MATRIX, -sigma.recip())?;
    tape.add_gradient(&Slot::Param(norm.weight.name.clone()), as_matrix(device, corrected, norm)?)
}

fn matrix(tape: &Tape, norm: &SpectralNorm) -> Result<RawTensor> {
    as_matrix(tape.device, tape.read(&norm.weight)?, norm)
}

/// Puts the outputs first, which a transposed convolution has second. This is its own inverse.
fn as_matrix(device: &Device, weight: RawTensor, norm: &SpectralNorm) -> Result<RawTensor> {
    let [first, second, height, width] = weight.dims();
    let swap = |[weight]: [BurnTensor<4>; 1]| weight.swap_dims(0, 1) * 1.0;
    match norm.is_transposed {
        true => device.evaluate(&swap, &[weight], [second, first, height, width]),
        false => Ok(weight),
    }
}

fn flat(x: &RawTensor) -> RawTensor {
    x.clone().reshape([1, 1, x.dims()[0], x.elements() / x.dims()[0]])
}

fn dot(device: &Device, a: &RawTensor, b: &RawTensor) -> Result<RawTensor> {
    device.spatial_sums((&flat(a), None), Some((&flat(b), None)), 1.0)
}

fn unit(device: &Device, x: RawTensor) -> Result<RawTensor> {
    let squares = device.sum_of_squares(&[&x])?;
    let inverse_norm = |[squares]: [BurnTensor<4>; 1]| squares.sqrt().clamp_min(LEAST_NORM).recip();
    device.affine(x, Affine::scale(&device.evaluate(&inverse_norm, &[squares], [1; 4])?))
}
