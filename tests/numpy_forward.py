"""A plain forward pass for the families that transformers lacks. It shares no code with ours."""

import numpy as np

LAYOUTS = {
    "mixtral": ("num_experts_per_tok", "gate", ("w1", "w3", "w2")),
    "turbosparsemixtral": ("num_experts_per_tok", "gate", ("w1", "w3", "w2")),
    "smallthinker": ("moe_num_active_primary_experts", "primary_router", ("gate", "up", "down")),
}


def logits(config, tensors, ids):
    family, count, dim = config["model_type"], len(ids), config["head_dim"]
    weights = {name.removesuffix(".weight"): w.astype(np.float64) for name, w in tensors.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def softmax(x):
        odds = np.exp(x - x.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def attention(x, prefix, layer):
        q, k, v = ((x @ weights[f"{prefix}.{n}_proj"].T).reshape(count, -1, dim) for n in "qkv")
        if config.get("rope_layout", [1] * 99)[layer]:
            angles = np.outer(range(count), config["rope_theta"] ** (-np.arange(0, dim, 2) / dim))
            turned = [(h[..., : dim // 2] + 1j * h[..., dim // 2 :]) for h in (q, k)]
            turned = [h * np.exp(1j * angles)[:, None] for h in turned]
            q, k = (np.concatenate([h.real, h.imag], -1) for h in turned)
        k, v = (np.repeat(h, q.shape[1] // h.shape[1], 1) for h in (k, v))
        window = config.get("sliding_window", count)
        if config.get("sliding_window_layout", [0] * 99)[layer]:
            window = config["sliding_window_size"]
        age = np.subtract.outer(range(count), range(count))
        scores = np.einsum("qhd,khd->hqk", q, k) / dim**0.5
        mixed = np.einsum(
            "hqk,khd->qhd", softmax(np.where((age >= 0) & (age < window), scores, -np.inf)), v
        )
        return mixed.reshape(count, -1) @ weights[f"{prefix}.o_proj"].T

    def expert(x, prefix, names):
        gate, up, down = (weights[f"{prefix}.{name}"] for name in names)
        g, u = x @ gate.T, x @ up.T
        if config.get("hidden_act", "silu") == "silu":
            return (g / (1 + np.exp(-g)) * u) @ down.T
        u = np.maximum(u, 0) if family in ("bamboo", "turbosparsemixtral") else u
        return (np.where(g > config.get("hidden_act_param", 0), g, 0) * u) @ down.T

    def mixture(x, layer_input, prefix):
        active, router, names = LAYOUTS[family]
        scores = (layer_input if family == "smallthinker" else x) @ weights[f"{prefix}.{router}"].T
        softmaxed = config.get("moe_primary_router_apply_softmax", True)
        odds = np.exp(scores) if softmaxed else 1 / (1 + np.exp(-scores))
        odds *= scores >= np.sort(scores)[:, [-config[active]]]
        outputs = [expert(x, f"{prefix}.experts.{e}", names) for e in range(scores.shape[1])]
        return np.einsum("te,eth->th", odds / odds.sum(-1, keepdims=True), outputs)

    x = weights["model.embed_tokens"][ids]
    for layer in range(config["num_hidden_layers"]):
        prefix, layer_input = f"model.layers.{layer}", x
        x = x + attention(norm(x, f"{prefix}.input_layernorm"), f"{prefix}.self_attn", layer)
        normed = norm(x, f"{prefix}.post_attention_layernorm")
        if family in LAYOUTS:
            x = x + mixture(normed, layer_input, f"{prefix}.block_sparse_moe")
        else:
            x = x + expert(normed, f"{prefix}.mlp", ("gate_proj", "up_proj", "down_proj"))
    return norm(x, "model.norm") @ weights["lm_head"].T
