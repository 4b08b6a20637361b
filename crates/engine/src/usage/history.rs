//! The router's past choices, of which the older count for less.

/// A token's weight falls by a factor of e while this many more are counted. So the weights of all
/// tokens add up to at most this.
pub(super) const HORIZON_TOKENS: f32 = 16_384.0;

/// For each layer, the summed weights of the tokens that chose each expert.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct History {
    pub layers: Vec<Vec<f32>>,
    /// The number of experts that a token chooses, in a layer that has so many.
    pub top_k: usize,
}

impl History {
    /// `experts` has the number of experts in each layer.
    pub fn empty(experts: &[usize], top_k: usize) -> Self {
        Self { layers: experts.iter().map(|&count| vec![0.0; count]).collect(), top_k }
    }

    /// The summed weights of the tokens that went through `layer`. An interrupted pass counts only in
    /// its first layers.
    pub fn tokens_in(&self, layer: usize) -> f32 {
        tokens_behind(&self.layers[layer], self.top_k)
    }

    /// The summed weights of all tokens.
    pub fn tokens(&self) -> f32 {
        (0..self.layers.len()).map(|layer| self.tokens_in(layer)).fold(0.0, f32::max)
    }

    /// Fades the history, and adds the `counts` of newer tokens.
    pub fn add(&mut self, counts: &[Vec<f32>]) {
        for (old, new) in self.layers.iter_mut().zip(counts) {
            let age = tokens_behind(new, self.top_k) / HORIZON_TOKENS;
            if age > 0.0 {
                // The new tokens fade each other too, so they get the mean of their weights.
                let (old_weight, new_weight) = ((-age).exp(), -(-age).exp_m1() / age);
                for (old, new) in old.iter_mut().zip(new) {
                    *old = *old * old_weight + new * new_weight;
                }
            }
        }
    }
}

/// The number of tokens that made one layer's `counts`.
fn tokens_behind(counts: &[f32], top_k: usize) -> f32 {
    counts.iter().sum::<f32>() / top_k.min(counts.len()).max(1) as f32
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_new_habit_replaces_an_old_one() {
        let mut history = History::empty(&[3], 1);
        history.add(&[vec![1e6, 0.0, 0.0]]);
        history.add(&[vec![0.0, 3.0 * HORIZON_TOKENS, 0.0]]);
        let shares = Vec::from_iter(history.layers[0].iter().map(|n| n / history.tokens()));
        assert!((shares[0] - (-3f32).exp()).abs() < 1e-4, "{shares:?}");
        assert_eq!(shares[2], 0.0);
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        /// The reference weighs every token singly, by the number of tokens after it.
        #[test]
        fn it_matches_fading_token_by_token(
            runs in prop::collection::vec((0..4usize, 0..9000usize), 0..8),
        ) {
            let (mut history, mut expected) = (History::empty(&[4], 1), [0f64; 4]);
            for (expert, tokens) in runs {
                let mut counts = vec![0.0; 4];
                counts[expert] = tokens as f32;
                history.add(&[counts]);
                let fading = (-1.0 / f64::from(HORIZON_TOKENS)).exp();
                for _ in 0..tokens {
                    expected.iter_mut().for_each(|weight| *weight *= fading);
                    expected[expert] += 1.0;
                }
            }
            for (&weight, expected) in history.layers[0].iter().zip(expected) {
                prop_assert!((f64::from(weight) - expected).abs() <= 1e-3 * expected);
            }
            prop_assert!(history.tokens() <= HORIZON_TOKENS);
        }
    }
}
