//! A setting that may change as the images grow.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One value, or a table such as `{ 4 = 16, 256 = 14 }` in which each entry holds from its
/// resolution up. The first entry also holds below its own.
#[derive(Clone, Debug, PartialEq)]
pub struct PerResolution<T>(BTreeMap<usize, T>);

impl<T: Copy> PerResolution<T> {
    pub fn new<const N: usize>(entries: [(usize, T); N]) -> Self {
        const { assert!(N > 0) };
        Self(entries.into())
    }

    pub fn at(&self, resolution: usize) -> T {
        let entry = self.0.range(..=resolution).next_back().or(self.0.first_key_value());
        *entry.expect("there is always an entry").1
    }

    pub fn all(&self, holds: impl Fn(T) -> bool) -> bool {
        self.0.values().copied().all(holds)
    }
}

impl<T: Serialize> Serialize for PerResolution<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.first_key_value() {
            Some((_, only)) if self.0.len() == 1 => only.serialize(serializer),
            _ => {
                serializer.collect_map(self.0.iter().map(|(side, value)| (side.to_string(), value)))
            }
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for PerResolution<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries = match toml::Value::deserialize(deserializer)? {
            toml::Value::Table(table) if !table.is_empty() => table.into_iter().collect(),
            value => vec![("4".to_owned(), value)],
        };
        let parse = |(side, value): (String, toml::Value)| {
            let resolution = side.parse::<usize>().ok().filter(|side| side.is_power_of_two());
            let resolution = resolution.ok_or_else(|| {
                D::Error::custom(format!(
                    "`{side}` is not a resolution; write a table such as {{ 4 = 16, 256 = 8 }}"
                ))
            })?;
            Ok((
                resolution,
                T::deserialize(value).map_err(|error| D::Error::custom(error.message()))?,
            ))
        };
        entries.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}
