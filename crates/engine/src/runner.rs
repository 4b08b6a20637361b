//! A transformer with its memory, and the tokens that its KV cache holds.

use platform::{Pool, Team};

use crate::error::{Interrupt, Result};
use crate::format::ModelFile;
use crate::forward::{Logits, Place, Shortcuts, Transformer};
use crate::kv::Branching;
use crate::limits::MAX_DECODE_ROWS;
use crate::planning::{Budget, Schedule};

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
        self.prefill
            .as_mut()
            .filter(|_| tokens > MAX_DECODE_ROWS)
            .unwrap_or(&mut self.decode)
            .enter(lead)
    }
}

/// A claim on branches of the KV cache, which any other use of the runner ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fork {
    serial: u64,
    pub count: usize,
}

pub(crate) struct Runner {
    pub transformer: Transformer,
    pub file: ModelFile,
    pub budget: Budget,
    /// The tokens whose keys and values are cached.
    history: Vec<u32>,
    /// The forks so far. If the latest still holds, the length of its branches.
    forks: u64,
    branch_length: Option<usize>,
    /// A step ended early, and left the pipeline in the middle of a layer.
    unfinished: bool,
}

impl Runner {
    pub fn new(transformer: Transformer, file: ModelFile, budget: Budget) -> Self {
        let history = Vec::with_capacity(budget.context);
        Self {
            transformer,
            file,
            budget,
            history,
            forks: 0,
            branch_length: None,
            unfinished: false,
        }
    }

    /// Forgets all but the first `count` tokens.
    pub fn truncate(&mut self, count: usize) {
        self.branch_length = self.branch_length.filter(|_| count >= self.history.len());
        self.history.truncate(count);
    }

    /// Keeps what it has of `tokens`, and returns the rest. That includes the last token even if
    /// it is cached, because its logits are not.
    pub fn rewind<'a>(&mut self, tokens: &'a [u32]) -> &'a [u32] {
        let shared = self.history.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.truncate(shared.min(tokens.len() - 1));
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
        (self.branch_length, self.transformer.kv.branching) = (None, Branching::NONE);
        let place = Place { start: self.history.len(), branches: &[] };
        self.run(pools, tokens, (place, shortcuts), logits, interrupt)?;
        self.history.extend(tokens);
        Ok(())
    }

    /// Whether `count` branches that part after `shared` tokens can each have `length`.
    pub fn has_room(&self, shared: usize, count: usize, length: usize) -> bool {
        let positions = Branching::after(shared, count).span(length);
        self.transformer.kv.shape.pages(positions, self.budget.page_bytes)
            <= self.budget.most_kv_pages()
    }

    /// Continues what it holds in `count` branches, for which it must have room.
    pub fn fork(&mut self, count: usize, interrupt: &mut Interrupt) -> Result<Fork> {
        let length = self.history.len();
        self.transformer.kv.branching = Branching::after(length, count);
        (self.forks, self.branch_length) = (self.forks + 1, Some(length));
        self.make_room(length + 1, interrupt)?;
        self.transformer.kv.copy_to_branches();
        self.unfinished = false;
        Ok(Fork { serial: self.forks, count })
    }

    /// Whether `fork` still holds, with `length` tokens in each branch and room for another.
    pub fn can_extend(&self, fork: Fork, length: usize) -> bool {
        (fork.serial, Some(length)) == (self.forks, self.branch_length)
            && self.has_room(self.history.len(), fork.count, length + 1)
    }

    /// Adds one token to each of some branches.
    pub fn extend_branches(
        &mut self,
        pools: &mut Pools,
        (tokens, branches): (&[u32], &[usize]),
        shortcuts: Shortcuts,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let start = self.branch_length.expect("the fork holds");
        self.run(pools, tokens, (Place { start, branches }, shortcuts), Logits::All, interrupt)?;
        self.branch_length = Some(start + 1);
        Ok(())
    }

    fn make_room(&mut self, length: usize, interrupt: &mut Interrupt) -> Result<()> {
        let Transformer { sources, kv, .. } = &mut self.transformer;
        if std::mem::replace(&mut self.unfinished, true) {
            sources.abandon(interrupt)?;
        }
        kv.resize(kv.branching.span(length), sources, interrupt)?;
        sources.rebalance(interrupt)
    }

    fn run(
        &mut self,
        pools: &mut Pools,
        tokens: &[u32],
        how: (Place, Shortcuts),
        logits: Logits,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.make_room(how.0.position(tokens.len() - 1) + 1, interrupt)?;
        pools.enter(tokens.len(), |team| {
            self.transformer.step(team, tokens, how, logits, interrupt)
        })?;
        self.unfinished = false;
        Ok(())
    }
}
