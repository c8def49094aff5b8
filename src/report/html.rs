//! The pieces of markup. Each takes plain text, and escapes it.

/// A longer table starts folded.
const MOST_OPEN_ROWS: usize = 16;

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn element(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

pub fn note(text: &str) -> String {
    format!("<p class=\"note\">{}</p>\n", escape(text))
}

pub fn table(
    heads: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl AsRef<[String]>>,
) -> String {
    let cells = |row: &[String]| String::from_iter(row.iter().map(|cell| element("td", cell)));
    let rows =
        Vec::from_iter(rows.into_iter().map(|row| format!("<tr>{}</tr>\n", cells(row.as_ref()))));
    let table = format!(
        "<div class=\"scroll\"><table>\n<tr>{}</tr>\n{}</table></div>\n",
        String::from_iter(heads.iter().map(|head| element("th", head.as_ref()))),
        rows.concat()
    );
    match rows.len() {
        0 => String::new(),
        1..=MOST_OPEN_ROWS => table,
        count => format!("<details><summary>Show the {count} rows</summary>{table}</details>\n"),
    }
}
