//! Prompts' frames on disk, for later processes.
//!
//! A frame's key covers the model, the engine and every token up to the frame's end. So prompts that
//! begin alike share files, and nothing is written twice. The cache only ever saves time: a frame
//! that is missing or damaged is computed, and a folder that cannot be written is left alone.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hmac_sha256::Hash;

use super::frame_files::{FrameFiles, Key};
use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::state::{FRAME_POSITIONS, KvPool, KvShape, State};
use crate::waiting::patiently;

/// Changes with the files' layout, and with any change to the bits that a pass computes.
const REVISION: u32 = 1;
/// A shorter prompt is computed too soon to be worth wearing the flash for.
const LEAST_PROMPT_TOKENS: usize = 2 * FRAME_POSITIONS;
/// A process writes at most this much in a day, or the cache's size if that is more.
const DAILY_WRITE_BYTES: u64 = 8 << 30;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A file is read and written in pieces of about this size, none of which stays in the page cache.
const PIECE_BYTES: usize = 2 << 20;

/// Where to keep computed prompts.
#[derive(Clone, Debug)]
pub struct PromptCacheOptions {
    /// The folder, which is made if it is missing. Several models and processes can share one.
    pub folder: PathBuf,
    /// The most that the cache's files may take together.
    pub most_bytes: u64,
}

pub(crate) struct PromptCache {
    files: FrameFiles,
    most_bytes: u64,
    /// The key that the first frame's is derived from.
    model_key: Key,
    tile_bytes: usize,
    day_start: Instant,
    written_today: u64,
    is_writable: bool,
    /// Why writing has stopped, until the user has been told.
    pub notice: Option<String>,
}

impl PromptCache {
    /// `device` describes anything besides the weights that the rounding depends on.
    pub fn open(
        options: &PromptCacheOptions,
        header: &Header,
        device: &str,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        use std::env::consts::{ARCH, OS};
        let mut hash = Hash::new();
        hash.update(format!("{REVISION} {} {ARCH} {OS} {device}", env!("CARGO_PKG_VERSION")));
        // The header has the architecture, and the checksum of every weight.
        hash.update(serde_json::to_vec(header).expect("a header is JSON"));
        let shape = KvShape::of(header);
        let file_bytes = size_of::<Key>() + shape.bytes(FRAME_POSITIONS) + size_of::<u32>();
        let cache = Self {
            files: FrameFiles {
                folder: options.folder.clone(),
                file_bytes: file_bytes as u64,
                writer: RandomState::new().hash_one(()),
            },
            most_bytes: options.most_bytes,
            model_key: hash.finalize(),
            tile_bytes: shape.tile_bytes(),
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
            let mut hash = Hash::new();
            hash.update(*key);
            hash.update(bytemuck::cast_slice(frame));
            *key = hash.finalize();
            Some(*key)
        };
        tokens.chunks_exact(FRAME_POSITIONS).scan(self.model_key, next).collect()
    }

    /// The file of the frame with this key, if there is one.
    pub fn find(&self, key: Key, interrupt: &mut Interrupt) -> Result<Option<File>> {
        Ok(self.blocking(interrupt, move |files| Ok(files.open(&key)))?.unwrap_or_default())
    }

    /// Reads `file` into the frame that `state` has been prepared for, and says whether it was
    /// sound. A damaged file is removed, so that it is written again.
    pub fn load(
        &self,
        key: Key,
        file: File,
        state: &State,
        kv: &mut KvPool,
        interrupt: &mut Interrupt,
    ) -> Result<bool> {
        let (file, mut left) = (Arc::new(file), kv.shape.bytes(FRAME_POSITIONS));
        let read = |bytes: usize, interrupt: &mut Interrupt| {
            let file = Arc::clone(&file);
            let piece = self.blocking(interrupt, move |files| {
                let mut piece = vec![0; bytes];
                (&*file).read_exact(&mut piece)?;
                platform::page_cache::evict(&file, 0..files.file_bytes);
                Ok(piece)
            });
            // A piece that cannot be read is empty, and so fails the checksum.
            piece.map(io::Result::unwrap_or_default)
        };
        let (mut tiles, mut checksum) = (state.load(kv), crc32fast::Hasher::new());
        let has_key = read(key.len(), interrupt)? == key;
        checksum.update(&key);
        while has_key && left > 0 {
            let bytes = left.min(self.piece_bytes());
            let piece = read(bytes, interrupt)?;
            checksum.update(&piece);
            for (stored, tile) in piece.chunks_exact(self.tile_bytes).zip(&mut tiles) {
                tile.copy_from_slice(stored);
            }
            left -= bytes;
        }
        let is_sound = has_key && read(4, interrupt)? == checksum.finalize().to_le_bytes();
        if !is_sound {
            drop(self.blocking(interrupt, move |files| files.remove(&key))?);
        }
        Ok(is_sound)
    }

    /// Writes the whole frames of `prompt` that `state` has and the folder lacks.
    pub fn save(
        &mut self,
        prompt: &[u32],
        state: &State,
        kv: &KvPool,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        if !self.is_writable || prompt.len() < LEAST_PROMPT_TOKENS {
            return Ok(());
        }
        // A prompt that is larger than the cache keeps its beginning.
        let fitting = (self.most_bytes / self.files.file_bytes) as usize;
        let length = prompt.len().min(state.exact_length());
        let keys = self.keys(&prompt[..length.min(fitting.saturating_mul(FRAME_POSITIONS))]);
        if let Err(error) = self.write_missing(keys.into(), state, kv, interrupt)? {
            let folder = self.files.folder.display();
            self.notice = Some(format!("no more prompts are saved in {folder}, because {error}"));
            self.is_writable = false;
        }
        Ok(())
    }

    fn write_missing(
        &mut self,
        keys: Arc<[Key]>,
        state: &State,
        kv: &KvPool,
        interrupt: &mut Interrupt,
    ) -> Result<io::Result<()>> {
        // A frame is of no use without those before it, so a prompt's last frames must age first.
        let now = SystemTime::now();
        let used = move |index: usize| now - Duration::from_micros(index as u64);
        let (all_keys, most_bytes) = (Arc::clone(&keys), self.most_bytes);
        let missing = self.blocking(interrupt, move |files| {
            let is_missing = |&index: &usize| !files.touch(&all_keys[index], used(index));
            let missing = Vec::from_iter((0..all_keys.len()).filter(is_missing));
            if !missing.is_empty() {
                files.create_folder()?;
                files.trim(most_bytes - missing.len() as u64 * files.file_bytes, &all_keys)?;
            }
            Ok(missing)
        })?;
        let missing = match missing {
            Ok(missing) => missing,
            Err(error) => return Ok(Err(error)),
        };
        for index in missing {
            if !self.may_write_a_frame() {
                break;
            }
            let (key, tiles) = (keys[index], state.save(index, kv));
            if let Err(error) = self.write(key, tiles, used(index), interrupt)? {
                drop(self.blocking(interrupt, move |files| files.abandon(&key))?);
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    fn write<'a>(
        &self,
        key: Key,
        tiles: impl Iterator<Item = &'a [u8]>,
        used: SystemTime,
        interrupt: &mut Interrupt,
    ) -> Result<io::Result<()>> {
        let file = match self.blocking(interrupt, move |files| files.create(&key))? {
            Ok(file) => Arc::new(file),
            Err(error) => return Ok(Err(error)),
        };
        let (mut tiles, mut checksum) = (tiles.peekable(), crc32fast::Hasher::new());
        let mut piece = Vec::from(key);
        loop {
            piece.reserve_exact(self.piece_bytes() + size_of::<u32>());
            let count = self.piece_bytes() / self.tile_bytes;
            tiles.by_ref().take(count).for_each(|tile| piece.extend(tile));
            checksum.update(&piece);
            let is_last = tiles.peek().is_none();
            if is_last {
                piece.extend(checksum.clone().finalize().to_le_bytes());
            }
            let (file, piece) = (Arc::clone(&file), std::mem::take(&mut piece));
            let written = self.blocking(interrupt, move |files| {
                (&*file).write_all(&piece)?;
                // Pages that are not yet on disk count against a memory limit, and cannot be dropped.
                file.sync_data()?;
                platform::page_cache::evict(&file, 0..files.file_bytes);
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

    /// Counts one more frame against the day's writes, unless they are used up.
    fn may_write_a_frame(&mut self) -> bool {
        if self.day_start.elapsed() > DAY {
            (self.day_start, self.written_today) = (Instant::now(), 0);
        }
        self.written_today += self.files.file_bytes;
        self.written_today <= DAILY_WRITE_BYTES.max(self.most_bytes)
    }

    /// The bytes of the whole tiles in one piece.
    fn piece_bytes(&self) -> usize {
        (PIECE_BYTES / self.tile_bytes).max(1) * self.tile_bytes
    }

    /// Runs `work` where Ctrl-C can leave it. The inner error is the folder's, and is not fatal.
    fn blocking<T: Send + 'static>(
        &self,
        interrupt: &mut Interrupt,
        work: impl FnOnce(&FrameFiles) -> io::Result<T> + Send + 'static,
    ) -> Result<io::Result<T>> {
        let files = self.files.clone();
        match patiently(&self.files.folder, interrupt, move || Ok(work(&files))) {
            Err(Error::Read { source: stalled, .. }) => Ok(Err(stalled)),
            outcome => outcome,
        }
    }
}
