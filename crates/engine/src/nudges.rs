//! What is added to the logits before a draw: OpenAI's two penalties, and biases.

use crate::error::{Error, Result};

const MOST_BIASES: usize = 1024;
const LARGEST_PENALTY: f32 = 2.0;
const LARGEST_BIAS: f32 = 100.0;

/// An amount that is added to one token's logit.
#[derive(Clone, Copy, Debug)]
pub struct Bias {
    /// The token's id.
    pub token: u32,
    /// From -100, which in effect bans the token, to 100.
    pub amount: f32,
}

/// Changes to the logits of an answer. The default changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Nudges {
    /// Taken from each token that the answer has had.
    pub presence_penalty: f32,
    /// Taken from a token for each time that the answer has had it.
    pub frequency_penalty: f32,
    /// Added at every position.
    pub biases: Vec<Bias>,
}

impl Nudges {
    /// Refuses values that are out of range or NaN, and tokens that are beyond the `vocabulary`.
    pub(crate) fn validate(&self, vocabulary: usize) -> Result<()> {
        let Self { presence_penalty, frequency_penalty, biases } = self;
        let penalties = [
            ("presence_penalty", *presence_penalty, LARGEST_PENALTY),
            ("frequency_penalty", *frequency_penalty, LARGEST_PENALTY),
        ];
        let amounts = biases.iter().map(|bias| ("logit_bias", bias.amount, LARGEST_BIAS));
        let mut all = penalties.into_iter().chain(amounts);
        let complaint = if let Some((name, value, most)) =
            all.find(|&(_, value, most)| !(-most..=most).contains(&value))
        {
            format!("`{name}` has {value}, but must be from -{most} to {most}")
        } else if biases.len() > MOST_BIASES {
            format!("`logit_bias` has {} tokens, but may have at most {MOST_BIASES}", biases.len())
        } else if let Some(bias) = biases.iter().find(|bias| bias.token as usize >= vocabulary) {
            format!("`logit_bias` has the token {}, but the model has {vocabulary}", bias.token)
        } else {
            return Ok(());
        };
        Err(Error::Argument(complaint))
    }

    /// Changes the `scores` of the token after `answer`. `is_counted` is scratch with an entry for
    /// each score, which is all false before and after.
    pub(crate) fn apply(&self, answer: &[u32], scores: &mut [f32], is_counted: &mut [bool]) {
        self.biases.iter().for_each(|bias| scores[bias.token as usize] += bias.amount);
        if self.presence_penalty == 0.0 && self.frequency_penalty == 0.0 {
            return;
        }
        for token in answer.iter().map(|&token| token as usize) {
            let is_repeat = std::mem::replace(&mut is_counted[token], true);
            scores[token] -=
                self.frequency_penalty + if is_repeat { 0.0 } else { self.presence_penalty };
        }
        answer.iter().for_each(|&token| is_counted[token as usize] = false);
    }
}
