//! Writes protocol buffers. A large last field can be streamed after its [`Message::header`].

/// A message under construction. Each method takes a field's number.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn integer(self, field: u8, value: i64) -> Self {
        self.key(field, 0).varint(value.cast_unsigned())
    }

    pub fn double(self, field: u8, value: f64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    pub fn float(self, field: u8, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    pub fn text(self, field: u8, value: &str) -> Self {
        self.header(field, value.len() as u64).raw(value.as_bytes())
    }

    pub fn message(self, field: u8, value: &Self) -> Self {
        self.open_message(field, value, 0)
    }

    /// A nested message of which `rest` more bytes will follow.
    pub fn open_message(self, field: u8, start: &Self, rest: u64) -> Self {
        self.header(field, start.0.len() as u64 + rest).raw(&start.0)
    }

    /// What comes before `len` bytes of a field.
    pub fn header(self, field: u8, len: u64) -> Self {
        self.key(field, 2).varint(len)
    }

    fn key(self, field: u8, wire_type: u64) -> Self {
        self.varint(u64::from(field) << 3 | wire_type)
    }

    fn varint(mut self, mut number: u64) -> Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.raw(&[number as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}
