//! Filtered resampling, warps, and bias with activation.

use gantrain_kernels::{Buffer, half, warp_output};

use super::backend::OpCost;
use super::{Activation, BiasAct, BiasActGradient, Device, Dims, Fir, Half, RawTensor, Result};

/// The activation with a limit that the format holds, so that backward can tell a rounded output
/// that was clamped.
pub fn with_rounded_limit(activation: Activation, format: Option<Half>) -> Activation {
    let mut limit = [activation.limit as f32];
    format.map_or(activation, |format| {
        half::round(Buffer::Unique(&mut limit), format);
        Activation { limit: limit[0].into(), ..activation }
    })
}

impl Device {
    pub fn filter(&self, x: &RawTensor, fir: &Fir) -> Result<RawTensor> {
        let cost = OpCost::Filter(fir, x.dims());
        self.run(fir.output(x.dims()), cost, |backend| backend.filter(x, fir))
    }

    /// Reads each sample through its 2×3 matrix, at twice the rate. Filtering that with
    /// [`warp_filter`](gantrain_kernels::warp_filter) halves it again.
    pub fn warp(&self, x: &RawTensor, matrices: &RawTensor) -> Result<RawTensor> {
        let input = x.dims();
        self.run(warp_output(input), OpCost::Warp { input, is_adjoint: false }, |backend| {
            backend.warp(x, matrices, input, false)
        })
    }

    pub fn warp_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        matrices: &RawTensor,
    ) -> Result<RawTensor> {
        self.run(input, OpCost::Warp { input, is_adjoint: true }, |backend| {
            backend.warp(upstream, matrices, input, true)
        })
    }

    pub fn bias_act(
        &self,
        x: RawTensor,
        parts: BiasAct<&RawTensor>,
        activation: Activation,
    ) -> Result<RawTensor> {
        self.rewrite(x, |backend, x| backend.bias_act(x, parts, activation))
    }

    /// The input's gradient, and the sums that `saved` asks for.
    pub fn bias_act_gradient(
        &self,
        mut upstream: RawTensor,
        saved: BiasActGradient<&RawTensor>,
        activation: Activation,
    ) -> Result<(RawTensor, [Option<RawTensor>; 3])> {
        let dims @ [samples, channels, ..] = upstream.dims();
        let planes = [samples, channels, 1, 1];
        let of_sums = saved.sums().map(u64::from).iter().sum::<u64>() * self.footprint(planes);
        let is_claimed = upstream.claim();
        match is_claimed {
            true => self.reserve_on_device(of_sums)?,
            false => self.reserve_tensor(dims, of_sums)?,
        }
        let (gradient, sums) = if self.is_dry_run() {
            let sums = saved.sums().map(|is_wanted| is_wanted.then(|| RawTensor::meta(planes)));
            (if is_claimed { upstream } else { RawTensor::meta(dims) }, sums)
        } else {
            let computed =
                self.launch(|backend| backend.bias_act_gradient(upstream, saved, activation))?;
            computed.expect("this is no dry run")
        };
        Ok((self.count(gradient), sums.map(|sum| sum.map(|sum| self.count(sum)))))
    }
}
