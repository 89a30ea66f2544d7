//! Reports that are both plain text and HTML. They need no script, and suit light and dark themes.

mod svg;

use serde_json::json;
use tpukernel_base::text::{self, escape};
use tpukernel_wire::protocol::{Bundle, Json};

pub use self::svg::{Anchor, Area, Svg};
use crate::front_end::Answer;

pub const BLUE: &str = "#208ffb";
pub const ORANGE: &str = "#e08a00";
pub const RED: &str = "#e75c58";
pub const GREEN: &str = "#00a250";
pub const GREY: &str = "#808080";

const BAR_WIDTH: f64 = 160.0;

/// With up to `digits` significant digits, as Python's `g` format gives it.
pub fn rounded(value: f64, digits: usize) -> String {
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_owned()
    };
    let scientific = format!("{:.*e}", digits - 1, value + 0.0);
    match scientific.split_once('e').and_then(|(mantissa, power)| Some((mantissa, power.parse::<i32>().ok()?))) {
        Some((_, power @ -4..6)) => {
            trimmed(&format!("{:.*}", (digits as i32 - 1 - power).max(0) as usize, value + 0.0))
        }
        Some((mantissa, power)) => format!("{}e{power}", trimmed(mantissa)),
        None => scientific,
    }
}

/// `24 B`, `1.5 MiB`. Arrays can be small, and are compared with each other, so this is finer than [`text::size`].
pub fn amount(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    format!(
        "{} {}",
        rounded(bytes as f64 / 1024f64.powi(power as i32), 3),
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}

#[derive(Default)]
pub struct Row {
    pub cells: Vec<String>,
    /// Shares of a bar, each with its colour.
    pub bar: Vec<(f64, &'static str)>,
    /// What the reader should notice.
    pub remark: String,
}

#[derive(Default)]
pub struct Page {
    pub text: String,
    pub html: String,
}

impl Page {
    fn styled(&mut self, line: &str, style: &str) {
        self.text += &format!("{line}\n");
        let marked = |(at, part)| if at % 2 == 1 { format!("<code>{}</code>", escape(part)) } else { escape(part) };
        self.html +=
            &format!("<div style=\"{style}\">{}</div>", String::from_iter(line.split('`').enumerate().map(marked)));
    }

    pub fn heading(&mut self, line: &str) {
        self.styled(line, "font-weight:bold");
    }

    pub fn line(&mut self, line: &str) {
        self.styled(line, "");
    }

    pub fn alert(&mut self, line: &str) {
        self.styled(line, &format!("color:{RED};font-weight:bold"));
    }

    pub fn preformatted(&mut self, lines: &str) {
        self.text += lines;
        self.html += &format!("<pre style=\"margin:4px 0\">{}</pre>", escape(lines));
    }

    pub fn picture(&mut self, picture: Svg, as_text: &str) {
        self.text += as_text;
        self.html += &picture.into_image();
    }

    /// Rows after the first `open` are collapsed in HTML.
    pub fn table(&mut self, header: &[&str], rows: &[Row], open: usize) {
        let plain = rows.iter().map(|row| [&row.cells[..], std::slice::from_ref(&row.remark)].concat());
        let titles = header.iter().map(|title| title.to_uppercase()).collect();
        self.text += &text::table(&Vec::from_iter([titles].into_iter().chain(plain)));
        let (first, rest) = rows.split_at(open.min(rows.len()));
        self.html += &html_table(header, first);
        if !rest.is_empty() {
            let summary = text::count(rest.len(), if first.is_empty() { "row" } else { "more row" });
            let table = html_table(header, rest);
            self.html += &format!("<details><summary style=\"cursor:pointer\">{summary}</summary>{table}</details>");
        }
    }

    pub fn into_answer(self) -> Answer {
        Answer::Report { text: self.text, html: Some(format!("<div>{}</div>", self.html)) }
    }

    pub fn into_bundle(self) -> Bundle {
        let data = json!({"text/plain": self.text.trim_end(), "text/html": format!("<div>{}</div>", self.html)});
        Bundle { data: Json::of(&data), metadata: Json::of(&json!({})) }
    }
}

fn html_table(header: &[&str], rows: &[Row]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let cell = |tag: &str, style: &str, html: &str| {
        format!("<{tag} style=\"text-align:left;padding:2px 8px;{style}\">{html}</{tag}>")
    };
    let segment = |(share, colour): &(f64, &str)| {
        let width = share.clamp(0.0, 1.0) * BAR_WIDTH;
        format!("<span style=\"display:inline-block;height:10px;width:{width:.1}px;background-color:{colour}\"></span>")
    };
    let row = |row: &Row| {
        let cells: String = row.cells.iter().map(|text| cell("td", "", &escape(text))).collect();
        let bar = cell("td", "white-space:nowrap", &row.bar.iter().map(segment).collect::<String>());
        format!("<tr>{cells}{bar}{}</tr>", cell("td", &format!("color:{RED}"), &escape(&row.remark)))
    };
    let titles: String = header.iter().chain(&["", ""]).map(|title| cell("th", "", &escape(title))).collect();
    let rows: String = rows.iter().map(row).collect();
    format!("<table style=\"margin:4px 0\"><thead><tr>{titles}</tr></thead><tbody>{rows}</tbody></table>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_significant_digits() {
        let cases =
            [(0.0, "0"), (-0.0, "0"), (100.0, "100"), (0.123456, "0.123"), (99.96, "100"), (-1.5e-7, "-1.5e-7")];
        cases.iter().for_each(|(value, text)| assert_eq!(rounded(*value, 3), *text));
        assert_eq!([rounded(12345.6, 3), rounded(2e9, 3), rounded(f64::INFINITY, 3)], ["12346", "2e9", "inf"]);
        assert_eq!([0, 1023, 3 << 19, u64::MAX].map(amount), ["0 B", "1023 B", "1.5 MiB", "1.68e7 TiB"]);
    }
}
