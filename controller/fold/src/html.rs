//! Hosts' text as HTML. It stays text, and takes its colours from the page, so it suits light and dark themes.

pub use tpukernel_base::text::escape;

/// Readable on both white and black. Black and white themselves follow the theme.
const COLOURS: [&str; 8] = ["inherit", "#e75c58", "#00a250", "#c99700", "#208ffb", "#d160c4", "#2aa9ab", "inherit"];
/// Lines up with the plain text around it in JupyterLab, and changes nothing elsewhere.
const LIKE_PLAIN_TEXT: &str = "font-size:var(--jp-code-font-size);line-height:var(--jp-code-line-height);\
                               padding-left:calc(.6*var(--jp-code-font-size))";

/// Opens a collapsed block. It needs no script, so it works in Colab and in a notebook that is not trusted.
pub fn details(summary: &str) -> String {
    format!("<details><summary style=\"cursor:pointer;opacity:.7;{LIKE_PLAIN_TEXT}\">{}</summary>", escape(summary))
}

pub fn image(mime_type: &str, base64: &str) -> String {
    format!("<img src=\"data:{mime_type};base64,{}\">", escape(base64.trim()))
}

/// Preformatted text, with its ANSI colours.
pub fn pre(text: &str) -> String {
    let mut html = format!("<pre style=\"margin:0;white-space:pre-wrap;{LIKE_PLAIN_TEXT}\">");
    let (mut colour, mut bold) = (0, false);
    for (index, part) in text.trim_end_matches('\n').split("\x1b[").enumerate() {
        let end = part.find(|c: char| c.is_ascii_alphabetic()).filter(|_| index > 0);
        let (codes, text) = part.split_at(end.map_or(0, |end| end + 1));
        let mut codes = codes.strip_suffix('m').into_iter().flat_map(|codes| codes.split(';'));
        while let Some(code) = codes.next() {
            match code.parse().unwrap_or(0) {
                0 => (colour, bold) = (0, false),
                code @ (1 | 22) => bold = code == 1,
                code @ (30..=37 | 90..=97) => colour = code % 10,
                39 => colour = 0,
                // 256-colour and RGB forms: skip their arguments.
                38 | 48 => drop(if codes.next() == Some("5") { codes.next() } else { codes.nth(2) }),
                _ => {}
            }
        }
        if colour == 0 && !bold {
            html += &escape(text);
        } else {
            let weight = if bold { ";font-weight:bold" } else { "" };
            html += &format!("<span style=\"color:{}{weight}\">{}</span>", COLOURS[colour], escape(text));
        }
    }
    html + "</pre>"
}
