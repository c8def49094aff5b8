//! The pieces of markup. Each takes plain text, and escapes it.

/// The policy forbids scripts and fetching, whatever the page holds.
pub const HEAD: &str = "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">
<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">";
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

pub fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(
        rows.into_iter()
            .map(|row| format!("<tr>{}</tr>\n", row.map(|cell| element("td", &cell)).concat())),
    );
    let table = format!(
        "<div class=\"scroll\"><table>\n<tr>{}</tr>\n{}</table></div>\n",
        heads.map(|head| element("th", head)).concat(),
        rows.concat()
    );
    match rows.len() {
        0 => String::new(),
        1..=MOST_OPEN_ROWS => table,
        count => format!("<details><summary>Show the {count} rows</summary>{table}</details>\n"),
    }
}
