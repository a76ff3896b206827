"""A benchmark's results, as data and as text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from chatui.app import formatting
from chatui.app.cli.bench_startup import Startup
from chatui.engines.bench.kv_cache import FLOAT_CACHE, CacheBytes, CacheQuality
from chatui.engines.bench.many_cores import ModelledStep
from chatui.engines.bench.parallel import ALONE
from chatui.engines.bench.quality import Quality
from chatui.engines.bench.rounds import Spread
from chatui.engines.bench.speculation import Speculation
from chatui.engines.bench.speed import Speed
from chatui.engines.core.contract import EngineInfo


@dataclass
class Report:
    model: str
    engine: EngineInfo
    rounds: int
    speeds: list[Speed] = field(default_factory=list)
    parallel: list[Speed] = field(default_factory=list)
    step_costs: dict[int, Spread] = field(default_factory=dict)
    cache_bytes: CacheBytes | None = None
    cache_quality: CacheQuality | None = None
    startup: Startup | None = None
    peak_memory_bytes: int = 0
    peer_weight_bytes: dict[str, int] = field(default_factory=dict)
    quality: dict[str, Quality] = field(default_factory=dict)
    speculation: dict[str, Speculation] = field(default_factory=dict)
    profile: dict[str, dict[str, float]] = field(default_factory=dict)
    modelled_threads: list[ModelledStep] = field(default_factory=list)


def describe(report: Report) -> Iterator[str]:
    info = report.engine
    yield (
        f"{report.model}: {info.engine} engine on {info.device} ({info.kernels}), quant {info.quant}, "
        f"{info.kv_cache} KV cache, {formatting.count(info.threads, 'thread')}"
    )
    yield f"Medians of {formatting.count(report.rounds, 'round')}, with the lowest and highest in brackets."
    for speed in (*report.speeds, *report.parallel):
        yield from _speed(speed)
    if report.step_costs:
        yield "\nCost of a step, in steps of one token"
    for tokens, cost in report.step_costs.items():
        yield _row(formatting.count(tokens, "token"), _spread(cost, ".2f", "×"))

    yield "\nStart and memory"
    if report.startup:
        yield _row("process start to first token", _spread(report.startup.first_token_s, ".2f", " s"))
    yield _row("peak memory", formatting.size(report.peak_memory_bytes))
    for name, size in {"": info.weight_bytes, **report.peer_weight_bytes}.items():
        yield _row(f"{name} weights".strip(), formatting.size(size))

    if report.quality:
        yield f"\nQuality against float32, over {next(iter(report.quality.values())).tokens:,} tokens"
    for name, quality in report.quality.items():
        yield _row(name, _quality(quality))
    yield from _caches(report.cache_bytes, report.cache_quality)
    for task, result in report.speculation.items():
        yield f"\nSpeculation on {task}, {result.tokens} tokens, {'the same' if result.same_reply else 'ANOTHER'} reply"
        yield _row("off", _spread(result.plain_tokens_per_s, ",.1f", " tok/s"))
        yield _row("on", _spread(result.speculating_tokens_per_s, ",.1f", " tok/s"))
        yield _row("on / off", _spread(result.ratio, ".2f", "×"))
    for phase, seconds in report.profile.items():
        yield f"\nProfile of {phase}, per token"
        for name, value in sorted(seconds.items(), key=lambda item: -item[1]):
            yield _row(name, f"{value * 1e6:9,.1f} µs {value / sum(seconds.values()):6.1%}")
    if report.modelled_threads:
        yield "\nA step on many threads: a model, not a measurement"
    for step in report.modelled_threads:
        counts = f"{step.barriers:,} barriers, {step.tasks:,} tasks, {step.serial_s * 1e3:.2f} ms serial"
        yield _row(
            f"{formatting.count(step.tokens, 'token')} on {step.threads}", f"{counts}, {step.speedup:.1f}× one thread"
        )


def _speed(speed: Speed) -> Iterator[str]:
    depth = f" at depth {speed.depth:,}" if speed.depth else ""
    each = f" in each of {speed.sequences} sequences, in total" if speed.sequences > 1 else ""
    yield f"\n{speed.test.capitalize()} of {speed.tokens:,} tokens{depth}{each}"
    for name, rate in speed.tokens_per_s.items():
        yield _row(name, _spread(rate, ",.1f", " tok/s"))
    for peer, ratio in speed.ratios.items():
        rival = peer if peer in (ALONE, FLOAT_CACHE) else f"best of {peer}"
        yield _row(f"chatui / {rival}", _spread(ratio, ".2f", "×"))
    if speed.bandwidth_share and speed.bandwidth_bytes_per_s:
        limit = speed.bandwidth_bytes_per_s.median / 1e9
        yield _row(f"share of {limit:,.0f} GB/s memory reads", _spread(speed.bandwidth_share, ".0%", ""))


def _caches(held: CacheBytes | None, quality: CacheQuality | None) -> Iterator[str]:
    if held:
        yield f"\nKV cache of {held.tokens:,} tokens"
        yield _row("int8", formatting.size(held.int8_bytes))
        yield _row("float", formatting.size(held.float_bytes))
        if held.float_bytes:
            yield _row("int8 / float", f"{held.int8_bytes / held.float_bytes:.3f}×")
    if quality:
        yield f"\nQuality against float32, over {quality.int8_cache.tokens:,} tokens after depth {quality.depth:,}"
        yield _row("int8 KV cache", _quality(quality.int8_cache))
        yield _row("float KV cache", _quality(quality.float_cache))
        yield _row("added KL", f"{quality.added_kl:.4f}")


def _quality(quality: Quality) -> str:
    return f"mean KL {quality.mean_kl:.4f}, same top token {quality.same_top_token:.1%}"


def _row(label: str, value: str) -> str:
    return f"  {label:<34}{value}"


def _spread(spread: Spread, form: str, unit: str) -> str:
    return f"{spread.median:{form}}{unit}  [{spread.low:{form}} to {spread.high:{form}}]"
