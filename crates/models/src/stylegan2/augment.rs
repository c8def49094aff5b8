//! The augmentation that every image gets before the discriminator sees it.

use std::f64::consts::{FRAC_PI_2, PI};
use std::rc::Rc;

use gantrain_graph::Tensor;
use gantrain_host::random::RngKey;

use super::settings::Pipeline;

/// One sample's draws, in the order in which they apply. Pairs are x and y.
#[derive(Clone, Copy)]
#[cfg_attr(test, derive(serde::Deserialize), serde(deny_unknown_fields))]
pub struct Transform {
    xflip: f64,
    rotate90: f64,
    xint: [f64; 2],
    scale: f64,
    rotate_pre: f64,
    aniso: f64,
    rotate_post: f64,
    /// In sides of the image.
    xfrac: [f64; 2],
    brightness: f64,
    contrast: f64,
    lumaflip: f64,
    hue: f64,
    saturation: f64,
}

/// The first two rows of a matrix on `(x, y, 1)`.
type Affine = [[f64; 3]; 2];

impl Pipeline {
    fn has_blits(self) -> bool {
        matches!(self, Self::Blit | Self::Bg | Self::Bgc)
    }

    fn has_geometry(self) -> bool {
        matches!(self, Self::Geom | Self::Bg | Self::Bgc)
    }

    fn has_colour(self) -> bool {
        matches!(self, Self::Color | Self::Bgc)
    }

    /// Each part of the pipeline is drawn with probability `p`, and otherwise changes nothing.
    pub fn draw(self, p: f64, side: usize, key: RngKey) -> Transform {
        let [blit, geometry, colour] = [self.has_blits(), self.has_geometry(), self.has_colour()]
            .map(|own| p * f64::from(own));
        // At least one of the two rotations then comes with probability p.
        let rotation = 1.0 - (1.0 - geometry.min(1.0)).sqrt();
        let mut keys = (0..).map(|part| key.at(part));
        let mut with = |probability: f64, value: &dyn Fn(RngKey) -> f64| {
            let key = keys.next().expect("the numbers do not end");
            [0, 1]
                .map(|axis| if key.uniform() < probability { value(key.at(axis + 1)) } else { 0.0 })
        };
        let centred = |key: RngKey| 2.0 * key.uniform() - 1.0;
        let angle = |key| PI * centred(key);
        Transform {
            xflip: with(blit, &|key| key.below(2) as f64)[0],
            rotate90: with(blit, &|key| key.below(4) as f64)[0],
            xint: with(blit, &|key| (side as f64 * centred(key) / 8.0).round()),
            scale: with(geometry, &|key| 0.2 * key.normal())[0].exp2(),
            rotate_pre: with(rotation, &angle)[0],
            aniso: with(geometry, &|key| 0.2 * key.normal())[0].exp2(),
            rotate_post: with(rotation, &angle)[0],
            xfrac: with(geometry, &|key| key.normal() / 8.0),
            brightness: with(colour, &|key| 0.2 * key.normal())[0],
            contrast: with(colour, &|key| 0.5 * key.normal())[0].exp2(),
            lumaflip: with(colour, &|key| key.below(2) as f64)[0],
            hue: with(colour, &angle)[0],
            saturation: with(colour, &RngKey::normal)[0].exp2(),
        }
    }

    pub fn apply(self, images: &Tensor, transforms: &Rc<[Transform]>) -> Tensor {
        let shape @ [channels, height, width] = images.shape();
        let mut images = images.clone();
        if self.has_blits() || self.has_geometry() {
            let matrices = Vec::from_iter(transforms.iter().map(|own| own.geometry(width)));
            images = images.warp_affine(&Tensor::from_fn([1, 2, 3], move |sample, at| {
                matrices[sample][at / 3][at % 3]
            }));
        }
        if !self.has_colour() {
            return images;
        }
        let per_sample = |shape, element: fn(&Transform, usize, usize) -> f64| {
            let transforms = transforms.clone();
            Tensor::from_fn(shape, move |sample, at| element(&transforms[sample], channels, at))
        };
        let shift = per_sample([channels, 1, 1], |own, _, _| {
            own.brightness * own.contrast * own.luma_sign()
        });
        let matrices = per_sample([1, channels, channels], Transform::colour);
        match channels {
            1 => images.scale_shift(&matrices, &shift),
            _ => {
                matrices.matmul(&images.reshape([1, channels, height * width])).reshape(shape)
                    + shift
            }
        }
    }
}

impl Transform {
    /// It takes places in the result to places in the image.
    fn geometry(&self, side: usize) -> Affine {
        let scale = |x: f64, y: f64| [[x, 0.0, 0.0], [0.0, y, 0.0]];
        let shift = |[x, y]: [f64; 2]| [[1.0, 0.0, -x], [0.0, 1.0, -y]];
        let rotation = |angle: f64| {
            let (sine, cosine) = angle.sin_cos();
            [[cosine, -sine, 0.0], [sine, cosine, 0.0]]
        };
        let factors = [
            rotation(self.rotate90 * FRAC_PI_2),
            shift(self.xint),
            scale(self.scale.recip(), self.scale.recip()),
            rotation(self.rotate_pre),
            scale(self.aniso.recip(), self.aniso),
            rotation(self.rotate_post),
            shift(self.xfrac.map(|share| share * side as f64)),
        ];
        factors.iter().fold(scale(1.0 - 2.0 * self.xflip, 1.0), |left, [first, second]| {
            left.map(|[a, b, c]| {
                std::array::from_fn(|at| {
                    a * first[at] + b * second[at] + if at == 2 { c } else { 0.0 }
                })
            })
        })
    }

    fn luma_sign(&self) -> f64 {
        1.0 - 2.0 * self.lumaflip
    }

    /// An element of the matrix on a pixel's channels. The luma flip acts on their mean, and hue and
    /// saturation on the rest. Only three channels have a hue.
    fn colour(&self, channels: usize, at: usize) -> f64 {
        let (row, column, mean) = (at / channels, at % channels, (channels as f64).recip());
        let (sine, cosine) = if channels == 3 { self.hue.sin_cos() } else { (0.0, 1.0) };
        let cross = [0.0, -1.0, 1.0][(column + 3 - row % 3) % 3] / 3f64.sqrt();
        let chroma = cosine * (f64::from(row == column) - mean) + sine * cross;
        self.contrast * (self.luma_sign() * mean + self.saturation * chroma)
    }
}

#[test]
fn each_part_is_drawn_with_its_probability_and_spread() {
    let count = 20_000;
    let draws = |pipeline: Pipeline| {
        Vec::from_iter((0..count).map(|at| pipeline.draw(0.4, 64, RngKey::new(at))))
    };
    let all = draws(Pipeline::Bgc);
    let uniform = |bound: f64| bound * bound / 3.0;
    type Part = fn(&Transform) -> f64;
    let parts: [(Part, f64); 11] = [
        (|own| own.xflip, 0.5),
        (|own| own.rotate90, 3.5),
        (|own| own.xint[1], uniform(8.0) + 1.0 / 6.0),
        (|own| own.scale.log2(), 0.04),
        (|own| own.aniso.log2(), 0.04),
        (|own| own.xfrac[0], 1.0 / 64.0),
        (|own| own.brightness, 0.04),
        (|own| own.contrast.log2(), 0.25),
        (|own| own.lumaflip, 0.5),
        (|own| own.hue, uniform(PI)),
        (|own| own.saturation.log2(), 1.0),
    ];
    let mean = |term: &dyn Fn(&Transform) -> f64| all.iter().map(term).sum::<f64>() / count as f64;
    for (index, (part, square)) in parts.into_iter().enumerate() {
        assert!(
            (mean(&|own| part(own).powi(2)) / (0.4 * square) - 1.0).abs() < 0.06,
            "part {index}"
        );
    }
    assert!(
        (mean(&|own| f64::from(own.rotate_pre != 0.0 || own.rotate_post != 0.0)) - 0.4).abs()
            < 0.01
    );
    assert!(mean(&|own| own.xfrac[0] * own.xfrac[1]).abs() < 3e-4);
    assert!(
        draws(Pipeline::Color)
            .iter()
            .all(|own| own.geometry(64) == [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
    );
}
