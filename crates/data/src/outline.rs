//! Line drawings of small images, which give the translation recipes a task on any such set.

use std::sync::Arc;

use anyhow::Result;
use gantrain_image::{DecodedImage, Read, Values, Visitor, Workspace};

use super::source::Source;

/// A pixel is on a line if it is this much brighter than one of its neighbours.
const CONTRAST: u8 = 72;

pub struct Outlines(pub Arc<dyn Source>);

impl Source for Outlines {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn checksum(&self) -> u32 {
        self.0.checksum()
    }

    fn name(&self, index: usize) -> String {
        self.0.name(index)
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        self.0.usual_need(&with_drawing(workspace), most)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        self.0.read(index, &with_drawing(workspace), allowance, &mut |image| {
            let size = [image.width, image.height];
            visit(DecodedImage::new(size, 1, Values::Bytes(&draw(image)), image.format))
        })
    }
}

fn with_drawing(workspace: Workspace) -> impl Fn(u32, u32) -> u64 {
    |width, height| workspace(width, height) + u64::from(width) * u64::from(height)
}

fn draw(image: DecodedImage) -> Vec<u8> {
    let width = image.width as usize;
    let height = image.height as usize;
    let at = |x: usize, y: usize| match x < width && y < height {
        true => image.value((y * width + x) * image.bands, None).unwrap_or(0.0) as u8,
        false => 0,
    };
    let shade = |pixel: usize| {
        let x = pixel % width;
        let y = pixel / width;
        let around =
            [at(x.wrapping_sub(1), y), at(x + 1, y), at(x, y.wrapping_sub(1)), at(x, y + 1)];
        if around.iter().any(|&other| at(x, y).saturating_sub(other) > CONTRAST) { 255 } else { 0 }
    };
    (0..width * height).map(shade).collect()
}
