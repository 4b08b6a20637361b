//! The tokens with which families mark turns, channels and reasoning.
//!
//! Configs often list only some of a family's end tokens, and mark as special some tokens without
//! which an answer cannot be read. Both are put right here, from the vocabulary alone.

use super::added_tokens::AddedToken;

/// One family's markup.
pub(super) struct Markup {
    /// A vocabulary uses this markup if it has all of these as added tokens.
    signature: &'static [&'static str],
    /// Control tokens that end an answer.
    pub ends: &'static [&'static str],
    /// Tokens that divide an answer into parts. They appear in its text, and never end it.
    pub dividers: &'static [&'static str],
}

/// gpt-oss. An answer is several messages, and `<|end|>` closes each but the last.
const HARMONY: Markup = Markup {
    signature: &["<|return|>", "<|call|>", "<|end|>"],
    ends: &["<|return|>", "<|call|>"],
    dividers: &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
};

/// After a tool call, Gemma 4 opens the tool's response and does not close its own turn.
const GEMMA_4: Markup = Markup {
    signature: &["<|turn>", "<turn|>"],
    ends: &["<eos>", "<turn|>", "<|tool_response>"],
    dividers: &[
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<tool_response|>",
        "<|\"|>",
    ],
};

/// GLM has no token that closes a turn. It opens the user's turn, or a tool's.
const GLM: Markup = Markup {
    signature: &["[gMASK]", "<|user|>", "<|observation|>"],
    ends: &["<|endoftext|>", "<|user|>", "<|observation|>"],
    dividers: &[],
};

const THINK_TAGS: Markup =
    Markup { signature: &["<think>", "</think>"], ends: &[], dividers: &["<think>", "</think>"] };

impl Markup {
    /// The markups of a vocabulary. `is_added` says whether it has an added token of a spelling.
    pub fn in_use(is_added: impl Fn(&str) -> bool) -> Vec<&'static Self> {
        let is_used = |markup: &&Self| markup.signature.iter().all(|spelling| is_added(spelling));
        [&HARMONY, &GEMMA_4, &GLM, &THINK_TAGS].into_iter().filter(is_used).collect()
    }

    /// Makes the markup's ends special among `tokens`, and its dividers ordinary.
    pub fn mark(&self, tokens: &mut [AddedToken]) {
        for token in tokens {
            let spelling = token.content.as_str();
            token.special |= self.ends.contains(&spelling);
            token.special &= !self.dividers.contains(&spelling);
        }
    }
}
