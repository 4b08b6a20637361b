"""Changes to transformers' models, each of which drops a feature that a checkpoint cannot."""

import re

import torch
from torch.nn import functional


def each(pattern, change):
    """Calls `change` on each module whose name ends with `pattern`."""

    def patch(model):
        modules = [
            module for name, module in model.named_modules() if re.search(f"{pattern}$", name)
        ]
        assert modules, pattern
        for module in modules:
            change(module)

    return patch


def assigned(pattern, **attributes):
    def assign(module):
        for name, value in attributes.items():
            assert hasattr(module, name), (pattern, name)
            vars(module)[name] = value  # Unlike `setattr`, this lets a function replace a module.

    return each(pattern, assign)


def output(pattern, change):
    """Replaces modules' outputs with `change(module, input, output)`."""

    def hook(module, inputs, result):
        return change(module, inputs[0], result)

    return each(pattern, lambda module: module.register_forward_hook(hook))


def constant_part(pattern, parts, index, value):
    """Sets one of the equal parts of a projection's output to a constant."""

    def fill(_, __, result):
        result.unflatten(-1, (parts, -1))[..., index, :] = value

    return output(pattern, fill)


def _rms_normed(values, groups=1):
    grouped = values.unflatten(-1, (groups, -1))
    return functional.rms_norm(grouped, grouped.shape[-1:], eps=1e-6).flatten(-2)


def _open_attention_gate(attention):
    def fill(_, __, result):
        result.unflatten(-1, (-1, 2, attention.head_dim))[..., 1, :] = 30

    attention.q_proj.register_forward_hook(fill)


def _tile_value_heads(net):
    """Pairs value head `i` with key head `i % keys`, as llama.cpp does after its reordering."""
    order = torch.arange(net.num_v_heads).view(-1, net.num_k_heads).T.flatten()
    channels = (order[:, None] * net.head_v_dim + torch.arange(net.head_v_dim)).flatten()
    for per_head in (net.A_log, net.dt_bias, net.in_proj_a.weight, net.in_proj_b.weight):
        per_head.data = per_head.data[order]
    for values in (net.in_proj_qkv.weight.data, net.conv1d.weight.data, net.in_proj_z.weight.data):
        values[-len(channels) :] = values[-len(channels) :][channels]
    net.out_proj.weight.data = net.out_proj.weight.data[:, channels]


def _values_from_normed_keys(attention):
    if attention.v_proj is None:
        attention.v_norm.register_forward_pre_hook(lambda _, keys: attention.k_norm(keys[0]))


def _scale_by_head_size(attention):
    attention.scaling = attention.head_dim**-0.5


def _share_the_first_windowed_layer(model):
    first, second = (layer.self_attn for layer in model.model.language_model.layers[:2])
    first.store_full_length_kv, second.store_full_length_kv = True, False


def _route_after_the_experts_norm(layer):
    layer.router.register_forward_pre_hook(lambda _, x: layer.pre_feedforward_layernorm_2(x[0]))


def _gpt_oss_activation(gate_limit=7.0, up_low=-7.0, up_high=7.0, alpha=1.702, offset=1.0):
    def activate(rows):
        gate, up = rows[..., ::2].clamp(max=gate_limit), rows[..., 1::2].clamp(up_low, up_high)
        return gate * torch.sigmoid(alpha * gate) * (up + offset)

    return assigned("experts", _apply_gate=activate)


def _mamba_norm(*, groups, gate_first):
    def replace(norm):
        def forward(values, gate):
            gate = functional.silu(gate)
            if gate_first:
                return norm.weight * _rms_normed(values * gate, groups)
            return norm.weight * _rms_normed(values, groups) * gate

        norm.forward = forward

    return each(r"mixer\.norm", replace)


def _weigh_with_the_selection_bias(router, _, result):
    scores, _, chosen = result
    weights = (scores.sigmoid() + router.e_score_correction_bias).gather(1, chosen)
    return scores, weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor, chosen


def _turn_halves(model):
    model.config.rope_interleave = False


def _only_gains(norm, values, _):
    return norm.weight * values


def _norm_each_head(norm, values, _):
    return norm.weight * _rms_normed(values, groups=values.shape[-1] // 12)


PATCHES = {
    "lfm2": {
        "input gate": constant_part(r"conv\.in_proj", 3, 0, 1.0),
        "output gate": constant_part(r"conv\.in_proj", 3, 1, 1.0),
    },
    "qwen3_5": {
        "attention gate": each("self_attn", _open_attention_gate),
        "delta net's gate": constant_part("in_proj_z", 1, 0, 1.0),
        "convolution's SiLU": assigned("linear_attn", activation=None),
        "grouped value heads": each("linear_attn", _tile_value_heads),
        "gains stored minus one": each("[qk]_norm", lambda norm: norm.weight.data.sub_(1)),
    },
    "gemma4_dense": {
        "value norm": output("v_norm", lambda _, values, __: values),
        "values from raw keys": each("self_attn", _values_from_normed_keys),
        "unscaled scores": each("self_attn", _scale_by_head_size),
        "embedding scale": assigned("embed_tokens", embed_scale=torch.tensor(1.0)),
        "GELU": assigned("mlp", act_fn=functional.silu),
    },
    "gemma4_moe": {
        "router's norm": output(r"router\.norm", lambda _, values, __: values),
        "router's own input": each(r"layers\.\d", _route_after_the_experts_norm),
        "router's root of the width": assigned("router", scalar_root_size=1.0),
    },
    "gemma4_e": {
        "KV of the last windowed layer": _share_the_first_windowed_layer,
        "per-layer gate": constant_part("per_layer_input_gate", 1, 0, 1.0),
        "per-layer table's scale": assigned("tokens_per_layer", embed_scale=torch.tensor(1.0)),
    },
    "gpt_oss": {
        "gate's cap": _gpt_oss_activation(gate_limit=1e9),
        "up's floor": _gpt_oss_activation(up_low=-1e9),
        "up's cap": _gpt_oss_activation(up_high=1e9),
        "alpha": _gpt_oss_activation(alpha=1.0),
        "up plus one": _gpt_oss_activation(offset=0.0),
    },
    "nemotron_h": {
        "norm in groups": _mamba_norm(groups=1, gate_first=True),
        "gate before the norm": _mamba_norm(groups=3, gate_first=False),
        "squared ReLU": assigned("experts", act_fn=functional.relu),
    },
    "glm4_moe_lite": {
        "interleaved rope": _turn_halves,
        "scale of the expanded heads": assigned("self_attn", scaling=(44 + 12) ** -0.5),
        "bias only for choosing": output(r"mlp\.gate", _weigh_with_the_selection_bias),
        "latent norms": output("_a_layernorm", _only_gains),
    },
    "olmoe": {"norm across heads": output("[qk]_norm", _norm_each_head)},
}
