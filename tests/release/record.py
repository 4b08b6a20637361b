"""Records this folder's files. It was run once, with the wheel of commit 8de4e19 (0.1.0).

    cd tests && PYTHONPATH=../benches/race python -m release.record

Never run it with a later version: a test that fails against these files has found a break.
"""

import contextlib
import io
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import checkpoints
import gguf_files
import numpy as np
from synthetic import Synthetic

import powerinfer2
from powerinfer2.cli import main

from . import pinned

COMMIT = "0123456789abcdef0123456789abcdef01234567"
COMMANDS = (
    "run",
    "serve",
    "convert",
    "plan",
    "show",
    "bench",
    "perplexity",
    "list",
    "rm",
    "verify",
)
NARROW = {"hidden_size": 40, "num_attention_heads": 4, "head_dim": 12, "intermediate_size": 30}
DENSE = checkpoints.LLAMA | NARROW
MIXTURE = checkpoints.GRANITE | NARROW | {"num_local_experts": 3, "num_experts_per_tok": 2}
TEMPLATE = (
    "{{ bos_token }}{{ greeting }}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def snapshot(hub, repository):
    """A new folder in the hub client's cache, where the client looks while it is offline."""
    root = hub / f"models--example--{repository}"
    for revision in ("main", "refs/pr/1"):
        (root / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (root / "refs" / revision).write_text(COMMIT)
    (root / "snapshots" / COMMIT).mkdir(parents=True)
    return root / "snapshots" / COMMIT


def publish_checkpoints(hub):
    checkpoints.write(snapshot(hub, "dense"), DENSE, kind="spaces", template=TEMPLATE)
    checkpoints.write(snapshot(hub, "mixture"), MIXTURE)
    (folder := snapshot(hub, "mixture-GGUF") / "f16").mkdir()
    gguf_files.write(folder / "mixture.gguf", MIXTURE)
    sparse = Synthetic(hidden=128, layers=1, vocabulary=350)
    sparse.neurons = 256  # The fewest that give a hot cluster and a cold one.
    checkpoints.write_synthetic(snapshot(hub, "sparse"), sparse)


def record_models():
    models, logits = {}, {}
    for label, source in pinned.SOURCES.items():
        path = powerinfer2.convert(source.name, weights=source.weights, revision=source.revision)
        with powerinfer2.load(path, context=pinned.CONTEXT) as model:
            assert model.plan.predictors == label.startswith("sparse")
            logits |= {f"{label} {way}": rows for way, rows in pinned.logits(model).items()}
            models[label] = {
                "file": path.name,
                "ids": pinned.token_ids(model),
                "answers": pinned.answers(model),
            }
    np.savez_compressed(pinned.FOLDER / "logits.npz", **logits)
    return models


def record_plans(models):
    """Each uses one core, so that any device has enough."""
    (pinned.FOLDER / "plans").mkdir()
    for label in ("dense-q4", "mixture-q8", "sparse-q4"):
        path = pinned.CACHE / models[label]["file"]
        limits = {"context": pinned.CONTEXT, "cores": 1}
        try:
            powerinfer2.make_plan(path, memory=1, **limits)
        except powerinfer2.BudgetError as refusal:
            least = refusal.minimum
        for name, memory in (("least", least), ("whole", None)):
            plan = powerinfer2.make_plan(path, memory=memory, **limits)
            plan.save(pinned.FOLDER / "plans" / f"{label}.{name}.json")
    assert main(["plan", str(path), "--save-device", str(pinned.FOLDER / "device.json")]) == 0


def check_that_the_program_is_complete(signatures):
    wanted = {*powerinfer2.__all__, *powerinfer2.Options.__annotations__}
    for name, parameters in signatures.items():
        wanted |= {name.rpartition(".")[2], *parameters["positional"], *parameters["keyword"]}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
            main([command, "--help"])
        wanted |= set(re.findall(r"--[a-z][a-z-]+", usage.getvalue()))
    text = "".join(path.read_text() for path in pinned.FOLDER.glob("use_*.py"))
    unused = wanted - {"self"} - set(re.findall(r"--[a-z-]+|\w+", text))
    assert not unused, unused


def record():
    for folder in (pinned.CACHE, pinned.FOLDER / "plans"):
        shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as hub:
        os.environ |= {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1"}
        os.environ["POWERINFER2_CACHE"] = str(pinned.CACHE)
        publish_checkpoints(Path(hub))
        models = record_models()
    record_plans(models)
    recorded = {"arithmetic": pinned.arithmetic(), "signatures": pinned.signatures()}
    text = json.dumps(recorded | {"models": models}, indent=1)
    one_line_lists = re.sub(r"(?<=[\[,])\n +(?=\d)|(?<=\d)\n +(?=\])", "", text)
    (pinned.FOLDER / "recorded.json").write_text(one_line_lists + "\n")
    check_that_the_program_is_complete(recorded["signatures"])


if __name__ == "__main__":
    record()
