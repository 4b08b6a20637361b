//! A transformer with its memory, and the tokens that its KV cache holds.

use platform::{Pool, Team};

use crate::format::ModelFile;
use crate::forward::{FEW, Logits, Shortcuts, Transformer};
use crate::planning::Schedule;
use crate::{Budget, Interrupt, Result};

/// The compute threads. A model and its draft take turns on them.
pub(crate) struct Pools {
    decode: Pool,
    /// `None` if it would be the same.
    prefill: Option<Pool>,
}

impl Pools {
    pub fn new(Schedule { decode, prefill, .. }: &Schedule) -> Result<Self> {
        let prefill = (prefill != decode).then(|| prefill.pool()).transpose()?;
        Ok(Self { decode: decode.pool()?, prefill })
    }

    fn enter<R>(&mut self, tokens: usize, lead: impl FnOnce(&Team) -> R) -> R {
        self.prefill.as_mut().filter(|_| tokens > FEW).unwrap_or(&mut self.decode).enter(lead)
    }
}

pub(crate) struct Runner {
    pub transformer: Transformer,
    pub file: ModelFile,
    pub budget: Budget,
    /// The tokens whose keys and values are cached.
    history: Vec<u32>,
    /// A step ended early, and left the pipeline in the middle of a layer.
    unfinished: bool,
}

impl Runner {
    pub fn new(transformer: Transformer, file: ModelFile, budget: Budget) -> Self {
        let history = Vec::with_capacity(budget.context);
        Self { transformer, file, budget, history, unfinished: false }
    }

    /// Forgets all but the first `count` tokens.
    pub fn truncate(&mut self, count: usize) {
        self.history.truncate(count);
    }

    /// Keeps what it has of `tokens`, and returns the rest. That includes the last token even if
    /// it is cached, because its logits are not.
    pub fn rewind<'a>(&mut self, tokens: &'a [u32]) -> &'a [u32] {
        let shared = self.history.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.history.truncate(shared.min(tokens.len() - 1));
        &tokens[self.history.len()..]
    }

    /// Runs any number of `tokens`, in chunks of nearly equal size, and gives the last's logits.
    pub fn prefill(
        &mut self,
        pools: &mut Pools,
        tokens: &[u32],
        interrupt: &mut Interrupt,
    ) -> Result<&[f32]> {
        for chunk in tokens.chunks(tokens.len().div_ceil(tokens.len().div_ceil(self.budget.chunk)))
        {
            self.extend(pools, chunk, Shortcuts::default(), Logits::Last, interrupt)?;
        }
        Ok(self.transformer.logits(0))
    }

    /// Runs at most a chunk of `tokens`.
    pub fn extend(
        &mut self,
        pools: &mut Pools,
        tokens: &[u32],
        shortcuts: Shortcuts,
        logits: Logits,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (transformer, start) = (&mut self.transformer, self.history.len());
        if std::mem::replace(&mut self.unfinished, true) {
            transformer.sources.abandon()?;
        }
        transformer.sources.make_room(&mut transformer.kv, start + tokens.len(), &self.budget)?;
        let place = (start, shortcuts);
        pools
            .enter(tokens.len(), |team| transformer.step(team, tokens, place, logits, interrupt))?;
        self.history.extend(tokens);
        self.unfinished = false;
        Ok(())
    }
}
