//! One module of a profile as a profile of its own, so that another thread can name it.

use cranelift_entity::EntityRef;

use super::{ModuleId, Profile, SourceFrame, SourceInfo};

impl Profile {
    /// Returns a profile with no samples, and with only this module and its locations, and the
    /// module's id in that profile.
    pub fn excerpt(&self, module: ModuleId) -> (Self, ModuleId) {
        let mut excerpt = Self::new(self.unit.clone());
        let copy = excerpt.add_module(self[module].clone());
        for &location in self.locations_in(module) {
            excerpt.add_location(copy, self[location].address);
        }
        (excerpt, copy)
    }

    /// Copies the names that a module's [excerpt](Self::excerpt) has been given back to the module.
    pub fn copy_names(&mut self, module: ModuleId, excerpt: &Self) {
        self.modules[module] = excerpt[ModuleId::new(0)].clone();
        for (location, (named, _)) in
            self.locations_in(module).to_vec().into_iter().zip(excerpt.locations())
        {
            let SourceInfo { frames, function_start } = excerpt.names(named);
            let frames = frames.iter().map(|frame| SourceFrame {
                function: self.text(&excerpt[frame.function]),
                file: frame.file.map(|file| self.text(&excerpt[file])),
                line: frame.line,
            });
            self.names[location] =
                SourceInfo { frames: frames.collect(), function_start: *function_start };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Module, ModuleKind, Unit};

    #[test]
    fn names_come_back_to_their_own_locations() {
        let mut profile = Profile::new(Unit::SAMPLES);
        let [other, module] = ["a", "b"].map(|path| profile.add_module(Module::file(path, &[])));
        let locations =
            [(module, 7), (other, 7), (module, 3)].map(|(it, at)| profile.location(it, at));
        let (mut excerpt, copy) = profile.excerpt(module);
        for location in excerpt.locations_in(copy).to_vec() {
            excerpt.set_name(location, &format!("f{}", excerpt[location].address));
        }
        excerpt.module_mut(copy).kind = ModuleKind::Foreign;
        profile.copy_names(module, &excerpt);
        let name =
            |location| profile.names(location).frames.first().map(|it| &profile[it.function]);
        assert_eq!(locations.map(name), [Some("f7"), None, Some("f3")]);
        assert_eq!(profile[module].kind, ModuleKind::Foreign);
    }
}
