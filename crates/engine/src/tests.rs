use gantrain_device::{ConvConfig, Device, Precision, Result};
use gantrain_host::random::RngKey;

use super::*;

const WINDOW: ConvConfig = ConvConfig::zeros(1, 1);

fn weight() -> Param {
    Param::new("net.weight".into(), [2, 2, 3, 3], Init::Normal { mean: 0.0, std: 0.3 })
}

fn buffer() -> Param {
    Param::per_channel("buffer".into(), 1, Init::Constant(0.0)).into_buffer()
}

fn update(placement: EpsilonPlacement) -> Update {
    let adam =
        Adam { rate: 0.1, beta1: 0.5, beta2: 0.9, epsilon: 0.01, placement, weight_decay: 0.125 };
    Update {
        average: Some(Ema { network: "net.", decay: 0.75 }),
        ..Update::new("net", "net.", adam)
    }
}

fn prepared(device: &Device, update: Update) -> State {
    let mut state = State::default();
    let layout =
        ModelSpec { params: vec![weight(), buffer()], updates: vec![update], optimizer_resets: 0 };
    state.prepare(device, &layout, RngKey::new(3)).unwrap();
    state
}

fn layer(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    let y = tape.conv(x.primal, tape.param(&weight())?, None, WINDOW, 1.0)?;
    Ok(DualTensor { primal: tape.leaky_relu(y, 0.2)?, tangent: None })
}

/// A shared weight, nested regions that pass a skip through untouched, and two losses on one input.
fn skip_network(device: &Device, state: &State, plan: Plan) -> Outcome {
    let plans = Plans::from([("net".to_owned(), plan)]);
    let mut attempt = Attempt::new(device, state, &plans, RunMode::Training { network: "net." }, 5);
    let run = attempt.pass("net", |pass| {
        let x =
            pass.input([2, 3, 3], |sample, index| RngKey::new(1).at(sample).at(index).normal())?;
        let [deep, skip] = pass.per_sample([x], |tape: &mut Tape, [x]: [DualTensor; 1]| {
            let shallow = layer(tape, x)?;
            tape.region([shallow], |tape: &mut Tape, [x]: [DualTensor; 1]| {
                let [y] = tape.region([x.clone()], |tape: &mut Tape, [x]: [DualTensor; 1]| {
                    Ok([layer(tape, x)?])
                })?;
                Ok([y, x])
            })
        })?;
        let centred = pass.whole_batch(deep, |tape, x| {
            let dims = x.dims();
            x.map_linear(|x| tape.custom_op([x], dims, |[x]: [_; 1]| x.clone() - x.mean_dim(0)))
        })?;
        for name in ["first", "second"] {
            pass.minimise([centred.clone(), skip.clone()], |tape, [deep, skip]| {
                let (dims, deep) = ([skip.dims()[0], 1, 1, 1], layer(tape, deep)?);
                let loss = tape.custom_op([deep.primal, skip.primal], dims, |[a, b]: [_; 2]| {
                    (a * b).sum_dims(&[1, 2, 3])
                })?;
                Ok([(name, loss)])
            })?;
        }
        Ok(())
    });
    run.unwrap();
    attempt.stage_running_mean(&buffer(), &device.full([1; 4], 8.0).unwrap(), 0.5).unwrap();
    assert_eq!([attempt.scalar(&buffer()).unwrap()], *state.weight("buffer").to_vec(device));
    attempt.finish().unwrap()
}

#[test]
fn every_plan_gives_the_gradient_that_finite_differences_do() {
    let device = Device::for_tests(Precision::F64);
    let state = prepared(&device, update(EpsilonPlacement::AfterBiasCorrection));
    let loss_at = |moved: usize, by: f64| {
        let (mut state, values) = (state.clone(), state.weight("net.weight").to_vec(&device));
        let shifted = device.generate([1, 1, 1, 36], |_, index| {
            values[index] + if index == moved { by } else { 0.0 }
        });
        state.weights.get_mut("net.weight").unwrap().array = shifted.unwrap().into();
        skip_network(&device, &state, Plan::default()).losses.values().sum::<f64>()
    };
    let expected: Vec<_> =
        (0..36).map(|index| (loss_at(index, 1e-6) - loss_at(index, -1e-6)) / 2e-6).collect();
    for chunk in [None, Some(1), Some(2)] {
        for recompute in 0..=Plan::DEEPEST {
            let gradients =
                skip_network(&device, &state, Plan { chunk, recompute, ..Plan::default() })
                    .gradient_values(&device);
            for (actual, expected) in gradients["net.weight"].iter().zip(&expected) {
                assert!(
                    (actual - expected).abs() < 1e-7,
                    "{chunk:?}, {recompute}: {actual} against {expected}"
                );
            }
        }
    }
}

#[test]
fn commits_follow_adam_as_each_framework_defines_it() {
    let device = Device::for_tests(Precision::F64);
    for placement in [EpsilonPlacement::BeforeBiasCorrection, EpsilonPlacement::AfterBiasCorrection]
    {
        let mut state = prepared(&device, update(placement));
        let mut weight = state.weight("net.weight").to_vec(&device)[0];
        let (mut average, mut m, mut v) = (weight, 0.0, 0.0);
        for step in 1..=3 {
            let outcome = skip_network(&device, &state, Plan::default());
            let gradient = outcome.gradient_values(&device)["net.weight"][0] + 0.125 * weight;
            Commit::new(update(placement), outcome, &state).apply(&device, &mut state).unwrap();

            (m, v) = (0.5 * m + 0.5 * gradient, 0.9 * v + 0.1 * gradient * gradient);
            let (first, second) = (1.0 - 0.5f64.powi(step), 1.0 - 0.9f64.powi(step));
            weight -= match placement {
                EpsilonPlacement::BeforeBiasCorrection => {
                    0.1 * second.sqrt() / first * m / (f64::sqrt(v) + 0.01)
                }
                EpsilonPlacement::AfterBiasCorrection => {
                    0.1 * (m / first) / (f64::sqrt(v / second) + 0.01)
                }
            };
            average = 0.75 * average + 0.25 * weight;
            assert!((state.weight("net.weight").to_vec(&device)[0] - weight).abs() < 1e-14);
            assert!((state.ema_weight("net.weight").to_vec(&device)[0] - average).abs() < 1e-14);
            assert_eq!(state.weight("buffer").to_vec(&device), [8.0 - 8.0 * 0.5f64.powi(step)]);
        }
    }
}
