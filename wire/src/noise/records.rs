//! Bytes to Noise's transport messages and back. It does no I/O.

use std::sync::Arc;

use snow::StatelessTransportState;

use crate::WireError;

/// As in TLS. A host passes nothing on before a whole record has come, so a longer one would slow a chain down.
const LONGEST_SENT: usize = 16 << 10;
const TAG: usize = 16;
const LENGTH: usize = 2;

pub struct Sealer {
    keys: Arc<StatelessTransportState>,
    nonce: u64,
}

impl Sealer {
    pub(super) fn new(keys: Arc<StatelessTransportState>) -> Self {
        Self { keys, nonce: 0 }
    }

    /// Appends to `out`.
    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> Result<(), WireError> {
        out.reserve(plain.len() + plain.len().div_ceil(LONGEST_SENT) * (LENGTH + TAG));
        for record in plain.chunks(LONGEST_SENT) {
            out.extend(((record.len() + TAG) as u16).to_be_bytes());
            let start = out.len();
            // This only makes room. Unlike `resize`, it is quick in an unoptimised build too.
            out.extend_from_slice(record);
            out.extend([0; TAG]);
            self.keys.write_message(self.nonce, record, &mut out[start..]).map_err(|_| WireError::Tampered)?;
            self.nonce += 1;
        }
        Ok(())
    }
}

pub struct Opener {
    keys: Arc<StatelessTransportState>,
    nonce: u64,
    /// The start of a record, with its length.
    partial: Vec<u8>,
}

/// Of the record that `bytes` begin with, as far as they tell.
fn whole_length(bytes: &[u8]) -> usize {
    LENGTH + bytes.first_chunk().map_or(0, |length| usize::from(u16::from_be_bytes(*length)))
}

impl Opener {
    pub(super) fn new(keys: Arc<StatelessTransportState>) -> Self {
        Self { keys, nonce: 0, partial: Vec::new() }
    }

    /// Takes all of `input`, and appends what has been proven to `out`. After an error, the connection must be closed.
    pub fn open(&mut self, mut input: &[u8], out: &mut Vec<u8>) -> Result<(), WireError> {
        out.reserve(self.partial.len() + input.len());
        while !input.is_empty() {
            if let Some((record, rest)) =
                input.split_at_checked(whole_length(input)).filter(|_| self.partial.is_empty())
            {
                self.open_one(record, out)?;
                input = rest;
                continue;
            }
            let (taken, rest) = input.split_at(input.len().min(whole_length(&self.partial) - self.partial.len()));
            self.partial.extend_from_slice(taken);
            input = rest;
            if self.partial.len() == whole_length(&self.partial) {
                let record = std::mem::take(&mut self.partial);
                self.open_one(&record, out)?;
            }
        }
        Ok(())
    }

    fn open_one(&mut self, record: &[u8], out: &mut Vec<u8>) -> Result<(), WireError> {
        let (sealed, start) = (&record[LENGTH..], out.len());
        out.extend_from_slice(sealed);
        let opened = (sealed.len() > TAG).then(|| self.keys.read_message(self.nonce, sealed, &mut out[start..]).ok());
        let length = opened.flatten();
        out.truncate(start + length.unwrap_or(0));
        self.nonce += 1;
        length.map(drop).ok_or(WireError::Tampered)
    }
}
