//! Runs every command of `docs/guides`. Each config that `init` writes is made tiny, and each count
//! of steps is divided by [`SHRINK`].

use std::path::Path;

use image::{Rgb, RgbImage};

use crate::support::{Project, Ran};

const SHRINK: u64 = 200;
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const FOR_ALL: &str = "train = { batch_size = 2, sample_count = 1 }
    eval = { count = 4, per_class = 2, support = 3, inception_weights = 'inception/narrow.safetensors', vgg = 'perceptual/vgg.safetensors' }";
const LOFGAN: &str = "schedule.steps = 2
    model = { resolution = 16, classes = 2, generator_width = 2, discriminator_width = 2, discriminator_blocks = 1 }";
const TRANSLATION: &str = "schedule = { epochs = 2, decay_epochs = 2 }
    data = { load_size = 32, crop_size = 32, max_images = 4 }
    model = { generator = 'unet_32', ngf = 2, ndf = 2 }";

fn shrink_config(project: &Project, name: &str) {
    let mut config: toml::Table = project.read(name).parse().unwrap();
    let own = if name.starts_with("lofgan") { LOFGAN } else { TRANSLATION };
    for (section, changes) in
        [FOR_ALL, own].iter().flat_map(|text| text.parse::<toml::Table>().unwrap())
    {
        let table = config.entry(section).or_insert(toml::Table::new().into());
        table.as_table_mut().unwrap().extend(changes.as_table().unwrap().clone());
    }
    project.write(name, config.to_string());
}

fn shrink_steps(word: String) -> String {
    let count =
        ["every=", "@"].iter().find_map(|mark| word.split_once(mark).map(|own| (mark, own)));
    match count.and_then(|(mark, (start, count))| Some((mark, start, count.parse::<u64>().ok()?))) {
        Some((mark, start, count)) => format!("{start}{mark}{}", count.div_ceil(SHRINK)),
        None => word,
    }
}

/// `folders` get a few pictures each.
fn follow(guide: &str, folders: &[&str]) -> Project {
    let project = Project::new("");
    for fixtures in ["inception", "perceptual"] {
        project.copy_in(&Path::new(ROOT).join("tests").join(fixtures), fixtures);
    }
    for (place, folder) in (1..).zip(folders) {
        std::fs::create_dir_all(project.path(folder)).unwrap();
        for index in 0..5 {
            RgbImage::from_fn(32, 32, |x, y| Rgb([(x * place) as u8, (y * index) as u8, 99]))
                .save(project.path(&format!("{folder}/{index}.png")))
                .unwrap();
        }
    }
    let text = std::fs::read_to_string(format!("{ROOT}/docs/guides/{guide}.md"))
        .unwrap()
        .replace('\r', "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    for line in String::from_iter(blocks).replace("\\\n", "").lines() {
        let words = Vec::from_iter(shlex::split(line).unwrap().into_iter().map(shrink_steps));
        assert_eq!(words[0], "gantrain");
        let mut command = project.command(words[1..].iter().map(String::as_str));
        if cfg!(unix) {
            command
                .env("PATH", format!("{ROOT}/tests/fake-slurm:{}", std::env::var("PATH").unwrap()));
        }
        Ran::of(command.spawn().unwrap()).exits(0);
        if words[1] == "init" {
            shrink_config(&project, &format!("{}.toml", words[2]));
        }
    }
    project
}

#[test]
fn reproduce_a_paper() {
    let project = follow("small-card", &["flowers/a", "flowers/b", "flowers/c"]);
    assert!(project.json_lines("runs/lofgan-flowers/eval.jsonl")[0]["lpips"].is_number());
}

#[test]
fn train_on_your_own_pairs() {
    let folders = ["train", "val", "test"]
        .map(|own| [format!("pairs/{own}/input"), format!("pairs/{own}/target")]);
    let mut folders = Vec::from_iter(folders.iter().flatten().map(String::as_str));
    folders.push("new");
    let project = follow("own-pairs", &folders);
    assert!(project.path("results/4.png").exists() && project.path("pairs.onnx").exists());
}

#[test]
fn fine_tune() {
    let project = follow("fine-tune", &["mine/train/input", "mine/train/target"]);
    assert!(
        project.path("best.onnx").exists() && project.status("runs/mine")[0]["state"] == "finished"
    );
}

#[cfg(unix)]
#[test]
fn run_on_a_cluster() {
    let project = follow("cluster", &["flowers/a", "flowers/b", "flowers/c"]);
    let runs = [
        project.status("runs/lofgan-flowers"),
        project.status("runs/seeds"),
        project.status("runs/weaker"),
    ];
    assert_eq!(runs.concat().iter().filter(|run| run["state"] == "finished").count(), 5);
}
