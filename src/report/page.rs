//! What goes around a page's content, and the check that it replaces only one of its kind.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::files::{prepare_parent, starts_with, write_atomically};

use super::html::escape;

const OPENING: &str = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"generator\" content=\"gantrain";
/// The policy forbids scripts and fetching, whatever the page holds.
const HEAD: &str = "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">
<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">";
const FORMAT: u32 = 1;

pub struct Page<'p> {
    path: &'p Path,
    /// Tells our page from a user's own.
    opening: String,
}

impl<'p> Page<'p> {
    /// `flag` is how a user chooses another path.
    pub fn new(path: &'p Path, kind: &str, flag: &str) -> Result<Self> {
        let opening = format!("{OPENING} {kind}");
        if path.exists() && !starts_with(path, &opening) {
            return Err(bad_input!(
                "{} is not a gantrain {kind}, and would be overwritten; choose another file with {flag}",
                path.display()
            ));
        }
        prepare_parent(path).map(|()| Self { path, opening })
    }

    pub fn write(self, title: &str, content: &dyn Fn(&mut dyn Write) -> Result<()>) -> Result<()> {
        let (Self { path, opening }, title) = (self, escape(title));
        let (style, version) = (include_str!("style.css"), env!("CARGO_PKG_VERSION"));
        write_atomically(path, |file| {
            writeln!(file, "{opening} {FORMAT}\">\n{HEAD}\n<title>{title} · gantrain</title>")?;
            writeln!(file, "<style>{style}</style>\n<main>\n<h1>{title}</h1>")?;
            content(file)?;
            Ok(writeln!(file, "<footer>Written by gantrain {version}.</footer>\n</main>\n</html>")?)
        })
    }
}
