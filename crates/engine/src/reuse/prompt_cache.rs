//! The states of prompts on disk, for later processes.
//!
//! A state is saved in pieces: its lasting frames, and any checkpoints. A piece's key covers the
//! model, the engine and every token up to the piece's end. So prompts that begin alike share files,
//! and nothing is written twice. The cache only ever saves time: a piece that is missing or damaged
//! is computed, and a folder that cannot be written is left alone.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use sha2::{Digest, Sha256};

use super::piece_files::{Entry, Key, PieceFiles};
use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::state::{FRAME_POSITIONS, Piece, State, StatePool};
use crate::waiting::patiently;

/// Changes with the files' layout, and with any change to the bits that a pass computes.
const REVISION: u32 = 1;
/// A shorter prompt is computed too soon to be worth wearing the flash for.
const LEAST_PROMPT_TOKENS: usize = 2 * FRAME_POSITIONS;
/// A process writes at most this much in a day, or the cache's size if that is more.
const DAILY_WRITE_BYTES: u64 = 8 << 30;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A file is read and written in runs of about this size, none of which stays in the page cache.
const RUN_BYTES: usize = 2 << 20;

/// Where to keep computed prompts.
#[derive(Clone, Debug)]
pub struct PromptCacheOptions {
    /// The folder, which is made if it is missing. Several models and processes can share one.
    pub folder: PathBuf,
    /// The most that the cache's files may take together.
    pub most_bytes: u64,
}

pub(crate) struct PromptCache {
    files: PieceFiles,
    most_bytes: u64,
    /// The key that the first frame's is derived from.
    model_key: Key,

    day_start: Instant,
    written_today: u64,
    is_writable: bool,
    /// Why writing has stopped, until the user has been told.
    pub notice: Option<String>,
}

impl PromptCache {
    /// `conditions` describe anything besides the weights that a state's bytes depend on.
    pub fn open(
        options: &PromptCacheOptions,
        header: &Header,
        conditions: &str,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        use std::env::consts::{ARCH, OS};
        let mut hash = Sha256::new();
        hash.update(format!("{REVISION} {} {ARCH} {OS} {conditions}", env!("CARGO_PKG_VERSION")));
        // The header has the architecture, and the checksum of every weight.
        hash.update(serde_json::to_vec(header).expect("a header is JSON"));
        let cache = Self {
            files: PieceFiles {
                folder: options.folder.clone(),

                writer: RandomState::new().hash_one(()),
            },
            most_bytes: options.most_bytes,
            model_key: hash.finalize().into(),
            day_start: Instant::now(),
            written_today: 0,
            is_writable: true,
            notice: None,
        };
        cache.blocking(interrupt, |files| files.create_folder())?.map_err(|error| {
            let folder = options.folder.display();
            Error::Argument(format!(
                "`prompt_cache` cannot be {folder}: {error}; name another folder"
            ))
        })?;
        Ok(cache)
    }

    /// The key of each whole frame of `tokens`.
    pub fn keys(&self, tokens: &[u32]) -> Vec<Key> {
        let next = |key: &mut Key, frame: &[u32]| {
            *key = derive(key, bytemuck::cast_slice(frame));
            Some(*key)
        };
        tokens.chunks_exact(FRAME_POSITIONS).scan(self.model_key, next).collect()
    }

    /// Whether there is a file for a `piece` of the prompt whose frames have these `keys`.
    pub fn has(
        &self,
        keys: &[Key],
        piece: Piece,
        pool: &StatePool,
        interrupt: &mut Interrupt,
    ) -> Result<bool> {
        Ok(self.open_file(entry(keys, piece, pool), interrupt)?.is_some())
    }

    fn open_file(&self, entry: Entry, interrupt: &mut Interrupt) -> Result<Option<File>> {
        Ok(self.blocking(interrupt, move |files| Ok(files.open(&entry)))?.unwrap_or_default())
    }

    /// Reads a `piece` into the frames that `state` has been prepared with, and says whether it was
    /// sound. A damaged file is removed, so that it is written again.
    pub fn load(
        &self,
        keys: &[Key],
        piece: Piece,
        state: &State,
        pool: &mut StatePool,
        interrupt: &mut Interrupt,
    ) -> Result<bool> {
        let entry @ Entry { key, file_bytes } = entry(keys, piece, pool);
        let Some(file) = self.open_file(entry, interrupt)?.map(Arc::new) else { return Ok(false) };
        let read = |bytes: usize, interrupt: &mut Interrupt| {
            let file = Arc::clone(&file);
            let run = self.blocking(interrupt, move |_| {
                let mut run = vec![0; bytes];
                (&*file).read_exact(&mut run)?;
                platform::page_cache::evict(&file, 0..file_bytes);
                Ok(run)
            });
            // A run that cannot be read is empty, and so fails the checksum.
            run.map(io::Result::unwrap_or_default)
        };
        let (cell_bytes, mut checksum) = (pool.shape.cell_bytes, crc32fast::Hasher::new());
        let has_key = read(key.len(), interrupt)? == key;
        checksum.update(&key);
        for frame in state.frames_of(piece, pool).into_iter().filter(|_| has_key) {
            let mut cells = Vec::from_iter(pool.cells_mut(frame, 0));
            for cells in cells.chunks_mut(RUN_BYTES.div_ceil(cell_bytes)) {
                let run = read(cells.len() * cell_bytes, interrupt)?;
                checksum.update(&run);
                for (stored, cell) in run.chunks_exact(cell_bytes).zip(cells) {
                    cell.copy_from_slice(stored);
                }
            }
        }
        let is_sound = has_key && read(4, interrupt)? == checksum.finalize().to_le_bytes();
        if !is_sound {
            drop(self.blocking(interrupt, move |files| files.remove(&key))?);
        }
        Ok(is_sound)
    }

    /// Writes the pieces of `prompt` that `state` has and the folder lacks: whole frames, and the
    /// checkpoints that lie between two frames.
    pub fn save(
        &mut self,
        prompt: &[u32],
        state: &State,
        pool: &StatePool,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        if !self.is_writable || prompt.len() < LEAST_PROMPT_TOKENS {
            return Ok(());
        }
        let keys = self.keys(&prompt[..prompt.len().min(state.exact_length())]);
        let pieces = (0..keys.len()).flat_map(|frame| {
            let checkpoint = state.checkpoints().find(|&at| at == (frame + 1) * FRAME_POSITIONS);
            [Piece::Frame(frame)].into_iter().chain(checkpoint.map(Piece::Checkpoint))
        });
        // A prompt that is larger than the cache keeps its beginning.
        let (mut room, with_entry) = (self.most_bytes, |piece| (piece, entry(&keys, piece, pool)));
        let fits = |(_, entry): &(Piece, Entry)| {
            room.checked_sub(entry.file_bytes).inspect(|&left| room = left).is_some()
        };
        let (pieces, entries): (Vec<_>, Vec<_>) = pieces.map(with_entry).take_while(fits).unzip();
        if let Err(error) = self.write_missing(&pieces, entries.into(), state, pool, interrupt)? {
            let folder = self.files.folder.display();
            self.notice = Some(format!("no more prompts are saved in {folder}, because {error}"));
            self.is_writable = false;
        }
        Ok(())
    }

    fn write_missing(
        &mut self,
        pieces: &[Piece],
        entries: Arc<[Entry]>,
        state: &State,
        pool: &StatePool,
        interrupt: &mut Interrupt,
    ) -> Result<io::Result<()>> {
        // A piece is of no use without those before it, so a prompt's last pieces must age first.
        let now = SystemTime::now();
        let used = move |index: usize| now - Duration::from_micros(index as u64);
        let (all, most_bytes) = (Arc::clone(&entries), self.most_bytes);
        let missing = self.blocking(interrupt, move |files| {
            let is_missing = |&index: &usize| !files.touch(&all[index], used(index));
            let missing = Vec::from_iter((0..all.len()).filter(is_missing));
            if !missing.is_empty() {
                let added: u64 = missing.iter().map(|&index| all[index].file_bytes).sum();
                files.create_folder()?;
                files.trim(most_bytes - added, &all)?;
            }
            Ok(missing)
        })?;
        let missing = match missing {
            Ok(missing) => missing,
            Err(error) => return Ok(Err(error)),
        };
        for index in missing {
            let entry = entries[index];
            if !self.may_write(entry.file_bytes) {
                break;
            }
            let frames = state.frames_of(pieces[index], pool);
            let cells = Vec::from_iter(frames.into_iter().flat_map(|frame| pool.contents(frame)));
            if let Err(error) = self.write(entry, &cells, used(index), interrupt)? {
                drop(self.blocking(interrupt, move |files| files.abandon(&entry.key))?);
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    fn write(
        &self,
        Entry { key, file_bytes }: Entry,
        cells: &[&[u8]],
        used: SystemTime,
        interrupt: &mut Interrupt,
    ) -> Result<io::Result<()>> {
        let file = match self.blocking(interrupt, move |files| files.create(&key))? {
            Ok(file) => Arc::new(file),
            Err(error) => return Ok(Err(error)),
        };
        let cells_per_run = RUN_BYTES.div_ceil(cells.first().map_or(1, |cell| cell.len()));
        let (mut runs, mut checksum) = (cells.chunks(cells_per_run), crc32fast::Hasher::new());
        let mut run = Vec::from(key);
        loop {
            let cells = runs.next().unwrap_or_default();
            run.reserve_exact(
                cells.iter().map(|cell| cell.len()).sum::<usize>() + size_of::<u32>(),
            );
            cells.iter().for_each(|cell| run.extend_from_slice(cell));
            checksum.update(&run);
            let is_last = runs.len() == 0;
            if is_last {
                run.extend(checksum.clone().finalize().to_le_bytes());
            }
            let (file, run) = (Arc::clone(&file), std::mem::take(&mut run));
            let written = self.blocking(interrupt, move |files| {
                (&*file).write_all(&run)?;
                // Pages that are not yet on disk count against a memory limit, and cannot be dropped.
                file.sync_data()?;
                platform::page_cache::evict(&file, 0..file_bytes);
                if is_last {
                    file.set_modified(used).and_then(|()| files.publish(&key))
                } else {
                    Ok(())
                }
            })?;
            if is_last || written.is_err() {
                return Ok(written);
            }
        }
    }

    /// Counts one more file against the day's writes, unless they are used up.
    fn may_write(&mut self, file_bytes: u64) -> bool {
        if self.day_start.elapsed() > DAY {
            (self.day_start, self.written_today) = (Instant::now(), 0);
        }
        self.written_today += file_bytes;
        self.written_today <= DAILY_WRITE_BYTES.max(self.most_bytes)
    }

    /// Runs `work` where Ctrl-C can leave it. The inner error is the folder's, and is not fatal.
    fn blocking<T: Send + 'static>(
        &self,
        interrupt: &mut Interrupt,
        work: impl FnOnce(&PieceFiles) -> io::Result<T> + Send + 'static,
    ) -> Result<io::Result<T>> {
        let files = self.files.clone();
        match patiently(&self.files.folder, interrupt, move || Ok(work(&files))) {
            Err(Error::Read { source: stalled, .. }) => Ok(Err(stalled)),
            outcome => outcome,
        }
    }
}

fn derive(key: &Key, more: &[u8]) -> Key {
    Sha256::new().chain_update(key).chain_update(more).finalize().into()
}

/// The file of a `piece` of the prompt whose frames have these `keys`.
fn entry(keys: &[Key], piece: Piece, pool: &StatePool) -> Entry {
    let key = match piece {
        Piece::Frame(index) => keys[index],
        Piece::Checkpoint(length) => derive(&keys[length / FRAME_POSITIONS - 1], b"checkpoint"),
    };
    Entry { key, file_bytes: (size_of::<Key>() + piece.bytes(pool) + size_of::<u32>()) as u64 }
}
