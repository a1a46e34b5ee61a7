//! The chart of BPF time per sample.

use std::fmt::Write;

use anyhow::Result;

use super::bpf_time::WorkloadResults;

const WIDTH: usize = 760;
const LABEL_WIDTH: usize = 200;
const LONGEST_BAR: f64 = 450.0;
const ROW_HEIGHT: usize = 42;
const TOP: usize = 56;
const THEIRS: &str = "#a8b0ba";
const OURS: &str = "#e2582b";

pub fn svg(rows: &[WorkloadResults]) -> Result<String> {
    let rows: Vec<&WorkloadResults> =
        rows.iter().filter(|row| !row.frame_pointers.0.is_empty()).collect();
    let times = |row: &WorkloadResults| [row.frame_pointers.median(), row.ours[0].median()];
    let longest = rows.iter().flat_map(|row| times(row)).fold(1.0, f64::max);
    let height = TOP + ROW_HEIGHT * rows.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="15" font-weight="bold">BPF time per sample (shorter is better)</text>
<rect x="{LABEL_WIDTH}" y="33" width="12" height="12" fill="{THEIRS}"/><text x="218" y="44">frame pointers (bpf_get_stackid)</text>
<rect x="460" y="33" width="12" height="12" fill="{OURS}"/><text x="478" y="44">ehbpf</text>
"##
    );
    for (index, row) in rows.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * index;
        writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{}, {} Hz, {} frames</text>"#,
            LABEL_WIDTH - 8,
            y + 21,
            row.name,
            row.frequency,
            row.depth
        )?;
        for ((time, colour), y) in times(row).into_iter().zip([THEIRS, OURS]).zip([y, y + 17]) {
            let width = (time / longest * LONGEST_BAR) as usize;
            write!(
                svg,
                r#"<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="15" fill="{colour}"/>"#
            )?;
            writeln!(
                svg,
                r#"<text x="{}" y="{}">{:.1} µs</text>"#,
                LABEL_WIDTH + width + 6,
                y + 12,
                time / 1e3
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}
