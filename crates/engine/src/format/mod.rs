//! The `.pi2` file: a preamble, sections of data, and a JSON header that locates them.
//!
//! `docs/format.md` specifies it. Each kind of block, such as `attention`, has one file, with its
//! fields in the header and one table of its tensors. Validation, and the lists of what to load and
//! to verify, follow from the tables.

mod activation;
mod architecture;
mod attention;
mod bounds;
mod cluster_layout;
mod embedding;
mod ffn;
mod file;
mod header;
mod heads;
mod latent;
mod layer;
mod layer_embeddings;
mod mixing;
mod preamble;
mod recurrent;
mod router;
mod sections;
mod tensor;

pub use activation::ActivationFunction;
pub use architecture::{Architecture, Norm};
pub use attention::{Attention, KvSource, LongRope, Rope};
pub use bounds::{MAX_HEADER_BYTES, MAX_TOKENIZER_BYTES, SECTION_ALIGNMENT};
pub use cluster_layout::{BundleLayout, ClusterFormats};
pub use embedding::Embedding;
pub use ffn::{Cluster, Cold, Expert, Ffn, Predictor, Profile, Shared};
pub use file::ModelFile;
pub(crate) use file::Scanner;
pub use header::{Header, Provenance, Text};
pub use heads::Heads;
pub use latent::Latent;
pub use layer::{Layer, Mixer};
pub use layer_embeddings::{EmbeddingGate, LayerEmbeddings};
pub use mixing::{ExpertScore, Mixing, rank_experts, sigmoid};
pub use preamble::{Preamble, VERSION};
pub use recurrent::{Convolution, Mamba, Scan};
pub use router::Router;
pub use sections::Part;
pub(crate) use sections::Stack;
pub use tensor::{Extent, Format, Projection, Tensor};

#[cfg(target_endian = "big")]
compile_error!("model files are little-endian, and are used in place");
