//! Names the frames of one running JVM.

use std::sync::Arc;

use ehbpf_compiler::FrameAddress;
use foldhash::HashMap;

use crate::code_cache::{Blob, CodeCache};
use crate::{Identity, Layout, Memory, Method, perf_data, scopes};

/// All names are dropped, and read again, when they take this many bytes.
const MAX_KEPT_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JavaFrame {
    pub method: Arc<Method>,
    /// The line, or 0 if it is unknown.
    pub line: u32,
}

/// The methods of one frame on the stack.
#[derive(Clone)]
pub struct Named {
    /// They are innermost first, and all but the last are inlined.
    pub frames: Arc<[JavaFrame]>,
    /// Whether the frame is a compiled method that makes no call of Java code at its address.
    pub is_outside_call: bool,
}

pub struct Jvm {
    pub layout: Layout,
    memory: Memory,
    bias: u64,
    cache: Option<Arc<CodeCache>>,
    /// The methods that have been read in the present period, by their addresses.
    methods: HashMap<u64, Arc<Method>>,
    /// The frames by their pc and the id of their compilation. A stub's id is `None`.
    compiled: HashMap<(FrameAddress, Option<u32>), Named>,
    kept_bytes: usize,
    period: Period,
    /// Whether the last attempt to bring the period up to date has succeeded.
    is_period_current: bool,
    /// The address of the count of unloaded classes.
    counter: Option<u64>,
}

/// A range of numbers of garbage collections, in which no method's address has been reused.
///
/// A class that is running can be unloaded only by a collection that begins later. So a method that is
/// read in a period is the one that any sample with a number in that period means.
#[derive(Clone, Copy, Default)]
struct Period {
    first: u64,
    last: u64,
    /// The JVM's count of unloaded classes. If it keeps none, this is the number of collections.
    unloaded: u64,
}

impl Jvm {
    pub fn new(layout: Layout, bias: u64, memory: Memory) -> Self {
        let (methods, compiled, period) = Default::default();
        Self {
            layout,
            memory,
            bias,
            cache: None,
            methods,
            compiled,
            kept_bytes: 0,
            period,
            is_period_current: false,
            counter: None,
        }
    }

    pub(crate) fn cache(&mut self) -> Option<Arc<CodeCache>> {
        if self.cache.is_none() {
            self.cache = CodeCache::read(&self.layout, self.bias, &self.memory).map(Arc::new);
        }
        self.cache.clone()
    }

    pub(crate) fn blob(&mut self, address: u64) -> Option<Blob> {
        self.cache()?.blob(&self.layout, &self.memory, address)
    }

    pub(crate) fn blob_name(&self, blob: &Blob) -> Option<String> {
        self.memory.c_string(self.layout.blob.name.of(&blob.header))
    }

    /// Returns whether an address is in the code cache.
    pub fn contains(&mut self, address: u64) -> bool {
        self.cache().is_some_and(|cache| cache.contains(address))
    }

    /// Returns how many garbage collections have begun, and brings the period up to date.
    pub fn collections(&mut self) -> Option<u64> {
        self.is_period_current = false;
        let (heap, counters) =
            (self.cache()?.object_heap, self.layout.globals.counters.wrapping_add(self.bias));
        self.counter = self.counter.or_else(|| perf_data::unloaded_classes(&self.memory, counters));
        let read = || self.memory.field(heap, self.layout.globals.collections);
        let last = read()?;
        let unloaded = self.counter.map_or(Some(last), |counter| self.memory.word(counter))?;
        if unloaded == self.period.unloaded {
            self.period.last = last;
        } else {
            let first = read()?;
            self.period = Period { first, last: first, unloaded };
            self.methods.clear();
        }
        self.is_period_current = true;
        Some(self.period.last)
    }

    /// Returns the methods of a frame that was sampled after this many collections, or `None` if they
    /// can't be confirmed. [`Self::collections`] must have been called since the sample.
    pub fn name(
        &mut self,
        frame: FrameAddress,
        identity: Identity,
        collections: u64,
    ) -> Option<Named> {
        if self.kept_bytes > MAX_KEPT_BYTES {
            (self.methods, self.compiled, self.kept_bytes) = Default::default();
        }
        let id = match identity {
            Identity::Interpreted { method, bytecode } => {
                let method =
                    self.has_kept_classes(collections).then(|| self.read_method(method))??;
                let method = self.has_kept_classes(collections).then_some(method)?;
                let line =
                    method.line(bytecode.wrapping_sub(method.bytecode) & Identity::BYTECODE_MASK);
                return Some(Named {
                    frames: [JavaFrame { method, line }].into(),
                    is_outside_call: false,
                });
            }
            Identity::Compiled { id, .. } => Some(id),
            Identity::Stub => None,
        };
        let key = (frame, id);
        if let Some(known) = self.compiled.get(&key) {
            return Some(known.clone());
        }
        let blob = self.blob(frame.lookup_address()).filter(|blob| blob.compile_id == id)?;
        let named = match id {
            Some(_) => self.name_compiled(&blob, frame, collections)?,
            None => self.name_stub(&blob, frame)?,
        };
        self.kept_bytes += 2 * size_of::<Named>() + size_of_val(&named.frames[..]);
        let unshared = named.frames.iter().filter(|it| Arc::strong_count(&it.method) == 1);
        self.kept_bytes += unshared.map(|it| it.method.heap_bytes()).sum::<usize>();
        self.compiled.insert(key, named.clone());
        Some(named)
    }

    fn name_stub(&mut self, blob: &Blob, frame: FrameAddress) -> Option<Named> {
        let name = match frame == FrameAddress::Return(self.cache()?.call_stub_return) {
            true => "call_stub".into(),
            false => self.blob_name(blob)?,
        };
        let method = Arc::new(Method::stub(name));
        Some(Named { frames: [JavaFrame { method, line: 0 }].into(), is_outside_call: false })
    }

    fn name_compiled(
        &mut self,
        blob: &Blob,
        frame: FrameAddress,
        collections: u64,
    ) -> Option<Named> {
        let outermost = self.layout.blob.method.of(&blob.header);
        // A descriptor is for the code that ends at its address.
        let end = frame.lookup_address().checked_add(1)?;
        let descriptor = scopes::next_descriptor(&self.layout, &self.memory, blob, end)?;
        let is_in_body = blob.body.is_some_and(|body| body <= end);
        let scopes = match descriptor.filter(|_| is_in_body) {
            Some((_, offset)) => scopes::read(&self.layout, &self.memory, blob, offset)?,
            None => vec![(outermost, None)],
        };
        let mut frames = Vec::with_capacity(scopes.len());
        for &(method, bytecode) in &scopes {
            // A blob may outlive its class for a moment, and a dead method must not be kept by its address.
            let method = match self.has_kept_classes(collections) {
                true => self.read_method(method)?,
                false => Method::read(&self.layout, &self.memory, method)?.into(),
            };
            frames.push(JavaFrame { line: bytecode.map_or(0, |it| method.line(it)), method });
        }
        // The blob may have been freed while it was read.
        let is_intact = self.blob(frame.lookup_address())?.compile_id == blob.compile_id;
        (is_intact && scopes.last()?.0 == outermost).then(|| Named {
            frames: frames.into(),
            is_outside_call: descriptor.is_some_and(|(address, _)| address != end),
        })
    }

    /// Returns whether it is sure that no class has been unloaded since a sample with this many
    /// collections, as of the last call of [`Self::collections`].
    pub fn has_kept_classes(&self, collections: u64) -> bool {
        // The last collection that was seen may have unloaded classes since.
        let Period { first, last, unloaded } = self.period;
        (first..=last).contains(&collections)
            && (collections < last || self.is_period_current || unloaded == 0)
    }

    fn read_method(&mut self, address: u64) -> Option<Arc<Method>> {
        if let Some(known) = self.methods.get(&address) {
            return Some(known.clone());
        }
        let method = Arc::new(Method::read(&self.layout, &self.memory, address)?);
        self.kept_bytes += 2 * size_of::<(u64, u64)>() + method.heap_bytes();
        self.methods.insert(address, method.clone());
        // If a class has been unloaded meanwhile, this forgets the method again.
        self.collections()?;
        Some(method)
    }
}
