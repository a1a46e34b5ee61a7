//! Reads chains in user space, with the same steps and the same checks as BPF.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::layout::*;
use crate::{Code, Contents, Ending, Link, Part, PythonFrame};

/// One thread's state in one interpreter.
#[derive(Clone, Copy)]
pub struct ThreadState {
    address: u64,
    id: u64,
}

impl ThreadState {
    /// The most interpreters and thread states that are searched.
    pub const MAX_LISTED: u32 = 1 << 14;

    pub fn belongs_to(self, thread_pointer: u64) -> bool {
        thread_pointer.wrapping_sub(self.id) < MAX_THREAD_DESCRIPTOR_BYTES
    }
}

/// Reads a process's memory, which may be corrupt. `M` fills a buffer from an address, and returns
/// whether it could.
pub struct Reader<'a, M> {
    layout: &'a Layout,
    memory: M,
    /// The code objects by their addresses. So a reader serves only while their frames can't return.
    codes: HashMap<u64, Arc<Code>>,
}

impl<'a, M: FnMut(u64, &mut [u8]) -> bool> Reader<'a, M> {
    pub fn new(layout: &'a Layout, memory: M) -> Self {
        Self { layout, memory, codes: HashMap::new() }
    }

    fn field<const N: usize>(&mut self, address: u64, offset: u32) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.memory)(address.checked_add(offset.into())?, &mut bytes).then_some(bytes)
    }

    fn word(&mut self, address: u64, offset: u32) -> Option<u64> {
        self.field(address, offset).map(u64::from_le_bytes)
    }

    fn int(&mut self, address: u64, offset: u32) -> Option<i32> {
        self.field(address, offset).map(i32::from_le_bytes)
    }

    /// Lists the thread states of every interpreter, the newest interpreter first. `runtime` is the
    /// address of `_PyRuntime`.
    pub fn thread_states(&mut self, runtime: u64) -> Vec<ThreadState> {
        let Layout { interpreters, interpreter: links, thread, .. } = *self.layout;
        let (mut states, mut address) = (Vec::new(), 0);
        let mut interpreter = self.word(runtime, interpreters).unwrap_or(0);
        for _ in 0..ThreadState::MAX_LISTED {
            if address != 0 {
                states.extend(self.word(address, thread.id).map(|id| ThreadState { address, id }));
                address = self.word(address, thread.next).unwrap_or(0);
            } else if interpreter != 0 {
                address = self.word(interpreter, links.threads).unwrap_or(0);
                interpreter = self.word(interpreter, links.next).unwrap_or(0);
            }
        }
        states
    }

    /// Returns the chains of those of `states` that are this thread's, with up to `max_frames` frames.
    pub fn chains(
        &mut self,
        states: &[ThreadState],
        thread_pointer: u64,
        max_frames: usize,
    ) -> Vec<Link> {
        let (mut links, mut seen) = (Vec::new(), HashSet::new());
        for state in
            states.iter().filter(|it| it.belongs_to(thread_pointer) && seen.insert(it.address))
        {
            // The list may be old, and the state another thread's by now.
            if self.word(state.address, self.layout.thread.id) != Some(state.id) {
                continue;
            }
            let Some((frame, record)) = self.start(state.address) else { continue };
            let ending =
                self.follow(frame, record, max_frames, &mut links).unwrap_or(Ending::Broken);
            links.push(Link::End(ending));
            if ending != Ending::Whole || links.len() > max_frames {
                break;
            }
        }
        links
    }

    /// Returns a state's innermost frame, and in 3.11 and 3.12 its `_PyCFrame`, unless it has no frames.
    fn start(&mut self, state: u64) -> Option<(u64, u64)> {
        let first = self.word(state, self.layout.thread.frame)?;
        let frame = match self.layout.minor {
            11 => self.word(first, CFRAME_FRAME)?,
            12 => self.word(first, 0)?,
            _ => first,
        };
        let base = self.layout.thread.base_frame.and_then(|offset| self.word(state, offset));
        (frame != base.unwrap_or(0)).then_some((frame, first))
    }

    /// Appends one chain's links. Returns `None` if it is broken.
    fn follow(
        &mut self,
        mut frame: u64,
        mut cframe: u64,
        mut room: usize,
        links: &mut Vec<Link>,
    ) -> Option<Ending> {
        let (layout, mut seen, mut is_entry) = (self.layout, HashSet::new(), true);
        for _ in 0..2 * room + Ending::MAX_SKIPPED_FRAMES as usize {
            let mut record = None;
            if layout.records == Records::CFrames {
                // A record's frames end where those of the next one begin.
                match self.word(cframe, CFRAME_PREVIOUS)? {
                    0 => return (frame == 0).then_some(Ending::Whole),
                    outer if self.word(outer, CFRAME_FRAME)? == frame => {
                        record = Some(is_entry.then_some(std::mem::replace(&mut cframe, outer))?)
                    }
                    _ => {}
                }
            } else if frame == 0 {
                return Some(Ending::Whole);
            }
            if record.is_none() {
                let own = seen.insert(frame).then_some(frame)?;
                frame = self.word(own, layout.frame.previous)?;
                let [state] = self.field(own, layout.frame.state)?;
                is_entry = layout.records != Records::CFrames || self.field(own, IS_ENTRY)? != [0];
                match layout.records {
                    Records::Shims if state >= OWNER_SHIM => {
                        // 3.12 links a `_PyCFrame` before it fills that in, and it may hold an old chain.
                        if layout.minor == 12 && cframe != 0 {
                            let outer =
                                self.word(std::mem::take(&mut cframe), CFRAME_PREVIOUS_3_12)?;
                            self.word(outer, 0).filter(|&caller| caller == frame)?;
                        }
                        record = Some(own);
                    }
                    Records::None if room == 0 => break,
                    _ if room == 0 => {}
                    _ => {
                        let link = self.frame(own, state)?;
                        room -= usize::from(link.is_some());
                        links.extend(link);
                    }
                }
            }
            links.extend(record.map(Link::Record));
            if record.is_some() && room == 0 {
                break;
            }
        }
        Some(Ending::TooDeep)
    }

    /// Returns a frame's link, or `Some(None)` if CPython hides the frame because it has not begun.
    fn frame(&mut self, frame: u64, state: u8) -> Option<Option<Link>> {
        let Layout { minor, frame: fields, code: layout, object, .. } = *self.layout;
        let code = self.word(frame, fields.code)? & !REFERENCE_TAGS;
        let class = self.word(code, object.class)?;
        self.word(class, object.class_size).filter(|&size| size == layout.size.into())?;
        let instruction = match minor {
            9 => i64::from(self.int(frame, fields.position)? >> 1),
            10 => self.int(frame, fields.position)?.into(),
            _ => {
                self.word(frame, fields.position)?.wrapping_sub(self.bytecode(frame, code)?) as i64
                    >> 1
            }
        };
        let is_possible = (-1..i64::from(PythonFrame::MAX_INSTRUCTIONS)).contains(&instruction);
        let instruction = is_possible.then_some(instruction as i32)?;
        if let Some(offset) = layout.first_traceable
            && state != OWNER_GENERATOR
            && instruction < self.int(code, offset)?
        {
            return Some(None);
        }
        let is_idle = match minor {
            9 => state == 0,
            10 => self.int(frame, fields.state)? >= 0,
            _ => false,
        };
        Some(Some(Link::Frame {
            frame: PythonFrame { code: self.code(code)?, instruction },
            is_idle,
        }))
    }

    /// Returns the address of the bytecode that a frame runs.
    fn bytecode(&mut self, frame: u64, code: u64) -> Option<u64> {
        let Layout { frame: fields, code: layout, .. } = *self.layout;
        if let Some((index, copies)) = fields.copy_index.zip(layout.copies)
            && let index @ 1.. = u64::from(self.int(frame, index)? as u32)
        {
            let copies = self.word(code, copies)?;
            return self.word(copies.wrapping_add(8 * index), 8);
        }
        code.checked_add(layout.size.into())
    }

    fn code(&mut self, address: u64) -> Option<Arc<Code>> {
        if let Some(known) = self.codes.get(&address) {
            return Some(known.clone());
        }
        let [name, file, table] = Part::ALL.map(|part| {
            let object = self.word(address, part.offset(self.layout))?;
            self.contents(object, part)
        });
        let first_line = self.int(address, self.layout.code.first_line)?;
        let code = Arc::new(Code::new(self.layout, first_line, [name?, file?, table?]));
        self.codes.insert(address, code.clone());
        Some(code)
    }

    /// Reads the object that is a code object's `part`.
    pub fn contents(&mut self, object: u64, part: Part) -> Option<Contents> {
        let layout = self.layout.object;
        let class = self.word(object, layout.class)?;
        self.word(class, layout.class_flags).filter(|flags| flags & part.class_flag() != 0)?;
        let at = |offset: u32| object.checked_add(offset.into());
        let (data, width) = if part == Part::LineTable {
            (at(layout.bytes_data)?, 1)
        } else {
            let state = self.int(object, layout.text_state)? >> layout.width_shift;
            let data = match (state & 8 != 0, state & 16 != 0) {
                (true, true) => at(layout.ascii_data)?,
                (true, false) => at(layout.wide_data)?,
                (false, _) => self.word(object, layout.wide_data)?,
            };
            (data, Some(state as u8 & 7).filter(|width| width.is_power_of_two())?)
        };
        let length = self.word(object, layout.length)?;
        let kept = length.min(part.max_length().into());
        let mut bytes = vec![0; kept as usize * usize::from(width)];
        (self.memory)(data, &mut bytes).then_some(Contents { bytes, width, is_cut: kept < length })
    }
}
