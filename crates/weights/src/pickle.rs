//! Reads a pickle as data. Calls are only recorded, so nothing in the file is ever run.
//!
//! Values refer to each other by number, so that neither cycles nor depth can exhaust the stack.
//! Long runs of bytes are left in the file.

use std::collections::HashMap;
use std::io::{BufRead, Read, Seek};

use anyhow::{Context, Result, bail, ensure};

/// The longest text that is kept. Names are far shorter, and source code is not needed.
const LONGEST_TEXT: u64 = 256;

pub type Id = usize;

pub enum Value {
    None,
    Integer(i64),
    Float(f64),
    Text(Box<str>),
    /// Where they are in the file.
    Bytes {
        start: u64,
        len: u64,
    },
    /// A module and a name, joined by a dot.
    Global(Box<str>),
    /// A tuple, a list, a set or a persistent id. A dict is its keys and values in turn.
    Items(Vec<Id>),
    /// What a call would make, and the keys and values that are then set in it.
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
    },
    /// A long text, or a large integer.
    Skipped,
}

pub struct Pickle {
    values: Vec<Value>,
    pub root: Id,
}

struct Machine<'r, R> {
    reader: &'r mut R,
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Pickle {
    /// Reads one pickle, of protocol 2 to 5. `operations` limits its time and its memory, and is
    /// lowered by those that it has.
    pub fn read(reader: &mut (impl BufRead + Seek), operations: &mut usize) -> Result<Self> {
        let (values, stack, marks, memo) = Default::default();
        let mut machine = Machine { reader, values, stack, marks, memo };
        while let Some(left) = operations.checked_sub(1) {
            *operations = left;
            match machine.number(1)? as u8 {
                b'.' => return Ok(Self { root: machine.pop()?, values: machine.values }),
                opcode => machine.execute(opcode)?,
            }
        }
        bail!("it holds more objects than any network's file does")
    }

    pub fn value(&self, id: Id) -> &Value {
        &self.values[id]
    }

    pub fn globals(&self) -> impl Iterator<Item = &str> {
        self.values
            .iter()
            .filter_map(|own| if let Value::Global(name) = own { Some(&**name) } else { None })
    }

    pub fn items(&self, id: Id) -> &[Id] {
        match self.value(id) {
            Value::Items(items) | Value::Call { items, .. } => items,
            _ => &[],
        }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) | Value::Global(text) = self.value(id) { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<u64> {
        if let Value::Integer(number) = *self.value(id) { number.try_into().ok() } else { None }
    }

    /// The entries of a dict whose keys are texts.
    pub fn entries(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        self.items(id)
            .as_chunks()
            .0
            .iter()
            .filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    pub fn get(&self, id: Id, key: &str) -> Option<Id> {
        self.entries(id).find(|own| own.0 == key).map(|own| own.1)
    }

    /// The arguments, if the value is a call of this function.
    pub fn call(&self, id: Id, name: &str) -> Option<&[Id]> {
        let &Value::Call { function, arguments, .. } = self.value(id) else { return None };
        (self.text(function)? == name).then(|| self.items(arguments))
    }
}

impl<R: BufRead + Seek> Machine<'_, R> {
    /// The comments have `pickletools`' names for the opcodes.
    fn execute(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            // PROTO, FRAME
            0x80 | 0x95 => return self.number(if opcode == 0x80 { 1 } else { 8 }).map(drop),
            // MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // POP, BUILD
            b'0' | b'b' => return self.pop().map(drop),
            // POP_MARK
            b'1' => return self.marked().map(drop),
            // MEMOIZE, BINPUT, LONG_BINPUT
            0x94 | b'q' | b'r' => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.number(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().context(DAMAGED)?);
                return Ok(());
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
                return Ok(());
            }
            // APPEND, SETITEM, APPENDS, SETITEMS, ADDITEMS
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.marked().and_then(|items| self.extend(items)),
            b'N' => Value::None,
            // NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, BINFLOAT
            0x88 | 0x89 => Value::Integer((opcode == 0x88).into()),
            b'K' => Value::Integer(self.number(1)? as i64),
            b'M' => Value::Integer(self.number(2)? as i64),
            b'J' => Value::Integer((self.number(4)? as i32).into()),
            b'G' => Value::Float(f64::from_bits(self.number(8)?.swap_bytes())),
            // LONG1
            0x8A => match self.number(1)? {
                0 => Value::Integer(0),
                len @ 1..=8 => Value::Integer(
                    (self.number(len as usize)? as i64) << (64 - 8 * len) >> (64 - 8 * len),
                ),
                len => self.skip(len).map(|_| Value::Skipped)?,
            },
            // SHORT_BINUNICODE, BINUNICODE, BINUNICODE8, SHORT_BINSTRING, BINSTRING
            0x8C | b'U' => self.text(1)?,
            b'X' | b'T' => self.text(4)?,
            0x8D => self.text(8)?,
            // SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
            b'C' => self.bytes(1)?,
            b'B' => self.bytes(4)?,
            0x8E | 0x96 => self.bytes(8)?,
            // GLOBAL, STACK_GLOBAL
            b'c' => Value::Global(format!("{}.{}", self.line()?, self.line()?).into()),
            0x93 => {
                match self.last(2)?.iter().map(|&own| &self.values[own]).collect::<Vec<_>>()[..] {
                    [Value::Text(module), Value::Text(name)] => {
                        Value::Global(format!("{module}.{name}").into())
                    }
                    _ => bail!(DAMAGED),
                }
            }
            // EMPTY_DICT, EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET, TUPLE1 to 3, TUPLE, FROZENSET
            b'}' | b']' | b')' | 0x8F => Value::Items(Vec::new()),
            0x85..=0x87 => Value::Items(self.last((opcode - 0x84).into())?),
            b't' | 0x91 => Value::Items(self.marked()?),
            // BINPERSID
            b'Q' => return Ok(()),
            // REDUCE, NEWOBJ, NEWOBJ_EX
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if opcode == 0x92 { 3 } else { 2 })?;
                Value::Call { function: parts[0], arguments: parts[1], items: Vec::new() }
            }
            _ => bail!("it has the opcode {opcode:#04x}, which no network's pickle has"),
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context(DAMAGED)
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(DAMAGED)?))
    }

    fn marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.context(DAMAGED)?)
    }

    fn extend(&mut self, more: Vec<Id>) -> Result<()> {
        match self.stack.last().map(|&top| &mut self.values[top]) {
            Some(Value::Items(items) | Value::Call { items, .. }) => items.extend(more),
            _ => bail!(DAMAGED),
        }
        Ok(())
    }

    /// A little-endian number of so many bytes.
    fn number(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.reader.read_exact(&mut bytes[..len]).ok().context(CUT_SHORT)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Returns where the skipped bytes start.
    fn skip(&mut self, len: u64) -> Result<u64> {
        let start = self.reader.stream_position()?;
        let skipped = i64::try_from(len).ok().and_then(|len| self.reader.seek_relative(len).ok());
        skipped.map(|()| start).context(CUT_SHORT)
    }

    fn bytes(&mut self, length_bytes: usize) -> Result<Value> {
        let len = self.number(length_bytes)?;
        Ok(Value::Bytes { start: self.skip(len)?, len })
    }

    fn text(&mut self, length_bytes: usize) -> Result<Value> {
        let len = self.number(length_bytes)?;
        if len > LONGEST_TEXT {
            return self.skip(len).map(|_| Value::Skipped);
        }
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes).ok().context(CUT_SHORT)?;
        Ok(Value::Text(String::from_utf8_lossy(&bytes).into()))
    }

    fn line(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        (&mut *self.reader).take(LONGEST_TEXT).read_until(b'\n', &mut bytes)?;
        ensure!(bytes.pop() == Some(b'\n'), DAMAGED);
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

const DAMAGED: &str = "its pickle is damaged";
const CUT_SHORT: &str = "it is cut short";
