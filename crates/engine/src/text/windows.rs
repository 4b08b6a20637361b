//! Encodes a text of any length in a few MiB.
//!
//! The `tokenizers` crate takes up to 400 bytes for each byte that it encodes at once, so a long
//! text goes through it in overlapping windows. The edges of a window can change the tokens near
//! them. Two windows are therefore joined only at a place that is far from the first one's end,
//! and after which both give the same tokens. The result is that of encoding the whole text.

use std::ops::{ControlFlow, Range};

use crate::error::{Error, Result};

/// The bytes in a window.
const WINDOW: usize = 8 << 10;
/// The bytes at the end of a window whose tokens are not trusted.
const MARGIN: usize = 1 << 10;
/// A window grows to this while it has no place to join, as within whitespace that a token strips.
const WIDEST_WINDOW: usize = 64 << 10;
/// The next window starts this far before the join, where a space that it prepends does no harm.
const LEAD_IN: usize = 256;

/// A token, and the bytes of the text that it stands for.
#[derive(Clone, PartialEq)]
pub(super) struct Located {
    pub id: u32,
    pub bytes: Range<usize>,
}

pub(super) struct Windows<'a> {
    pub text: &'a str,
    /// Encodes a part of the text as if that were all of it.
    pub encode: &'a dyn Fn(&str) -> Result<Vec<Located>>,
    /// Whether the tokens of whitespace can depend on what follows it, however far away that is.
    pub strips_whitespace: bool,
}

/// Where one window hands over to the next.
struct Join {
    /// The next window's first byte.
    restart: usize,
    /// Tokens that start here or later are taken from the next window.
    at: usize,
}

impl Windows<'_> {
    /// Passes the tokens to `take` in order, a window at a time, until it has had enough.
    pub fn for_each(&self, mut take: impl FnMut(&[Located]) -> ControlFlow<()>) -> Result<()> {
        let (mut last, mut width) = (Join { restart: 0, at: 0 }, WINDOW);
        loop {
            let end = self.text.floor_char_boundary(last.restart + width);
            let window = self.tokens(last.restart..end)?;
            let tokens = starting_in(&window, last.at..usize::MAX);
            if end == self.text.len() {
                _ = take(tokens);
                return Ok(());
            }
            if let Some(join) = self.join(tokens, end)? {
                if take(starting_in(tokens, 0..join.at)).is_break() {
                    return Ok(());
                }
                (last, width) = (join, WINDOW);
            } else if width < WIDEST_WINDOW {
                width *= 2;
            } else {
                return Err(Error::Argument(format!(
                    "the text has a run of over {WIDEST_WINDOW} bytes after byte {} that this \
                     model's tokenizer cannot take in parts; shorten it",
                    last.at
                )));
            }
        }
    }

    fn tokens(&self, window: Range<usize>) -> Result<Vec<Located>> {
        let mut tokens = (self.encode)(&self.text[window.clone()])?;
        for Located { bytes, .. } in &mut tokens {
            *bytes = window.start + bytes.start..window.start + bytes.end;
        }
        Ok(tokens)
    }

    /// Finds a place to join among the `tokens` of a window that ends at byte `end`.
    fn join(&self, tokens: &[Located], end: usize) -> Result<Option<Join>> {
        let settled = if self.strips_whitespace { self.text[..end].trim_end().len() } else { end };
        let trusted = settled.saturating_sub(MARGIN);
        let last_start_before =
            |limit| starting_in(tokens, 0..limit).last().map(|token| token.bytes.start);
        let Some(at) = last_start_before(trusted.saturating_sub(LEAD_IN)) else { return Ok(None) };
        let Some(first) = last_start_before(at.saturating_sub(LEAD_IN)) else { return Ok(None) };
        // The tokens of a long run repeat, and the next window has to start in step with them.
        for restart in (first..first + LEAD_IN).filter(|&byte| self.text.is_char_boundary(byte)) {
            let overlap = self.tokens(restart..end)?;
            if starting_in(&overlap, at..trusted) == starting_in(tokens, at..trusted) {
                return Ok(Some(Join { restart, at }));
            }
        }
        Ok(None)
    }
}

fn starting_in(tokens: &[Located], bytes: Range<usize>) -> &[Located] {
    let before = |limit| tokens.partition_point(|token| token.bytes.start < limit);
    &tokens[before(bytes.start)..before(bytes.end)]
}
