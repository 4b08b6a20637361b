//! The file that keeps one model's [`History`]. Every call here blocks.
//!
//! It holds [`MAGIC`], the model's checksum, an f32 for each expert of each layer, and the CRC-32 of
//! all that, in little-endian order. A file that is anything else counts as an empty history.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::history::{HORIZON_TOKENS, History};
use crate::format::Header;
use crate::waiting::within;

/// The last byte is the layout's version.
const MAGIC: &[u8; 8] = b"PI2USED\x01";
/// The permission bits of the group and of others.
const NOT_THE_OWNER: u32 = 0o077;
/// The history only ever saves time, so storage or a lock that stalls is waited for no longer.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct UsageFile {
    path: PathBuf,
    model_checksum: u32,
    /// The number of routed experts in each layer.
    pub experts: Vec<usize>,
    top_k: usize,
}

impl UsageFile {
    /// `None` for a model in which every token uses every expert, as in a dense one.
    pub fn of(header: &Header, path: &Path) -> Option<Self> {
        let experts = Vec::from_iter(header.layers.iter().map(|layer| layer.ffn.routed()));
        let top_k = header.architecture.active_experts;
        header.is_mixture().then(|| Self {
            path: path.into(),
            model_checksum: header.checksum(),
            experts,
            top_k,
        })
    }

    pub fn read(&self) -> History {
        self.or_give_up(|file| file.read_now()).unwrap_or_else(|| self.empty())
    }

    /// Adds `counts` to what the file holds by now, and says whether they were stored.
    pub fn add(&self, counts: Vec<Vec<f32>>) -> bool {
        self.or_give_up(move |file| file.add_now(&counts).ok()).is_some()
    }

    /// Runs `work` on another thread, and leaves that behind if it stalls.
    fn or_give_up<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let file = self.clone();
        within(PATIENCE, &mut || Ok(()), move || Ok(work(&file))).ok()??
    }

    fn empty(&self) -> History {
        History::empty(&self.experts, self.top_k)
    }

    fn read_now(&self) -> Option<History> {
        let size = MAGIC.len() + 4 * (self.experts.iter().sum::<usize>() + 2);
        // Opening a pipe would wait for a writer.
        fs::metadata(&self.path).ok().filter(|it| it.is_file() && it.len() == size as u64)?;
        let mut bytes = vec![0; size];
        File::open(&self.path).ok()?.read_exact(&mut bytes).ok()?;
        self.decode(&bytes)
    }

    fn add_now(&self, counts: &[Vec<f32>]) -> io::Result<()> {
        let folder = self.path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(folder)?;
        // Where there are no locks, one of two writers can lose its counts, but the file stays whole.
        let lock = File::open(folder)?;
        drop(lock.lock());
        let mut history = self.read_now().unwrap_or_else(|| self.empty());
        history.add(counts);
        let outcome = self.replace_with(&self.encode(&history));
        // Closing would not do: a child that was forked meanwhile shares the lock.
        drop(lock.unlock());
        outcome
    }

    /// There is no sync: a file that a power cut has spoiled fails its checksum, and starts afresh.
    fn replace_with(&self, bytes: &[u8]) -> io::Result<()> {
        let writer = RandomState::new().hash_one(());
        let unfinished = self.path.with_extension(format!("{writer:016x}.partial"));
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(&unfinished)?;
        let mut finish = || {
            if file.metadata()?.mode() & NOT_THE_OWNER != 0 {
                return Err(io::Error::other("the file system cannot keep a file from others"));
            }
            file.write_all(bytes)?;
            fs::rename(&unfinished, &self.path)
        };
        finish().inspect_err(|_| drop(fs::remove_file(&unfinished)))
    }

    fn encode(&self, history: &History) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &self.model_checksum.to_le_bytes()].concat();
        bytes.extend(history.layers.iter().flatten().flat_map(|count| count.to_le_bytes()));
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    fn decode(&self, bytes: &[u8]) -> Option<History> {
        let (contents, crc) = bytes.split_last_chunk()?;
        if crc32fast::hash(contents) != u32::from_le_bytes(*crc) {
            return None;
        }
        let words =
            contents.strip_prefix(MAGIC)?.strip_prefix(&self.model_checksum.to_le_bytes())?;
        let mut counts = words.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
        let mut history = self.empty();
        for count in history.layers.iter_mut().flatten() {
            // Rounding can take a count slightly beyond the horizon.
            *count = counts.next().filter(|count| (0.0..2.0 * HORIZON_TOKENS).contains(count))?;
        }
        Some(history)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn file_of(model_checksum: u32) -> UsageFile {
        UsageFile { path: PathBuf::new(), model_checksum, experts: vec![3, 1, 3], top_k: 2 }
    }

    fn history_of(counts: [f32; 7]) -> History {
        History {
            layers: vec![counts[..3].into(), counts[3..4].into(), counts[4..].into()],
            top_k: 2,
        }
    }

    #[test]
    fn impossible_counts_are_refused_though_their_checksum_is_right() {
        for count in [f32::NAN, f32::INFINITY, -1.0, 1e9] {
            let file = file_of(7);
            assert_eq!(file.decode(&file.encode(&history_of([count; 7]))), None);
        }
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        #[test]
        fn only_the_bytes_that_were_written_for_this_model_are_read(
            counts in prop::array::uniform7(0.0..HORIZON_TOKENS),
            place in any::<prop::sample::Index>(),
            flipped in 1..=u8::MAX,
        ) {
            let (file, history) = (file_of(7), history_of(counts));
            let mut bytes = file.encode(&history);
            prop_assert_eq!(file.decode(&bytes), Some(history));
            prop_assert_eq!(file_of(8).decode(&bytes), None);
            let place = place.index(bytes.len());
            prop_assert_eq!(file.decode(&bytes[..place]), None);
            bytes[place] ^= flipped;
            prop_assert_eq!(file.decode(&bytes), None);
        }
    }
}
