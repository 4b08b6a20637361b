"""The fields of other engines: llama.cpp, vLLM, ollama, OpenRouter, and OpenAI's own extras.

A field that has a meaning here is given the name that it has here. A field that changes no answer
is ignored. Any other is refused, so that no client gets an answer to a different question.
"""

from .fields import Fields, unsupported

# If a request has both names of a pair, the foreign one wins.
_SYNONYMS = {
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "n_cmpl": "n",
    "enable_thinking": "think",
}
_IGNORED = frozenset(
    [
        # Who asks, what is billed and stored, and where the request is routed.
        *("model", "user", "metadata", "client_metadata", "store", "service_tier", "priority"),
        *("safety_identifier", "request_id", "session_id", "trace", "provider", "route", "models"),
        # Caches, speed and the loading of a model.
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
        *("cache_control", "cache_prompt", "id_slot", "n_cache_reuse", "backend_sampling"),
        *("keep_alive", "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
        *("use_mlock", "guided_decoding_backend"),
        # What to drop when the context overflows. Here that is an error.
        *("n_keep", "num_keep", "n_discard", "truncation", "transforms"),
        # Hints, and requests for extra reports.
        *("verbosity", "usage", "return_progress", "sse_ping_interval", "verbose"),
        # The settings of samplers that `_NEUTRAL` keeps turned off.
        *("mirostat_tau", "mirostat_eta", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
        *("dry_sequence_breakers", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
    ]
)
# Clients often send these fields with a value that does nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"),
            *("min_tokens", "n_probs", "n_indent", "top_logprobs", "no_repeat_ngram_size"),
        ),
        (0,),
    ),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "n", "best_of"), (1,)),
    **dict.fromkeys(
        (
            *("echo", "logprobs", "ignore_eos", "use_beam_search", "early_stopping", "raw"),
            *("include_stop_str_in_output", "return_tokens", "return_token_ids", "background"),
            *("return_tokens_as_token_ids", "post_sampling_probs", "penalize_newline"),
            *("grammar_lazy", "reasoning_control", "safe_prompt"),
        ),
        (False,),
    ),
    **dict.fromkeys(
        ("skip_special_tokens", "spaces_between_special_tokens", "add_generation_prompt"), (True,)
    ),
    **dict.fromkeys(
        (
            *("stop_token_ids", "bad_words", "lora", "plugins", "documents", "functions"),
            *("grammar_triggers", "preserved_tokens", "response_fields", "mcp_servers"),
        ),
        ([],),
    ),
    **dict.fromkeys(("suffix", "grammar", "guided_grammar"), ("",)),
    **dict.fromkeys(
        ("top_n_sigma", "t_max_predict_ms", "t_max_prompt_ms", "truncate_prompt_tokens"), (0, -1)
    ),
    **dict.fromkeys(("adaptive_target", "reasoning_budget_tokens", "repeat_last_n"), (-1,)),
    "min_keep": (0, 1),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
}


def adopt(fields: Fields) -> None:
    """Renames the fields that have another name here."""
    fields.left = fields.take_object("options").left | fields.left  # ollama nests its sampling.
    for foreign, native in _SYNONYMS.items():
        if foreign in fields.left:
            fields.left[native] = fields.left.pop(foreign)
    # The repetition penalty here has no window. A window matters only beside a penalty.
    if fields.left.get("repeat_last_n") == 0:
        fields.left["repetition_penalty"] = 1
    if fields.left.get("repetition_penalty", 1) == 1:
        fields.discard(["repeat_last_n"])
    if fields.left.get("best_of") == fields.left.get("n"):
        fields.discard(["best_of"])


def refuse_the_rest(fields: Fields) -> None:
    """Call it once every field that the server obeys has been taken."""
    for name, value in fields.left.items():
        if name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
            raise unsupported(name)
