//! Parses durations and sizes as people type them.
//!
//! `humantime` is not used for durations because it refuses a bare number of seconds, such as `30`.

use std::time::Duration;

/// Parses a duration such as `30`, `30s`, `500ms`, `1.5m` or `2h`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = split(text).ok_or("expected a time such as 30, 30s, 500ms or 2m")?;
    let seconds = match &*unit {
        "us" | "µs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return Err(format!("unknown unit `{unit}`; use ms, s, m, h or d")),
    };
    Duration::try_from_secs_f64(number * seconds).map_err(|_| "the time is too long".to_owned())
}

/// Parses a size such as `65536`, `512K`, `64M`, `64MB` or `1GiB`. Every unit is a power of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = split(text).ok_or("expected a size such as 64M or 1G")?;
    let shift = match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => 0,
        "k" => 10,
        "m" => 20,
        "g" => 30,
        _ => return Err(format!("unknown unit `{unit}`; use K, M or G")),
    };
    Ok((number * (1u64 << shift) as f64) as u64)
}

fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations() {
        for (text, millis) in
            [("30", 30_000), ("30s", 30_000), ("500ms", 500), ("1.5m", 90_000), ("2 H", 7_200_000)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "s", "-1", "3 days", "1e400", &"9".repeat(30)] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn reads_sizes() {
        for (text, bytes) in
            [("4096", 4096), ("512k", 512 << 10), ("64MB", 64 << 20), ("1.5 GiB", 3 << 29)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        assert!(size("12 pages").is_err());
    }
}
