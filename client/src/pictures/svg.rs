//! A drawing, as an image. Jupyter removes inline SVG from a notebook that is not trusted, and keeps images.
//!
//! An image can't see the theme, so it has no background, and its text is a grey that reads on white and on black.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tpukernel_base::text::escape;

use super::GREY;

#[derive(Clone, Copy)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

#[derive(Clone, Copy)]
pub struct Area {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

impl Area {
    pub fn right(&self) -> f64 {
        self.x + self.width
    }

    pub fn bottom(&self) -> f64 {
        self.y + self.height
    }

    /// The part between these shares of its width, and of its height.
    pub fn part(&self, (left, right): (f64, f64), (top, bottom): (f64, f64)) -> Self {
        let (width, height) = ((right - left) * self.width, (bottom - top) * self.height);
        Self { x: self.x + left * self.width, y: self.y + top * self.height, width, height }
    }

    fn attributes(&self) -> String {
        let Self { x, y, width, height } = self;
        format!("x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{height:.1}'")
    }
}

pub struct Svg {
    size: (f64, f64),
    description: String,
    body: String,
}

impl Svg {
    pub const LINE: f64 = 13.0;
    /// About how wide a digit is.
    pub const DIGIT: f64 = 7.0;

    pub fn new(width: f64, height: f64, description: &str) -> Self {
        Self { size: (width, height), description: description.into(), body: String::new() }
    }

    /// `markup` must hold nobody's text.
    pub fn add(&mut self, markup: &str) {
        self.body += markup;
    }

    pub fn text(&mut self, at: (f64, f64), anchor: Anchor, text: &str) {
        self.coloured_text(at, anchor, text, GREY);
    }

    /// `y` is the middle of the line.
    pub fn coloured_text(&mut self, (x, y): (f64, f64), anchor: Anchor, text: &str, colour: &str) {
        let anchor = ["start", "middle", "end"][anchor as usize];
        // One control character would make the whole image unreadable.
        let text = escape(&text.replace(char::is_control, " "));
        self.body +=
            &format!("<text x='{x:.1}' y='{:.1}' text-anchor='{anchor}' fill='{colour}'>{text}</text>", y + 4.0);
    }

    pub fn fill(&mut self, area: Area, colour: &str, title: &str) {
        self.body += &format!("<rect {} fill='{colour}'><title>{}</title></rect>", area.attributes(), escape(title));
    }

    pub fn frame(&mut self, area: Area) {
        self.body += &format!("<rect {} fill='none' stroke='{GREY}' stroke-opacity='.5'/>", area.attributes());
    }

    /// Labels both ends of the bottom edge.
    pub fn label_bottom(&mut self, area: Area, left: &str, right: &str) {
        self.text((area.x, area.bottom() + 10.0), Anchor::Start, left);
        self.text((area.right(), area.bottom() + 10.0), Anchor::End, right);
    }

    /// Labels both ends of the left edge.
    pub fn label_left(&mut self, area: Area, top: &str, bottom: &str) {
        self.text((area.x - 4.0, area.y + 5.0), Anchor::End, top);
        self.text((area.x - 4.0, area.bottom() - 5.0), Anchor::End, bottom);
    }

    pub fn into_image(self) -> String {
        let Self { size: (width, height), description, body } = self;
        let svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
             font-family='sans-serif' font-size='11'>{body}</svg>"
        );
        let (description, data) = (escape(&description), BASE64_STANDARD.encode(svg));
        format!(
            "<img alt=\"{description}\" style=\"margin:4px 0;vertical-align:top\" src=\"data:image/svg+xml;base64,{data}\">"
        )
    }
}
