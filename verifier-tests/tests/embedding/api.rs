//! The Rust API, in this process.

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use aya::maps::{Array, HashMap};
use aya::programs::{ProgramFd, UProbe};
use aya::{Ebpf, EbpfLoader};
use ehbpf::embed::{Options, Target, Unwinder, UsdtProbe};
use ehbpf_verifier_tests::machine::is_root;
use rustix::process::{Pid, Signal, kill_process};

use super::{AYA_OBJECT, built};

struct Shop(Child);

impl Shop {
    fn open(built: &Path) -> Self {
        let child = Command::new(built.join("shop")).stdout(Stdio::piped()).spawn().unwrap();
        let mut shop = Self(child);
        assert_eq!(shop.line(), "open\n");
        shop
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line
    }

    fn serve(&mut self) -> String {
        kill_process(Pid::from_child(&self.0), Signal::USR1).unwrap();
        self.line()
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Counts the USDT specs in the pinned map that are not empty.
fn specs_in_use(unwinder: &Unwinder) -> usize {
    const SPEC_BYTES: usize = size_of::<ehbpf_runtime::layout::Spec>();
    let map = aya::maps::MapData::from_pin(unwinder.pin_directory().join("ehbpf_specs")).unwrap();
    let bytes = map.info().unwrap().value_size() as usize;
    let memory = ehbpf::host::sys::memory::SharedMemory::map(map.fd().as_fd(), bytes).unwrap();
    let is_set =
        |word: &std::sync::atomic::AtomicU64| word.load(std::sync::atomic::Ordering::Relaxed) != 0;
    memory.words().chunks(SPEC_BYTES / 8).filter(|spec| spec.iter().any(is_set)).count()
}

/// Starts an unwinder on the `shop` process, and loads the program `hit` of an object.
fn load(shop: &Shop, object: &Path, cache: &Path) -> (Unwinder, Ebpf, ProgramFd) {
    let mut options = Options::default();
    options.cache_directory = Some(cache.to_owned());
    let unwinder = Unwinder::start(&Target::Processes(vec![shop.0.id()]), &options).unwrap();
    let mut bpf = (EbpfLoader::new().default_map_pin_directory(unwinder.pin_directory()))
        .load_file(object)
        .unwrap();
    let program: &mut UProbe = bpf.program_mut("hit").unwrap().try_into().unwrap();
    program.load().unwrap();
    let program = program.fd().unwrap().try_clone().unwrap();
    (unwinder, bpf, program)
}

#[test]
fn a_program_is_told_how_many_arguments_a_probe_has() {
    let Some(built) = built().filter(|_| is_root()) else { return };
    let (mut shop, cache) = (Shop::open(built), tempfile::tempdir().unwrap());
    let (unwinder, bpf, program) = load(&shop, &built.join("arguments.linked.o"), cache.path());
    let probes = [("lull", 0), ("refund", 1), ("day", 2)]
        .map(|(name, cookie)| UsdtProbe::new("shop", name, program.as_fd(), cookie));
    let _attached = unwinder.attach_usdt(built.join("shop"), &probes).unwrap();
    shop.serve();

    let seen: Array<_, [i64; 3]> = bpf.map("seen").unwrap().try_into().unwrap();
    let missing = -i64::from(rustix::io::Errno::NOENT.raw_os_error());
    let expected = [[0, 0, missing], [1, -7, missing], [3, -1, missing]];
    assert_eq!(Vec::from_iter(seen.iter().map(Result::unwrap)), expected);
}

#[test]
fn probes_are_attached_all_or_none_and_undone_on_drop() {
    let Some(built) = built().filter(|_| is_root()) else { return };
    let (mut shop, cache) = (Shop::open(built), tempfile::tempdir().unwrap());
    let (unwinder, bpf, program) = load(&shop, &built.join(AYA_OBJECT), cache.path());
    let sale = UsdtProbe::new("shop", "sale", program.as_fd(), u32::MAX);
    let attach = |second| unwinder.attach_usdt(built.join("shop"), &[sale.clone(), second]);

    // The first request is refused before anything is attached, and the second only by the kernel.
    let no_program = tempfile::tempfile().unwrap();
    for (name, program, message) in
        [("refnud", program.as_fd(), "shop:refund"), ("refund", no_program.as_fd(), "can't attach")]
    {
        let error = attach(UsdtProbe::new("shop", name, program, 1)).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!((&*shop.serve(), specs_in_use(&unwinder)), ("done, semaphores 0 0\n", 0));
    }

    let attached = attach(UsdtProbe::new("shop", "refund", program.as_fd(), 1)).unwrap();
    assert_eq!(shop.serve(), "done, semaphores 1 1\n");
    assert!(specs_in_use(&unwinder) >= 3);
    drop(attached);
    assert_eq!((&*shop.serve(), specs_in_use(&unwinder)), ("done, semaphores 0 0\n", 0));

    let totals: HashMap<_, [u32; 4], [i64; 2]> = bpf.map("totals").unwrap().try_into().unwrap();
    let by_cookie = |entry: Result<([u32; 4], _), _>| entry.map(|(site, sums)| (site[0], sums));
    let mut totals: Vec<_> = totals.iter().map(|entry| by_cookie(entry).unwrap()).collect();
    totals.sort_unstable();
    assert_eq!(totals, [(1, [1, -7]), (u32::MAX, [3, 3000]), (u32::MAX, [40, 780])]);
    assert_eq!(unwinder.take_warnings(), [""; 0]);
}
