//! Releases generated text as soon as it is certain: whole characters that no stop string claims.

use std::sync::Arc;

use super::schema::OneLine;
use crate::error::{Error, Result};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;

pub(crate) struct TextStream {
    stops: Arc<[String]>,
    drop_first_space: bool,
    /// Set if the text is JSON that is to be respaced.
    pub one_line: Option<OneLine>,
    /// Whether the next bytes are part of something that no stop string may cut short.
    pub ignores_stops: bool,
    /// The start of a character whose other bytes have yet to come.
    partial: Vec<u8>,
    /// Released text, and after it text that may turn out to begin a stop string.
    text: String,
    released: usize,
    /// The index of the stop string that has ended the text.
    stopped_by: Option<usize>,
}

impl TextStream {
    pub fn new(stops: Arc<[String]>, drop_first_space: bool) -> Result<Self> {
        if stops.len() > MAX_STOPS || stops.iter().any(|s| !(1..=MAX_STOP_BYTES).contains(&s.len()))
        {
            return Err(Error::Argument(format!(
                "`stop` takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes"
            )));
        }
        let (partial, text) = (Vec::with_capacity(1024), String::with_capacity(2 * MAX_STOP_BYTES));
        Ok(Self {
            stops,
            drop_first_space,
            one_line: None,
            ignores_stops: false,
            partial,
            text,
            released: 0,
            stopped_by: None,
        })
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_first_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        match &mut self.one_line {
            Some(one_line) => one_line.push(bytes, &mut self.partial),
            None => self.partial.extend(bytes),
        }
        let mut incomplete = 0;
        let mut chunks = self.partial.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    incomplete = chunk.invalid().len();
                }
                Err(_) => self.text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - incomplete);
        self.release();
    }

    fn release(&mut self) {
        let held = &self.text[self.released..];
        let stops = if self.ignores_stops { &[] } else { &self.stops[..] };
        let places = stops.iter().enumerate();
        let found = places.filter_map(|(index, stop)| Some((held.find(stop)?, index))).min();
        if let Some((at, index)) = found {
            (self.released, self.stopped_by) = (self.released + at, Some(index));
            return self.text.truncate(self.released);
        }
        let may_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&held[at..]));
        self.released += held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(held.len());
    }

    /// Releases what was held back, now that nothing more will come before a control token or the end.
    pub fn close(&mut self) {
        if !self.partial.is_empty() {
            self.partial.clear();
            self.text.push(char::REPLACEMENT_CHARACTER);
        }
        self.released = self.text.len();
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped_by.is_some()
    }

    /// The index of the stop string that has ended the text.
    pub fn stopped_by(&self) -> Option<usize> {
        self.stopped_by
    }

    pub fn released(&self) -> &str {
        &self.text[..self.released]
    }

    pub fn discard_released(&mut self) {
        self.text.drain(..std::mem::take(&mut self.released));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn chunks<'a>(stops: &[&str], tokens: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
        let mut stream = TextStream::new(stops.iter().map(|&s| s.into()).collect(), false).unwrap();
        let mut chunks = Vec::new();
        for token in tokens {
            stream.push(token);
            chunks.push(stream.released().to_owned());
            stream.discard_released();
            if stream.has_stopped() {
                return chunks;
            }
        }
        stream.close();
        chunks.push(stream.released().to_owned());
        chunks
    }

    #[test]
    fn text_is_held_no_longer_than_it_must_be() {
        let run = |tokens: &[&str]| chunks(&["END"], tokens.iter().map(|token| token.as_bytes()));
        assert_eq!(run(&["the E", "N", "D of"]), ["the ", "", ""]);
        assert_eq!(run(&["EN", "ENvy", " EN"]), ["", "ENENvy", " ", "EN"]);
        assert_eq!(chunks(&[], "aé".as_bytes().chunks(2)), ["a", "é", ""]);
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        #[test]
        fn any_bytes_join_to_their_lossy_text(
            bytes in prop::collection::vec(prop::sample::select(&b"a\xc3\xa9\xf0\x9f\x98\xe2\xff"[..]), 0..30),
            size in 1..5usize,
        ) {
            prop_assert_eq!(chunks(&[], bytes.chunks(size)).concat(), String::from_utf8_lossy(&bytes));
        }

        #[test]
        fn the_text_ends_before_the_stop(text in "[abé]{0,30}", stop in "[abé]{1,4}", size in 1..5usize) {
            let expected = text.split(&stop).next().unwrap();
            prop_assert_eq!(chunks(&[&stop], text.as_bytes().chunks(size)).concat(), expected);
        }
    }
}
