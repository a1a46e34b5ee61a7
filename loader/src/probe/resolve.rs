//! Finds the sites of probes, and groups them into points.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_elf::ElfAddress;
use ehbpf_runtime::layout::Spec;
use indexmap::IndexMap;

use super::functions::Functions;
use super::names::{check_limit, glob_matches, suggest};
use super::returns::Steps;
use super::usdt::{Note, Notes};
use super::{
    Arguments, Point, Probe, ProbeKind, ProbeSite, ProbedFile, TargetFiles, kernel, types,
};

/// The most call sites of one file that a USDT probe may have.
const MAX_USDT_SITES: usize = 10_000;

#[derive(Default)]
pub struct Resolved {
    /// The points, in the order of their probes. Each probe has at least one.
    pub points: Vec<Point>,
    pub warnings: Vec<String>,
}

pub(super) type Sites = Vec<(ProbeSite, Option<Spec>)>;

/// Finds the points of each probe. An error names the probe that caused it. Only kernel probes need
/// privileges here.
pub fn resolve(
    probes: &[Probe],
    target_files: &TargetFiles,
    arguments: &Arguments,
) -> Result<Resolved> {
    let mut resolved = Resolved::default();
    for (index, probe) in probes.iter().enumerate() {
        let mut search =
            SiteSearch { target_files, arguments, kind: probe.kind(), warnings: Vec::new() };
        let sites = search.sites(probe).with_context(|| probe.to_string())?;
        let mut groups: IndexMap<_, Vec<ProbeSite>> = IndexMap::new();
        for (site, kind, spec) in sites {
            // Each tracepoint is already an event of its own, so tracepoints are never grouped.
            let tracepoint = if let ProbeSite::Tracepoint(id) = site { Some(id) } else { None };
            groups.entry((kind, spec, tracepoint)).or_default().push(site);
        }
        let point = |((kind, spec, _), sites)| Point { probe: index, kind, sites, spec };
        resolved.points.extend(groups.into_iter().map(point));
        search.warnings.dedup();
        resolved.warnings.extend(search.warnings.iter().map(|text| format!("{probe}: {text}")));
    }
    Ok(resolved)
}

struct SiteSearch<'a> {
    target_files: &'a TargetFiles,
    arguments: &'a Arguments,
    kind: ProbeKind,
    warnings: Vec<String>,
}

impl SiteSearch<'_> {
    fn sites(&mut self, probe: &Probe) -> Result<Vec<(ProbeSite, ProbeKind, Option<Spec>)>> {
        self.arguments.check(self.kind)?;
        let sites = match probe {
            Probe::Uprobe { path, function } => {
                self.in_files(path, |search, file| search.entries(file, function))?.concat()
            }
            Probe::Uretprobe { path, function } => {
                let mut steps = Steps::default();
                self.in_files(path, |search, file| search.add_calls(file, function, &mut steps))?;
                let sites = steps.into_sites();
                return Ok(sites
                    .map(|(site, step, spec)| (site, ProbeKind::Step(step), spec))
                    .collect());
            }
            Probe::Usdt { path, provider, name } => {
                self.in_files(path, |search, file| search.usdt(file, provider, name))?.concat()
            }
            Probe::Tracepoint { group, name } => kernel::tracepoints(group, name, self.arguments)?,
            Probe::Kprobe { function } => kernel::functions(function, self.arguments)?,
        };
        Ok(sites.into_iter().map(|(site, spec)| (site, self.kind, spec)).collect())
    }

    /// Calls `find` for each file that `path` refers to. A failure in some files is only a warning,
    /// since they may lack what the others have.
    fn in_files<T>(
        &mut self,
        path: &Path,
        mut find: impl FnMut(&mut Self, &Arc<ProbedFile>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let files = self.target_files.find(path)?;
        let (mut sites, mut errors) = (Vec::new(), Vec::new());
        let mut find = |file: ProbedFile| {
            ensure!(
                file.arch == Arch::HOST,
                "{} is built for {}, and this machine is {}",
                file.path.display(),
                file.arch,
                Arch::HOST
            );
            find(self, &Arc::new(file))
        };
        for file in files {
            match find(file) {
                Ok(found) => sites.push(found),
                Err(error) => errors.push(error),
            }
        }
        if sites.is_empty() {
            return Err(errors.swap_remove(0));
        }
        self.warnings.extend(errors.iter().map(|error| format!("{error:#}")));
        Ok(sites)
    }

    fn entries(&mut self, file: &Arc<ProbedFile>, wanted: &str) -> Result<Sites> {
        let mut functions = Functions::read(file, &self.target_files.options);
        let addresses = functions.find(wanted)?;
        self.warnings.append(&mut functions.warnings);
        let is_weighted = matches!(self.arguments, Arguments::Weight(_));
        let start = |&address: &u64| is_weighted.then(|| functions.entered_at(address))?;
        let starts: Vec<_> = addresses.iter().map(start).collect();
        let specs = types::specs(file, &mut functions, &starts, self.kind, self.arguments)?;
        let site = |(address, spec)| {
            let offset = file.offset(ElfAddress(address))?;
            Ok((ProbeSite::Instruction { file: file.clone(), offset, semaphore: None }, spec))
        };
        addresses.into_iter().zip(specs).map(site).collect()
    }

    fn add_calls(&mut self, file: &Arc<ProbedFile>, wanted: &str, steps: &mut Steps) -> Result<()> {
        let mut functions = Functions::read(file, &self.target_files.options);
        let starts = functions.starts(wanted)?;
        let known: Vec<_> = starts.iter().copied().map(Some).collect();
        let specs = types::specs(file, &mut functions, &known, self.kind, self.arguments)?;
        self.warnings.append(&mut functions.warnings);
        let left_out = steps.add(file, &starts, &specs, self.target_files)?;
        self.warnings.extend((left_out > 0).then(|| {
            format!("the kernel can't probe the first instruction of {left_out} of its functions")
        }));
        Ok(())
    }

    fn usdt(&mut self, file: &Arc<ProbedFile>, provider: &str, name: &str) -> Result<Sites> {
        let mut notes = Notes::read(file, &self.target_files.options)?;
        self.warnings.append(&mut notes.warnings);
        let matching = |name: &str| -> Vec<&Note> {
            let is_match =
                |n: &&Note| glob_matches(provider, &n.provider) && glob_matches(name, &n.name);
            notes.sites.iter().filter(is_match).collect()
        };
        // DTrace's provider files, and so most manuals, write `gc-start` for `gc__start`.
        let mut matches = matching(name);
        if matches.is_empty() {
            matches = matching(&name.replace('-', "__"));
        }
        if matches.is_empty() {
            let path = file.path.display();
            ensure!(!notes.sites.is_empty(), "{path} has no USDT probes");
            let names: BTreeSet<_> =
                notes.sites.iter().map(|note| format!("{}:{}", note.provider, note.name)).collect();
            let nearest = suggest(&format!("{provider}:{name}"), names);
            bail!("{path} has no such probe (`ehbpf probes` lists them){nearest}");
        }
        check_limit(matches.len(), MAX_USDT_SITES, "call sites")?;
        let mut sites = Vec::new();
        for note in matches {
            let spec = match (*self.arguments != Arguments::None).then(|| notes.arguments(note)) {
                Some(Ok(all)) => self.arguments.select(&all)?,
                Some(Err(error)) => {
                    let address = note.address;
                    self.warnings.push(format!("no arguments are read at {address:#x}: {error:#}"));
                    None
                }
                None => None,
            };
            let (offset, semaphore) =
                (file.offset(ElfAddress(note.address))?, notes.semaphore_offset(note)?);
            sites.push((ProbeSite::Instruction { file: file.clone(), offset, semaphore }, spec));
        }
        Ok(sites)
    }
}
