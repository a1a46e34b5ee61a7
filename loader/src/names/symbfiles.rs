//! Matches the files of `--symbfile` to the modules of a profile.

use std::path::PathBuf;

use ehbpf_symbolize::{Error, Frame, Symbfile};

use crate::profile::Module;

pub struct Symbfiles(Vec<GivenSymbfile>);

struct GivenSymbfile {
    path: PathBuf,
    symbfile: Symbfile,
    /// The module that the symbfile is assumed to describe, though neither its build ID nor its
    /// name says so.
    assumed_for: Option<PathBuf>,
    is_used: bool,
}

impl GivenSymbfile {
    /// Returns whether the symbfile describes this module. A build ID decides, but only our own
    /// symbfiles have one. Otherwise the file's name decides.
    fn fits(&self, module: &Module) -> bool {
        if let Some(id) = self.symbfile.build_id() {
            return id == module.build_id;
        }
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.strip_suffix(".symbfile").unwrap_or(&name);
        let without_kind =
            [".ranges", ".retpads", ".return-pads"].map(|kind| name.strip_suffix(kind));
        let stem = without_kind.into_iter().flatten().next().unwrap_or(name);
        stem == module.short_name()
            || stem == module.build_id_hex()
            || self.assumed_for.as_ref() == Some(&module.path)
    }
}

impl Symbfiles {
    pub fn open(paths: &[PathBuf]) -> Result<Self, Error> {
        let open = |path: &PathBuf| {
            Ok(GivenSymbfile {
                path: path.clone(),
                symbfile: Symbfile::open(path)?,
                assumed_for: None,
                is_used: false,
            })
        };
        paths.iter().map(open).collect::<Result<_, _>>().map(Self)
    }

    /// If `modules` has exactly one executable, assumes that each symbfile with no build ID and no
    /// matching name describes it. Returns a warning for each such symbfile.
    pub fn assume_executable(&mut self, modules: &[&Module]) -> Vec<String> {
        let executables = modules.iter().filter(|module| !module.short_name().contains(".so"));
        let [executable] = Vec::from_iter(executables)[..] else {
            return Vec::new();
        };
        let is_stray = |entry: &&mut GivenSymbfile| {
            entry.symbfile.build_id().is_none() && !modules.iter().any(|module| entry.fits(module))
        };
        let assume = |entry: &mut GivenSymbfile| {
            entry.assumed_for = Some(executable.path.clone());
            format!(
                "{} has no build ID: taking it for {}",
                entry.path.display(),
                executable.path.display()
            )
        };
        self.0.iter_mut().filter(is_stray).map(assume).collect()
    }

    /// Returns a function that looks an address up in the symbfiles of `module`, if it has any.
    pub fn of(&mut self, module: &Module) -> Option<impl Fn(u64) -> Vec<Frame> + use<'_>> {
        let mut fitting = Vec::new();
        for entry in self.0.iter_mut().filter(|entry| entry.fits(module)) {
            entry.is_used = true;
            fitting.push(&entry.symbfile);
        }
        (!fitting.is_empty()).then_some(move |address| {
            let mut answers = fitting.iter().map(|symbfile| symbfile.lookup(address));
            answers.find(|frames| !frames.is_empty()).unwrap_or_default()
        })
    }

    /// Returns a warning for each symbfile that has matched no module.
    pub fn unused(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter(|entry| !entry.is_used).map(|entry| {
            let cause = match entry.symbfile.build_id() {
                Some(_) => "no profiled binary has its build ID",
                None => "it has no build ID, so name it after its binary: NAME.symbfile",
            };
            format!("skipped {}: {cause}", entry.path.display())
        })
    }
}
