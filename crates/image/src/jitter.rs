//! Random changes of colour, as torchvision's `ColorJitter` defines them.

use gantrain_host::random::RngKey;

pub const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

/// Changes the brightness, contrast, saturation and hue by up to `strength`, in a random order.
pub fn jitter(planes: &mut [u8], channels: usize, strength: f64, key: RngKey) {
    change(planes, channels, strength, key, f32::from, |shade| (shade + 0.5) as u8)
}

/// The same for values from −1 to 1. Bands that are not RGB change as grey pictures, all alike.
pub fn jitter_floats(planes: &mut [[u8; 4]], channels: usize, strength: f64, key: RngKey) {
    let together = if channels == 3 { 3 } else { 1 };
    let to_shade = |value| (f32::from_ne_bytes(value) + 1.0) * 127.5;
    let from_shade = |shade: f32| (shade / 127.5 - 1.0).clamp(-1.0, 1.0).to_ne_bytes();
    for planes in planes.chunks_exact_mut(planes.len() / channels * together) {
        change(planes, together, strength, key, to_shade, from_shade)
    }
}

fn change<T: Copy>(
    planes: &mut [T],
    channels: usize,
    strength: f64,
    key: RngKey,
    to_shade: impl Fn(T) -> f32,
    from_shade: impl Fn(f32) -> T,
) {
    let pixels = planes.len() / channels;
    let read = |planes: &[T], pixel: usize| {
        [0, 1, 2].map(|channel| to_shade(planes[channel % channels * pixels + pixel]))
    };
    let grey = |colour: [f32; 3]| {
        colour.iter().zip(LUMA).map(|(value, weight)| value * weight).sum::<f32>()
    };
    for kind in (0..4).filter(|_| strength > 0.0).map(|turn| key.shuffle(turn, 4)) {
        let amount = (strength * (2.0 * key.named("amount").with(kind).uniform() - 1.0)) as f32;
        let mean = (0..pixels).map(|pixel| f64::from(grey(read(planes, pixel)))).sum::<f64>()
            / pixels as f64;
        for pixel in 0..pixels {
            let colour = read(planes, pixel);
            let away_from = |center: f32| colour.map(|value| value + amount * (value - center));
            let changed = match kind {
                0 => away_from(0.0),
                1 => away_from(mean as f32),
                2 => away_from(grey(colour)),
                _ => turn_hue(colour, amount),
            };
            (0..channels).for_each(|channel| {
                planes[channel * pixels + pixel] = from_shade(changed[channel])
            });
        }
    }
}

/// Rotates the hue by a fraction of the colour wheel.
fn turn_hue(colour @ [red, green, blue]: [f32; 3], turn: f32) -> [f32; 3] {
    let top = red.max(green).max(blue);
    let range = top - red.min(green).min(blue);
    let sixths = match top {
        _ if range == 0.0 => return colour,
        _ if top == red => (green - blue) / range,
        _ if top == green => 2.0 + (blue - red) / range,
        _ => 4.0 + (red - green) / range,
    };
    [5.0, 3.0, 1.0].map(|start: f32| {
        let place = (start + sixths + 6.0 * turn).rem_euclid(6.0);
        top - range * place.min(4.0 - place).clamp(0.0, 1.0)
    })
}

#[test]
fn colours_move_within_their_bounds() {
    assert_eq!(turn_hue([200.0, 100.0, 50.0], 1.0 / 3.0).map(f32::round), [50.0, 200.0, 100.0]);
    let shades = Vec::from_iter((0..200).map(|seed| {
        let mut pixel = [100; 3];
        jitter(&mut pixel, 3, 0.1, RngKey::new(seed));
        assert!(pixel[0] == pixel[1] && pixel[1] == pixel[2]);
        pixel[0]
    }));
    assert_eq!((shades.iter().min(), shades.iter().max()), (Some(&90), Some(&110)));
}
