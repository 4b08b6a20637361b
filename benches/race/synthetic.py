"""Writes a synthetic dReLU checkpoint: random weights, with realistic firing statistics.

Its text means nothing. About a tenth of its neurons fire for a token, a fifth of them cause 80% of
the firings, and its predictors pick about 17% of them and catch about 98% of those that fire.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np
from safetensors.numpy import save_file

# The residual stream starts with a block of ones, so that weights on it serve as biases.
ONES = 32
OPEN_GATES, POSITIVE_UPS, LOG_SPREAD = 0.125, 0.8, 1.75
# The deviation of the part of a gate that its predictor cannot see, and the predictor's leeway.
HIDDEN_PART, LEEWAY = 0.3, 0.39
# The deviation that each layer adds to a residual stream that starts at 1.
UPDATE = 0.2

Tensors = dict[str, np.ndarray]


@dataclass
class Synthetic:
    """Shaped like TurboSparse-Mistral or, with several experts, like TurboSparse-Mixtral."""

    hidden: int = 4096
    layers: int = 32
    experts: int = 1
    vocabulary: int = 49152
    predictors: bool = True

    def __post_init__(self) -> None:
        self.neurons = self.hidden * 7 // 2
        self.random = np.random.default_rng(0)

    def write(self, folder: Path) -> None:
        """Everything but the tokenizer, with a shard for each layer."""
        folder.mkdir(parents=True, exist_ok=True)
        embedding = self._noise(self.vocabulary, self.hidden, self.hidden**0.5)
        embedding[:, :ONES] = 1
        outer = {"model.embed_tokens": embedding, "model.norm": np.ones(self.hidden)}
        places = self._save(folder, "outer", outer | {"lm_head": self._input(self.vocabulary, 2)})
        for index in range(self.layers):
            layer = self._layer(deviation=(1 + index * UPDATE**2) ** 0.5)
            for kind, wanted in (("layer", False), ("predictor", True)):
                chosen = {k: v for k, v in layer.items() if ("predictor" in k) == wanted}
                named = {f"model.layers.{index}.{name}": value for name, value in chosen.items()}
                places |= self._save(folder, f"{kind}-{index}", named) if named else {}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        (folder / "config.json").write_text(json.dumps(self._config()))

    def _config(self) -> dict[str, object]:
        heads = max(self.hidden // 128, 4)
        return {
            "model_type": "bamboo" if self.experts == 1 else "turbosparsemixtral",
            "hidden_act": "relu",
            "hidden_size": self.hidden,
            "intermediate_size": self.neurons,
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "vocab_size": self.vocabulary,
        } | ({"num_local_experts": self.experts} if self.experts > 1 else {})

    @staticmethod
    def _save(folder: Path, name: str, tensors: Tensors) -> dict[str, str]:
        halves = {f"{key}.weight": value.astype(np.float16) for key, value in tensors.items()}
        save_file(halves, folder / f"model-{name}.safetensors", {"format": "pt"})
        return dict.fromkeys(halves, f"model-{name}.safetensors")

    def _noise(self, rows: int, columns: int, gain: float = 1) -> np.ndarray:
        """Takes inputs of deviation 1 to outputs of deviation `gain`."""
        uniform = self.random.random((rows, columns), np.float32) - np.float32(0.5)
        return uniform * np.float32(gain * (12 / columns) ** 0.5)

    def _input(self, rows: int, gain: float = 1, bias: float | np.ndarray = 0) -> np.ndarray:
        varying = self._noise(rows, self.hidden - ONES, gain)
        return np.hstack([np.full((rows, ONES), bias / ONES, np.float32), varying])

    def _output(self, columns: int, gain: float) -> np.ndarray:
        return np.pad(self._noise(self.hidden - ONES, columns, gain), ((ONES, 0), (0, 0)))

    def _layer(self, deviation: float) -> Tensors:
        tensors = {
            "input_layernorm": np.ones(self.hidden),
            "post_attention_layernorm": np.ones(self.hidden),
            "self_attn.q_proj": self._input(self.hidden),
            "self_attn.k_proj": self._input(self.hidden // 4),
            "self_attn.v_proj": self._input(self.hidden // 4),
            "self_attn.o_proj": self._output(self.hidden, 0.05),
        }
        if self.experts == 1:
            return tensors | self._expert("mlp", ("gate_proj", "up_proj", "down_proj"), deviation)
        for index in range(self.experts):
            prefix = f"block_sparse_moe.experts.{index}"
            tensors |= self._expert(prefix, ("w1", "w3", "w2"), deviation)
        return tensors | {"block_sparse_moe.gate": self._input(self.experts)}

    def _expert(self, prefix: str, names: tuple[str, str, str], deviation: float) -> Tensors:
        probit = np.vectorize(NormalDist().inv_cdf)
        odds = np.exp(
            LOG_SPREAD * probit((self.random.permutation(self.neurons) + 0.5) / self.neurons)
        )
        scales = np.geomspace(1e-3, 1, 300)
        scale = min(scales, key=lambda s: abs(np.minimum(s * odds, 0.95).mean() - OPEN_GATES))
        biases = probit(np.clip(scale * odds, 1e-4, 0.95))[:, None]

        # The gate is mostly of low rank. A predictor passes both signs of that part through ReLU.
        rank = max((self.hidden // 4 - ONES) // 2, 16)
        basis, blend = (
            self._input(rank),
            self._noise(self.neurons, rank, (1 - HIDDEN_PART**2) ** 0.5),
        )
        gate = blend @ basis + self._input(self.neurons, HIDDEN_PART, biases * deviation)
        up = self._input(self.neurons, 1, probit(POSITIVE_UPS) * deviation)
        draws = self.random.standard_normal((2, self.neurons, 16))
        outputs = np.maximum(draws[0] + biases, 0) * np.maximum(draws[1] + probit(POSITIVE_UPS), 0)
        down = self._output(self.neurons, UPDATE / np.sqrt(np.mean(outputs**2)))

        tensors = dict(zip(names, (gate, up, down), strict=True))
        if self.predictors:
            lean = np.repeat((biases + LEEWAY) * deviation / ONES, ONES, axis=1)
            tensors["predictor.fc1"] = np.vstack([np.eye(ONES, self.hidden), basis, -basis])
            tensors["predictor.fc2"] = np.hstack([lean, blend, -blend])
        return {f"{prefix}.{name}": value for name, value in tensors.items()}
