//! One key with several values, each of which makes a run.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::Result;
use gantrain_host::error::bad_input;

use super::Override;

const LONGEST_NAME: usize = 60;

/// Each choice has a name for its folder.
#[derive(Clone)]
pub struct Sweep(Vec<(String, Override)>);

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, values) =
            text.split_once('=').ok_or("write KEY=A,B,C, such as train.seed=1,2,3")?;
        if key.trim().starts_with("cluster.") {
            return Err(
                "the runs of a sweep share their resources, so submit each of these by itself"
                    .to_owned(),
            );
        }
        // A comma inside brackets or quotes belongs to its value.
        let mut depth = 0i64;
        let mut quote = None;
        let separates = |letter: char| {
            match (letter, quote) {
                (_, Some(open)) => quote = quote.filter(|_| letter != open),
                ('"' | '\'', None) => quote = Some(letter),
                ('[' | '{', None) => depth += 1,
                (']' | '}', None) => depth -= 1,
                _ => {}
            }
            letter == ',' && depth == 0 && quote.is_none()
        };
        let choice = |value: &str| {
            let name =
                format!("{}={}", key.trim().rsplit('.').next().unwrap_or_default(), value.trim());
            let letters = name.chars().map(|letter| {
                if letter.is_alphanumeric() || "=._+-".contains(letter) { letter } else { '_' }
            });
            let change = Override {
                flag: format!("--sweep {key}={value}"),
                ..format!("{key}={value}").parse()?
            };
            if value.trim().is_empty() {
                Err("one of the values is empty".to_owned())
            } else {
                Ok((letters.take(LONGEST_NAME).collect(), change))
            }
        };
        values.split(separates).map(choice).collect::<Result<_, _>>().map(Self)
    }
}

impl Sweep {
    /// Every combination, with a name that no other has. Without sweeps there is one, with no name.
    pub fn combine(sweeps: &[Self], most: usize) -> Result<Vec<(String, Vec<Override>)>> {
        if sweeps.iter().fold(1usize, |count, sweep| count.saturating_mul(sweep.0.len())) > most {
            return Err(bad_input!("--sweep makes more than {most} runs; make them in parts"));
        }
        let mut keys = BTreeSet::new();
        if let Some(key) = sweeps.iter().map(|own| &own.0[0].1.key).find(|&key| !keys.insert(key)) {
            return Err(bad_input!("--sweep names `{key}` twice; list all of its values in one"));
        }
        let mut runs = vec![(String::new(), Vec::new())];
        for Self(choices) in sweeps {
            let extend = |(name, changes): (String, Vec<Override>)| {
                choices.iter().map(move |(part, change)| {
                    (
                        if name.is_empty() { part.clone() } else { format!("{name},{part}") },
                        [&changes[..], std::slice::from_ref(change)].concat(),
                    )
                })
            };
            runs = runs.into_iter().flat_map(extend).collect();
        }
        if BTreeSet::from_iter(runs.iter().map(|(name, _)| name)).len() < runs.len() {
            runs.iter_mut()
                .enumerate()
                .for_each(|(index, (name, _))| *name = format!("{index},{name}"));
        }
        Ok(runs)
    }
}

#[test]
fn sweeps_combine_and_each_run_gets_its_own_folder() {
    let names = |texts: &[&str]| {
        Vec::from_iter(
            Sweep::combine(&Vec::from_iter(texts.iter().map(|text| text.parse().unwrap())), 9)
                .unwrap()
                .into_iter()
                .map(|(name, _)| name),
        )
    };
    assert_eq!(names(&[]), [""]);
    assert_eq!(
        names(&["train.seed=1, 2", "model.multipliers=[1,2],[3]"]),
        [
            "seed=1,multipliers=_1_2_",
            "seed=1,multipliers=_3_",
            "seed=2,multipliers=_1_2_",
            "seed=2,multipliers=_3_"
        ]
    );
    assert_eq!(
        names(&["data.path=../a,'..,a',..:a"]),
        ["0,path=.._a", "1,path=_.._a_", "2,path=.._a"]
    );
}
