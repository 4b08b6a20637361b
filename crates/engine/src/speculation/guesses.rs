//! The rows of a pass that checks guesses, and which of their logits count.
//!
//! The guesses form a *chain*, in which each follows the one before. Beside any of them may stand an
//! *alternative*: a second guess at the same position, which nothing follows.

use crate::limits::MAX_DECODE_ROWS;

/// A token at a position in its sequence.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub(crate) struct Alternative {
    pub position: usize,
    pub token: u32,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Guesses {
    /// The position of the first row.
    start: usize,
    /// How many of the first rows are tokens that have been drawn.
    drawn: usize,
    chain: [u32; MAX_DECODE_ROWS],
    chain_length: usize,
    /// They fill the array from its end, so that the last position comes first.
    alternatives: [Alternative; MAX_DECODE_ROWS],
    alternative_count: usize,
}

impl Guesses {
    /// No guesses yet, after the `drawn` tokens that a state of length `start` lacks.
    pub fn after(start: usize, drawn: &[u32]) -> Self {
        let mut this = Self { start, drawn: drawn.len(), ..Self::default() };
        drawn.iter().for_each(|&token| this.push(token));
        this
    }

    /// Adds a guess to the chain.
    pub fn push(&mut self, token: u32) {
        self.chain[self.chain_length] = token;
        self.chain_length += 1;
    }

    /// Adds an alternative to the chain's last guess.
    pub fn push_alternative(&mut self, token: u32) {
        self.alternative_count += 1;
        let position = self.start + self.chain_length - 1;
        self.alternatives[MAX_DECODE_ROWS - self.alternative_count] =
            Alternative { position, token };
    }

    /// The drawn tokens, and the guesses that follow them.
    pub fn chain(&self) -> &[u32] {
        &self.chain[..self.chain_length]
    }

    /// The alternatives, from the last position to the first.
    pub fn alternatives(&self) -> &[Alternative] {
        &self.alternatives[MAX_DECODE_ROWS - self.alternative_count..]
    }

    pub fn rows(&self) -> usize {
        self.chain_length + self.alternative_count
    }

    /// The number of guesses, alternatives included.
    pub fn count(&self) -> usize {
        self.rows() - self.drawn
    }

    /// The token of a row. The chain is the batch's member 0, and each alternative is one more.
    pub fn token(&self, member: usize, position: usize) -> u32 {
        match member {
            0 => self.chain[position - self.start],
            _ => self.alternatives()[member - 1].token,
        }
    }

    /// How many rows of the chain turned out to be the sequence's `tokens`, but for its last.
    pub fn right_rows(&self, tokens: &[u32]) -> usize {
        let inputs = &tokens[self.start..tokens.len() - 1];
        let guessed = self.chain().iter().zip(inputs).take_while(|(own, drawn)| own == drawn);
        guessed.count().max(self.drawn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chains_right_start_is_kept() {
        let mut guesses = Guesses::after(1, &[11, 12]);
        for (token, alternative) in [(13, 23), (14, 24)] {
            guesses.push(token);
            guesses.push_alternative(alternative);
        }
        assert_eq!((guesses.rows(), guesses.count()), (6, 4));
        assert_eq!(guesses.alternatives()[0], Alternative { position: 4, token: 24 });
        assert_eq!([guesses.token(0, 3), guesses.token(2, 3)], [13, 23]);
        assert_eq!(guesses.right_rows(&[10, 11, 12, 99]), 2);
        assert_eq!(guesses.right_rows(&[10, 11, 12, 23, 14]), 2);
        assert_eq!(guesses.right_rows(&[10, 11, 12, 13, 24, 99]), 3);
        assert_eq!(guesses.right_rows(&[10, 11, 12, 13, 14, 99]), 4);
        // An answer that ends at a guess has not used that guess's logits.
        assert_eq!(guesses.right_rows(&[10, 11, 12, 13]), 2);
    }
}
