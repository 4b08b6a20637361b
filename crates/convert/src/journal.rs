//! What a conversion needs in order to go on after it was stopped, kept beside its partial file.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use engine::format::{Header, MAX_HEADER_BYTES};
use serde::{Deserialize, Serialize};

use crate::calibration::MissCurve;

/// The calibration text's residual stream can be no larger.
const MAX_BYTES: u64 = MAX_HEADER_BYTES as u64 + (2 << 30);

/// The state between two layers.
#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    /// With the layers so far.
    pub header: Header,
    pub miss_curve: MissCurve,
}

/// A journal's file is a checksum, a line of JSON, and the calibration text's residual stream.
pub(crate) struct Journal {
    path: PathBuf,
    /// Tells this conversion from any other to the same file.
    key: String,
}

pub(crate) struct Entry {
    /// Of the partial file.
    pub length: u64,
    pub state: State,
    pub residual: Vec<f32>,
}

impl Journal {
    pub fn beside(output: &Path, key: String) -> Self {
        Self { path: output.with_added_extension("journal"), key }
    }

    /// `None` unless it is whole, and this conversion's.
    pub fn read(&self) -> Option<Entry> {
        let mut bytes = Vec::new();
        File::open(&self.path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        let (crc, rest) = bytes.split_first_chunk()?;
        (crc32fast::hash(rest) == u32::from_le_bytes(*crc)).then_some(())?;
        let (json, floats) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
        let (key, length, state): (String, _, _) = serde_json::from_slice(json).ok()?;
        let residual = floats.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        (key == self.key).then_some(Entry { length, state, residual })
    }

    /// Replaces it whole. The partial file must be on the disk up to `length`.
    pub fn write(&self, length: u64, state: &State, residual: &[f32]) -> io::Result<()> {
        let mut json = serde_json::to_vec(&(&self.key, length, state))?;
        json.push(b'\n');
        let (parts, mut hasher) =
            ([&json[..], bytemuck::cast_slice(residual)], crc32fast::Hasher::new());
        parts.iter().for_each(|part| hasher.update(part));
        let mut file = File::create(self.draft())?;
        file.write_all(&hasher.finalize().to_le_bytes())?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.sync_data()?;
        platform::page_cache::evict(&file, 0..file.metadata()?.len());
        fs::rename(self.draft(), &self.path)
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn remove(&self) {
        let _ = [&self.path, &self.draft()].map(fs::remove_file);
    }

    fn draft(&self) -> PathBuf {
        self.path.with_added_extension("partial")
    }
}
