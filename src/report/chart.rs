//! Draws a figure against the step, as inline SVG.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::html::{element, escape};

const LINES: [RGBColor; 10] = [
    RGBColor(37, 99, 235),
    RGBColor(234, 88, 12),
    RGBColor(22, 163, 74),
    RGBColor(190, 24, 93),
    RGBColor(124, 58, 237),
    RGBColor(8, 145, 178),
    RGBColor(161, 98, 7),
    RGBColor(15, 23, 42),
    RGBColor(244, 114, 182),
    RGBColor(132, 204, 22),
];
const LIMIT: RGBColor = RGBColor(88, 97, 115);
const MARK: RGBColor = RGBColor(194, 65, 12);
const RULE: RGBColor = RGBColor(236, 238, 241);
const FONT: (&str, u32) = ("sans-serif", 15);
const MOST_DOTS: usize = 40;
/// Marks closer than this share of the width have one label.
const LABEL_ROOM: f64 = 0.04;

pub type Point = (f64, f64);

#[derive(Default)]
pub struct Chart<'c> {
    pub caption: &'c str,
    /// Each has the colour of its place, and may be empty.
    pub lines: &'c [Vec<Point>],
    /// The limit's line. With one, the chart is wide and starts from zero.
    pub limit: &'c [Point],
    /// Marked points, which are numbered from 1.
    pub marks: &'c [Point],
}

impl Chart<'_> {
    pub fn figure(&self) -> Result<String> {
        let all = || self.lines.iter().flatten().chain(self.limit).chain(self.marks);
        let last = all().map(|point| point.0).fold(2.0, f64::max);
        let (low, high) = all()
            .fold((f64::MAX, f64::MIN), |(low, high), point| (low.min(point.1), high.max(point.1)));
        let is_wide = !self.limit.is_empty();
        let margin = (0.06 * (high - low)).max(1e-3 * high.abs()).max(1e-9);
        let (size, heights) = if is_wide {
            ((1040, 320), 0.0..1.15 * high + margin)
        } else {
            ((400, 240), low - margin..high + margin)
        };
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(24)
                .x_label_area_size(24)
                .y_label_area_size(52)
                .build_cartesian_2d(-0.01 * last..1.01 * last, heights)?;
            let ticks = if is_wide { 10 } else { 5 };
            chart
                .configure_mesh()
                .x_labels(ticks.min(last as usize + 1))
                .y_labels(6)
                .max_light_lines(0)
                .bold_line_style(RULE)
                .axis_style(RULE)
                .label_style(FONT.into_font().color(&LIMIT))
                .x_label_formatter(&tick)
                .y_label_formatter(&tick)
                .draw()?;
            chart.draw_series(DashedLineSeries::new(
                self.limit.to_vec(),
                6,
                4,
                LIMIT.stroke_width(2),
            ))?;
            for (points, colour) in self.lines.iter().zip(LINES.iter().cycle()) {
                let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2));
                chart.draw_series(line.point_size(if points.len() <= MOST_DOTS {
                    3
                } else {
                    0
                }))?;
            }
            chart.draw_series(
                self.marks.iter().map(|&mark| TriangleMarker::new(mark, 7, MARK.filled())),
            )?;
            let style = FONT.into_font().color(&MARK).pos(Pos::new(HPos::Left, VPos::Bottom));
            chart.draw_series(self.labels(last).into_iter().map(|(at, label)| {
                EmptyElement::at(at) + Text::new(label, (-4, -10), style.clone())
            }))?;
            area.present()?;
        }
        Ok(format!("<figure>{}{svg}</figure>\n", element("figcaption", self.caption)))
    }

    fn labels(&self, last: f64) -> Vec<(Point, String)> {
        let mut groups: Vec<(Point, usize, usize)> = Vec::new();
        for (number, &mark) in (1..).zip(self.marks) {
            match groups.last_mut() {
                Some((at, _, end)) if (mark.0 - at.0).abs() < LABEL_ROOM * last => *end = number,
                _ => groups.push((mark, number, number)),
            }
        }
        let label = |(at, start, end)| {
            (at, if start == end { format!("{start}") } else { format!("{start}–{end}") })
        };
        groups.into_iter().map(label).collect()
    }
}

/// A list item that names the line at this place.
pub fn legend_entry(index: usize, name: &str) -> String {
    let RGBColor(red, green, blue) = LINES[index % LINES.len()];
    format!("<li style=\"border-color: rgb({red} {green} {blue})\">{}</li>", escape(name))
}

fn tick(&value: &f64) -> String {
    let plain = |value: f64| format!("{}", (value * 1e6).round() / 1e6 + 0.0);
    match value.abs() {
        ..1e-12 => "0".to_owned(),
        ..1e-3 | 1e9.. => format!("{value:.1e}"),
        1e6.. => plain(value / 1e6) + "M",
        1e4.. => plain(value / 1e3) + "k",
        _ => plain(value),
    }
}
