//! CPython's binary, its heap and its line tables.

use ehbpf_cpython::{
    Layout, Link, NativeFrame, Part, Reader, Recognized, Records, Role, launcher_slot, line_at,
    pair, recognize,
};

use crate::Target;

/// Describes a binary. Any description must give a program that compiles.
pub const BINARY: Target = Target {
    name: "python-binary",
    seeds: |binaries| binaries.named(&["python-"]),
    run: |elf| {
        let slot = launcher_slot(&elf);
        let Some(Recognized::Interpreter(description)) = recognize(&elf) else { return false };
        ehbpf_ir::bpf::object(&ehbpf_runtime::python::example_program(&description)).unwrap();
        slot.is_some()
    },
};

const THREAD_POINTER: u64 = 0x7000;
const MAX_FRAMES: usize = 16;
/// The addresses of the seeds' structures. `_PyRuntime` is at 0.
const INTERPRETER: usize = 64;
const THREAD: usize = 160;
const FRAME: usize = 352;
const CODE: usize = 480;
const CLASS: usize = 680;
const TEXT: usize = 864;
const RECORD: usize = 960;

/// The first byte chooses the version, and the input is the memory from address 0.
pub const HEAP: Target = Target {
    name: "python-heap",
    seeds: |_| (0..4).map(heap).collect(),
    run: |heap| {
        let Some(layout) = heap.first().and_then(|choice| Layout::of_version(9 + choice % 4))
        else {
            return false;
        };
        let read = |address: u64, to: &mut [u8]| {
            let from = heap.get(address as usize..).and_then(|rest| rest.get(..to.len()));
            from.map(|from| to.copy_from_slice(from)).is_some()
        };
        let mut reader = Reader::new(&layout, read);
        let states = reader.thread_states(0);
        let links = reader.chains(&states, THREAD_POINTER, MAX_FRAMES);
        assert!(
            links.iter().filter(|link| matches!(link, Link::Frame { .. })).count()
                <= 2 * MAX_FRAMES
        );
        let natives = Vec::from_iter((0..4).map(|index| NativeFrame {
            stack: RECORD as u64 + 128 * index..RECORD as u64 + 128 * (index + 1),
            role: [Role::Evaluator, Role::Interpreter, Role::Greenlet, Role::Other]
                [usize::from(heap.get(1 + index as usize).unwrap_or(&0) % 4)],
        }));
        let paired = pair(layout.records, links, &natives, heap[0] < 128);
        assert!(paired.frames.is_sorted_by_key(|&(index, _)| index));
        assert!(paired.frames.iter().all(|&(index, _)| index <= paired.natives));
        paired.frames.iter().any(|(_, frame)| frame.code.line(frame.instruction).is_some())
    },
};

/// Returns a heap with one frame, for Python 3.`9 + choice`.
fn heap(choice: u8) -> Vec<u8> {
    let layout = Layout::of_version(9 + choice).unwrap();
    let mut heap = vec![0; RECORD + 256];
    heap[..5].copy_from_slice(&[choice, 0, 1, 1, 3]);
    let mut put = |base: usize, offset: u32, value: usize| {
        heap[base + offset as usize..][..4].copy_from_slice(&(value as u32).to_le_bytes())
    };
    put(0, layout.interpreters, INTERPRETER);
    put(INTERPRETER, layout.interpreter.threads, THREAD);
    put(THREAD, layout.thread.id, THREAD_POINTER as usize);
    put(FRAME, layout.frame.code, CODE);
    put(CODE, layout.object.class, CLASS);
    put(CLASS, layout.object.class_size, layout.code.size as usize);
    put(CLASS, layout.object.class_flags, 3 << 27);
    Part::ALL.into_iter().for_each(|part| put(CODE, part.offset(&layout), TEXT));
    put(TEXT, layout.object.class, CLASS);
    put(TEXT, layout.object.length, 2);
    // These bytes are both the state of an ASCII string, and a line table.
    put(TEXT, layout.object.text_state, 0x00e4);
    let (outer, position) = (RECORD + 200, CODE + layout.code.size as usize);
    let links = match layout.records {
        Records::None => {
            vec![(THREAD, layout.thread.frame, FRAME), (FRAME, layout.frame.state, 1 << 31 | 1)]
        }
        Records::CFrames => {
            vec![
                (THREAD, layout.thread.frame, RECORD),
                (RECORD, 8, FRAME),
                (RECORD, 16, outer),
                (FRAME, ehbpf_cpython::IS_ENTRY, 1),
            ]
        }
        Records::Shims => vec![
            (THREAD, layout.thread.frame, RECORD + 80),
            (RECORD + 80, 0, FRAME),
            (RECORD + 80, 8, outer),
            (FRAME, layout.frame.previous, RECORD),
            (RECORD, layout.frame.state, 3),
        ],
    };
    links.into_iter().for_each(|(base, offset, value)| put(base, offset, value));
    put(FRAME, layout.frame.position, if layout.records == Records::None { 0 } else { position });
    heap
}

/// The first byte chooses the version, and the rest is the table.
pub const LINES: Target = Target {
    name: "python-lines",
    seeds: |_| {
        let tables: [&[u8]; 3] = [
            b"\0\x02\x01\xff\x80",
            b"\x01\x02\x01\x04\x80\x02\xff",
            b"\x02\x80\0\xd9\x01\x02\xe8\x43\x01\xf8\xf1\x04\0\x01\x02",
        ];
        tables.map(<[u8]>::to_vec).into()
    },
    run: |input| {
        let Some((choice, table)) = input.split_first() else { return false };
        let at = |first_line| {
            [0, 1, 7, 300, i32::MAX].map(|it| line_at(9 + choice % 3, table, first_line, it))
        };
        [1, i32::MIN, i32::MAX].into_iter().flat_map(at).flatten().count() > 0
    },
};
