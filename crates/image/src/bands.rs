//! From an image's bands to the channels that a network takes.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use gantrain_host::error::bad_input;

use crate::jitter::LUMA;
use crate::{Alpha, DecodedImage, Remark, SampleType, ValueRange, Values, usual_range};

impl<'a> DecodedImage<'a> {
    /// Fails unless the bands fill so many channels: one for one, or as a grey or colour picture.
    pub fn check_bands(&self, channels: usize, name: &dyn Fn() -> String) -> Result<()> {
        let bands = self.bands;
        if bands == channels || (self.colours > 0 && matches!(channels, 1 | 3)) {
            return Ok(());
        }
        let on_pages = if self.format == "tiff" && bands == 1 {
            ". A TIFF's bands have to be in one page"
        } else {
            ""
        };
        Err(bad_input!(
            "{} has {bands} band{}, and the model takes {channels}. Set the channels under `[model]` to {bands}, or remove the file{on_pages}",
            name(),
            if bands == 1 { "" } else { "s" }
        ))
    }

    pub fn remark_on_bands(&self, channels: usize) -> Option<Remark> {
        let has_alpha = self.alpha != Alpha::None;
        if self.bands == channels {
            None
        } else if self.bands > self.colours + usize::from(has_alpha) {
            Some(Remark::BandsLeftOut(self.bands))
        } else {
            let is_for_data = ["tiff", "NumPy"].contains(&self.format);
            (has_alpha && is_for_data).then_some(Remark::BandTakenAsAlpha(self.bands))
        }
    }

    /// The picture in 8-bit grey or RGB, laid over white. It has [`Self::colours`] channels.
    pub fn shades(&self) -> Cow<'a, [u8]> {
        match self.values {
            Values::Bytes(values) if self.bands == self.colours => values.into(),
            Values::Bytes(values) => self.over_white(values, |_, shade| shade).into(),
            Values::Floats(values) => {
                let [black, white] = self.own_range(values);
                let ranges = [[black, white], [0.0, self.opaque()]];
                let shade = |is_alpha: bool, value: f32| {
                    let [black, white] = ranges[usize::from(is_alpha)].map(f64::from);
                    ((f64::from(value) - black) * (255.0 / (white - black)) + 0.5) as u8
                };
                self.over_white(values, shade).into()
            }
        }
    }

    fn over_white<T: Copy>(&self, values: &[T], shade: impl Fn(bool, T) -> u8) -> Vec<u8> {
        let mut shades = Vec::with_capacity(values.len() / self.bands * self.colours);
        for pixel in values.chunks_exact(self.bands) {
            let alpha = match self.alpha {
                Alpha::None => 255,
                _ => u32::from(shade(true, pixel[self.colours])),
            };
            let weight = if self.alpha == Alpha::Straight { alpha } else { 255 };
            shades.extend(pixel[..self.colours].iter().map(|&value| {
                let sum = u32::from(shade(false, value)) * weight + 255 * (255 - alpha);
                ((sum + 127) / 255).min(255) as u8
            }));
        }
        shades
    }

    /// Black and white where the data set has no range.
    fn own_range(&self, values: &[f32]) -> [f32; 2] {
        self.usual_range.unwrap_or_else(|| match self.stored_as {
            SampleType::Uint8 => [0.0, 255.0],
            SampleType::Uint16 => [0.0, 65535.0],
            SampleType::Int16 => [0.0, 32767.5],
            SampleType::Int32 | SampleType::Float => {
                let finite = values.iter().filter(|value| value.is_finite());
                let [least, most] =
                    finite.fold([0f32; 2], |[least, most], &own| [least.min(own), most.max(own)]);
                usual_range(least.into(), most.into(), true)
            }
        })
    }

    fn opaque(&self) -> f32 {
        match (self.usual_range, self.stored_as) {
            (Some([_, white]), _) => white,
            (_, SampleType::Uint8) => 255.0,
            (_, SampleType::Uint16) => 65535.0,
            (_, SampleType::Int16) => 32767.0,
            (_, SampleType::Int32) => u32::MAX as f32,
            (_, SampleType::Float) => 1.0,
        }
    }

    /// Notices a normalised image among others that were left in their own units.
    pub fn remark_on_units(&self, range: ValueRange) -> Option<Remark> {
        let count = self.width as usize * self.height as usize * self.bands;
        let values = || (0..count).filter_map(|index| self.value(index, None));
        let is_normalised = self.stored_as == SampleType::Float
            && range.white - range.black >= 255.0
            && values().all(|value| (0.0..=1.0).contains(&value))
            && values().any(|value| value > 0.5);
        is_normalised.then_some(Remark::InOtherUnits)
    }

    /// Visits one of `channels` in some columns, with values from −1 to 1, and says whether any were
    /// clipped. No data is −1.
    pub fn for_each_in_channel(
        &self,
        [channel, channels]: [usize; 2],
        columns: Range<u32>,
        range: ValueRange,
        mut visit: impl FnMut(f32),
    ) -> bool {
        let range = range.for_image(self);
        let nodata = range.nodata.map(|value| value as f32);
        let bounds = range.black as f32..=range.white as f32;
        let scale = (range.white - range.black).recip();
        let mut is_clipped = false;
        let mut share = |index: usize| {
            self.value(index, nodata).map_or(0.0, |value| {
                is_clipped |= !bounds.contains(&value);
                ((f64::from(value) - range.black) * scale).clamp(0.0, 1.0)
            })
        };
        let is_picture = self.bands != channels;
        let opaque = f64::from(self.opaque());
        for row in 0..self.height as usize {
            for column in columns.clone() {
                let first = (row * self.width as usize + column as usize) * self.bands;
                let mut value = match (self.colours, channels) {
                    _ if !is_picture => share(first + channel),
                    (3, 1) => (0..3).map(|own| f64::from(LUMA[own]) * share(first + own)).sum(),
                    (colours, _) => share(first + channel % colours),
                };
                if is_picture && self.alpha != Alpha::None {
                    let alpha = f64::from(self.value(first + self.colours, None).unwrap_or(0.0));
                    let alpha = (alpha / opaque).clamp(0.0, 1.0);
                    value *= if self.alpha == Alpha::Straight { alpha } else { 1.0 };
                    value = (value + 1.0 - alpha).min(1.0);
                }
                visit((2.0 * value - 1.0) as f32);
            }
        }
        is_clipped
    }
}
