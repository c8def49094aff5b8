//! What the buffers in a reference checkpoint say about its diffusion process and its EMA.

use gantrain_recipe::{Implied, StoredNumbers};

use super::process::NoiseSchedule;
use super::settings::{Diffusion, Objective, Schedule, fewest_timesteps};

const SCHEDULES: [(&str, Schedule); 3] =
    [("linear", Schedule::Linear), ("cosine", Schedule::Cosine), ("sigmoid", Schedule::Sigmoid)];
const OBJECTIVES: [(&str, Objective); 3] = [
    ("pred_noise", Objective::Noise),
    ("pred_x0", Objective::Image),
    ("pred_v", Objective::Velocity),
];

pub fn settings(config: &Diffusion, stored: StoredNumbers) -> Vec<Implied> {
    let ema_steps = stored("ema.step").and_then(|steps| steps.first().copied());
    let mut implied =
        Vec::from_iter(ema_steps.map(|steps| Implied::likely("optimizer.ema_steps", steps as i64)));
    // Those releases kept no trace of their objective or loss.
    if stored("p2_loss_weight").is_some() {
        implied.push(Implied::likely("diffusion.objective", "pred_noise"));
        implied.push(Implied::likely("diffusion.loss", "l1"));
    }
    let Some(betas) = stored("betas") else { return implied };
    let timesteps = betas.len();
    let process = |schedule, objective, min_snr_gamma| {
        NoiseSchedule::new(&Diffusion { timesteps, schedule, objective, min_snr_gamma, ..*config })
    };
    let mut schedules =
        SCHEDULES.into_iter().filter(|(_, own)| timesteps >= fewest_timesteps(*own));
    let Some((name, schedule)) =
        schedules.find(|(_, own)| agree(&betas, &process(*own, config.objective, None).betas))
    else {
        implied.push(Implied::certain("diffusion.schedule", Implied::UNKNOWN));
        return implied;
    };
    implied.push(Implied::certain("diffusion.timesteps", timesteps as i64));
    implied.push(Implied::certain("diffusion.schedule", name));
    let Some(weights) = stored("loss_weight").filter(|own| own.len() == timesteps) else {
        return implied;
    };
    for (name, objective) in OBJECTIVES {
        // The first timestep has the highest SNR, so its weight shows any cap on that.
        let plain = process(schedule, objective, None);
        let cap = weights[0] / plain.loss_weight(0) * plain.kept[0] / (1.0 - plain.kept[0]);
        for gamma in [None, Some((cap * 1e3).round() / 1e3)] {
            let own = process(schedule, objective, gamma);
            if agree(&weights, &Vec::from_iter((0..timesteps).map(|t| own.loss_weight(t)))) {
                implied.push(Implied::certain("diffusion.objective", name));
                implied.extend(gamma.map(|own| Implied::certain("diffusion.min_snr_gamma", own)));
                return implied;
            }
        }
    }
    implied
}

/// The stored values may have been rounded to f16.
fn agree(stored: &[f64], own: &[f64]) -> bool {
    stored.iter().zip(own).all(|(stored, own)| (stored - own).abs() <= 2e-3 * own.abs() + 1e-7)
}

#[test]
fn every_process_is_recognised_from_its_buffers() {
    let cases = SCHEDULES.into_iter().flat_map(|schedule| OBJECTIVES.map(|own| (schedule, own)));
    for ((schedule_name, schedule), (objective_name, objective)) in cases {
        for min_snr_gamma in [None, Some(5.0)] {
            let (loss, offset_noise) = (super::settings::Loss::L2, 0.0);
            let diffusion = Diffusion {
                timesteps: 200,
                schedule,
                objective,
                loss,
                min_snr_gamma,
                offset_noise,
            };
            let process = NoiseSchedule::new(&diffusion);
            let in_f32 =
                |value: &dyn Fn(usize) -> f64| (0..200).map(|t| value(t) as f32 as f64).collect();
            let stored = |name: &str| match name {
                "betas" => Some(in_f32(&|t| process.betas[t])),
                "loss_weight" => Some(in_f32(&|t| process.loss_weight(t))),
                _ => None,
            };
            let found = settings(&Diffusion { timesteps: 1000, ..diffusion }, &stored);
            let mut expected = vec![200.into(), schedule_name.into(), objective_name.into()];
            expected.extend(min_snr_gamma.map(Into::into));
            assert_eq!(Vec::from_iter(found.into_iter().map(|own| own.value)), expected);
        }
    }
}
