//! Loads the program that reads one build of CPython's frames, and the map that all such programs share.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use ehbpf_cpython::Description;
use ehbpf_runtime::python;

use super::{KernelUnwinder, create_map, programs};
use crate::host::sys::bpf::set_slot;

impl KernelUnwinder {
    /// Loads a build's program for each trigger, as the runtime with this number.
    pub fn load_python(&mut self, number: u32, description: &Description) -> Result<()> {
        let definition = python::map(&self.config);
        let map = match &mut self.python {
            Some(map) => map,
            none => {
                let (bytes, used) = (u64::from(definition.value_size), self.config.map_bytes());
                ensure!(
                    used + bytes <= self.ceiling,
                    "its map finds no room; raise --max-map-memory"
                );
                let data = create_map(&definition)?;
                self.ceiling -= bytes;
                self.peak_map_bytes = self.peak_map_bytes.max(used + bytes);
                none.insert(data)
            }
        };
        let own = |name: &str| (name == definition.name).then(|| map.fd().as_fd());
        for &trigger in &self.config.triggers {
            let module = python::program(&self.config, trigger, description);
            let loaded =
                programs::load(&module, |name| own(name).or_else(|| self.maps.named(name)))?;
            let (array, slot) =
                (self.config.programs_of(trigger), self.config.runtime_slot(number));
            set_slot(
                self.maps.descriptor(array),
                slot,
                Some(programs::find(&loaded, python::PROGRAM)),
            )
            .context("can't install its program")?;
            self.runtime_programs.extend(loaded.into_iter().map(|program| (number, program)));
        }
        Ok(())
    }

    pub fn unload_runtime(&mut self, number: u32) {
        for &trigger in &self.config.triggers {
            let array = self.maps.descriptor(self.config.programs_of(trigger));
            // This fails only if the program was never installed.
            let _ = set_slot(array, self.config.runtime_slot(number), None);
        }
        self.runtime_programs.retain(|&(own, _)| own != number);
    }
}
