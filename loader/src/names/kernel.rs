//! Names the kernel's frames, from its symbols and from its image.

use anyhow::{Context, Result};
use ehbpf_symbolize::{Vmlinux, demangle};

use super::ProfileSymbolizer;
use super::frames::{by_address, has_lines, set_frames};
use crate::host::kernel;
use crate::maps::{KernelSymbol, KernelSymbols};
use crate::process::RuntimeAddress;
use crate::profile::{Module, ModuleId, ModuleKind, NO_ADDRESS, Profile, kernel_offset};

impl ProfileSymbolizer {
    /// Refuses a `--vmlinux` that is not the running kernel's image.
    pub(crate) fn check_vmlinux(&self) -> Result<()> {
        self.vmlinux_path.iter().try_for_each(|_| self.given_vmlinux(&kernel::build_id()).map(drop))
    }

    /// Opens the image from `--vmlinux`. It is placed at address 0, so that it is looked up by
    /// offsets from `_text`.
    fn given_vmlinux(&self, build_id: &[u8]) -> Result<Option<Vmlinux>> {
        let build_id = Some(build_id).filter(|id| !id.is_empty());
        let open = |path| Vmlinux::open(path, build_id, 0, &self.options);
        self.vmlinux_path.as_ref().map(open).transpose().context("--vmlinux")
    }

    /// Names the running kernel's locations, whose real `addresses` are given, and sets their
    /// offsets. It does so even under `--no-symbols`, since these names can't be had after a
    /// reboot.
    pub(super) fn name_kernel(
        &mut self,
        profile: &mut Profile,
        module: ModuleId,
        addresses: Vec<RuntimeAddress>,
    ) {
        let kept = self.retained.as_mut().and_then(|retained| retained.kernel_symbols.take());
        let mut symbols = match kept.map_or_else(KernelSymbols::open, Ok) {
            Ok(symbols) => symbols,
            Err(error) => return self.warnings.add(format!("no names for kernel frames: {error}")),
        };
        *profile.module_mut(module) = Module::kernel(&kernel::build_id());
        let mut locations =
            Vec::from_iter(addresses.into_iter().zip(profile.locations_in(module).to_vec()));
        // Neighbours are mostly in one function, which is then looked up once.
        locations.sort_unstable();
        let mut symbol: Option<KernelSymbol> = None;
        for (address, location) in locations {
            symbol.take_if(|last| !last.addresses.contains(&address.0));
            symbol = symbol.or_else(|| symbols.find(address));
            if let Some(symbol) = &symbol {
                profile.set_name(location, &demangle(&symbol.name));
                if !symbol.is_in_module {
                    profile.set_address(location, kernel_offset(symbols.text_address(), address.0));
                }
            }
        }
        if let Some(retained) = &mut self.retained {
            retained.kernel_symbols = Some(symbols).filter(KernelSymbols::stays_current);
        }
        if let Err(error) = self.name_from_vmlinux(profile, module) {
            self.warnings.add(format!("{error:#}"));
        }
    }

    /// Adds inlined frames, files and lines to a kernel's names, if its image can be had.
    pub(super) fn name_from_vmlinux(
        &mut self,
        profile: &mut Profile,
        module: ModuleId,
    ) -> Result<()> {
        let Module { kind, build_id, .. } = &profile[module];
        if *kind != ModuleKind::Kernel || self.no_symbols {
            return Ok(());
        }
        let mut locations = by_address(profile, module);
        locations.retain(|&location| profile[location].address != NO_ADDRESS);
        if locations.is_empty() {
            return Ok(());
        }
        // The agent doesn't search for an image unless it is given one, since that is too large to
        // hold for months.
        let is_worth_finding = self.options.inlines
            && self.retained.is_none()
            && !build_id.is_empty()
            && !has_lines(profile, module);
        let find = || is_worth_finding.then(|| Vmlinux::find(build_id, 0, &self.options))?;
        let image = match self.retained.as_mut().and_then(|retained| retained.vmlinux.take()) {
            None => self.given_vmlinux(build_id)?.or_else(find),
            kept => kept,
        };
        if let Some(mut image) = image {
            for location in locations {
                set_frames(profile, location, &image.lookup(profile[location].address));
            }
            self.warnings.extend(image.take_warnings());
            if let Some(retained) = &mut self.retained {
                retained.vmlinux = Some(image);
            }
        }
        Ok(())
    }
}
