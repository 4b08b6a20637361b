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

/// A window gets a ring only in a context that is much longer.
const RING_CONTEXT: usize = 1024;

type NamedShape = (String, Vec<usize>);

/// Attention's four matrices, of which the queries' has `query_rows`.
fn attention(query_rows: usize) -> [NamedShape; 4] {
    let rows = [("q", query_rows), ("k", 64), ("v", 64), ("o", 64)];
    rows.map(|(name, rows)| (format!("self_attn.{name}_proj.weight"), vec![rows, 64]))
}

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
            Self::plain("llama", 1024, &dense(1024)),
            Self::plain("granitemoe", 288, &mixture),
            Self::plain("bamboo", SPARSE_NEURONS, &sparse),
        ]
    }

    /// Models that cannot go back to every position: one with delta nets and a shared expert, and one
    /// with a ring for its window.
    pub fn with_checkpoints() -> [Self; 2] {
        let ffn = |prefix: &str, neurons: usize| {
            let shapes = [("gate", [neurons, 64]), ("up", [neurons, 64]), ("down", [64, neurons])];
            shapes.map(|(name, shape)| (format!("{prefix}.{name}_proj.weight"), shape.into()))
        };
        let named = |parts: &[(&str, &[usize])]| {
            Vec::from_iter(parts.iter().map(|&(name, shape)| (name.to_owned(), shape.into())))
        };
        let hybrid_layer = |layer: usize| {
            let mut parts = match layer {
                1 => [
                    &attention(128)[..],
                    &named(&[
                        ("self_attn.q_norm.weight", &[32]),
                        ("self_attn.k_norm.weight", &[32]),
                    ]),
                ]
                .concat(),
                _ => named(&[
                    ("linear_attn.in_proj_qkv.weight", &[128, 64]),
                    ("linear_attn.in_proj_z.weight", &[96, 64]),
                    ("linear_attn.in_proj_a.weight", &[2, 64]),
                    ("linear_attn.in_proj_b.weight", &[2, 64]),
                    ("linear_attn.conv1d.weight", &[128, 1, 4]),
                    ("linear_attn.dt_bias", &[2]),
                    ("linear_attn.A_log", &[2]),
                    ("linear_attn.norm.weight", &[48]),
                    ("linear_attn.out_proj.weight", &[64, 96]),
                ]),
            };
            parts.extend(named(&[
                ("mlp.gate.weight", &[8, 64]),
                ("mlp.shared_expert_gate.weight", &[1, 64]),
            ]));
            parts.extend((0..8).flat_map(|expert| ffn(&format!("mlp.experts.{expert}"), 288)));
            parts.extend(ffn("mlp.shared_expert", 96));
            parts
        };
        let hybrid = json!({
            "model_type": "qwen3_5_moe_text", "head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2,
            "moe_intermediate_size": 288, "shared_expert_intermediate_size": 96,
            "linear_num_value_heads": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 16,
            "linear_value_head_dim": 48,
            "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
        });
        // With fewer neurons, all of them would fit in the pages that the long context leaves unused.
        let windowed =
            json!({"model_type": "mistral", "intermediate_size": 2560, "sliding_window": 40});
        [
            Self::new(hybrid, hybrid_layer),
            Self::new(windowed, |_| [&attention(64)[..], &ffn("mlp", 2560)].concat()),
        ]
    }

    /// A model with Llama's attention, and these modules in each `ffn`.
    fn plain(family: &str, neurons: usize, ffn: &[(&str, Vec<usize>)]) -> Self {
        let ffn = ffn.iter().map(|(name, shape)| (format!("{name}.weight"), shape.clone()));
        let layer = Vec::from_iter(attention(64).into_iter().chain(ffn));
        Self::new(json!({"model_type": family, "intermediate_size": neurons}), |_| layer.clone())
    }

    /// `layer(index)` names the tensors of a layer, but for its two norms.
    fn new(mut config: serde_json::Value, layer: impl Fn(usize) -> Vec<NamedShape>) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let write = |name, value: serde_json::Value| {
            std::fs::write(folder.path().join(name), value.to_string()).unwrap();
        };
        let sizes = [
            ("hidden_size", 64),
            ("num_hidden_layers", 4),
            ("num_attention_heads", 2),
            ("vocab_size", 26),
        ];
        sizes.into_iter().for_each(|(key, size)| config[key] = size.into());
        write("config.json", config);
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
        let mut shapes = Vec::from(outer.map(|(name, shape)| (format!("{name}.weight"), shape)));
        for index in 0..4 {
            let norms = ["input", "post_attention"]
                .map(|name| (format!("{name}_layernorm.weight"), vec![64]));
            let parts = norms.into_iter().chain(layer(index));
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape)));
        }
        let mut noise = Noise(1);
        let mut draw = |shape: &[usize]| -> Vec<f32> {
            (0..shape.iter().product()).map(|_| noise.below(1000) as f32 / 1000.0 - 0.5).collect()
        };
        let values: Vec<_> = shapes.iter().map(|(_, shape)| draw(shape)).collect();
        let tensors = shapes.into_iter().zip(&values).map(|((name, shape), values)| {
            (name, TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).unwrap())
        });
        safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
            .unwrap();

        let path = folder.path().join("model.pi2");
        let job = Job {
            origin: Origin::folder(folder.path()),
            name: "tiny",
            output: &path,
            weights: Weights::Q4,
            sparsity: None,
            skip_zeros: false,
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
    let has_window = file.header().unwrap().layers[0].window.is_some();
    let all = ThreadPlacement { threads, cores: Vec::new() };
    let schedule = Schedule { prefill: all.clone(), decode: all, ..Default::default() };
    let options = LoadOptions {
        memory: Some(0),
        context: Some(if has_window { RING_CONTEXT } else { CONTEXT }),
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
