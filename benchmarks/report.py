"""The tables, from a run's record alone."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.harness import LIMIT, OURS

Record = dict[str, Any]
Result = dict[str, Any]
SWEEP = "Sweep"
HEADER = (
    "| work | size | ours, µs | spread | fastest baseline, µs | speed-up | ours ÷ limit |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def fastest_baseline(result: Result) -> str:
    times = result["times"]
    return str(min(times.keys() - {OURS, LIMIT}, key=lambda name: times[name]["us"]))


def _ratio(result: Result, above: str, below: str) -> float:
    return float(result["times"][above]["us"] / result["times"][below]["us"])


def speedup(result: Result) -> float:
    return _ratio(result, fastest_baseline(result), OURS)


def over_limit(result: Result) -> float:
    return _ratio(result, OURS, LIMIT)


def grouped(pairs: Iterable[tuple[Any, Result]]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for key, result in pairs:
        groups[key].append(result)
    return groups


def by_axis_value(record: Record) -> dict[tuple[str, str], list[Result]]:
    swept = [result for result in record["results"] if result["section"] == SWEEP]
    groups = grouped((item, result) for result in swept for item in result["axes"].items())
    order = [(axis, value) for axis, values in record["axes"].items() for value in values]
    return {key: groups[key] for key in order if key in groups}


def by_target(record: Record) -> dict[str, list[Result]]:
    return grouped((r["target"]["name"], r) for r in record["results"] if r.get("target"))


def verdict(result: Result) -> str:
    target = result["target"]
    if speedup(result) >= target["speedup"]:
        return "holds"
    near = target["near_limit"] is not None and over_limit(result) <= target["near_limit"]
    return "holds by its limit" if near and speedup(result) > 1 else "misses"


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _microseconds(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def table_row(result: Result) -> str:
    times, fastest = result["times"], fastest_baseline(result)
    return _line(
        result["name"],
        result["size"],
        _microseconds(times[OURS]["us"]),
        f"{times[OURS]['spread']:.0%}",
        f"{_microseconds(times[fastest]['us'])} ({fastest})",
        f"{speedup(result):.2f}×" if speedup(result) < 2 else f"{speedup(result):.1f}×",
        f"{over_limit(result):.2f}",
    )


def _span(values: Sequence[float], digits: int) -> str:
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return low if low == high else f"{low}–{high}"


def _targets(record: Record) -> list[str]:
    lines = []
    for name, results in by_target(record).items():
        groups = grouped((verdict(result), result) for result in results)
        outcome = "; ".join(f"{word}: {len(group)}" for word, group in sorted(groups.items()))
        if "misses" in groups:
            outcome += f" ({', '.join(result['op'] for result in groups['misses'])})"
        lines.append(
            _line(
                name,
                f"≥{results[0]['target']['speedup']}×",
                _span([speedup(result) for result in results], 1) + "×",
                _span([over_limit(result) for result in results], 2),
                outcome if len(results) > 1 else verdict(results[0]),
            )
        )
    if memory := record.get("memory"):
        word = "holds" if memory["mb"] <= memory["target_mb"] else "misses"
        lines.append(
            _line(memory["name"], f"≤{memory['target_mb']} MB", f"{memory['mb']:.0f} MB", "", word)
        )
    header = "| work | target | speed-up | ours ÷ limit | verdict |\n|---|--:|--:|--:|---|"
    return ["## Targets\n", header, *lines, ""] if lines else []


def _figures(results: Sequence[Result]) -> tuple[object, ...]:
    speedups = [speedup(result) for result in results]
    return (
        len(results),
        f"{statistics.median(speedups):.1f}×",
        f"{min(speedups):.2f}×",
        sum(value < 1 for value in speedups),
        f"{statistics.median(map(over_limit, results)):.1f}",
    )


def _sweep_summary(record: Record, swept: Sequence[Result]) -> list[str]:
    return [
        f"## The sweep by axis, seed {record['seed']}\n",
        "| axis | value | cells | median speed-up | worst | below 1× | median ours ÷ limit |",
        "|---|---|--:|--:|--:|--:|--:|",
        _line("all", "", *_figures(swept)),
        *(_line(*key, *_figures(group)) for key, group in by_axis_value(record).items()),
        "",
    ]


def markdown(record: Record) -> str:
    lines = [f"{record['hardware']}, torch {record['torch']}. Float32 unless stated.\n"]
    if not record["inductor"]:
        lines.append("`torch.compile` was left out of the baselines.\n")
    sections = grouped((result["section"], result) for result in record["results"])
    swept = sorted(sections.pop(SWEEP, []), key=speedup)
    for title, results in sections.items():
        lines += [f"## {title}\n", HEADER, *map(table_row, results), ""]
    if swept:
        lines += ["## The sweep, worst first\n", HEADER, *map(table_row, swept), ""]
        lines += _sweep_summary(record, swept)
    lines += _targets(record)
    if record["failures"]:
        lines += ["## Failed\n", *(f"- {failure}" for failure in record["failures"]), ""]
    return "\n".join(lines)
