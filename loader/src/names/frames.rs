//! Puts the symbolizer's answers into a profile.

use crate::profile::{LocationId, ModuleId, Profile, SourceFrame};

/// Returns a module's locations sorted by address, since neighbours share the debug information
/// that a look-up parses.
pub fn by_address(profile: &Profile, module: ModuleId) -> Vec<LocationId> {
    let mut locations = profile.locations_in(module).to_vec();
    locations.sort_by_cached_key(|&location| profile[location].address);
    locations
}

pub fn has_lines(profile: &Profile, module: ModuleId) -> bool {
    let locations = profile.locations_in(module).iter();
    let mut frames = locations.flat_map(|&location| &profile.names(location).frames);
    frames.any(|frame| frame.line != 0)
}

pub fn set_frames(profile: &mut Profile, location: LocationId, frames: &[ehbpf_symbolize::Frame]) {
    let frames = intern_frames(profile, frames);
    improve_frames(profile, location, frames);
}

pub fn intern_frames(
    profile: &mut Profile,
    frames: &[ehbpf_symbolize::Frame],
) -> Box<[SourceFrame]> {
    let frames = frames.iter().map(|frame| SourceFrame {
        function: profile.text(&*frame.function),
        file: frame.file.as_deref().map(|file| profile.text(file)),
        line: frame.line.unwrap_or(0),
    });
    frames.collect()
}

/// Sets a location's frames, unless its old ones are more detailed.
pub fn improve_frames(profile: &mut Profile, location: LocationId, frames: Box<[SourceFrame]>) {
    let has_line = |frames: &[SourceFrame]| frames.iter().any(|frame| frame.line != 0);
    if has_line(&frames) || !frames.is_empty() && !has_line(&profile.names(location).frames) {
        profile.names_mut(location).frames = frames;
    }
}
