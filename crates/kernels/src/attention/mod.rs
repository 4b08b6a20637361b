//! Attention over a tiled KV cache, which holds f16 values or 8-bit codes.

mod group;
mod hadamard;
mod kv_tile;
mod latent_tile;
mod product;
mod rounding;
mod sweep;
mod tile;

pub use kv_tile::KvTile;
pub use latent_tile::LatentTile;
pub(crate) use rounding::round_to_codes;
pub(crate) use sweep::attend;
pub use sweep::{MAX_QUERIES, Queries};
pub(crate) use tile::TileLayout;
pub use tile::{KvPrecision, TILE_POSITIONS};
