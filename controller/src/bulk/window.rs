//! The stretch of a push that the controller holds, on its way from the client to the hosts that take it straight.

use std::collections::VecDeque;

use bytes::Bytes;

#[derive(Debug, Default)]
pub struct Window {
    start: u64,
    /// Each with where it ends.
    pieces: VecDeque<(u64, Bytes)>,
    /// How far the client has been asked, unless that is to begin anew.
    asked: Option<u64>,
}

impl Window {
    fn end(&self) -> u64 {
        self.pieces.back().map_or(self.start, |(end, _)| *end)
    }

    pub fn is_waiting(&self) -> bool {
        self.asked.is_none_or(|asked| asked > self.end())
    }

    /// What was asked over an earlier connection will not come.
    pub fn ask_anew(&mut self) {
        self.asked = None;
    }

    /// Says whether it was the next one.
    pub fn take(&mut self, offset: u64, piece: Bytes) -> bool {
        let end = offset.saturating_add(piece.len() as u64);
        let is_next = offset == self.end() && !piece.is_empty() && Some(end) <= self.asked;
        self.pieces.extend(is_next.then_some((end, piece)));
        is_next
    }

    /// What it holds from there to the end of a piece.
    pub fn from(&self, offset: u64) -> Option<Bytes> {
        let (end, piece) = self.pieces.get(self.pieces.partition_point(|(end, _)| *end <= offset))?;
        piece.len().checked_sub((end - offset) as usize).map(|start| piece.slice(start..))
    }

    /// Lets go of all before `offset`, and goes back or forth if it must. Returns what to ask the client for, so that
    /// it holds up to `until`: an offset, a length, and whether that is anew.
    pub fn move_to(&mut self, offset: u64, until: u64, least: u64) -> Option<(u64, u64, bool)> {
        if !(self.start..=self.end()).contains(&offset) {
            *self = Self { start: offset, ..Self::default() };
        }
        while let Some((end, _)) = self.pieces.pop_front_if(|(end, _)| *end <= offset) {
            self.start = end;
        }
        let from = self.asked.unwrap_or(self.end());
        let length = until.checked_sub(from).filter(|length| *length >= least.max(1))?;
        Some((from, length, self.asked.replace(until).is_none()))
    }
}
