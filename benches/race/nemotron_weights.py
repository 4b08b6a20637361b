"""Writes a synthetic Nemotron-H mixture, with random weights in Nemotron 3 Nano's widths.

Its text means nothing. Of its squared-ReLU outputs, 91% are exactly zero. All neurons are about
equally likely to fire and all experts to be chosen, so neither order nor a cache gains from a skew.
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np
from safetensors.numpy import load_file, save_file
from synthetic import ONES, UPDATE, Synthetic, Tensors

ZEROS = 0.91
# M is a Mamba-2 block, E a mixture and * attention. The real model has 23, 23 and 6 of them.
PATTERN = "MEM*EMEME"
TOP_K, ROUTED_SCALE = 6, 2.5
HEADS, KV_HEADS, HEAD_DIM = 32, 2, 128
MAMBA_HEADS, MAMBA_HEAD_DIM, STATE, GROUPS, TAPS = 64, 64, 128, 8, 4
MAMBA_WIDTH = MAMBA_HEADS * MAMBA_HEAD_DIM
CHANNELS = MAMBA_WIDTH + 2 * GROUPS * STATE
EPSILON = 1e-5


@dataclass
class Nemotron(Synthetic):
    """An up row has no bias, so its weights on the residual stream's leading ones serve as one."""

    hidden: int = 2688
    layers: int = 5
    experts: int = 32
    # Beside five blocks, a head of this size has about the real head's share of a token's work.
    vocabulary: int = 12288
    predictors: bool = False
    expert_width: int = 1856

    @property
    def pattern(self) -> str:
        return "".join(itertools.islice(itertools.cycle(PATTERN), self.layers))

    def write(self, folder: Path) -> None:
        """Writes a shard for each block, and cuts the folder's tokenizer to the vocabulary."""
        _shorten_tokenizer(folder / "tokenizer.json", self.vocabulary)
        places = {}

        def save(shard: str | int, prefix: str, tensors: Tensors) -> None:
            halves = {prefix + k: v.astype(np.float16, copy=False) for k, v in tensors.items()}
            save_file(halves, _shard(folder, shard), {"format": "pt"})
            places.update(dict.fromkeys(halves, _shard(folder, shard).name))

        embeddings = self._input(self.vocabulary, (self.hidden - ONES) ** 0.5, bias=ONES)
        outer = {"backbone.embeddings.weight": embeddings}
        outer["backbone.norm_f.weight"] = np.ones(self.hidden)
        save("outer", "", outer | {"lm_head.weight": self._input(self.vocabulary, 2)})
        for index, kind in enumerate(self.pattern):
            if kind == "E":
                updates = index - self.pattern[:index].count("*")
                mixer = self._mixture(deviation=(1 + updates * UPDATE**2) ** 0.5)
            else:
                mixer = self._mamba() if kind == "M" else self._attention()
            block = {f"mixer.{name}": tensor for name, tensor in mixer.items()}
            save(index, f"backbone.layers.{index}.", block | {"norm.weight": np.ones(self.hidden)})
        contents = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents))
        (folder / "config.json").write_text(json.dumps(self._config()))

    def _config(self) -> dict[str, object]:
        return {
            "architectures": ["NemotronHForCausalLM"],
            "model_type": "nemotron_h",
            "hybrid_override_pattern": self.pattern,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            "max_position_embeddings": 4096,
            "layer_norm_epsilon": EPSILON,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "mamba_num_heads": MAMBA_HEADS,
            "mamba_head_dim": MAMBA_HEAD_DIM,
            "mamba_hidden_act": "silu",
            "ssm_state_size": STATE,
            "n_groups": GROUPS,
            "conv_kernel": TAPS,
            "use_conv_bias": True,
            "mlp_hidden_act": "relu2",
            "intermediate_size": self.expert_width,
            "moe_intermediate_size": self.expert_width,
            "moe_shared_expert_intermediate_size": 2 * self.expert_width,
            "n_routed_experts": self.experts,
            "n_shared_experts": 1,
            "num_experts_per_tok": TOP_K,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": ROUTED_SCALE,
        }

    def _mamba(self) -> Tensors:
        return {
            "in_proj.weight": self._input(MAMBA_WIDTH + CHANNELS + MAMBA_HEADS),
            "conv1d.weight": self._noise(CHANNELS, TAPS)[:, None],
            "conv1d.bias": self.random.normal(0, 0.1, CHANNELS),
            "dt_bias": self.random.normal(-3, 1, MAMBA_HEADS),
            "A_log": np.log(self.random.uniform(1, 16, MAMBA_HEADS)),
            "D": np.ones(MAMBA_HEADS),
            "norm.weight": np.ones(MAMBA_WIDTH),
            "out_proj.weight": self._output(MAMBA_WIDTH, UPDATE),
        }

    def _attention(self) -> Tensors:
        """Adds too little to the residual stream to move the share of zeros."""
        return {
            "q_proj.weight": self._input(HEADS * HEAD_DIM),
            "k_proj.weight": self._input(KV_HEADS * HEAD_DIM),
            "v_proj.weight": self._input(KV_HEADS * HEAD_DIM),
            "o_proj.weight": self._output(HEADS * HEAD_DIM, 0.05),
        }

    def _mixture(self, deviation: float) -> Tensors:
        """`deviation` is that of the residual stream's varying part where the block reads it."""
        threshold = NormalDist().inv_cdf(ZEROS)
        outputs = np.maximum(self.random.standard_normal(1 << 18) - threshold, 0) ** 2
        # The shared expert has a weight of 1, and each routed one about ROUTED_SCALE / TOP_K.
        gain = UPDATE / np.sqrt(np.mean(outputs**2) * (1 + ROUTED_SCALE**2 / TOP_K))
        widths = {f"experts.{index}": self.expert_width for index in range(self.experts)}
        tensors = {"gate.weight": self._input(self.experts)}
        tensors["gate.e_score_correction_bias"] = np.zeros(self.experts)
        for name, width in (widths | {"shared_experts": 2 * self.expert_width}).items():
            up = self._input(width, bias=-threshold * deviation)
            tensors[f"{name}.up_proj.weight"] = up.astype(np.float16)
            tensors[f"{name}.down_proj.weight"] = self._output(width, gain).astype(np.float16)
        return tensors

    def zero_shares(self, folder: Path, ids: list[int]) -> list[float]:
        """Runs the checkpoint on `ids`, and gives each mixture's share of outputs that are zero."""
        embeddings = load_file(_shard(folder, "outer"))["backbone.embeddings.weight"]
        residual, shares = embeddings[ids].astype(np.float32), []
        for index, kind in enumerate(self.pattern):
            block = load_file(_shard(folder, index))
            mixer = {name.partition("mixer.")[2]: tensor for name, tensor in block.items()}
            if kind == "E":
                update, share = _run_mixture(mixer, _normalized(residual))
                shares.append(share)
            else:
                run = _run_mamba if kind == "M" else _run_attention
                update = run(mixer, _normalized(residual))
            residual += update
        return shares


def _shard(folder: Path, name: str | int) -> Path:
    return folder / f"model-{name}.safetensors"


def _shorten_tokenizer(path: Path, size: int) -> None:
    """Keeps the first `size` tokens of a BPE tokenizer, and the merges among them."""
    tokenizer = json.loads(path.read_bytes())
    model = tokenizer["model"]
    kept = model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < size}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [f"{a} {b}" for a, b in pairs if a in kept and b in kept and a + b in kept]
    path.write_text(json.dumps(tokenizer))


def _normalized(x: np.ndarray) -> np.ndarray:
    """RMSNorm over the last axis. Every norm of the checkpoint has gains of 1."""
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + EPSILON)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _project(mixer: Tensors, name: str, x: np.ndarray) -> np.ndarray:
    return x @ mixer[f"{name}.weight"].astype(np.float32).T


def _run_mamba(mixer: Tensors, x: np.ndarray) -> np.ndarray:
    count, ends = len(x), (MAMBA_WIDTH, MAMBA_WIDTH + CHANNELS)
    gates, channels, steps = np.split(_project(mixer, "in_proj", x), ends, axis=1)
    padded, taps = np.pad(channels, ((TAPS - 1, 0), (0, 0))), mixer["conv1d.weight"][:, 0].T
    mixed = sum(padded[i : i + count] * tap for i, tap in enumerate(taps)) + mixer["conv1d.bias"]
    values, keys_and_queries = np.split(mixed * _sigmoid(mixed), [MAMBA_WIDTH], axis=1)
    values = values.reshape(count, MAMBA_HEADS, MAMBA_HEAD_DIM, 1)
    per_head = keys_and_queries.reshape(count, 2, GROUPS, STATE).repeat(MAMBA_HEADS // GROUPS, 2)
    steps = np.logaddexp(0, steps + mixer["dt_bias"])[..., None, None]
    rates = np.exp(mixer["A_log"])[:, None, None]
    state, outputs = np.float32(0), []
    for value, (key, query), step in zip(values, per_head, steps, strict=True):
        state = state * np.exp(-rates * step) + step * value * key[:, None]
        outputs.append(state @ query[..., None] + mixer["D"][:, None, None] * value)
    gated = np.reshape(outputs, (count, -1)) * gates * _sigmoid(gates)
    normalized = _normalized(gated.reshape(count, GROUPS, -1)).reshape(count, -1)
    return _project(mixer, "out_proj", normalized)


def _run_attention(mixer: Tensors, x: np.ndarray) -> np.ndarray:
    queries, keys, values = (
        _project(mixer, f"{part}_proj", x).reshape(len(x), KV_HEADS, -1, HEAD_DIM) for part in "qkv"
    )
    scores = np.einsum("tgqd,sgd->gqts", queries, keys[:, :, 0]) / HEAD_DIM**0.5
    weights = np.tril(np.exp(scores))
    weights /= weights.sum(axis=-1, keepdims=True)
    heads = np.einsum("gqts,sgd->tgqd", weights, values[:, :, 0])
    return _project(mixer, "o_proj", heads.reshape(len(x), -1))


def _run_mixture(mixer: Tensors, x: np.ndarray) -> tuple[np.ndarray, float]:
    """The block's output, and the share of zeros among the neurons of the experts that ran."""
    scores = _sigmoid(_project(mixer, "gate", x))
    scores *= scores >= np.sort(scores)[:, -TOP_K, None]
    scores *= ROUTED_SCALE / scores.sum(axis=1, keepdims=True)
    weights = {f"experts.{index}": column for index, column in enumerate(scores.T)}
    output, zeros = np.zeros_like(x), []
    for name, weight in (weights | {"shared_experts": np.ones(len(x), np.float32)}).items():
        rows = np.flatnonzero(weight)
        neurons = np.maximum(_project(mixer, f"{name}.up_proj", x[rows]), 0) ** 2
        output[rows] += weight[rows, None] * _project(mixer, f"{name}.down_proj", neurons)
        zeros.append(neurons.ravel() == 0)
    return output, float(np.concatenate(zeros).mean())
