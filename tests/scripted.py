"""Tiny models that write what a test tells them to, whatever the prompt and the seed.

    path = scripted.convert(tmp_path, "Hello.")
    path = scripted.convert(tmp_path, {"": a_call, "21 degrees": "It is mild."}, markup)
    path = scripted.convert(tmp_path, scripted.Preferring(a_malformed_call, a_call), markup)

A script is a string, which is cut into tokens at random, or a list of its tokens. The first end
token follows it, unless it ends with one. A dict maps cues to scripts: the model writes the script
of the last cue, in the dict's order, that its prompt contains. The cue "" is in every prompt.

The model is a Llama of one layer. Attention head `n` copies the token from `n` positions back, one
more head finds the cue, and each neuron recognizes one place in a script. A model that is pushed
off its script starts it again.
"""

import json
import random
import re
from dataclasses import dataclass
from itertools import count

import checkpoints
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import powerinfer2


@dataclass(frozen=True)
class Markup:
    """A chat template, and the added tokens of its family."""

    template: str = checkpoints.TEMPLATE
    controls: tuple[str, ...] = ("<|turn|>",)
    added: tuple[str, ...] = ()
    """Added tokens that are not marked special, such as Qwen's `<think>`."""
    ends: tuple[str, ...] = ("<|end|>",)
    """Control tokens that end an answer. The first is the template's `eos_token`."""
    bos: str = ""

    @property
    def markers(self):
        return [*dict.fromkeys(filter(None, [*self.ends, self.bos, *self.controls, *self.added]))]


class Preferring:
    """Scripts in order of preference. Where a grammar forbids one's token, the next takes over."""

    def __init__(self, *scripts):
        self.scripts = scripts


PLAIN = Markup()
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# How a byte-level vocabulary spells each byte.
_LETTERS = {byte: chr(byte) for byte in _PRINTABLE}
_LETTERS |= {byte: chr(256 + index) for index, byte in enumerate(_UNPRINTABLE)}
_BITS, _MOST_CUES, _HEAD_SIZE, _ROPE_THETA = 10, 12, 32, 1e6
# A token's code has two dimensions for each bit of its id, of which one is set.
_CODE_SIZE = 2 * _BITS
_LOGIT_GAP = 24


def convert(folder, scripts, markup=PLAIN, *, seed=0, longest=6, context=8192):
    """Writes the model in `folder`, and returns the path of its `.pi2` file.

    `seed` decides where strings are cut, into tokens of at most `longest` bytes.
    """
    turns = scripts if isinstance(scripts, dict) else {"": scripts}
    turns = {"": ""} | turns
    spelled = [
        [_spellings(script, markup, seed, longest) for script in getattr(turn, "scripts", [turn])]
        for turn in turns.values()
    ]
    cues = list(turns)[1:]
    tokenizer = _tokenizer(markup, cues, [s for turn in spelled for own in turn for s in own])
    ids = [[[*map(tokenizer.token_to_id, script)] for script in turn] for turn in spelled]
    choices = _choices(ids, range(256, tokenizer.get_vocab_size(with_added_tokens=False)))
    config, tensors = _model(tokenizer, [*map(tokenizer.token_to_id, cues)], choices)
    return _convert(folder, markup, tokenizer, config | _context(context), tensors)


def convert_random(folder, markup=PLAIN, *, words=(), context=8192):
    """A model with seeded random weights, whose tokens are bytes, `words` and `markup`'s."""
    tokenizer = _tokenizer(markup, [], [_spelling(word.encode()) for word in words])
    config = checkpoints.LLAMA | _context(context) | {"num_hidden_layers": 1}
    config["vocab_size"] = tokenizer.get_vocab_size()
    return _convert(folder, markup, tokenizer, config, None)


def _context(tokens):
    return {"max_position_embeddings": tokens}


def _convert(folder, markup, tokenizer, config, tensors):
    generation = {"eos_token_id": [*map(tokenizer.token_to_id, markup.ends)]}
    checkpoints.write(folder, config, tensors=tensors, generation=generation)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": markup.template, "eos_token": markup.ends[0]}
    settings |= {"bos_token": markup.bos} if markup.bos else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return powerinfer2.convert(folder, folder / "model.pi2", weights="q8")


def _spelling(data):
    return "".join(map(_LETTERS.get, data))


def pieces(text, markup, seed=0, longest=6):
    """Cuts `text` into markers, and the rest at random. Texts that start alike are cut alike."""
    draw, result = random.Random(seed), []
    markers = "|".join(map(re.escape, sorted(markup.markers, key=len, reverse=True)))
    for part in re.split(f"({markers})", text):
        result += [part] if part in markup.markers else _cut(part, draw, longest, not result)
    return result


def _spellings(script, markup, seed, longest):
    """The vocabulary's spellings of a script's tokens."""
    tokens = pieces(script, markup, seed, longest) if isinstance(script, str) else list(script)
    if not tokens or tokens[-1] not in markup.ends:
        tokens.append(markup.ends[0])
    return [
        token
        if token in markup.markers
        else _spelling(token.encode() if isinstance(token, str) else token)
        for token in tokens
    ]


def _cut(text, draw, longest, is_first):
    """A first token of one byte could be mistaken for the prompt's last, so it has two or more."""
    rest, cut = text.encode(), []
    while rest:
        size = max(draw.randint(1, longest), 2 if is_first and not cut else 1)
        cut.append(rest[:size])
        rest = rest[size:]
    return cut


def _tokenizer(markup, cues, spellings):
    """It has no merges, so a prompt is only bytes and added tokens."""
    ordinary = [spelling for spelling in spellings if spelling not in markup.markers]
    vocabulary = dict(zip(dict.fromkeys([*_LETTERS.values(), *ordinary]), count()))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([own for own in markup.markers if own not in markup.added])
    tokenizer.add_tokens([*markup.added, *(cue for cue in cues if cue not in markup.markers)])
    return tokenizer


def _choices(turns, never_in_prompts):
    """Maps a turn's index and the latest tokens to the tokens that may follow, best first.

    It looks back just far enough to tell all places apart, from each other and from a prompt.
    """
    places = [
        (turn, tuple(script[:end]), script[end])
        for turn, scripts in enumerate(turns)
        for script in scripts
        for end in range(len(script))
    ]
    prefixes = {(turn, prefix) for turn, prefix, _ in places}
    for window in count(1):
        cut = [prefix[-window:] for _, prefix in prefixes if len(prefix) > window]
        is_unique = len({(turn, prefix[-window:]) for turn, prefix in prefixes}) == len(prefixes)
        if is_unique and all(any(id_ in never_in_prompts for id_ in ids) for ids in cut):
            break
    choices = {}
    for turn, prefix, following in places:
        choices.setdefault((turn, prefix[-window:]), {})[following] = None
    return {place: list(tokens) for place, tokens in choices.items()}


def _code(id_):
    bits = id_ >> np.arange(_BITS) & 1
    return np.concatenate([bits, 1 - bits])


def _model(tokenizer, cues, choices):
    size = tokenizer.get_vocab_size()
    assert size <= 1 << _BITS, "the scripts have too many different tokens"
    assert len(cues) < _MOST_CUES
    window = max(1, *(len(latest) for _, latest in choices))
    written = sorted({token for tokens in choices.values() for token in tokens})
    # The hidden state: the codes of the latest tokens, newest first; the turn for which this token
    # is a cue; the turn in progress; a constant 1; and a score for each token that is written.
    cue = window * _CODE_SIZE
    turn, one, scores = cue + _MOST_CUES, cue + 2 * _MOST_CUES, cue + 2 * _MOST_CUES + 1
    hidden = scores + len(written)

    embeddings = np.zeros((size, hidden))
    for id_ in range(size):
        embeddings[id_, :_CODE_SIZE] = _code(id_)
        embeddings[id_, [one, cue + (cues.index(id_) + 1 if id_ in cues else 0)]] = 1

    def wanted(place):
        result = np.zeros(hidden)
        for points, token in enumerate(reversed(choices.get(place, [])), 1):
            result[scores + written.index(token)] = points
        return result

    gate, up, down = np.zeros((3, len(choices), hidden))
    for neuron, (index, latest) in enumerate(choices):
        gate[neuron, turn : turn + _MOST_CUES] = -32
        gate[neuron, [turn + index, one]] = 0, 16
        for lag, token in enumerate(reversed(latest)):
            gate[neuron, lag * _CODE_SIZE : (lag + 1) * _CODE_SIZE] = -32 * (1 - _code(token))
        up[neuron, one] = 1 / 16
        # The neurons of shorter matches fire too, so each takes back what the next shorter wrote.
        shorter = ((index, latest[start:]) for start in range(1, len(latest) + 1))
        down[neuron] = wanted((index, latest)) - wanted(next(filter(choices.get, shorter), None))

    head = np.zeros((size, hidden))
    head[written, range(scores, hidden)] = _LOGIT_GAP
    # A norm's gain undoes its division, since the number of ones in its input is known.
    gains = [np.full(hidden, (ones / hidden) ** 0.5) for ones in (_BITS + 2, window * _BITS + 3)]
    layer = _attention(window, hidden, cue, turn, one)
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down.T}
    layer |= {"input_layernorm": gains[0], "post_attention_layernorm": gains[1]}
    tensors = {f"model.layers.0.{name}": value for name, value in layer.items()}
    tensors |= {"model.embed_tokens": embeddings, "model.norm": gains[1], "lm_head": head}
    config = checkpoints.LLAMA | {"hidden_size": hidden, "intermediate_size": len(choices)}
    config |= {"num_attention_heads": window, "num_key_value_heads": 1, "head_dim": _HEAD_SIZE}
    config |= {"num_hidden_layers": 1, "vocab_size": size, "rope_theta": _ROPE_THETA}
    return config, {
        f"{name}.weight": np.ascontiguousarray(value, np.float16) for name, value in tensors.items()
    }


def _attention(window, hidden, cue, turn, one):
    """Head 0 finds the highest cue, in the dimension that RoPE turns most slowly."""
    half, turning = _HEAD_SIZE // 2, np.arange(10)
    key, value = np.zeros((2, _HEAD_SIZE, hidden))
    query, output = np.zeros((2, window, _HEAD_SIZE, hidden))
    key[turning, one] = 1
    key[half - 1, cue : cue + _MOST_CUES] = np.arange(_MOST_CUES) / _MOST_CUES
    value[:_CODE_SIZE, :_CODE_SIZE] = np.eye(_CODE_SIZE)
    value[_CODE_SIZE:, cue : cue + _MOST_CUES] = np.eye(_MOST_CUES)
    query[0, half - 1, one] = 140 * _MOST_CUES
    output[0, _CODE_SIZE:, turn : turn + _MOST_CUES] = np.eye(_MOST_CUES)
    for lag in range(1, window):
        angles = -lag * _ROPE_THETA ** (-turning / half)
        query[lag, turning, one] = 200 * np.cos(angles)
        query[lag, half + turning, one] = 200 * np.sin(angles)
        output[lag, :_CODE_SIZE, lag * _CODE_SIZE : (lag + 1) * _CODE_SIZE] = np.eye(_CODE_SIZE)
    return {
        "self_attn.q_proj": query.reshape(-1, hidden),
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": output.reshape(-1, hidden).T,
    }
