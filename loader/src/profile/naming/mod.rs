//! Gives a profile's locations their names, one module at a time.

mod by_build_id;
mod saved;

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ehbpf_compiler::elf::Headers;
use ehbpf_symbolize::{Binary, Options, Symbolizer, Vmlinux, demangle};

use super::symbfiles::Symbfiles;
use super::{
    DebugFileArgs, Frame, Location, LocationId, Module, ModuleId, ModuleKind, NO_ADDRESS, Profile,
    Segment, kernel_offset,
};
use crate::kernel::{Symbol, Symbols};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct NamingArgs {
    /// Leave out inlined frames
    #[arg(long)]
    pub no_inlines: bool,

    /// Keep the raw addresses of files, for a later `report` to name
    #[arg(long)]
    pub no_symbols: bool,

    #[command(flatten)]
    pub debug_files: DebugFileArgs,

    /// The kernel's image with debug information, for its inlined frames, files and lines
    #[arg(long, value_name = "FILE")]
    pub vmlinux: Option<PathBuf>,

    /// Names for a binary, as `ehbpf symbols` writes them; may be repeated
    #[arg(long = "symbfile", value_name = "FILE")]
    pub symbfiles: Vec<PathBuf>,
}

/// Each call names all the locations that a module has so far. What can't be read is a warning.
pub struct Namer {
    options: Options,
    no_symbols: bool,
    vmlinux: Option<PathBuf>,
    /// Whether all its profiles are of the running kernel, one after another. The kernel's image
    /// is large, so it is then not looked for, and one that is given is opened once.
    pub is_continuous: bool,
    kept_vmlinux: Option<Vmlinux>,
    symbfiles: Symbfiles,
    warnings: Vec<String>,
}

impl Namer {
    /// Fails if a file that the user named can't be read.
    pub fn new(args: &NamingArgs) -> Result<Self> {
        let mut options = args.debug_files.options();
        options.inlines = !args.no_inlines && !args.no_symbols;
        options.debuginfod.take_if(|_| args.no_symbols);
        args.vmlinux.as_ref().map(Binary::open).transpose().context("--vmlinux")?;
        Ok(Self {
            options,
            no_symbols: args.no_symbols,
            vmlinux: args.vmlinux.clone(),
            is_continuous: false,
            kept_vmlinux: None,
            symbfiles: Symbfiles::open(&args.symbfiles).context("--symbfile")?,
            warnings: args.debug_files.warnings().collect(),
        })
    }

    /// Refuses a `--vmlinux` that is not the kernel with this build ID.
    pub fn check_vmlinux(&self, build_id: &[u8]) -> Result<()> {
        self.given_vmlinux(build_id).map(drop)
    }

    /// The image from `--vmlinux`. It is placed at 0, so that it takes offsets from `_text`.
    fn given_vmlinux(&self, build_id: &[u8]) -> Result<Option<Vmlinux>> {
        let build_id = Some(build_id).filter(|id| !id.is_empty());
        let open = |path| Vmlinux::open(path, build_id, 0, &self.options);
        self.vmlinux.as_ref().map(open).transpose().context("--vmlinux")
    }

    /// The warnings since the last call. They are not yet safe for a terminal.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings.extend(self.symbfiles.unused());
        self.take_file_warnings()
    }

    /// Takes the warnings about files, while more profiles are to come that a symbfile may yet fit.
    pub fn take_file_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    fn warn(&mut self, warnings: Vec<ehbpf_symbolize::Error>) {
        self.warnings.extend(warnings.iter().map(ToString::to_string));
    }

    /// Names a module from a binary that is known to be the right one, such as the vDSO's image.
    pub fn name_binary(&mut self, profile: &mut Profile, module: ModuleId, binary: Binary) {
        self.name_with(profile, module, &mut Symbolizer::new(binary, &self.options));
    }

    pub fn name_with(
        &mut self,
        profile: &mut Profile,
        module: ModuleId,
        symbolizer: &mut Symbolizer,
    ) {
        // Only a file can be named later.
        let named_later = self.no_symbols && profile[module].kind == ModuleKind::File;
        // Neighbours often have the same answer.
        let (mut frames, mut until) = (Box::default(), 0);
        for location in by_address(profile, module) {
            let address = profile[location].address;
            if !named_later {
                if address >= until {
                    let found;
                    (found, until) = symbolizer.lookup_run(address);
                    frames = intern_frames(profile, &found);
                }
                improve_frames(profile, location, frames.clone());
            }
            let names = profile.names_mut(location);
            if names.frames.is_empty() {
                names.function_start = symbolizer.function_start(address).or(names.function_start);
            }
        }
        self.warn(symbolizer.take_warnings());
        self.name_from_symbfiles(profile, module);
    }

    /// Whether the module has any.
    fn name_from_symbfiles(&mut self, profile: &mut Profile, module: ModuleId) -> bool {
        let Some(lookup) = self.symbfiles.of(&profile[module]).filter(|_| !self.no_symbols) else {
            return false;
        };
        for location in by_address(profile, module) {
            let mut frames = lookup(profile[location].address);
            frames.retain(|frame| self.options.inlines || !frame.inlined);
            set_frames(profile, location, &frames);
        }
        true
    }

    /// Names the locations of [`Profile::kernel_location`], and gives them their offsets. It does
    /// so even with `--no-symbols`, since these names end with the running kernel.
    pub fn name_kernel(&mut self, profile: &mut Profile, module: ModuleId, symbols: &mut Symbols) {
        let mut symbol: Option<Symbol> = None;
        let mut locations = profile.locations_in(module).to_vec();
        locations.sort_by_cached_key(|&location| profile[location].time);
        for location in locations {
            let address = profile[location].time;
            symbol.take_if(|last| !last.addresses.contains(&address));
            symbol = symbol.or_else(|| symbols.find(address));
            if let Some(symbol) = &symbol {
                profile.set_name(location, &demangle(&symbol.name));
                if !symbol.is_in_module {
                    let offset = kernel_offset(symbols.text_address(), address);
                    profile.locations.set_address(location, offset);
                }
            }
        }
        let named = self.name_from_vmlinux(profile, module);
        self.warnings.extend(named.err().map(|error| format!("{error:#}")));
    }

    /// Adds inlined frames, files and lines to a kernel's names, if its image can be had.
    fn name_from_vmlinux(&mut self, profile: &mut Profile, module: ModuleId) -> Result<()> {
        let Module { kind, build_id, .. } = &profile[module];
        if *kind != ModuleKind::Kernel || self.no_symbols {
            return Ok(());
        }
        let mut locations = by_address(profile, module);
        locations.retain(|&location| profile[location].address != NO_ADDRESS);
        if locations.is_empty() {
            return Ok(());
        }
        let is_worth_finding = self.options.inlines
            && !self.is_continuous
            && !build_id.is_empty()
            && !has_lines(profile, module);
        let find = || is_worth_finding.then(|| Vmlinux::find(build_id, 0, &self.options))?;
        let image = match self.kept_vmlinux.take() {
            None => self.given_vmlinux(build_id)?.or_else(find),
            kept => kept,
        };
        if let Some(mut image) = image {
            for location in locations {
                set_frames(profile, location, &image.lookup(profile[location].address));
            }
            self.warn(image.take_warnings());
            self.kept_vmlinux = self.is_continuous.then_some(image);
        }
        Ok(())
    }

    /// Even with `--no-symbols`: these names end with the process. `lookup` takes an address and
    /// a time.
    pub fn name_jit(
        &mut self,
        profile: &mut Profile,
        module: ModuleId,
        lookup: impl Fn(u64, u64) -> Option<ehbpf_symbolize::Frame>,
    ) {
        for location in by_address(profile, module) {
            let Location { address, time, .. } = profile[location];
            let frame = lookup(address, if time == 0 { u64::MAX } else { time });
            set_frames(profile, location, frame.as_slice());
        }
    }
}

/// Neighbours share the debug information that a look-up parses.
fn by_address(profile: &Profile, module: ModuleId) -> Vec<LocationId> {
    let mut locations = profile.locations_in(module).to_vec();
    locations.sort_by_cached_key(|&location| profile[location].address);
    locations
}

fn has_lines(profile: &Profile, module: ModuleId) -> bool {
    let locations = profile.locations_in(module).iter();
    let mut frames = locations.flat_map(|&location| &profile.names(location).frames);
    frames.any(|frame| frame.line != 0)
}

fn set_frames(profile: &mut Profile, location: LocationId, frames: &[ehbpf_symbolize::Frame]) {
    let frames = intern_frames(profile, frames);
    improve_frames(profile, location, frames);
}

fn intern_frames(profile: &mut Profile, frames: &[ehbpf_symbolize::Frame]) -> Box<[Frame]> {
    let frames = frames.iter().map(|frame| Frame {
        function: profile.text(&*frame.function),
        file: frame.file.as_deref().map(|file| profile.text(file)),
        line: frame.line.unwrap_or(0),
    });
    frames.collect()
}

/// Keeps the old names if the new ones tell less.
fn improve_frames(profile: &mut Profile, location: LocationId, frames: Box<[Frame]>) {
    let has_line = |frames: &[Frame]| frames.iter().any(|frame| frame.line != 0);
    if has_line(&frames) || !frames.is_empty() && !has_line(&profile.names(location).frames) {
        profile.names_mut(location).frames = frames;
    }
}

/// From the first executable segment to the end of the last.
pub fn code_segment(file: &File) -> Option<Segment> {
    let headers = Headers::read(file).ok()?;
    let mut code = headers.segments.iter().filter(|segment| segment.executable);
    let first = code.next()?;
    let last = code.next_back().unwrap_or(first);
    Some(Segment { start: first.address, end: last.addresses().end, file_offset: first.offset })
}
