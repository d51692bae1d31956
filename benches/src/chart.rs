//! The headline cases as an SVG bar chart.

use crate::Row;

const LABELS: f64 = 200.0;
const BARS: f64 = 440.0;
const ROW: usize = 30;
const STOCK: &str = "#a6acb3";
const OURS: &str = "#c4491d";

pub fn draw(rows: &[&Row]) -> String {
    let longest = rows.iter().map(|row| row.time.stock.max(row.time.ours)).fold(0.0, f64::max);
    let height = (rows.len() + 1) * ROW + 10;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(
            r#"<text x="{LABELS}" y="18">CPU nanoseconds per request: <tspan fill="{STOCK}">■</tspan> stock <tspan fill="{OURS}">■</tspan> qedr-rs</text>"#
        ),
    ];
    for (index, Row { case, time, .. }) in rows.iter().enumerate() {
        let top = (index + 1) * ROW;
        lines.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LABELS - 8.0,
            top + 16,
            case.name
        ));
        for (y, cost, colour) in [(top, time.stock, STOCK), (top + 12, time.ours, OURS)] {
            let width = BARS * cost / longest;
            lines.push(format!(
                r#"<rect x="{LABELS}" y="{y}" width="{width:.1}" height="11" fill="{colour}"/><text x="{:.1}" y="{}" font-size="10">{cost:.1}</text>"#,
                LABELS + width + 4.0,
                y + 9,
            ));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
