"""Loading with a GPU, on Mesa's software adapter. It proves results, and says nothing of speed."""

import dataclasses
import sys

import numpy as np
import pytest

import powerinfer2

AMPLE = "8GiB"
needs_adapter = [
    pytest.mark.skipif(sys.platform != "linux", reason="Mesa's software adapter is for Linux"),
    pytest.mark.filterwarnings("ignore:.* is a software adapter"),
]


def divergence(expected, logits):
    """The mean KL divergence of the rows."""

    def log_softmax(rows):
        rows = rows.astype(np.float64)
        return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)

    p, q = log_softmax(expected), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def load(path, *, ffn=1.0, **options):
    """With that share of each layer's clusters on the GPU, and every matrix that is not named."""
    fields = {name: options.pop(name) for name in {"attention", "predictors", "head"} & {*options}}
    plan = powerinfer2.make_plan(path, gpu_memory=AMPLE, **options)
    clusters = [round(ffn * count) for count in plan.gpu.clusters]
    gpu = dataclasses.replace(plan.gpu, clusters=clusters, **fields)
    memory = options.get("memory", 2 * plan.memory + path.stat().st_size)
    mode = options.get("mode", "auto")
    return powerinfer2.load(path, plan=dataclasses.replace(plan, gpu=gpu, memory=memory), mode=mode)


ONLY_FFN = {"attention": (), "predictors": (), "head": False}
SPLITS = {"none": {"ffn": 0}, "some": {"ffn": 0.3, **ONLY_FFN}, "all": {"ffn": 1}}
