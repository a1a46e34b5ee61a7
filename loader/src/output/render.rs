//! Renders one profile in any of the formats, which share the work of labelling its stacks.

use std::cell::OnceCell;
use std::io::{self, Write};

use super::stacks::NamedStacks;
use super::{Baseline, OutputFormat, firefox, folded, pprof, svg, top};
use crate::profile::Profile;

pub(crate) struct Renderer<'a> {
    profile: &'a Profile,
    baseline: Option<Baseline<'a>>,
    stacks: OnceCell<NamedStacks>,
}

impl<'a> Renderer<'a> {
    pub fn new(profile: &'a Profile, baseline: Option<Baseline<'a>>) -> Self {
        Self { profile, baseline, stacks: OnceCell::new() }
    }

    pub fn write(&self, format: OutputFormat, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.profile;
        let stacks = || self.stacks.get_or_init(|| NamedStacks::new(profile, self.baseline));
        match format {
            OutputFormat::Folded => folded::write(stacks(), out),
            OutputFormat::Svg => svg::write(profile, stacks(), out),
            OutputFormat::Top => top::write(profile, stacks(), out),
            OutputFormat::Pprof => out.write_all(&pprof::encode(profile)),
            OutputFormat::Firefox => firefox::write(profile, out),
        }
    }
}
