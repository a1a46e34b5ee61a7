//! Indexes the files in some directories by build ID, so that they can be found under any name.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;

use ehbpf_symbolize::Binary;
use foldhash::HashMap;

/// The most directory entries to visit, since the user may name `/`. The shallowest entries come
/// first.
const MAX_ENTRIES: usize = 100_000;

pub fn index(directories: &[PathBuf]) -> HashMap<Vec<u8>, Vec<PathBuf>> {
    let mut files: HashMap<_, Vec<_>> = HashMap::default();
    let mut waiting: VecDeque<_> = directories.iter().cloned().collect();
    let mut budget = MAX_ENTRIES;
    while let Some(directory) = waiting.pop_front().filter(|_| budget > 0) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten().take(budget) {
            budget -= 1;
            // Symbolic links to directories are not followed, since they may form a cycle.
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push_back(entry.path());
            } else if let Ok(binary) = Binary::open(entry.path())
                && let Some(id) = binary.build_id()
            {
                files.entry(id.to_vec()).or_default().push(entry.path());
            }
        }
    }
    files.values_mut().for_each(|paths| paths.sort());
    files
}
