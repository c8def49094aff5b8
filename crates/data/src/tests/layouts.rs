//! Pairs as people lay them out.

use super::arrangements::{PAIRED, corners, fails, save, shaped};
use super::*;

/// Each name has `#` for its number. The pictures' colour is their name's place and that number.
fn load(names: &[&str], options: DataOptions, held_out: bool) -> anyhow::Result<ImageBatch> {
    let root = tempfile::tempdir().unwrap();
    for ((name, place), number) in names.iter().zip(0..).flat_map(|own| [(own, 1), (own, 2)]) {
        let name = format!("{}.png", name.replace('#', &number.to_string()));
        save(root.path(), &name, [4; 2], |_, _| [place, number, 0]);
    }
    let order = Sampler::KeepingLast { shuffled: false };
    let request = BatchRequest { order, held_out, ..shaped(9, 4, Resize::Nearest) };
    arranged_with(root.path(), options, PAIRED, request)?.load(request, &device())
}

#[test]
fn named_folders_and_suffixes_pair_up_and_test_pictures_never_train() {
    let stated =
        DataOptions { sides: Some(["Rain", "dry"].map(String::from)), ..DataOptions::default() };
    for (names, options) in [
        (["train/input/#", "train/target/#", "test/input/#", "test/target/#"], None),
        (["Train/#_A", "Train/#_B", "Val/#_A", "Val/#_B"], None),
        (["A/trainA/#", "B/trainB/#", "A/testA/#", "B/testB/#"], None),
        (["A/#", "B/#", "A/test/#", "B/test/#"], None),
        (["train/s#/A/x", "train/s#/B/x", "test/s#/A/x", "test/s#/B/x"], None),
        (["train_LR/#", "train_HR/#", "LR-valid/#", "HR-valid/#"], None),
        (["trainA/#", "trainB/#", "trainA/test/#", "trainB/test/#"], None),
        (["TrainData/A/#", "TrainData/B/#", "testset/A/#", "testset/B/#"], None),
        (["our485/low/#", "our485/high/#", "eval15/low/#", "eval15/high/#"], None),
        (["trainA/#_A", "trainB/#_B", "testA/#_A", "testB/#_B"], None),
        (["input/#", "target/#_mask", "val/input/#", "val/target/#_mask"], None),
        (["rain/#", "dry/#", "test/rain/#", "test/dry/#"], Some(stated.clone())),
        (["#-rain", "#-dry", "testing/#-rain", "testing/#-dry"], Some(stated.clone())),
    ] {
        for (held_out, first) in [(false, 0), (true, 2)] {
            let images = load(&names, options.clone().unwrap_or_default(), held_out).unwrap();
            let expected = [first, first + 1].map(|place| [[place, 1, 0], [place, 2, 0]]);
            assert_eq!([0, 1].map(|part| corners(&images, part)), expected, "{names:?}");
        }
    }
}

#[test]
fn an_unclear_layout_is_refused_unless_the_config_or_an_earlier_run_settles_it() {
    let usual = DataOptions::default;
    fails(load(&["rain/#", "dry/#"], usual(), false), &["4x4", "another folder", "data.sides"]);
    fails(load(&["input/#", "target/#", "gt/#"], usual(), false), &["two ways", "`gt`"]);
    fails(load(&["test/input/#", "test/target/#"], usual(), false), &["only test"]);
    fails(load(&["#"], usual(), false), &["4x4", "side_by_side"]);
    let stated = DataOptions { layout: Some(Layout::SideBySide), ..usual() };
    assert_eq!(load(&["#", "test/#"], stated, false).unwrap().len(), 2);
    let released = DataOptions { as_released: true, ..usual() };
    assert_eq!(load(&["#", "test/#"], released, false).unwrap().len(), 4);
}

#[test]
fn wide_pictures_are_cut_in_silence_only_where_nothing_speaks_against_it() {
    let open = |names: &[&str], width: u32| {
        let root = tempfile::tempdir().unwrap();
        names
            .iter()
            .for_each(|name| save(root.path(), &format!("{name}.png"), [width, 4], |_, _| [9; 3]));
        let path = DataPath::Path(root.path().into());
        let dataset = Dataset::open(&path, &DataOptions::default(), PAIRED, &device());
        dataset.map(|own| own.warnings.concat())
    };
    for names in [["train_img/1", "train_label/1"], ["1", "1_mask"], ["p/1_sat", "q/1_mask"]] {
        assert!(open(&names, 8).unwrap_err().to_string().contains("recurs"), "{names:?}");
    }
    for names in [["1_AB", "2_AB", "3_AB"], ["p/1", "q/1", "r/1"]] {
        assert_eq!(open(&names, 8).unwrap(), "");
    }
    assert!(open(&["1", "2"], 6).unwrap().contains("narrow for a pair"));
    assert!(open(&["train/1", "more/2", "test/3"], 8).unwrap().contains("only 1 of the 2"));
}
