"""Plan how to run a model, and predict its speed. A hub model is not downloaded."""

import argparse
import sys

from .. import Plan, _arguments, _core
from .._arguments import spell_cores, spell_size
from .._context_advice import q8_offer
from .._planning import request
from .._planning.limits import checked_limits
from .._planning.planner import Planner
from .._text_files import write_text
from . import flags

_CHART_ROWS = 7
_BAR_WIDTH = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_limits(parser)
    parser.add_argument(
        "--cores", metavar="N|IDS", help="a count, or ids such as 0-3,7 (default: all)"
    )
    parser.add_argument(
        "--min-speed", type=float, metavar="TOK/S", help="least decode speed (default: none)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="save the plan, for --plan")
    parser.add_argument("--json", action="store_true", help="print only the plan")
    parser.add_argument("--save-device", metavar="FILE", help="save the device's profile")
    device = parser.add_mutually_exclusive_group()
    device.add_argument(
        "--device",
        metavar="FILE",
        help="another device's profile, or snapdragon-8-gen-3 (default: this device)",
    )
    device.add_argument("--remeasure", action="store_true", help="measure this device again")


def main(arguments: argparse.Namespace) -> None:
    names = ("memory", "gpu_memory", "context", "mode", "min_speed", "threads", "bundle_reads")
    limits = checked_limits(
        cores=None if arguments.cores is None else _arguments.parse_cores(arguments.cores),
        **{name: getattr(arguments, name) for name in (*names, "kv", "kernels", "reader")},
    )
    source = (arguments.model, arguments.weights, arguments.revision)
    prepared = request.prepare(
        *source, limits, arguments.device, draft=arguments.draft, afresh=arguments.remeasure
    )
    planner = prepared.planner
    if arguments.save_device:
        write_text(
            _arguments.path("save_device", arguments.save_device), prepared.profile.to_json()
        )
    plan = planner.plan()
    if arguments.output:
        plan.save(arguments.output)
        if planner.device.origin != "measured":
            advice = "save that device's own profile there, with --save-device"
            print(f"powerinfer2: no real device will load this plan; {advice}", file=sys.stderr)
    if arguments.json:
        sys.stdout.write(plan.to_json())
        return
    sections = {
        "": _subject(prepared, plan),
        f"Choices (by {planner.solver})": _choices(planner, plan),
        f"Memory ({spell_size(plan.memory)})": _memory(planner, plan),
        **_gpu(planner, plan),
        "Prediction": {
            "decode": f"{plan.tokens_per_second:.3g} tok/s{_gains(arguments)}",
            "prefill": f"{_spell_prefill(plan.prefill_tokens_per_second)} tok/s",
            "bottleneck": plan.bottleneck,
        },
        "Decode speed against memory": _chart(planner, plan),
    }
    for title, rows in sections.items():
        print(f"\n{title}\n" if title else "", end="")
        for name, value in rows.items():
            print(f"{'  ' * bool(title) + name:<16}{value}")


def _spell_prefill(speed: float) -> str:
    return f"{speed:.0f}" if speed >= 10 else f"{speed:.2g}"


def _gains(arguments: argparse.Namespace) -> str:
    """What the prediction leaves out, because it depends on the text."""
    gains = ["the draft"] * (arguments.draft is not None) + ["fast mode"] * (
        arguments.mode == "fast"
    )
    return f", before any gain from {' and '.join(gains)}" if gains else ""


def _subject(prepared: request.Prepared, plan: Plan) -> dict[str, str]:
    facts, costs, device = prepared.facts, prepared.planner.costs, prepared.planner.device
    rows = {"model": f"{facts.name} in {facts.weights}, {spell_size(facts.file_bytes)}"}
    if (download := prepared.download_bytes) is not None:
        rows["estimate"] = "from the config alone, with all experts used alike"
        if costs.predicts:
            rows["estimate"] += " and typical sparsity"
        rows["download"] = spell_size(download)
        rows["disk"] = f"{spell_size(download + facts.file_bytes)} until the download is deleted"
        if facts.name.lower().endswith(".gguf"):
            rows["disk"] = f"{spell_size(facts.file_bytes)}, since it is converted as it downloads"
    elif facts.is_mixture:
        rows["expert usage"] = _usage(facts)
    rows["device"] = device.name
    if device.origin != "measured":
        rows["its figures"] = device.origin
    if count := prepared.run_count:
        runs = f"{count} runs" if count > 1 else "run"
        rows["corrected by"] = f"the speed of this model's last {runs}"
    offer = q8_offer(plan.kv, plan.context, costs.wanted_context)
    shrunk = f" ({costs.wanted_context} do not fit{offer})" * (plan.context < costs.wanted_context)
    rows["context"] = f"{plan.context} tokens{shrunk}"
    rows["least memory"] = f"{spell_size(costs.minimum, up=True)} with this context"
    return rows


def _usage(facts: _core.ModelFacts) -> str:
    if tokens := facts.learned_tokens:
        calibration = "calibration and " * facts.is_calibrated
        return f"from {calibration}{tokens:,} tokens of use"
    if facts.is_calibrated:
        return "from calibration"
    return "assumed equal, which understates the speed from flash; any run teaches it"


def _choices(planner: Planner, plan: Plan) -> dict[str, str]:
    def threads(count: int, cores: tuple[int, ...]) -> str:
        place = f"core{'s' * (len(cores) > 1)} {spell_cores(cores)}"
        return f"{count} thread{'s' * (count > 1)} on {place}"

    rows = {
        "decode": threads(plan.decode_threads, plan.decode_cores),
        "prefill": f"{threads(plan.prefill_threads, plan.prefill_cores)}, "
        f"{plan.prefill_chunk} tokens at a time",
    }
    if not plan.staging_bytes:
        return rows | {"reads": "none: the whole model is in memory"}
    rows["reads"] = "issued by the compute threads"
    if plan.io_core is not None:
        rows["reads"] = f"issued by core {plan.io_core} ({planner.device.class_of(plan.io_core)})"
    request = plan.cluster_request_bytes
    rows["clusters"] = f"in requests of {spell_size(request)}" if request else "in one request each"
    if plan.bundle_request_bytes:
        rows["bundles"] = (
            f"{plan.bundle_reads}, merged up to {spell_size(plan.bundle_request_bytes)}"
        )
    return rows


def _memory(planner: Planner, plan: Plan) -> dict[str, str]:
    layout = planner.costs.layout(plan)
    parts = {
        "always in RAM": layout.fixed_weights,
        "trunk": layout.trunk,
        "runtime": layout.runtime,
        "draft": layout.draft,
        "scratch": layout.scratch,
        "KV cache": layout.kv_cache,
        "room for KV": layout.kv_room,
        "staging": layout.staging,
        "cold segment": layout.cold_segment,
        "embeddings": layout.embeddings,
        "hot segment": layout.hot_segment,
        "unused": layout.unused,
    }
    notes = {
        "always in RAM": " of norms, routers, predictors and the like",
        "trunk": f", {_share(layout.trunk, layout.full_trunk)} of the mixers and the head",
        "KV cache": f" at {layout.positions} tokens in {plan.kv}; "
        f"{spell_size(layout.full_kv_cache)} when full",
        "hot segment": f", {_share(layout.hot_segment, layout.full_hot_segment)} of the FFN"
        + " off the GPU" * bool(planner.costs.gpu_bytes),
    }
    # A trunk that is all on flash explains the speed, so its row stays.
    shown = [
        name for name, size in parts.items() if size or (name == "trunk" and layout.full_trunk)
    ]
    return {name: spell_size(parts[name]) + notes.get(name, "") for name in shown}


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means that none of it is read from flash."""
    return f"{100 * part // max(whole, 1)}%"


def _gpu(planner: Planner, plan: Plan) -> dict[str, dict[str, str]]:
    if (gpu := plan.gpu) is None:
        return {}
    rows = {"adapter": f"{gpu.adapter}, {gpu.kind}"}
    if gpu.is_empty:
        rows["unused"] = "nothing that fits would repay a synchronization"
    if any(gpu.clusters):
        rows["neurons"] = (
            f"{gpu.neuron_share:.0%} of the FFN, with {gpu.firing_share:.0%} of the firings"
        )
        rows["clusters"] = f"{' '.join(map(str, gpu.clusters))} (by layer)"
    for name, layers in (("attention", gpu.attention), ("predictors", gpu.predictors)):
        rows |= {name: f"of layers {spell_cores(layers)}"} if layers else {}
    rows |= {"head": "all of it"} if gpu.head else {}
    return {f"GPU ({spell_size(planner.costs.gpu_bytes)} of {spell_size(gpu.memory)})": rows}


def _chart(planner: Planner, plan: Plan) -> dict[str, str]:
    least = planner.costs.minimum
    most = max(least, planner.costs.whole(plan.prefill_chunk))
    budgets = {least + (most - least) * row // (_CHART_ROWS - 1) for row in range(_CHART_ROWS)}
    # The speed climbs steeply until the trunk fits, which even steps could pass over.
    budgets.add(min(least + planner.costs.layout(plan).full_trunk, most))
    speeds = {budget: planner.core.speed_at(budget) for budget in budgets}
    speeds[own := min(plan.memory, most)] = plan.tokens_per_second
    rows: dict[str, str] = {}
    for budget in sorted(speeds):
        bar = "#" * max(1, round(_BAR_WIDTH * speeds[budget] / max(speeds.values())))
        row, label = f"{bar:<{_BAR_WIDTH}} {speeds[budget]:.3g}", spell_size(budget, up=True)
        if budget == own or label not in rows:
            rows[label] = row + "  <- this plan" * (budget == own)
    return rows
