"""Measure prefill and decode, beside what the planner predicts for the same work."""

import argparse
import json
from dataclasses import replace
from statistics import median

from .. import ArgumentError, Model, Plan, Stats, _arguments, _core
from .._arguments import spell_size
from .._planning import request, usage
from .._planning.host import Host
from .._planning.limits import checked_limits
from .._planning.runs import corrected
from . import flags
from .screen import notify

# An automatic ceiling drifts all the time. A move by this share of it spoils a prediction.
_NOTABLE_RESIZE = 0.05

# It shares nothing with the calibration text, which would flatter the cache.
_TEXT = (
    "The night train left the capital at ten, with four sleeping cars and a van full of mail. "
    "Its driver had worked the line for nineteen years, and knew each gradient by the sound of the "
    "motors. Beyond the second tunnel the track follows a river, crosses it twice on iron bridges, "
    "and climbs to a plateau where snow may fall as early as October. There the train waits for a "
    "freight service coming the other way. Passengers who are still awake often step down to the "
    "platform, buy tea from a kiosk, and ask the guard how much of the delay can be made up before "
    "morning. His answer depends on the weather, the load, and the signals ahead. "
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_loading(parser)
    parser.add_argument("--prompt-tokens", type=int, default=128, metavar="N", help="prompt length")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="answer length")
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="runs, of which the median is printed"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> None:
    length = _arguments.integer("prompt_tokens", arguments.prompt_tokens, 2)
    tokens = _arguments.integer("max_tokens", arguments.max_tokens, 2)
    rounds = _arguments.integer("rounds", arguments.rounds, 1)
    # The text repeats, which would flatter prompt lookup.
    arguments.speculate &= arguments.draft is not None
    with flags.load_model(arguments) as model:
        if length + tokens > model.plan.context:
            raise ArgumentError(
                f"{length} + {tokens} tokens do not fit a context of {model.plan.context}; "
                "lower --prompt-tokens or --max-tokens"
            )
        prompt = _prompt(model, length)
        runs, ceilings = [], []
        for seed in range(rounds):
            runs.append(_run(model, prompt, tokens, seed))
            ceilings.append(model.runtime.memory)
        steps = median(last.generated_tokens for _, last in runs)
        # A given plan's device may not have been measured yet, and that needs the model's memory.
        # Without --plan it stays open: closing adds this run to those that correct the prediction.
        if arguments.plan:
            model.close()
        predicted = _predict(model, arguments, runs[0][1].prompt_tokens, int(steps))
    _report_resizing(model.plan, ceilings)
    speeds = {
        phase: {
            "measured": median(getattr(last, f"{phase}_tokens_per_second") for _, last in runs),
            "predicted": prediction,
        }
        for phase, prediction in zip(("prefill", "decode"), predicted, strict=True)
    }
    read = median(
        (last.flash_bytes - first.flash_bytes) / max(last.generated_tokens - 1, 1)
        for first, last in runs
    )
    if arguments.json:
        work = {"prompt_tokens": runs[0][1].prompt_tokens, "generated_tokens": int(steps)}
        rest = {"flash_bytes_per_token": round(read), "plan": json.loads(model.plan.to_json())}
        print(json.dumps(work | speeds | rest, indent=2))
        return
    print(f"{'tok/s':<8}{'measured':>10}{'predicted':>11}")
    for phase, speed in speeds.items():
        digits = 1 if min(speed.values()) >= 1 else 3
        print(f"{phase:<8}{speed['measured']:>10.{digits}f}{speed['predicted']:>11.{digits}f}")
    memory, per_step = spell_size(model.plan.memory), spell_size(round(read))
    reads = f"; each decode step read {per_step} from flash" if read else ""
    print(f"\n{runs[0][1].prompt_tokens} + {steps:g} tokens in {memory}{reads}")


def _report_resizing(plan: Plan, ceilings: list[int]) -> None:
    """Says so if a round ended under a ceiling that the prediction was not made for."""
    # More memory makes no difference to a model that is held whole.
    relevant = ceilings if plan.staging_bytes else [min(own, plan.memory) for own in ceilings]
    farthest = max(relevant, key=lambda ceiling: abs(ceiling - plan.memory))
    if abs(farthest - plan.memory) > _NOTABLE_RESIZE * plan.memory:
        notify(
            f"the model was resized to {spell_size(farthest)} while it was measured, but the "
            f"prediction is for {spell_size(plan.memory)}; pass --memory to keep the ceiling still"
        )


def _prompt(model: Model, length: int) -> str:
    """A text of `length` tokens, or of nearly so many."""
    ids, start = model.tokenize(_TEXT * (1 + length // 64)), len(model.tokenize(""))
    return model.detokenize(ids[start:length])


def _run(model: Model, prompt: str, tokens: int, seed: int) -> tuple[Stats, Stats]:
    """The statistics after the prompt, and at the end of the longest of a few answers."""
    model.reset()
    answers = []
    # Greedy text falls into loops, and those would flatter the cache.
    for attempt in range(4):
        chunks = list(
            model.stream(prompt, temperature=1, max_tokens=tokens, seed=4 * seed + attempt)
        )
        answers.append((chunks[0].stats, chunks[-1].stats))
        if 2 * len(chunks) >= tokens:
            break
    first, last = max(answers, key=lambda answer: answer[1].generated_tokens)
    # Only the first attempt computed the prompt.
    return first, replace(last, prefill_tokens_per_second=answers[0][0].prefill_tokens_per_second)


def _predict(
    model: Model, arguments: argparse.Namespace, prompt: int, answer: int
) -> tuple[float, float]:
    plan, same = (
        model.plan,
        {name: getattr(arguments, name) for name in ("mode", "kernels", "reader")},
    )
    limits = checked_limits(memory=plan.memory, context=plan.context, kv=plan.kv, **same)
    if draft := request.converted_draft(arguments.draft, arguments.weights, None):
        limits = replace(limits, draft=draft.path)
    limits = replace(limits, gpu=plan.gpu, gpu_memory=plan.gpu.memory if plan.gpu else None)
    facts = usage.read_facts(model.path, limits.draft)
    costs = _core.ModelCosts(facts, limits, max(plan.prefill_threads, plan.decode_threads))
    profile = Host(model.path, limits).profile()
    device = corrected(facts, profile, uses_gpu=plan.gpu is not None).device
    planner = _core.Planner(costs, device, limits)
    speeds = planner.predict(plan, prompt, prompt + answer // 2)
    return speeds.prefill, speeds.decode
