"""Timed runs of one engine, in a process of its own. It reads JSON and prints JSON."""

import ctypes
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any


def loaded(job: dict[str, Any]) -> Any:
    import powerinfer2

    # Expert usage that earlier rounds had saved would flatter the cache.
    os.environ.setdefault("POWERINFER2_LEARN_USAGE", "0")
    os.environ.setdefault("POWERINFER2_LEARN_SPEED", "0")
    loading = {"context": job["context"], "threads": job["threads"], "speculate": False}
    return powerinfer2.load(job["path"], **loading | job.get("loading", {}))


def warm_up(model: Any, job: dict[str, Any]) -> None:
    model.generate(job["prompt"][:300], max_tokens=4)
    model.reset()


def timed(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    prompt = model.generate(job["prompt"], max_tokens=1).stats
    # Greedy text falls into loops, and those would flatter the cache of experts.
    options = {"temperature": job.get("temperature", 1.0), "max_tokens": job["tokens"]}
    for seed in range(job["seed"], job["seed"] + 5000, 100):
        chunks = list(model.stream(job["prompt"], n=job.get("samples", 1), seed=seed, **options))
        if all(chunk.finish_reason != "stop" for chunk in chunks):
            break
    first, last = chunks[0].stats, chunks[-1].stats
    return {
        "prefill": prompt.prefill_tokens_per_second,
        "decode": last.decode_tokens_per_second,
        "accepted": last.accepted_tokens / last.generated_tokens,
        "flash_per_token": (last.flash_bytes - first.flash_bytes) / (len(chunks) - 1),
        "hit_rate": last.cache_hit_rate,
        "answer": [token for chunk in chunks if chunk.index == 0 for token in chunk.tokens],
    }


def powerinfer2(job: dict[str, Any]) -> dict[str, Any]:
    model = loaded(job)
    if job["warm_up"]:
        warm_up(model, job)
    return timed(model, job)


def stay_resident() -> None:
    """Loads the first line's model, and times each further line's job from an empty context."""
    first_job = json.loads(sys.stdin.readline())
    model = loaded(first_job)
    warm_up(model, first_job)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        print(json.dumps(timed(model, json.loads(line))), flush=True)
        model.reset()


def llama_loaded(path: str, *, repack: bool, mapped: bool) -> Any:
    import llama_cpp as llama

    llama.llama_backend_init()
    options = llama.llama_model_default_params()
    options.use_extra_bufts = repack
    if not mapped:
        options.load_mode = llama.LLAMA_LOAD_MODE_DIRECT_IO
    if not (model := llama.llama_model_load_from_file(path.encode(), options)):
        sys.exit(f"llama.cpp cannot load {path}")
    return model


def llama_timed(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Evaluates the same prompt and the same answer, and is spared the sampling."""
    import llama_cpp as llama

    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = job["context"]
    options.n_threads = options.n_threads_batch = job["threads"]
    options.flash_attn_type = int(job["flash_attention"])
    context = llama.llama_init_from_model(model, options)

    def evaluate(ids: list[int]) -> float:
        tokens, start = (ctypes.c_int32 * len(ids))(*ids), time.perf_counter()
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            sys.exit("llama_decode failed")
        llama.llama_synchronize(context)
        return time.perf_counter() - start

    if job["warm_up"]:
        evaluate(job["prompt_ids"][:64])
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
    read_before = disk_bytes()
    prefill = len(job["prompt_ids"]) / evaluate(job["prompt_ids"])
    times: list[float] = []
    for token in job["answer"][:-1]:
        # Under a cap it needs about a second a token. It stops early, at the rate that it reached.
        if sum(times) < job["seconds"]:
            times.append(evaluate([token]))
    read = disk_bytes() - read_before
    llama.llama_free(context)
    return {"prefill": prefill, "decode": len(times) / sum(times), "disk_bytes": read}


def llama_cpp(job: dict[str, Any]) -> dict[str, Any]:
    """Unless the weights are `mapped`, repacking makes no second copy, and none can be dropped."""
    return llama_timed(llama_loaded(job["path"], repack=job["repack"], mapped=job["mapped"]), job)


def disk_bytes() -> int:
    """What this process has read from the disk so far, by page faults too."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def peak_bytes() -> int:
    """The most that was resident, mapped files included."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


if __name__ == "__main__":
    if sys.argv[1] == "resident":
        stay_resident()
    else:
        engine = {"powerinfer2": powerinfer2, "llama.cpp": llama_cpp}[sys.argv[1]]
        print(json.dumps(engine(json.load(sys.stdin)) | {"peak": peak_bytes()}))
