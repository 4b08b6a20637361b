"""What is read ahead of a mixture's routers."""

import dataclasses
import json

import checkpoints
import pytest

import powerinfer2


def test_a_long_prompt_reads_a_mixtures_next_experts_during_the_mixer(tmp_path):
    shape = {"hidden_size": 256, "num_attention_heads": 16, "head_dim": 64, "num_hidden_layers": 2}
    experts = {"intermediate_size": 128, "num_local_experts": 48, "num_experts_per_tok": 2}
    folder = checkpoints.write(tmp_path, checkpoints.MIXTRAL | shape | experts)
    path, ids = powerinfer2.convert(folder, weights="q8"), (2 * checkpoints.IDS)[:128]
    with powerinfer2.load(path, context=128) as whole:
        expected = whole.logits(ids)
    plan = dataclasses.replace(whole.plan, prefill_chunk=128, staging_bytes=1 << 19)
    with pytest.raises(powerinfer2.BudgetError) as refusal:
        powerinfer2.load(path, plan=dataclasses.replace(plan, memory=1 << 20), trace=True)
    plan = dataclasses.replace(plan, memory=refusal.value.minimum + path.stat().st_size * 2 // 3)
    with powerinfer2.load(path, plan=plan, trace=True) as model:
        model.take_trace()
        assert model.logits(ids).tobytes() == expected.tobytes()
        events = [e for e in json.loads(model.take_trace())["traceEvents"] if e["ph"] == "X"]
    first, second = sorted(e["ts"] + e["dur"] for e in events if e["name"] == "attention")
    starts = [event["ts"] for event in events if event["name"] == "read"]
    before_the_second_router = sum(first < start < second for start in starts)
    # The layers need about as many reads each, but most of the second one's have been started.
    assert before_the_second_router > 2 * sum(start > second for start in starts)
