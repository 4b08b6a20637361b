//! Small synthetic models, converted, and the least memory that each runs in.

use std::path::PathBuf;

use engine::format::ModelFile;
use engine::memory::{Schedule, ThreadPlacement};
use engine::{Error, LoadOptions, Mode, Model};
use pi2_convert::{Job, Origin, Weights};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

pub const CONTEXT: usize = 256;

pub struct Tiny {
    pub path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Tiny {
    /// A dense model, a mixture, and a sparse model whose predictor is as random as its gates.
    pub fn all() -> [Self; 3] {
        // With fewer neurons, the sparse model would be smaller than its read buffers, and be held
        // whole even in the least memory.
        const SPARSE_NEURONS: usize = 1536;
        let dense = |neurons: usize| {
            [
                ("mlp.gate_proj", vec![neurons, 64]),
                ("mlp.up_proj", vec![neurons, 64]),
                ("mlp.down_proj", vec![64, neurons]),
            ]
        };
        // Each expert ends in a short cluster, so the cache holds two sizes.
        let mixture = [
            ("block_sparse_moe.router.layer", vec![8, 64]),
            ("block_sparse_moe.input_linear", vec![8, 2 * 288, 64]),
            ("block_sparse_moe.output_linear", vec![8, 64, 288]),
        ];
        let predictor =
            [("mlp.predictor.fc1", vec![32, 64]), ("mlp.predictor.fc2", vec![SPARSE_NEURONS, 32])];
        let sparse = [&dense(SPARSE_NEURONS)[..], &predictor].concat();
        [
            Self::new("llama", 1024, &dense(1024)),
            Self::new("granitemoe", 288, &mixture),
            Self::new("bamboo", SPARSE_NEURONS, &sparse),
        ]
    }

    fn new(family: &str, neurons: usize, ffn: &[(&str, Vec<usize>)]) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let write = |name, value: serde_json::Value| {
            std::fs::write(folder.path().join(name), value.to_string()).unwrap();
        };
        write(
            "config.json",
            json!({
                "model_type": family, "hidden_size": 64, "intermediate_size": neurons,
                "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 26,
            }),
        );
        let letters = ('a'..='z').zip(0..).map(|(letter, id)| (letter.to_string(), json!(id)));
        write(
            "tokenizer.json",
            json!({
                "model": { "type": "BPE", "vocab": serde_json::Map::from_iter(letters), "merges": [] },
                "decoder": { "type": "Fuse" },
            }),
        );

        let outer = [
            ("model.embed_tokens", vec![26, 64]),
            ("lm_head", vec![26, 64]),
            ("model.norm", vec![64]),
        ];
        let mut shapes = Vec::from(outer.map(|(name, shape)| (name.to_owned(), shape)));
        for layer in 0..4 {
            let norms = ["input_layernorm", "post_attention_layernorm"]
                .map(|name| (name.to_owned(), vec![64]));
            let attention =
                ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}_proj"), vec![64, 64]));
            let parts = norms
                .into_iter()
                .chain(attention)
                .chain(ffn.iter().map(|(name, shape)| (name.to_string(), shape.clone())));
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut noise = Noise(1);
        let mut draw = |shape: &[usize]| -> Vec<f32> {
            (0..shape.iter().product()).map(|_| noise.below(1000) as f32 / 1000.0 - 0.5).collect()
        };
        let values: Vec<_> = shapes.iter().map(|(_, shape)| draw(shape)).collect();
        let tensors = shapes.into_iter().zip(&values).map(|((name, shape), values)| {
            (
                name + ".weight",
                TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).unwrap(),
            )
        });
        safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
            .unwrap();

        let path = folder.path().join("model.pi2");
        let job = Job {
            origin: Origin::folder(folder.path()),
            name: family,
            output: &path,
            weights: Weights::Q4,
            sparsity: None,
            calibration: None,
            reuse: false,
            memory: None,
        };
        pi2_convert::convert(job, &mut |_, _| Ok(())).unwrap();
        Self { path, _folder: folder }
    }

    pub fn open(&self) -> ModelFile {
        ModelFile::open(&self.path).unwrap()
    }
}

/// Options with `spare` bytes more than the least that `file` needs.
pub fn scarce(file: &ModelFile, mode: Mode, threads: usize, spare: usize) -> LoadOptions {
    let all = ThreadPlacement { threads, cores: Vec::new() };
    let schedule = Schedule { prefill: all.clone(), decode: all, ..Default::default() };
    let options = LoadOptions {
        memory: Some(0),
        context: Some(CONTEXT),
        schedule,
        mode,
        ..Default::default()
    };
    let Err(Error::Budget { minimum, .. }) = Model::load(file.clone(), &options, &mut || Ok(()))
    else {
        panic!("no memory should not be enough");
    };
    LoadOptions { memory: Some(minimum + spare), ..options }
}

pub struct Noise(pub u64);

impl Noise {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}
