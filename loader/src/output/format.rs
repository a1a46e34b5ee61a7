//! The output formats, and the file names that stand for them.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputFormat {
    Folded,
    Svg,
    Pprof,
    Firefox,
    Top,
}

const ENDINGS: &[(&str, OutputFormat)] = &[
    (".folded", OutputFormat::Folded),
    (".svg", OutputFormat::Svg),
    (".pb.gz", OutputFormat::Pprof),
    (".pprof", OutputFormat::Pprof),
    (".json", OutputFormat::Firefox),
    (".txt", OutputFormat::Top),
];

impl OutputFormat {
    /// Each format, with the name that `--format` takes and its line in `--help`.
    pub const ALL: &[(Self, &str, &str)] = &[
        (Self::Folded, "folded", "One stack a line (.folded)"),
        (Self::Svg, "svg", "An interactive flame graph (.svg)"),
        (Self::Pprof, "pprof", "A profile for `ehbpf report` and `go tool pprof` (.pb.gz)"),
        (
            Self::Firefox,
            "firefox",
            "For profiler.firefox.com, with each sample's time (.json, .json.gz)",
        ),
        (Self::Top, "top", "A table of functions (.txt)"),
    ];

    /// Returns the format that a file name's ending stands for. Any ending may be followed by
    /// `.gz`.
    pub(super) fn by_ending(path: &Path) -> Option<Self> {
        let name = lowercase(path);
        let names = [&*name, name.trim_end_matches(GZIP_ENDING)];
        let fits = |ending| names.iter().any(|name| name.ends_with(ending));
        let found = ENDINGS.iter().find(|(ending, _)| fits(ending));
        found.map(|&(_, format)| format)
    }

    pub(super) fn list_endings() -> String {
        let endings: Vec<_> = ENDINGS.iter().map(|&(ending, _)| ending).collect();
        endings.join(", ")
    }

    /// Returns where the format is written when no `-o` is given.
    pub(super) fn default_path(self) -> &'static Path {
        Path::new(match self {
            Self::Folded | Self::Top => "-",
            Self::Svg => "flamegraph.svg",
            Self::Pprof => "ehbpf.pb.gz",
            Self::Firefox => "ehbpf.json.gz",
        })
    }

    pub(super) fn is_gzipped(self, path: &Path) -> bool {
        self == Self::Pprof || lowercase(path).ends_with(GZIP_ENDING)
    }

    pub(super) fn can_compare(self) -> bool {
        matches!(self, Self::Folded | Self::Svg | Self::Top)
    }
}

const GZIP_ENDING: &str = ".gz";

fn lowercase(path: &Path) -> String {
    path.to_string_lossy().to_lowercase()
}
