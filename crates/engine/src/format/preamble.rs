//! The first bytes of a model file.

use bytemuck::{Pod, Zeroable};

use super::bounds::MAX_HEADER_BYTES;
use super::tensor::Extent;

/// The format version that this build writes. It added to version 1, and changed nothing.
pub const VERSION: u32 = 2;

/// The high bit and the line ending expose a copy made in text mode.
const MAGIC: [u8; 8] = *b"\x89PI2\r\n\x1a\n";

/// Identifies the file and locates its header, which comes last.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Preamble {
    magic: [u8; 8],
    version: u32,
    header_crc: u32,
    header_offset: u64,
    header_bytes: u32,
    /// The CRC-32 of the fields above.
    crc: u32,
}

impl Preamble {
    /// The preamble's size in the file.
    pub const BYTES: usize = size_of::<Self>();

    /// The preamble of a file that ends with `header`.
    pub fn encode(header: Extent) -> [u8; Self::BYTES] {
        let preamble = Self {
            magic: MAGIC,
            version: VERSION,
            header_crc: header.crc,
            header_offset: header.offset,
            header_bytes: header.bytes as u32,
            crc: 0,
        };
        bytemuck::cast(Self { crc: preamble.checksum(), ..preamble })
    }

    /// Where the header is, in a file of `length` bytes that starts with `start`.
    pub(super) fn decode(start: &[u8], length: u64) -> Result<Extent, String> {
        if !start.starts_with(&MAGIC) {
            return Err("it does not start as a .pi2 file does".into());
        }
        let this: Self = bytemuck::try_pod_read_unaligned(start).map_err(|_| "it is cut short")?;
        if this.crc != this.checksum() {
            return Err("its first bytes are damaged".into());
        }
        if !(1..=VERSION).contains(&this.version) {
            let version = this.version;
            return Err(format!(
                "it has format version {version}, and this powerinfer2 reads 1 to {VERSION} (a \
                 newer one may read it)"
            ));
        }
        let (offset, bytes) = (this.header_offset, this.header_bytes as usize);
        let expected = offset.saturating_add(bytes as u64);
        if expected != length {
            return Err(format!("it has {length} bytes, but should have {expected}"));
        }
        if bytes > MAX_HEADER_BYTES {
            return Err(format!("its header has {bytes} bytes; the limit is {MAX_HEADER_BYTES}"));
        }
        Ok(Extent { offset, bytes, crc: this.header_crc })
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, crc)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let good = Preamble::encode(Extent { offset: 4096, bytes: 100, crc: 7 });
        assert_eq!(Preamble::decode(&good, 4196).unwrap().offset, 4096);
        for bit in 0..8 * good.len() {
            let mut bad = good;
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(Preamble::decode(&bad, 4196).is_err());
            assert!(Preamble::decode(&good[..bit / 8], 4196).is_err());
        }
    }
}
