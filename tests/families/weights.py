"""Draws seeded tensors that keep the residual stream near 1, and stores them as safetensors."""

import json

import numpy as np

GATED = ("gate_proj", "up_proj", "down_proj")
OUTLIER = 1000.0  # An outlier channel of the residual stream, over the other channels.
NORMED_OUTLIER = 10.0  # The same ratio after a norm, whose gains damp outliers as trained ones do.
LOGIT_DEVIATION = 2.0
# Looking values up is several times faster than drawing them, which matters at the real widths.
_NORMAL = np.random.RandomState(0).standard_normal(4096)
_NORMAL = (_NORMAL - _NORMAL.mean()) / _NORMAL.std()


def bfloat16(values):
    """Rounds to bfloat16's precision. numpy has no such type, so the result is float16."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32).astype(np.float16)


def save(tensors, path):
    """Writes a safetensors file, in which float16 arrays become BF16."""
    types, header, end = {"float16": "BF16", "float32": "F32", "uint8": "U8"}, {}, 0
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    for name in names:
        array, start = tensors[name], end
        end += array.nbytes
        header[name] = {"dtype": types[array.dtype.name], "shape": array.shape}
        header[name]["data_offsets"] = [start, end]
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    as_float32 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    bfloat16_bits = (as_float32.view(np.uint32) >> 16).astype(np.uint16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in (tensors[name] for name in names):
            is_half = array.dtype == np.float16
            file.write((bfloat16_bits[array.view(np.uint16)] if is_half else array).tobytes())


class Weights:
    """A checkpoint's tensors, in the making. Methods that take a `module` append `.weight`."""

    def __init__(self, config, *, outliers):
        self.config, self.hidden = config, config["hidden_size"]
        self.random, self.tensors = np.random.RandomState(0), {}
        self.outliers = [7, self.hidden // 3, self.hidden - 50] if outliers else []
        self.gain_offset = 0.0  # What the model adds to the stored gains of its norms.

    def normal(self, *shape, deviation=1.0):
        indices = self.random.randint(0, len(_NORMAL), shape, np.uint16)
        return bfloat16(_NORMAL * deviation)[indices]

    def projection(self, *shape, gain=1.0):
        """A matrix, or a stack of them, that turns inputs near 1 into outputs near `gain`."""
        return self.normal(*shape, deviation=gain / shape[-1] ** 0.5)

    def gains(self, count):
        """Values with a root mean square near 1, none of which is near 1."""
        sides = self.random.permutation(np.resize([0.45, 1.35], count))
        return sides + self.random.uniform(-0.1, 0.1, count)

    def spread(self, low, high, count):
        """Evenly spaced values in a random order, so that even a few cover the range."""
        return self.random.permutation(np.linspace(low, high, count))

    def put(self, name, values):
        self.tensors[name] = bfloat16(values)

    def linear(self, module, rows, columns=None, *, gain=1.0, bias=0.0):
        """`bias` is the deviation of the biases, or 0 for none."""
        self.tensors[f"{module}.weight"] = self.projection(rows, columns or self.hidden, gain=gain)
        if bias:
            self.tensors[f"{module}.bias"] = self.normal(rows, deviation=bias)

    def norm(self, module, width, *, scale=1.0):
        self.put(f"{module}.weight", self.gains(width) * scale - self.gain_offset)

    def residual_gains(self):
        """Gains for a norm of the residual stream, which undo what outliers do to its scale."""
        gains = self.gains(self.hidden)
        if self.outliers:
            # Outliers fix the norm's divisor, so 0.7 leaves the other channels room to grow.
            gains *= 0.7 * OUTLIER * (len(self.outliers) / self.hidden) ** 0.5
            gains[self.outliers] *= NORMED_OUTLIER / OUTLIER
        return gains

    def residual_norm(self, module):
        self.put(f"{module}.weight", self.residual_gains() - self.gain_offset)

    def ends(self, embeddings, final_norm, *, tied, multiplier=1.0, divisor=1.0):
        """The embeddings, the last norm and the head.

        The model multiplies embeddings by `multiplier`, and divides logits by `divisor`.
        """
        table = self.normal(self.config["vocab_size"], self.hidden, deviation=1 / multiplier)
        for channel in self.outliers:  # Quantizing the table would lose an outlier's neighbours.
            table[:, channel // 32 * 32 :][:, :32] = 0
        table[:, self.outliers] = bfloat16([OUTLIER / multiplier])
        self.tensors[f"{embeddings}.weight"] = table
        gains = self.residual_gains()
        if tied:
            # With gains of one sign, a token's own logit would dwarf all others.
            gains *= self.random.choice([-1, 1], self.hidden)
            gains *= LOGIT_DEVIATION * multiplier * divisor / self.hidden**0.5
            gains[self.outliers] = 0
        else:
            self.linear("lm_head", len(table), gain=LOGIT_DEVIATION * divisor)
        self.put(f"{final_norm}.weight", gains - self.gain_offset)

    def attention(self, module, *, sharpness=1.4, gain=1.5, bias=0.0, output="o_proj"):
        """Grouped-query attention, whose scores have a deviation of `sharpness`."""
        queries, keys = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        self.linear(f"{module}.q_proj", queries * self.head_dim, gain=sharpness, bias=bias)
        self.linear(f"{module}.k_proj", keys * self.head_dim, bias=bias)
        self.linear(f"{module}.v_proj", keys * self.head_dim, bias=bias / 3)
        self.linear(f"{module}.{output}", self.hidden, queries * self.head_dim, gain=gain)

    @property
    def head_dim(self):
        return self.config.get("head_dim") or self.hidden // self.config["num_attention_heads"]

    def ffn(self, module, width, *, gain=0.7, names=GATED):
        """`names` ends with the down projection."""
        for name in names[:-1]:
            self.linear(f"{module}.{name}", width)
        self.linear(f"{module}.{names[-1]}", self.hidden, width, gain=gain)

    def experts(self, module, count, width, **options):
        for expert in range(count):
            self.ffn(f"{module}.{expert}", width, **options)

    def stacked_experts(self, module, count, width, *, gain=0.7):
        """Two tensors for all experts. Each expert's gate rows come before its up rows."""
        self.tensors[f"{module}.gate_up_proj"] = self.projection(count, 2 * width, self.hidden)
        self.tensors[f"{module}.down_proj"] = self.projection(count, self.hidden, width, gain=gain)

    def selection_bias(self, name, count):
        self.tensors[name] = self.spread(-0.3, 0.4, count).astype(np.float32)

    def convolution(self, module, channels, taps):
        self.tensors[f"{module}.weight"] = self.projection(channels, 1, taps)

    def llama_layers(self, model="model"):
        """Yields each layer's module, after adding the two norms that Llama's layers have."""
        for index in range(self.config["num_hidden_layers"]):
            self.llama_norms(f"{model}.layers.{index}")
            yield f"{model}.layers.{index}"

    def llama_norms(self, layer):
        self.residual_norm(f"{layer}.input_layernorm")
        self.residual_norm(f"{layer}.post_attention_layernorm")

    def llama_ends(self, model="model", **options):
        tied = self.config["tie_word_embeddings"]
        self.ends(f"{model}.embed_tokens", f"{model}.norm", tied=tied, **options)
