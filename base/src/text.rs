//! Small pieces of wording.

use std::time::Duration;

/// `1 host`, `1,024 hosts`
pub fn count(number: usize, noun: &str) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} {noun}{}", groups.join(","), if number == 1 { "" } else { "s" })
}

/// `42s`, `3m07s`, `2h05m`, `3d04h`
pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{:02}h", s / 86400, s % 86400 / 3600),
    }
}

/// `2026-03-01 14:05:09 UTC`, from seconds since 1970.
pub fn utc(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|seconds| chrono::DateTime::from_timestamp(seconds, 0));
    time.unwrap_or_default().format("%F %T UTC").to_string()
}

/// `512 KiB`, `37 MiB`, `1.5 GiB`
pub fn size(bytes: u64) -> String {
    match bytes {
        b if b < 1 << 20 => format!("{} KiB", b.div_ceil(1024)),
        b if b < 1 << 30 => format!("{} MiB", b >> 20),
        b => format!("{:.1} GiB", b as f64 / f64::from(1 << 30)),
    }
}

/// `12 MiB of 57 MiB, 3 MiB/s, 15s left`
pub fn transfer(done: u64, total: u64, bytes_a_second: f64) -> String {
    let left = Duration::try_from_secs_f64(total.saturating_sub(done) as f64 / bytes_a_second);
    let pace = left.map(|left| format!(", {}/s, {} left", size(bytes_a_second as u64), duration(left)));
    format!("{} of {}{}", size(done), size(total), pace.unwrap_or_default())
}

/// Text that stays text in HTML and SVG.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

/// One character, as high as a share from 0 to 1.
pub fn bar(share: f64) -> char {
    ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((share * 8.0) as usize).min(7)]
}

pub fn last_lines(text: &str, lines: usize) -> &str {
    let text = text.trim_end();
    text.rmatch_indices('\n').nth(lines.saturating_sub(1)).map_or(text, |(at, _)| &text[at + 1..])
}

pub fn indent(text: &str) -> String {
    text.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}

/// Rows as left-aligned columns, each line ended.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// The text of a file that a user saved: UTF-8, or the UTF-16 that its byte-order mark names, as PowerShell's `>`
/// writes it. `None` if it is neither.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then(|| text.into_owned())
}
