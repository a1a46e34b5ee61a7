//! The cache must not reuse a table that a different build of the compiler made.

use std::fs;

#[allow(dead_code)]
#[path = "../../build.rs"]
mod build;

#[test]
fn all_that_decides_a_table_is_in_the_fingerprint() {
    let workspace = tempfile::tempdir().unwrap();
    let fingerprint = || build::fingerprint(&workspace.path().join("compiler")).unwrap();
    for file in [
        "compiler/src/cfi/mod.rs",
        "elf/src/file.rs",
        "ir/src/bpf/emit.rs",
        "gopclntab/src/table.rs",
        "Cargo.lock",
    ] {
        // The test would prove nothing if the real file had moved.
        assert!(fs::exists(format!("{}/../{file}", env!("CARGO_MANIFEST_DIR"))).unwrap());
        let path = workspace.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "before").unwrap();
        let before = fingerprint();
        assert_eq!(fingerprint(), before);
        fs::write(&path, "after").unwrap();
        assert_ne!(fingerprint(), before, "{file}");
    }
}
