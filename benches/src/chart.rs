//! The headline cases as an SVG bar chart.

use crate::Row;

const LABELS: f64 = 200.0;
const BARS: f64 = 440.0;
const BAR: usize = 12;
const ROW: usize = 3 * BAR + 6;
const STOCK: &str = "#a6acb3";
const STOCK_DOORBELLS: &str = "#e8a33d";
const SHORTCUTS: &str = "#c4491d";

fn bars(row: &Row) -> [(f64, &'static str); 3] {
    [
        (row.time.stock, STOCK),
        (row.with_stock_doorbells, STOCK_DOORBELLS),
        (row.time.ours, SHORTCUTS),
    ]
}

pub fn draw(rows: &[&Row]) -> String {
    let longest = rows.iter().flat_map(|row| bars(row)).map(|(cost, _)| cost).fold(0.0, f64::max);
    let height = (rows.len() + 1) * ROW + 10;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(r#"<text x="{LABELS}" y="16">CPU nanoseconds per request</text>"#),
        format!(
            r#"<text x="{LABELS}" y="32"><tspan fill="{STOCK}">■</tspan> stock <tspan fill="{STOCK_DOORBELLS}">■</tspan> qedr-rs <tspan fill="{SHORTCUTS}">■</tspan> qedr-rs on a card that has passed the self-test</text>"#
        ),
    ];
    for (index, row) in rows.iter().enumerate() {
        let top = (index + 1) * ROW;
        lines.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LABELS - 8.0,
            top + 22,
            row.case.name
        ));
        for ((cost, colour), y) in bars(row).into_iter().zip((top..).step_by(BAR)) {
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
