"""Runs each Python example in docs/ on its own. `test_real_model.py` runs the README's.

The pages assume `powerinfer2`, `openai`, a `source` and a `model`. Here the last two are a tiny
model, which also stands in for any hub id. An example that has no check fails the suite.
The recipes for agent frameworks, which the tests do without, are run by `benches/clients/run.py`.
"""

import contextlib
import re
from pathlib import Path

import hybrid
import openai
import pytest
import recipes
import scripted
import serving

import powerinfer2

ROOT = Path(__file__).parent.parent
RECIPES_PAGE = ROOT / "docs/clients.md"
NEEDS_ABSENT_PACKAGE = re.compile(
    r"^(from|import) (transformers|agents|pydantic_ai|langchain)\b", re.MULTILINE
)


def python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def check_ceiling(names):
    assert names["model"].runtime.memory == 400 << 20


def check_resize(names):
    assert names["model"].runtime.memory == 200 << 20


def check_samples(names):
    scores = [sum(score.logprob for score in answer.logprobs) for answer in names["answers"]]
    assert len(set(scores)) == 4
    assert names["best"] is names["answers"][scores.index(max(scores))]


def check_chat(names):
    prompt = "<|turn|>system\nBe brief.<|end|><|turn|>user\nWhy is the sky blue?<|end|>"
    assert names["answer"].tokens == names["model"].generate(f"{prompt}<|turn|>assistant:").tokens


def check_plan(names):
    assert names["model"].plan == names["plan"] == powerinfer2.Plan.load("plan.json")
    assert names["plan"].tokens_per_second >= 20


def check_draft(names):
    assert names["model"].generate("the sky", max_tokens=8).stats.guessed_tokens > 0


def check_gpu(names):
    assert names["model"].generate("the sky", max_tokens=2).stats.gpu_share == 1


def check_reply(names):
    expected = names["model"].chat([{"role": "user", "content": "Hi"}])
    assert names["reply"].choices[0].message.content == expected.text


def check_batch(names):
    model, prompts = names["model"], names["prompts"]
    expected = [model.sample(prompt, 1, max_tokens=16)[0].tokens for prompt in prompts]
    assert [answer.tokens for answer in names["answers"]] == expected


def check_scores(names):
    assert len(set(names["scores"])) == 2
    assert max(names["scores"]) < 0


def check_async(names):
    assert names["texts"][1] == names["model"].generate("Two", max_tokens=16).text


def check_encoded(names):
    assert names["model"].detokenize(names["prompt"].ids).endswith("assistant:Because")
    assert names["answer"].stats.prompt_tokens == len(names["prompt"].ids)


def check_prompt_cache(names):
    with powerinfer2.load(names["source"], prompt_cache="prompts") as later:
        assert later.generate(names["document"], max_tokens=1).stats.reused_tokens >= 128


def check_tools(names):
    assert names["answer"].tool_calls[0].arguments == {"city": "Oslo"}
    assert [message["role"] for message in names["messages"]] == ["user", "assistant", "tool"]


def caller_of_tools(folder):
    template = (ROOT / "tests/templates/granite3.jinja").read_text(encoding="utf-8")
    call = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    return scripted.convert(folder, call, scripted.Markup(template, controls=("<|tool_call|>",)))


# By a piece of text that only that example has.
CHECKS = {
    'source, memory="400MiB"': check_ceiling,
    "model.resize(": check_resize,
    "model.sample(": check_samples,
    "model.batch(": check_batch,
    "model.score(": check_scores,
    "model.astream(": check_async,
    "model.encode_prompt(": check_encoded,
    "prompt_cache=": check_prompt_cache,
    "Be brief.": check_chat,
    "answer.tool_calls:": check_tools,
    "make_plan(": check_plan,
    "draft=": check_draft,
    "gpu_memory=": check_gpu,
    "openai.OpenAI(": check_reply,
}


def examples_in_the_docs():
    for page in sorted({*(ROOT / "docs").glob("*.md")} - {RECIPES_PAGE}):
        for index, example in enumerate(python_examples(page)):
            if not NEEDS_ABSENT_PACKAGE.search(example):
                marks = hybrid.needs_adapter if "gpu_memory=" in example else ()
                yield pytest.param(example, id=f"{page.stem}-{index}", marks=marks)


@pytest.mark.parametrize("example", list(examples_in_the_docs()))
def test_an_example_runs(example, tiny_file, model, tmp_path, monkeypatch):
    checks = [check for text, check in CHECKS.items() if text in example]
    assert len(checks) == 1, "add a check for this example to CHECKS"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    example = re.sub(r'"(HuggingFaceTB|ibm-granite)/[\w.-]+"', "source", example)
    source = caller_of_tools(tmp_path / "caller") if checks == [check_tools] else tiny_file
    # The examples give no seed, and a test needs one.
    example = example.replace("temperature=", "seed=0, temperature=")
    names = {"powerinfer2": powerinfer2, "openai": openai, "source": source, "model": model}
    with contextlib.ExitStack() as stack:
        if "127.0.0.1:8000" in example:
            server = stack.enter_context(serving.serve(tiny_file))
            example = example.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
        exec(example, names)
    checks[0](names)


def test_the_recipes_for_the_sdks_run(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")
    shared, *examples = python_examples(RECIPES_PAGE)
    examples = [example for example in examples if not NEEDS_ABSENT_PACKAGE.search(example)]
    assert len(examples) == 3
    with serving.serve(recipes.convert(tmp_path)) as server:
        for example in examples:
            exec(shared.replace(":8000", f":{server.port}") + example, names := {})
            names["client"].close()
            assert (names["answer"], dict(names["place"])) == (recipes.ANSWER, recipes.PLACE)
