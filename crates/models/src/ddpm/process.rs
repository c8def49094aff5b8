//! The noising process, and the coefficients of each step back through it.

use std::f64::consts::FRAC_PI_2;

use super::settings::{Diffusion, Objective, Schedule};

const LARGEST_BETA: f64 = 0.999;

pub struct NoiseSchedule {
    objective: Objective,
    largest_snr: f64,
    pub betas: Vec<f64>,
    /// ᾱ: the image's share of the variance at each timestep.
    pub kept: Vec<f64>,
}

/// The next state is `estimate · x̂₀ + state · x + noise · z`.
#[derive(Clone, Copy)]
pub struct ReverseStep {
    pub timestep: usize,
    /// The weights of the state and of the network's output in x̂₀.
    pub estimate_from: [f64; 2],
    pub estimate: f64,
    pub state: f64,
    pub noise: f64,
}

impl NoiseSchedule {
    pub fn new(diffusion: &Diffusion) -> Self {
        let count = diffusion.timesteps as f64;
        let logistic = |x: f64| 1.0 / (1.0 + (-x).exp());
        let from_curve = |curve: &dyn Fn(f64) -> f64, t: f64| {
            (1.0 - curve((t + 1.0) / count) / curve(t / count)).clamp(0.0, LARGEST_BETA)
        };
        let beta = |t: usize| match diffusion.schedule {
            Schedule::Linear => (0.1 + 19.9 * t as f64 / (count - 1.0)) / count,
            Schedule::Cosine => {
                from_curve(&|u| ((u + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2), t as f64)
            }
            Schedule::Sigmoid => from_curve(&|u| logistic(3.0) - logistic(6.0 * u - 3.0), t as f64),
        };
        let betas = Vec::from_iter((0..diffusion.timesteps).map(beta));
        let keep = |kept: &mut f64, beta: &f64| {
            *kept *= 1.0 - beta;
            Some(*kept)
        };
        Self {
            objective: diffusion.objective,
            largest_snr: diffusion.min_snr_gamma.unwrap_or(f64::INFINITY),
            kept: betas.iter().scan(1.0, keep).collect(),
            betas,
        }
    }

    /// The weights of the image and of the noise in what the network sees.
    pub fn mixture(&self, t: usize) -> [f64; 2] {
        [self.kept[t].sqrt(), (1.0 - self.kept[t]).sqrt()]
    }

    /// The weights of the image and of the noise in what the network should give.
    pub fn target(&self, t: usize) -> [f64; 2] {
        let [image, noise] = self.mixture(t);
        match self.objective {
            Objective::Noise => [0.0, 1.0],
            Objective::Image => [1.0, 0.0],
            Objective::Velocity => [-noise, image],
        }
    }

    /// The weights of the state and of the network's output in the estimate of the image.
    pub fn estimate(&self, t: usize) -> [f64; 2] {
        let [image, noise] = self.mixture(t);
        match self.objective {
            Objective::Noise => [1.0 / image, -noise / image],
            Objective::Image => [0.0, 1.0],
            Objective::Velocity => [image, -noise],
        }
    }

    pub fn loss_weight(&self, t: usize) -> f64 {
        let snr = self.kept[t] / (1.0 - self.kept[t]);
        snr.min(self.largest_snr)
            / match self.objective {
                Objective::Noise => snr,
                Objective::Image => 1.0,
                Objective::Velocity => snr + 1.0,
            }
    }

    /// The reverse steps: ancestral with every timestep, and DDIM with fewer.
    pub fn way_back(&self, steps: usize, eta: f64) -> Vec<ReverseStep> {
        let all = self.betas.len();
        let timestep = |step: usize| (step * all / steps).checked_sub(1);
        let reversal = |step: usize| {
            if steps == all {
                self.ancestral(step - 1)
            } else {
                self.implicit(timestep(step).unwrap_or(0), timestep(step - 1), eta)
            }
        };
        (1..=steps).rev().map(reversal).collect()
    }

    pub fn ancestral(&self, t: usize) -> ReverseStep {
        let beta = self.betas[t];
        let before = t.checked_sub(1).map_or(1.0, |t| self.kept[t]);
        let noisy = 1.0 - self.kept[t];
        ReverseStep {
            timestep: t,
            estimate_from: self.estimate(t),
            estimate: beta * before.sqrt() / noisy,
            state: (1.0 - before) * (1.0 - beta).sqrt() / noisy,
            noise: (beta * (1.0 - before) / noisy).sqrt(),
        }
    }

    /// A DDIM step. The noise that it keeps is worked out from the clamped estimate.
    fn implicit(&self, t: usize, next: Option<usize>, eta: f64) -> ReverseStep {
        let [image, noise] = self.mixture(t);
        let now = self.kept[t];
        let next = next.map_or(1.0, |t| self.kept[t]);
        let fresh = eta * ((1.0 - now / next) * (1.0 - next) / (1.0 - now)).sqrt();
        let state = (1.0 - next - fresh * fresh).max(0.0).sqrt() / noise;
        ReverseStep {
            timestep: t,
            estimate_from: self.estimate(t),
            estimate: next.sqrt() - state * image,
            state,
            noise: fresh,
        }
    }
}

#[test]
fn schedules_have_the_references_values_and_each_objective_recovers_the_image() {
    for (schedule, objective, expected) in [
        (Schedule::Linear, Objective::Image, [1e-4, 0.0785872, 4.03583e-5]),
        (Schedule::Cosine, Objective::Noise, [4.12842e-5, 0.493844, 2.42877e-9]),
        (Schedule::Sigmoid, Objective::Velocity, [3.00279e-4, 0.5, 3.00279e-7]),
    ] {
        let process = NoiseSchedule::new(&Diffusion {
            timesteps: 1000,
            schedule,
            objective,
            loss: super::settings::Loss::L1,
            min_snr_gamma: None,
            offset_noise: 0.0,
        });
        for (actual, expected) in
            [process.betas[0], process.kept[499], process.kept[999]].into_iter().zip(expected)
        {
            assert!((actual / expected - 1.0).abs() < 1e-5, "{actual} against {expected}");
        }
        let mix = |[first, second]: [f64; 2], [a, b]: [f64; 2]| first * a + second * b;
        let seen =
            [process.mixture(700), process.target(700)].map(|weights| mix(weights, [0.3, -1.1]));
        assert!((mix(process.estimate(700), seen) - 0.3).abs() < 1e-12);
        // With all its noise, DDIM is the ancestral step.
        let implicit = process.implicit(700, Some(699), 1.0);
        let ancestral = process.ancestral(700);
        assert!(
            (implicit.estimate - ancestral.estimate).abs()
                + (implicit.state - ancestral.state).abs()
                + (implicit.noise - ancestral.noise).abs()
                < 1e-9
        );
    }
}
