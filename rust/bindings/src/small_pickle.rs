//! Writing the pickle of a small object of built-in types. It takes a fifth of the time of `pickle.dumps`, most of
//! which goes into making a pickler.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

const MOST_BYTES: usize = 1024;
const MOST_CONTAINERS: usize = 16;

/// The opcodes have the names that `pickletools` gives them.
mod op {
    pub const PROTO: u8 = 0x80;
    pub const STOP: u8 = b'.';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const BINFLOAT: u8 = b'G';
    pub const BINUNICODE: u8 = b'X';
    pub const BINBYTES: u8 = b'B';
    pub const MARK: u8 = b'(';
    pub const TUPLE: u8 = b't';
    pub const LIST: u8 = b'l';
    pub const DICT: u8 = b'd';
}

pub struct SmallPickle {
    bytes: [u8; MOST_BYTES],
    len: usize,
    /// The addresses of the containers so far. One that comes twice needs pickle's memo.
    seen: [usize; MOST_CONTAINERS],
    containers: usize,
}

impl SmallPickle {
    #[inline]
    pub fn new() -> Self {
        Self { bytes: [0; _], len: 0, seen: [0; _], containers: 0 }
    }

    /// `None` if the object is of any other kind.
    pub fn write(&mut self, object: &Bound<'_, PyAny>) -> Option<&[u8]> {
        self.put(op::PROTO, &[&[5]])?;
        self.object(object)?;
        self.put(op::STOP, &[])?;
        Some(&self.bytes[..self.len])
    }

    #[inline(always)]
    fn put(&mut self, opcode: u8, arguments: &[&[u8]]) -> Option<()> {
        [&[opcode][..]].iter().chain(arguments).try_for_each(|part| {
            self.bytes[self.len..].get_mut(..part.len())?.copy_from_slice(part);
            self.len += part.len();
            Some(())
        })
    }

    fn counted(&mut self, opcode: u8, bytes: &[u8]) -> Option<()> {
        self.put(opcode, &[&(bytes.len() as u32).to_le_bytes(), bytes])
    }

    fn begin(&mut self, container: &Bound<'_, PyAny>) -> Option<()> {
        let address = container.as_ptr() as usize;
        (!self.seen[..self.containers].contains(&address)).then_some(())?;
        *self.seen.get_mut(self.containers)? = address;
        self.containers += 1;
        self.put(op::MARK, &[])
    }

    fn object(&mut self, object: &Bound<'_, PyAny>) -> Option<()> {
        if let Ok(text) = object.cast_exact::<PyString>() {
            // A long text would keep its UTF-8 form for nothing.
            (object.len().ok()? < MOST_BYTES).then_some(())?;
            self.counted(op::BINUNICODE, text.to_str().ok()?.as_bytes())
        } else if object.is_exact_instance_of::<PyInt>() {
            let number: i64 = object.extract().ok()?;
            match i32::try_from(number) {
                Ok(short) => self.put(op::BININT, &[&short.to_le_bytes()]),
                Err(_) => self.put(op::LONG1, &[&[8], &number.to_le_bytes()]),
            }
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            self.put(op::BINFLOAT, &[&number.value().to_be_bytes()])
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            self.put(if flag.is_true() { op::NEWTRUE } else { op::NEWFALSE }, &[])
        } else if object.is_none() {
            self.put(op::NONE, &[])
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            self.counted(op::BINBYTES, bytes.as_bytes())
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.begin(object)?;
            // PyO3 panics if a dict changes under its iterator. With a GIL none can, since no Python code runs here.
            #[cfg(Py_GIL_DISABLED)]
            let dict = (dict.len() < MOST_BYTES).then(|| dict.copy().ok())??;
            dict.iter().try_for_each(|(key, value)| self.object(&key).and_then(|()| self.object(&value)))?;
            self.put(op::DICT, &[])
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            self.begin(object)?;
            list.iter().try_for_each(|item| self.object(&item))?;
            self.put(op::LIST, &[])
        } else {
            let tuple = object.cast_exact::<PyTuple>().ok()?;
            self.begin(object)?;
            tuple.iter().try_for_each(|item| self.object(&item))?;
            self.put(op::TUPLE, &[])
        }
    }
}
