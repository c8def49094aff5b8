//! Reads YAML as a list of dotted keys.

use toml_edit::{InlineTable, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

const DEEPEST: usize = 32;
const MOST_VALUES: usize = 100_000;

/// A key without a value has `None`.
pub type Keys = Vec<(String, Option<Value>)>;

pub fn flatten(text: &str) -> Result<Keys, String> {
    check_size(text)?;
    match &YamlLoader::load_from_str(text)
        .map_err(|error| error.to_string().replace("String(\"", "`").replace("\")", "`"))?[..]
    {
        [root @ Yaml::Hash(_)] => {
            Ok(entries(root).into_iter().flat_map(|(key, node)| leaves(key, node)).collect())
        }
        _ => Err("it should be one document of `key: value` lines".to_owned()),
    }
}

/// Bounds the expanded size, since aliases of aliases can stand for more than any memory holds.
fn check_size(text: &str) -> Result<(), String> {
    let mut parser = Parser::new_from_str(text);
    let mut open = Vec::new();
    let mut sizes = std::collections::BTreeMap::new();
    let mut values = 0;
    loop {
        match parser.next_token().map_err(|error| error.to_string())?.0 {
            Event::StreamEnd => return Ok(()),
            Event::MappingStart(anchor, _) | Event::SequenceStart(anchor, _) => {
                open.push((anchor, values))
            }
            Event::MappingEnd | Event::SequenceEnd => {
                sizes.extend(open.pop().map(|(anchor, before)| (anchor, values - before)))
            }
            Event::Alias(anchor) => values += sizes.get(&anchor).unwrap_or(&0),
            Event::Scalar(text, _, anchor, _) => {
                sizes.insert(anchor, text.len());
                values += text.len();
            }
            _ => {}
        }
        values += 1;
        if open.len() > DEEPEST || values > MOST_VALUES {
            return Err("it is too large or nested too deeply".to_owned());
        }
    }
}

/// A mapping's entries. Those of merge keys come first, so that its own override them.
fn entries(node: &Yaml) -> Vec<(String, &Yaml)> {
    let name = |key: &Yaml| {
        key.as_str()
            .map(str::to_owned)
            .or_else(|| Some(convert(key)?.to_string()))
            .unwrap_or_default()
    };
    let (merged, own): (Vec<_>, Vec<_>) = node
        .as_hash()
        .into_iter()
        .flatten()
        .map(|(key, node)| (name(key), node))
        .partition(|(key, _)| key == "<<");
    let sources = merged.into_iter().flat_map(|(_, node)| {
        node.as_vec().map_or(std::slice::from_ref(node), Vec::as_slice).iter().rev()
    });
    sources.flat_map(entries).chain(own).collect()
}

fn leaves(key: String, node: &Yaml) -> Keys {
    match entries(node) {
        entries if entries.is_empty() => vec![(key, convert(node))],
        entries => entries
            .into_iter()
            .flat_map(|(inner, node)| leaves(format!("{key}.{inner}"), node))
            .collect(),
    }
}

fn convert(node: &Yaml) -> Option<Value> {
    Some(match node {
        // PyYAML follows YAML 1.1, in which digits may be grouped.
        Yaml::String(text) if text.contains('_') => {
            text.replace('_', "").parse::<i64>().map_or(text.into(), Value::from)
        }
        Yaml::String(text) => text.into(),
        &Yaml::Integer(number) => number.into(),
        Yaml::Real(_) => node.as_f64()?.into(),
        &Yaml::Boolean(flag) => flag.into(),
        Yaml::Array(items) => items.iter().map(convert).collect::<Option<Value>>()?,
        Yaml::Hash(_) => InlineTable::from_iter(
            entries(node).into_iter().filter_map(|(key, node)| Some((key, convert(node)?))),
        )
        .into(),
        Yaml::Null | Yaml::Alias(_) | Yaml::BadValue => return None,
    })
}
