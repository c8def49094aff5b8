//! Data of more than 8 bits, from files through training to `sample` and `eval`.

use std::collections::BTreeSet;
use std::fs::{self, File};

use tiff::decoder::{Decoder, DecodingResult};
use tiff::encoder::{TiffEncoder, colortype};

use crate::support::Project;

const HEIGHTS: &str = r#"recipe = "pix2pix"
data = { path = "set", preprocess = "none", mirror = false, preview_bands = [4, 3, 2] }
model = { generator = "resnet_1blocks", discriminator = "pixel", norm = "none", dropout = false, ngf = 4, ndf = 2, input_channels = 4, output_channels = 1 }
train = { sample_count = 1 }
"#;
const SIZE: [u32; 2] = [24, 16];

fn create(project: &Project, name: &str) -> TiffEncoder<File> {
    fs::create_dir_all(project.path(name).parent().unwrap()).unwrap();
    TiffEncoder::new(File::create(project.path(name)).unwrap()).unwrap()
}

/// Four bands of 12 bits, all of which are multiples of 16 plus `offset`.
fn save_scene(project: &Project, name: &str, offset: u16) {
    let bands = Vec::from_iter((0..4 * 24 * 16).map(|own| own * 7 % 255 * 16 + offset));
    create(project, name).write_image::<colortype::RGBA16>(SIZE[0], SIZE[1], &bands).unwrap();
}

fn project(offset: f32) -> Project {
    let project = Project::new(HEIGHTS);
    for name in ["train/input/1.tif", "train/input/2.tif", "test/input/3.tif"] {
        save_scene(&project, &format!("set/{name}"), 0);
        let heights = Vec::from_iter((0..384).map(|own| 1201.0 + own as f32 / 2.0 + offset));
        let mut file = create(&project, &format!("set/{}", name.replace("input", "target")));
        file.write_image::<colortype::Gray32Float>(SIZE[0], SIZE[1], &heights).unwrap();
    }
    project
}

fn floats(project: &Project, name: &str) -> Vec<f32> {
    let mut decoder = Decoder::new(File::open(project.path(name)).unwrap()).unwrap();
    assert_eq!(decoder.dimensions().unwrap(), SIZE.into());
    let DecodingResult::F32(values) = decoder.read_image().unwrap() else { panic!("not floats") };
    values
}

#[test]
fn steps_finer_than_8_bits_survive_from_files_to_the_network_and_back() {
    let [project, shifted] = [0.0, 0.01].map(project);
    project
        .run("data run.toml")
        .exits(0)
        .says("range_a = [0, 4095]")
        .says("range_b = [1200, 1400]");
    for own in [&project, &shifted] {
        own.run("run.toml --steps 2 --set model.init=kaiming")
            .exits(0)
            .says("data.range_b = [1200, 1400]");
    }
    let l1 = |own: &Project| own.json_lines("runs/run/metrics.jsonl")[0]["loss"]["G_L1"].clone();
    assert!(l1(&project).is_number() && l1(&project) != l1(&shifted));

    // The range is the run's, whatever the inputs hold and though the data has gone.
    save_scene(&project, "new/even.tif", 0);
    save_scene(&project, "new/odd.tif", 1);
    project.run("sample runs/run --input set/test --out own").exits(0).says("Wrote 1 picture");
    project.run("eval runs/run --count 2 --json").exits(0).says("24x16");
    fs::remove_dir_all(project.path("set")).unwrap();
    project.run("sample runs/run --input new --out made").exits(0);
    let [even, odd] = ["made/even.tif", "made/odd.tif"].map(|name| floats(&project, name));
    assert_eq!(even, floats(&project, "own/input/3.tif"));
    assert!(even.iter().all(|height| (1200.0..=1400.0).contains(height)));
    assert!(BTreeSet::from_iter(even.iter().map(|height| height.to_bits())).len() > 256);
    let largest = even.iter().zip(&odd).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(largest > 0.0 && largest < 200.0 / 255.0, "{largest}");

    project.run("export runs/run --out w").exits(0);
    let from = r#"--set train.initial_weights=["w/G.safetensors"]"#;
    project.run(&format!("sample run.toml {from} --input new --out exported")).exits(0);
    assert_eq!(even, floats(&project, "exported/even.tif"));

    // Whole numbers from 1200 to 1400 would be coarser than 8 bits.
    project.run("sample runs/run --input new --out made --format png16").exits(2).says("tiff32");
    let wider = "sample runs/run --input new --out made --set data.range_b=[1000,3000]";
    for format in ["png16", "tiff32"] {
        project.run(&format!("{wider} --format {format}")).exits(0);
    }
    let even = floats(&project, "made/even.tif");
    let rounded = image::open(project.path("made/even.png")).unwrap().into_luma16().into_raw();
    assert!(rounded.iter().zip(&even).all(|(&a, b)| (f32::from(a) - b).abs() < 0.501));
    project.run("sample runs/run --input new --out all.tif").exits(2).says("give --out a folder");
}

#[test]
fn a_range_that_is_too_wide_or_too_narrow_is_never_silent() {
    let project = project(0.0);
    for command in ["data run.toml", "run.toml --steps 1"] {
        let ranges = "--set data.range_a=[0,65535] --set data.range_b=[1200,1300]";
        project
            .run(&format!("{command} {ranges}"))
            .exits(0)
            .says("fill little")
            .says("are clipped");
    }
    project.run("data run.toml --set data.range=[5,5]").exits(2).says("data.range");
    project.write("set.tar.gz", "");
    project.run("data set.tar.gz").exits(2).says("tar xf");
}

#[test]
fn sample_translates_the_input_half_of_the_runs_own_pairs() {
    let project = Project::new(&HEIGHTS.replace("input_channels = 4", "input_channels = 1"));
    let pair = image::GrayImage::from_fn(32, 16, |x, y| [(x * 7 + y) as u8].into());
    for name in ["set/train/1.png", "set/test/2.png", "other/pair.png"] {
        project.write(name, "");
        pair.save(project.path(name)).unwrap();
    }
    image::imageops::crop_imm(&pair, 16, 0, 16, 16).to_image().save(project.path("b.png")).unwrap();
    project.run("run.toml --steps 1 --set data.direction=BtoA").exits(0);
    let made = |flags: &str| {
        project.run(&format!("sample runs/run --out made.png --input {flags}")).exits(0);
        image::open(project.path("made.png")).unwrap()
    };
    let expected = made("b.png");
    assert!(made("set/test") == expected && made("other --pairs") == expected);
    project.run("sample runs/run --out made.png --input other").exits(0).says("add --pairs");
}
