//! Prompt lookup: a text that quotes, edits or lists tends to go on as it did before.

/// Longer matches are no likelier to go on.
pub(super) const LONGEST: usize = 6;

/// The longest end of `tokens` that also stands earlier, and what followed it there most recently.
pub(super) fn next(tokens: &[u32]) -> Option<(usize, u32)> {
    let (&last, earlier) = tokens.split_last()?;
    let mut best = None;
    for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, &token)| token == last) {
        let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev());
        let matched = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        if best.is_none_or(|(longest, _)| matched > longest) {
            best = Some((matched, tokens[at + 1]));
        }
        if matched == LONGEST {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property_config())]

        #[test]
        fn it_agrees_with_trying_every_length(tokens in prop::collection::vec(0..3u32, 0..60)) {
            let lengths = (1..=LONGEST.min(tokens.len())).rev();
            let expected = lengths.into_iter().find_map(|length| {
                let mut windows = tokens.windows(length + 1);
                windows.rfind(|w| tokens.ends_with(&w[..length])).map(|w| (length, w[length]))
            });
            prop_assert_eq!(next(&tokens), expected);
        }
    }
}
