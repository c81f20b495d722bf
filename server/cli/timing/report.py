"""Tables of times, of what fill did, and of estimates."""

import platform
import subprocess
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

import psutil

from mlx_fill.configs.curves import DRAFT_PRICE, Curve, cost_of
from mlx_fill.server.cli.timing.client import Answer, Json
from mlx_fill.server.cli.timing.runs import Outcome
from mlx_fill.server.cli.timing.workloads import Round

Results = Mapping[str, Sequence[Sequence[Round]]]  # Workload -> each server's rounds.

_WIDTHS = {1: "1", 4: "2-4", 8: "5-8", 16: "9-16", 32: "17-32", 64: "33-64", 1 << 30: "65+"}
_DRAFTERS = ("head", "draft")  # The sources whose tokens cost time to make.
_LISTED = 10  # Turns shown for each outcome that needs a look.


def hardware() -> str:
    if platform.system() == "Darwin":
        chip = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    else:
        names = (
            line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
        )
        chip = next(names, platform.machine()).rpartition(": ")[2]
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{chip}, {psutil.cpu_count()} cores, {memory_gib:.0f} GiB, {platform.system()}"


def times(names: Sequence[str], results: Results) -> str:
    """Each server's median round, and how many times sooner the first one finished."""
    header = ["workload", *(f"{name}: s (tokens)" for name in names)]
    header += [title for name in names[1:] for title in (f"speed against {name}", "same answers")]
    rows = []
    for workload, servers in results.items():
        row = [workload]
        for rounds in servers:
            tokens = median(sum(a.usage.get("completion_tokens", 0) for a in each.answers) for each in rounds)
            row.append(f"{median(each.seconds for each in rounds):.2f} ({tokens:.0f})")
        for rounds in servers[1:]:
            ratios = [theirs.seconds / ours.seconds for ours, theirs in zip(servers[0], rounds, strict=True)]
            same = [a.gist() == b.gist() for a, b in zip(answers(servers[0]), answers(rounds), strict=True)]
            row += [
                f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
                f"{sum(same)}/{len(same)}",
            ]
        rows.append(row)
    return table(header, rows)


def fill(results: Results, server: int) -> str:
    """Empty for a server that reports no fill."""
    rows = []
    for workload, servers in results.items():
        usages = [answer.usage for answer in answers(servers[server]) if "fill_details" in answer.usage]
        passes: Counter[int] = Counter()
        guessed, accepted = _by_source(usages, "guessed"), _by_source(usages, "accepted")
        for usage in usages:
            for width, count in usage["fill_details"]["passes_by_width"].items():
                passes[list(_WIDTHS)[bisect_left(list(_WIDTHS), int(width))]] += count
        if usages:
            tokens = sum(usage["completion_tokens"] for usage in usages)
            asserted = sum(usage["fill"]["asserted"] for usage in usages)
            by_width = ", ".join(f"{_WIDTHS[width]}: {count}" for width, count in sorted(passes.items()))
            by_source = ", ".join(
                f"{source} {accepted[source]}/{count}" for source, count in guessed.most_common()
            )
            rows.append([workload, str(tokens), str(passes.total()), by_width, str(asserted), by_source])
    return (
        table(["workload", "tokens", "passes", "by width", "asserted", "accepted/guessed"], rows)
        if rows
        else ""
    )


def shares(played: Mapping[str, Sequence[Answer]]) -> str:
    """How much of the replies each source wrote, on each server."""
    columns = []
    for own in played.values():
        usages = [answer.usage for answer in own]
        written = Counter(asserted=sum(usage["fill"]["asserted"] for usage in usages))
        written.update(_by_source(usages, "accepted"))
        written["decoded"] = sum(usage["completion_tokens"] for usage in usages) - written.total()
        columns.append(written)
    sources = [source for source, _ in sum(columns, Counter[str]()).most_common()]
    rows = [[source, *(f"{each[source] / each.total():.1%}" for each in columns)] for source in sources]
    return table(["share of tokens", *played], [*rows, ["tokens", *(str(each.total()) for each in columns)]])


def _by_source(usages: Iterable[Json], count: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for usage in usages:
        totals.update({source: counts[count] for source, counts in usage["fill_details"]["sources"].items()})
    return totals


def outcomes(turns: Sequence[tuple[str, Outcome, str]]) -> str:
    """A turn is its place, its outcome, and what went wrong."""
    lines = [f"Of {len(turns)} replies:"]
    for outcome in Outcome:
        found = [f"{place}: {detail}" if detail else place for place, own, detail in turns if own is outcome]
        if found or outcome in (Outcome.SAME, Outcome.CHANGED):
            lines.append(f"- {len(found)} {outcome.value}")
        if outcome is not Outcome.SAME:
            lines += [f"  - {line}" for line in found[:_LISTED]]
            lines += [f"  - and {len(found) - _LISTED} more"] * (len(found) > _LISTED)
    return "\n".join(lines)


def estimates(played: Mapping[str, tuple[Sequence[Answer], Curve]], title: str) -> str:
    """Plain decoding's cost over that of the passes and drafts that were run. Writing leaves out prefill."""
    rows = []
    for name, (own, curve) in played.items():
        prefill = plain = filled = 0.0
        for usage in (answer.usage for answer in own):
            fresh = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            prefill += cost_of(curve, fresh) - cost_of(curve, 1)  # Its last pass also gives the first token.
            plain += usage["completion_tokens"] * cost_of(curve, 1)
            sources = usage["fill_details"]["sources"]
            filled += DRAFT_PRICE * sum(sources[name]["guessed"] for name in _DRAFTERS if name in sources)
            filled += sum(
                n * cost_of(curve, int(w)) for w, n in usage["fill_details"]["passes_by_width"].items()
            )
        rows.append([name, f"{(prefill + plain) / filled:.2f}x", f"{plain / (filled - prefill):.2f}x"])
    return f"{title}: an estimate, not a measurement.\n\n{table(['', 'whole turn', 'writing'], rows)}"


def answers(rounds: Iterable[Round]) -> list[Answer]:
    return [answer for each in rounds for answer in each.answers]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
