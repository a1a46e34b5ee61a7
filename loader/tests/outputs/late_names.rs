//! A profile that was saved with raw addresses, named elsewhere.

use std::fs::{self, File};

use ehbpf::names::{NameOptions, ProfileSymbolizer, code_segment};
use ehbpf::profile::{Module, Profile, Sample, Unit};
use ehbpf_symbolize::Binary;
use object::{Object, ObjectSymbol};

use super::Scratch;

fn compile(scratch: &Scratch, function: &str) -> Option<u64> {
    scratch.put(
        "app.c",
        format!(
            "int {function}(int x) {{ return x * x; }}\nint main() {{ return {function}(0); }}\n"
        ),
    );
    scratch.tool("gcc", &["-g", "-no-pie", "-Wl,--build-id", "-o", "app", "app.c"])?;
    let bytes = fs::read(scratch.path("app")).unwrap();
    Some(object::File::parse(&*bytes).unwrap().symbol_by_name(function).unwrap().address())
}

#[test]
fn a_stripped_function_with_no_fde_is_one_frame() {
    let scratch = Scratch::new();
    scratch
        .put("lib.c", "int first(void) { return 1; }\nstatic int hot(int x) { return x * x; }\n");
    let build = ["-shared", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "lib.c"];
    if scratch.tool("gcc", &build).is_none() {
        return;
    }
    let bytes = fs::read(scratch.path("a.out")).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let hot = file.symbol_by_name("hot").unwrap();
    scratch.tool("strip", &["a.out"]).unwrap();
    let path = scratch.path("a.out");
    let mut profile = Profile::new(Unit::SAMPLES);
    let module =
        profile.add_module(Module::file(&path, Binary::open(&path).unwrap().build_id().unwrap()));
    profile.module_mut(module).code = code_segment(&File::open(&path).unwrap());
    for address in hot.address()..hot.address() + hot.size() {
        let location = profile.location(module, address);
        let sample = Sample::of(profile.stack(&[location], None));
        let sample = profile.sample(sample);
        profile.add(sample, 1);
    }
    let expected = format!("[a.out+{:#x}] {}\n", hot.address(), hot.size());
    scratch.save("raw.pb.gz", &profile);
    assert_eq!(scratch.report("raw.pb.gz -o -"), expected);

    // A recording keeps the start, so the binary is not needed again.
    let mut symbolizer = ProfileSymbolizer::new(&Default::default(), &Default::default()).unwrap();
    symbolizer.name_binary(&mut profile, module, Binary::open(&path).unwrap());
    scratch.save("named.pb.gz", &profile);
    fs::remove_file(path).unwrap();
    assert_eq!(scratch.report("named.pb.gz -o -"), expected);
}

#[test]
fn only_the_same_build_gives_names() {
    let scratch = Scratch::new();
    let Some(address) = compile(&scratch, "square") else {
        return;
    };
    let path = scratch.path("app");
    let mut profile = Profile::new(Unit::SAMPLES);
    let module =
        profile.add_module(Module::file(&path, Binary::open(&path).unwrap().build_id().unwrap()));
    let location = profile.location(module, address + 5);
    let sample = Sample::of(profile.stack(&[location], None));
    let sample = profile.sample(sample);
    profile.add(sample, 2);
    let options = NameOptions { no_symbols: true, ..Default::default() };
    let mut symbolizer = ProfileSymbolizer::new(&options, &Default::default()).unwrap();
    profile.module_mut(module).code = code_segment(&File::open(&path).unwrap());
    symbolizer.name_binary(&mut profile, module, Binary::open(&path).unwrap());
    scratch.save("raw.pb.gz", &profile);

    let raw = format!("[app+{address:#x}] 2\n");
    assert_eq!(scratch.report("raw.pb.gz --no-symbols -o -"), raw);
    assert_eq!(scratch.report("raw.pb.gz -o -"), "square 2\n");
    scratch.report("raw.pb.gz -o named.pb.gz");
    assert_eq!(scratch.report("named.pb.gz raw.pb.gz -o -"), "square 4\n");
    // pprof finds the function too, so the mapping's offset is right.
    if let Some(top) = scratch.tool("go", &["tool", "pprof", "-top", "raw.pb.gz"]) {
        assert!(top.contains("100%  square"), "{top}");
    }

    let id = profile[module].build_id_hex();
    let directory = format!("debug/.build-id/{}", &id[..2]);
    fs::create_dir_all(scratch.path(&directory)).unwrap();
    let debug_file = format!("{directory}/{}.debug", &id[2..]);
    scratch.tool("objcopy", &["--only-keep-debug", "app", &debug_file]);
    compile(&scratch, "impostor");
    let output = scratch.command("raw.pb.gz -o -").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("another build"));
    assert_eq!(super::printed(output), raw);
    assert_eq!(scratch.report("raw.pb.gz --debug-dir debug -o -"), "square 2\n");

    fs::create_dir_all(scratch.path("any/depth")).unwrap();
    fs::rename(scratch.path(&debug_file), scratch.path("any/depth/any-name")).unwrap();
    let output = scratch.command("raw.pb.gz --debug-dir any -o -").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(super::printed(output), "square 2\n");

    scratch.put("raw.folded", raw);
    let output = scratch.command("raw.folded --debug-dir any -o -").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("give the recording's .pb.gz"));
}

#[test]
fn a_debug_dir_renames_a_binary_with_no_build_id() {
    let scratch = Scratch::new();
    let Some(address) = compile(&scratch, "square") else {
        return;
    };
    scratch.tool("objcopy", &["-R", ".note.gnu.build-id", "app"]);
    let mut profile = Profile::new(Unit::SAMPLES);
    let module = profile.add_module(Module::file(scratch.path("app"), &[][..]));
    let location = profile.location(module, address + 5);
    profile.set_name(location, "recorded");
    let sample = Sample::of(profile.stack(&[location], None));
    let sample = profile.sample(sample);
    profile.add(sample, 2);
    scratch.save("p.pb.gz", &profile);

    let report = "p.pb.gz --debug-dir debug -o -";
    fs::create_dir(scratch.path("debug")).unwrap();
    assert_eq!(scratch.report(report), "recorded 2\n");
    fs::copy(scratch.path("app"), scratch.path("debug/app")).unwrap();
    let output = scratch.command(report).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("has no build ID"));
    assert_eq!(super::printed(output), "square 2\n");
}
