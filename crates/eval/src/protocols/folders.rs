//! Compares two folders of images, with no generator.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::Metric;
use gantrain_data::{
    ChwImage, Files, ImageFile, Remark, Rendering, Resize, ResizeTo, Shape, ValueRange,
};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;

use crate::measures::{Measures, Side};
use crate::pipeline::Runner;
use crate::{Evaluation, Scores};

/// What a list of files takes for each, with the name that it is paired by.
const BYTES_PER_FILE: u64 = 256;

/// A folder, zip or single file of images, which are read at their own size.
pub struct ImageFolder<'f> {
    path: &'f Path,
    files: Files,
    rendering: Rendering,
    warn: &'f dyn Fn(&str),
    has_warned: Cell<bool>,
}

impl<'f> ImageFolder<'f> {
    /// With a `range`, images are read as floats.
    pub fn open(
        path: &'f Path,
        (channels, range): (usize, Option<ValueRange>),
        host: &dyn HostMemory,
        warn: &'f dyn Fn(&str),
    ) -> Result<Self> {
        let files = Files::open(&[path.to_owned()], &|_| None, host)?;
        host.reserve_on_host(files.iter().count() as u64 * BYTES_PER_FILE)?;
        let shape = Shape { channels, size: [1; 2], resize: Resize::Whole(ResizeTo::Original) };
        Ok(Self {
            path,
            files,
            rendering: Rendering { shape, range },
            warn,
            has_warned: false.into(),
        })
    }

    /// A file that cannot be decoded is an error, since a score without it would be another's.
    fn read(&self, runner: &mut Runner, file: ImageFile) -> Result<ChwImage> {
        let read = runner.retry("decoding an image", |device| file.read(self.rendering, device))?;
        let input = read.map_err(|problem| bad_input!("{problem}; mend or remove it"))?;
        let name = file.path().display().to_string();
        match input.remark {
            Some(Remark::ReducedToBytes | Remark::Clipped | Remark::InOtherUnits)
                if self.rendering.range.is_none() =>
            {
                return Err(bad_input!(
                    "{name} has more than 8 bits; say which values are black and white, as in --set data.range=[0,65535]"
                ));
            }
            Some(remark) if !self.has_warned.replace(true) => (self.warn)(&remark.warning(&name)),
            _ => {}
        }
        Ok(input.image)
    }

    /// By their path inside the folder, without the extension.
    fn by_name(&self) -> Result<BTreeMap<PathBuf, ImageFile<'_>>> {
        let mut named = BTreeMap::new();
        for file in self.files.iter() {
            if let Some(twin) = named.insert(file.relative().with_extension(""), file) {
                return Err(bad_input!(
                    "pictures are paired by name, and {} and {} have the same; remove one",
                    twin.path().display(),
                    file.path().display()
                ));
            }
        }
        Ok(named)
    }
}

/// All of the items, or so many of them at random, since a folder is often in order of class.
fn at_most<T: Copy>(count: usize, items: Vec<T>) -> Vec<T> {
    let (key, len) = (RngKey::new(0).named("folder"), items.len() as u64);
    let chosen = (0..len).filter(|&index| key.shuffle(index, len) < count as u64);
    chosen.map(|index| items[index as usize]).collect()
}

fn pairs<'f>([real, fake]: [&'f ImageFolder; 2]) -> Result<Vec<[ImageFile<'f>; 2]>> {
    if real.path.is_file()
        && fake.path.is_file()
        && let ([real], [fake]) =
            (&Vec::from_iter(real.files.iter())[..], &Vec::from_iter(fake.files.iter())[..])
    {
        return Ok(vec![[*real, *fake]]);
    }
    let targets = real.by_name()?;
    let pair = |(name, file): (PathBuf, ImageFile<'f>)| match targets.get(&name) {
        Some(&target) => Ok([target, file]),
        None => Err(bad_input!(
            "PSNR, SSIM and LPIPS pair pictures by name, and {} has nothing called {} to go with {}",
            real.path.display(),
            name.display(),
            file.path().display()
        )),
    };
    let pairs = fake.by_name()?.into_iter().map(pair).collect::<Result<Vec<_>>>()?;
    if let unpaired @ 1.. = targets.len() - pairs.len() {
        (real.warn)(&format!(
            "WARNING: {unpaired} of the {} pictures in {} have no partner, and are left out of the pairs",
            targets.len(),
            real.path.display()
        ));
    }
    Ok(pairs)
}

impl Evaluation<'_> {
    /// `folders` are the real images and the generated ones.
    pub fn of_folders(self, runner: &mut Runner, folders: [&ImageFolder; 2]) -> Result<Scores> {
        let Self { settings, device, on_progress, .. } = self;
        let [has_pairs, has_sets] = self.kinds();
        let pairs = at_most(settings.count, if has_pairs { pairs(folders)? } else { Vec::new() });
        let sets = folders.map(|own| at_most(settings.count, own.files.iter().collect()));
        let dims = folders[0].read(runner, sets[0][0])?.dims;
        let size = |dims: [usize; 3]| format!("{}x{}", dims[2], dims[1]);
        let mut sizes = BTreeSet::new();

        let (ranks, mut measures) = (device.ranks(), Measures::new(self, runner)?);
        let counts = sets.each_ref().map(|set| if has_sets { set.len() } else { 0 });
        let shares = counts.map(|count| ranks.rank().share(count));
        let own_pairs = ranks.rank().share(pairs.len());
        let total = (shares[0].len() + shares[1].len() + own_pairs.len()) as f64;
        let mut shares_done = (1..).map(|done| f64::from(done) / total);
        if has_sets {
            measures.expect_sets(dims, counts, shares.clone().map(|own| own.start))?;
        }
        for side in [Side::Real, Side::Generated] {
            let at = side as usize;
            for (&file, done) in sets[at][shares[at].clone()].iter().zip(&mut shares_done) {
                let image = folders[at].read(runner, file)?;
                if settings.has(Metric::Swd) && image.dims != dims {
                    return Err(bad_input!(
                        "SWD compares pictures of one size, and {} is {} where {} is {}. Resize them, or choose fid or fd_dinov2, which do",
                        sets[0][0].path().display(),
                        size(dims),
                        file.path().display(),
                        size(image.dims)
                    ));
                }
                sizes.extend(matches!(side, Side::Generated).then_some(image.dims));
                measures.add(runner, side, image)?;
                on_progress(done);
            }
            measures.flush(runner, side)?;
        }
        for (&[target, file], done) in pairs[own_pairs].iter().zip(shares_done) {
            let real = folders[0].read(runner, target)?;
            let fake = folders[1].read(runner, file)?;
            if real.dims != fake.dims {
                return Err(bad_input!(
                    "{} is {} and {} is {}, so their pixels cannot be compared",
                    target.path().display(),
                    size(real.dims),
                    file.path().display(),
                    size(fake.dims)
                ));
            }
            sizes.insert(fake.dims);
            measures.add_pair(runner, [&fake, &real])?;
            on_progress(done);
        }
        let [real, generated] = counts;
        let size = sizes
            .first()
            .filter(|_| sizes.len() == 1)
            .map_or("several sizes".to_owned(), |&own| size(own));
        let range = folders[0].rendering.range;
        let task = range.map_or(String::new(), |range| format!("data.range = {range}"));
        let (pairs, pair_size) =
            (pairs.len(), if has_pairs { size.clone() } else { String::new() });
        let scores = Scores { task, size, real, generated, pairs, pair_size, ..Scores::default() };
        measures.finish(runner, ranks, scores)
    }
}
