//! PSNR and SSIM between an image and its target, a few rows at a time. Values span −1 to 1.

use std::collections::VecDeque;

use anyhow::Result;
use gantrain_config::SsimWindow;
use gantrain_data::ChwImage;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;

const RANGE: f64 = 2.0;
/// What equal images score, in place of infinity.
const HIGHEST_PSNR: f64 = 100.0;

/// The means of x, y, x², y² and xy.
type Moments = [f64; 5];

fn row_of(pair: [&ChwImage; 2], row: usize, host: &dyn HostMemory) -> Result<Vec<[f64; 2]>> {
    let width = pair[0].dims[2];
    let [x, y] = pair.map(|image| image.read(row * width..(row + 1) * width, host));
    let (x, y) = (x?, y?);
    Ok((0..width).map(|column| [x.at(column), y.at(column)]).collect())
}

pub fn psnr(pair: [&ChwImage; 2], host: &dyn HostMemory) -> Result<f64> {
    let [channels, height, _] = pair[0].dims;
    let mut squares = 0.0;
    for row in 0..channels * height {
        squares += row_of(pair, row, host)?.iter().map(|[x, y]| (x - y).powi(2)).sum::<f64>();
    }
    Ok((10.0 * (RANGE * RANGE * pair[0].elements() as f64 / squares).log10()).min(HIGHEST_PSNR))
}

/// The mean over the channels, and over every place where the whole window fits.
pub fn ssim(pair: [&ChwImage; 2], window: SsimWindow, host: &dyn HostMemory) -> Result<f64> {
    // scikit-image's default corrects the variances for their 49 samples, and the paper does not.
    let (taps, correction) = match window {
        SsimWindow::Uniform => (vec![1.0; 7], 49.0 / 48.0),
        SsimWindow::Gaussian => {
            ((-5..=5).map(|at| (-0.5 * (f64::from(at) / 1.5).powi(2)).exp()).collect(), 1.0)
        }
    };
    let total: f64 = taps.iter().sum();
    let taps = Vec::from_iter(taps.iter().map(|tap| tap / total));
    let ([channels, height, width], side) = (pair[0].dims, taps.len());
    if height.min(width) < side {
        return Err(bad_input!(
            "SSIM needs pictures of at least {side} px a side, and one is {width}x{height}; leave out ssim"
        ));
    }
    host.reserve_on_host(((side + 2) * width * size_of::<Moments>()) as u64)?;
    let filter = |values: &mut dyn Iterator<Item = Moments>| {
        let add = |sum: Moments, (own, tap): (Moments, &f64)| {
            std::array::from_fn(|at| sum[at] + tap * own[at])
        };
        values.zip(&taps).fold([0.0; 5], add)
    };
    let [c1, c2] = [0.01, 0.03].map(|k: f64| (k * RANGE).powi(2));
    let mut sum = 0.0;
    for channel in 0..channels {
        let mut rows = VecDeque::<Vec<Moments>>::new();
        for row in channel * height..(channel + 1) * height {
            let values = row_of(pair, row, host)?;
            // SSIM's luminance term takes black to be 0.
            let moments = |pixel: &[f64; 2]| {
                let [x, y] = pixel.map(|value| value + 1.0);
                [x, y, x * x, y * y, x * y]
            };
            let across = values.windows(side).map(|run| filter(&mut run.iter().map(moments)));
            rows.push_back(across.collect());
            if rows.len() < side {
                continue;
            }
            for column in 0..=width - side {
                let [x, y, xx, yy, xy] = filter(&mut rows.iter().map(|row| row[column]));
                let (squares, covariance) = (x * x + y * y, correction * (xy - x * y));
                sum += (2.0 * x * y + c1) * (2.0 * covariance + c2)
                    / ((squares + c1) * (correction * (xx + yy - squares) + c2));
            }
            rows.pop_front();
        }
    }
    Ok(sum / (channels * (height + 1 - side) * (width + 1 - side)) as f64)
}
