//! Batch norm, instance norm and pixel norm.
//!
//! Batch norm stays exact in chunks because only its statistics couple samples. Each chunk gives a
//! few numbers for each channel, those are averaged over the whole batch, and every chunk is
//! normalised with the result. Gradients and tangents take the same path.

use gantrain_device::{Affine, Result};
use serde::{Deserialize, Serialize};

use super::Chain;
use super::math::{global_mean, reciprocal, sqrt};
use crate::{ChunkedTensor, DualTensor, Init, Param, Pass, Tape, Variable};

const PIXEL_EPSILON: f64 = 1e-8;
const EPSILON: f64 = 1e-5;
/// Keeps the gradient of a flat plane finite.
const LEAST_VARIANCE: f64 = 1e-24;
/// The share of a running statistic that one forward leaves.
const DECAY: f64 = 0.9;

/// Scales each pixel to unit mean square over its channels.
pub fn pixel_norm(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    Ok(tape.pixel_norm(x.outside_penalty(), PIXEL_EPSILON)?.into())
}

/// Gives each plane the deviation `scale` and the mean `shift`. Unlike instance norm it divides by
/// the unbiased deviation, with epsilon outside the root.
pub fn restyle(
    tape: &mut Tape,
    x: DualTensor,
    scale: Variable,
    shift: Variable,
) -> Result<DualTensor> {
    let ([.., height, width], mean) = (x.dims(), global_mean(tape, x.clone())?);
    let (count, variance) = ((height * width) as f64, plane_variances(tape, x.clone(), &mean)?);
    let scale =
        tape.custom_op([variance.primal, scale], mean.dims(), move |[variance, scale]| {
            scale / (sqrt(variance * (count / (count - 1.0).max(1.0)) + LEAST_VARIANCE) + EPSILON)
        })?;
    tape.affine(
        x.outside_penalty(),
        Affine { centre: Some(mean.primal), scale: Some(scale), shift: Some(shift) },
    )
    .map(DualTensor::from)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NormKind {
    Batch,
    /// Without a scale or shift.
    Instance,
    None,
}

/// The statistics that batch norm uses in sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplingStatistics {
    Running,
    /// As training mode at a batch of 1 does.
    OfEachImage,
}

pub enum Norm {
    Batch(Box<BatchNorm>),
    Instance,
    None,
}

pub struct BatchNorm {
    weight: Param,
    bias: Param,
    running_mean: Param,
    running_var: Param,
    sampling: SamplingStatistics,
}

/// For each plane, or for each channel of the whole batch.
#[derive(Clone)]
struct Statistics {
    mean: DualTensor,
    variance: DualTensor,
}

impl Norm {
    /// `scale` is how batch norm's scale starts.
    pub fn new(
        kind: NormKind,
        name: &str,
        channels: usize,
        scale: Init,
        sampling: SamplingStatistics,
    ) -> Self {
        let param = |part: &str, init| Param::per_channel(format!("{name}.{part}"), channels, init);
        match kind {
            NormKind::Batch => Self::Batch(Box::new(BatchNorm {
                weight: param("weight", scale),
                bias: param("bias", Init::Constant(0.0)),
                running_mean: param("running_mean", Init::Constant(0.0)).into_buffer(),
                running_var: param("running_var", Init::Constant(1.0)).into_buffer(),
                sampling,
            })),
            NormKind::Instance => Self::Instance,
            NormKind::None => Self::None,
        }
    }

    pub fn params(&self) -> Vec<Param> {
        let Self::Batch(norm) = self else { return Vec::new() };
        [&norm.weight, &norm.bias, &norm.running_mean, &norm.running_var].map(Param::clone).into()
    }

    /// Finds whatever needs the whole batch, and gives a chain that starts by normalising `x`.
    pub(super) fn begin<'a>(&'a self, x: ChunkedTensor, pass: &mut Pass<'a>) -> Result<Chain<'a>> {
        let norm = match self {
            Self::None => return Ok(x.into()),
            Self::Instance => {
                return Ok(Chain::from(x).then(|tape, x| normalise_planes(tape, x, None)));
            }
            Self::Batch(norm) => &**norm,
        };
        let chain = Chain::from(x.clone());
        Ok(match pass.is_sampling().then_some(norm.sampling) {
            None => {
                let statistics = norm.batch_statistics(pass, x)?;
                chain.then(move |tape, x| normalise(tape, x, statistics.clone(), Some(norm)))
            }
            Some(SamplingStatistics::OfEachImage) => {
                chain.then(move |tape, x| normalise_planes(tape, x, Some(norm)))
            }
            Some(SamplingStatistics::Running) => chain.then(move |tape, x| {
                let (mean, variance) =
                    (tape.param(&norm.running_mean)?.into(), tape.param(&norm.running_var)?.into());
                normalise(tape, x, Statistics { mean, variance }, Some(norm))
            }),
        })
    }
}

impl BatchNorm {
    fn batch_statistics<'a>(&self, pass: &mut Pass<'a>, x: ChunkedTensor) -> Result<Statistics> {
        let over_batch = |tape: &mut Tape<'a>, planes: DualTensor| {
            let dims = [1, planes.dims()[1], 1, 1];
            planes
                .map_linear(|planes| tape.custom_op([planes], dims, |[planes]| planes.mean_dim(0)))
        };
        let [.., height, width] = x.dims();
        let means = Chain::from(x.clone()).then(global_mean).run(pass)?;
        let count = (means.rows() * height * width) as f64;
        let mean = pass.summarise(means, over_batch)?;
        let centre = mean.clone();
        let variances =
            Chain::from(x).then(move |tape, x| plane_variances(tape, x, &centre)).run(pass)?;
        let variance = pass.summarise(variances, over_batch)?;
        pass.advance_mean(&self.running_mean, (&mean.primal, 1.0), DECAY)?;
        pass.advance_mean(
            &self.running_var,
            (&variance.primal, count / (count - 1.0).max(1.0)),
            DECAY,
        )?;
        Ok(Statistics { mean, variance })
    }
}

fn plane_variances(tape: &mut Tape, x: DualTensor, mean: &DualTensor) -> Result<DualTensor> {
    let centred = || (x.primal.clone(), &mean.primal);
    let primal = tape.plane_covariances(centred(), centred())?;
    let carry = |tangent| {
        let covariances = tape.plane_covariances(centred(), tangent)?;
        tape.scale(covariances, 2.0)
    };
    Ok(DualTensor {
        primal,
        tangent: x.tangent.clone().zip(mean.tangent.as_ref()).map(carry).transpose()?,
    })
}

fn normalise_planes(
    tape: &mut Tape,
    x: DualTensor,
    learnt: Option<&BatchNorm>,
) -> Result<DualTensor> {
    let mean = global_mean(tape, x.clone())?;
    let variance = plane_variances(tape, x.clone(), &mean)?;
    normalise(tape, x, Statistics { mean, variance }, learnt)
}

/// With s = γ/√(variance + ε), y = (x − mean)·s + β, and so ẏ = (ẋ − meaṅ)·s + (x − mean)·ṡ.
fn normalise(
    tape: &mut Tape,
    x: DualTensor,
    Statistics { mean, variance }: Statistics,
    learnt: Option<&BatchNorm>,
) -> Result<DualTensor> {
    let dims = variance.dims();
    let times_weight = |tape: &mut Tape, scale: Variable| match learnt {
        Some(norm) => tape.affine(scale, Affine::scale(tape.param(&norm.weight)?)),
        None => Ok(scale),
    };
    let centred = |centre: &Variable, scale: &Variable| Affine {
        centre: Some(centre.clone()),
        ..Affine::scale(scale.clone())
    };
    let scale = tape.custom_op([variance.primal.clone()], dims, |[variance]| {
        reciprocal(sqrt(variance + EPSILON))
    })?;
    let scale = times_weight(tape, scale)?;

    let mut tangent = None;
    if let (Some(moved), Some(mean_moved), Some(variance_moved)) =
        (x.tangent, &mean.tangent, variance.tangent)
    {
        let scale_moved = tape.custom_op(
            [scale.clone(), variance.primal, variance_moved],
            dims,
            |[scale, variance, moved]| scale * moved * -0.5 / (variance + EPSILON),
        )?;
        let direct = tape.affine(moved, centred(mean_moved, &scale))?;
        let through_scale = tape.affine(x.primal.clone(), centred(&mean.primal, &scale_moved))?;
        tangent = Some(tape.add(direct, through_scale)?);
    }
    let shift = learnt.map(|norm| tape.param(&norm.bias)).transpose()?;
    Ok(DualTensor {
        primal: tape.affine(x.primal, Affine { shift, ..centred(&mean.primal, &scale) })?,
        tangent,
    })
}
