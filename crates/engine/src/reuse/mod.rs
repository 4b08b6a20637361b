//! Keeping what has been computed for later requests: in memory, and on disk if the user asks.

mod conversations;
mod odds;
mod piece_files;
mod prompt_cache;

pub(crate) use self::conversations::{Conversations, Idleness};
pub(crate) use self::prompt_cache::PromptCache;
pub use self::prompt_cache::PromptCacheOptions;
