"""What describes a family: its published config, its smaller shapes and its tensors."""

from collections.abc import Callable
from dataclasses import dataclass

ABSENT = object()  # As the value of a change, it removes the key.


@dataclass(frozen=True)
class Family:
    """`awkward`, `blocks` and `wide` are changes to the text model's part of `published`."""

    published: dict
    build: Callable  # Takes a `Weights` to fill, and the text model's config.
    awkward: dict
    blocks: dict
    wide: dict
    tokenizer: str = "bytes"


def text_config(config):
    return config.get("text_config", config)


def changed(config, changes):
    """A copy of `config` with changes to the text model, which may be wrapped in `text_config`."""
    if "text_config" in config:
        return config | {"text_config": changed(config["text_config"], changes)}
    return {key: value for key, value in (config | changes).items() if value is not ABSENT}


def layers(kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": kinds}


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}
