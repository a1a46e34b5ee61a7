//! The time span that an agent's file covers, as encoded in its name:
//! `ehbpf-20260301T120000.250Z-15s.pb.gz`.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const PREFIX: &str = "ehbpf-";
const ENDING: &str = "s.pb.gz";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileSpan {
    pub start: SystemTime,
    pub duration: Duration,
}

impl FileSpan {
    /// The precision of the duration in a file name, which is rounded to the nearest second.
    const SLACK: Duration = Duration::from_secs(1);

    /// Parses a file's name. Returns `None` unless an agent would have written exactly that name.
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let (time, seconds) = name.strip_prefix(PREFIX)?.strip_suffix(ENDING)?.split_once('-')?;
        let mut time = Some(time).filter(|time| time.is_ascii() && time.len() > 13)?.to_owned();
        for (index, separator) in [(13, ':'), (11, ':'), (6, '-'), (4, '-')] {
            time.insert(index, separator);
        }
        let span = Self {
            start: humantime::parse_rfc3339(&time).ok()?,
            duration: Duration::from_secs(seconds.parse::<u32>().ok()?.into()),
        };
        (span.file_name() == name).then_some(span)
    }

    /// Returns the file name for this span. Such names sort by time.
    pub fn file_name(self) -> String {
        let Self { start, duration } = self.rounded();
        let time = humantime::format_rfc3339_millis(start).to_string().replace(['-', ':'], "");
        format!("{PREFIX}{time}-{}{ENDING}", duration.as_secs())
    }

    /// Returns the span rounded as in its file name.
    pub fn rounded(self) -> Self {
        let millis = self.start.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self {
            start: UNIX_EPOCH + Duration::from_millis(millis as u64),
            duration: Duration::from_secs((self.duration + Self::SLACK / 2).as_secs()),
        }
    }

    /// Returns a time that no sample in the file is later than.
    pub fn latest(self) -> SystemTime {
        self.start + self.duration + Self::SLACK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_read() {
        let start = UNIX_EPOCH + Duration::from_micros(1_772_366_400_250_700);
        let span = FileSpan { start, duration: Duration::from_millis(14_990) };
        assert_eq!(span.file_name(), "ehbpf-20260301T120000.250Z-15s.pb.gz");
        assert_eq!(
            FileSpan::of_file(&Path::new("/a").join(span.file_name())),
            Some(span.rounded())
        );
        for name in [
            "ehbpf.pb.gz",
            "ehbpf-1-15s.pb.gz",
            "ehbpf-20260301T120000Z-15s.pb.gz",
            "ehbpf-2026ö301T120000.250Z-15s.pb.gz",
            "ehbpf-20260301T120000.250Z-15s.pb.gz.keep",
        ] {
            assert_eq!(FileSpan::of_file(Path::new(name)), None, "{name}");
        }
    }
}
