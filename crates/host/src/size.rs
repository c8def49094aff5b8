//! Amounts of memory and time, as people write and read them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    /// `G` and `GiB` are powers of 1024, as in Slurm and Docker; `GB` is a power of 1000.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let units = if text.ends_with(['b', 'B']) {
            parse_size::Config::new().with_decimal()
        } else {
            parse_size::Config::new().with_binary()
        };
        match units.parse_size(text) {
            Ok(bytes) if bytes > 0 && text.ends_with(char::is_alphabetic) => Ok(Self(bytes)),
            Ok(bytes) if bytes >= MIB => Ok(Self(bytes)),
            _ => Err(format!(
                "`{text}` is not an amount of memory; write one such as 900M, 1.5GiB or 8 GB"
            )),
        }
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Size> for String {
    /// Unlike `Display`, this does not round.
    fn from(Size(bytes): Size) -> Self {
        match bytes % MIB {
            0 => format!("{}MiB", bytes / MIB),
            _ => format!("{bytes}B"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let in_units_of = |unit: u64| self.0 as f64 / unit as f64;
        match self.0 {
            bytes if bytes < MIB => write!(f, "{:.0} KiB", in_units_of(KIB)),
            bytes if bytes < 100 * MIB => write!(f, "{:.1} MiB", in_units_of(MIB)),
            bytes if bytes < 10 * GIB => write!(f, "{:.0} MiB", in_units_of(MIB)),
            _ => write!(f, "{:.1} GiB", in_units_of(GIB)),
        }
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {}h", seconds / 86400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_write_them() {
        for (text, bytes) in [
            ("900M", 900 * MIB),
            ("8g", 8 * GIB),
            ("1.5GiB", 3 * GIB / 2),
            (" 8 GB ", 8_000_000_000),
            ("1073741824", GIB),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
            assert_eq!(String::from(Size(bytes)).parse(), Ok(Size(bytes)));
        }
    }

    #[test]
    fn refuses_what_is_probably_a_mistake() {
        for text in ["", "8", "4096", "0G", "-1G", "lots", "1e30G", "8 gigs"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
