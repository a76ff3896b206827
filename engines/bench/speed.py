"""Prefill and decode speed, beside peers and beside the limit that the memory sets."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.bench.contenders import Contender, EngineContender
from chatui.engines.bench.rounds import Spread, in_turns
from chatui.engines.core.contract import Engine, EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.kernels.cpu import instruction_sets

OURS = "chatui"
STEPS_PER_TURN = 8
SETTINGS_KEPT = 2
_MEMORY = "memory"
_REPLY_PROMPT_TOKENS = 8  # Room for the short prompt that goes before the prefix of a whole reply.


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int = 512
    decode_tokens: int = 64
    depths: tuple[int, ...] = (0,)
    step_tokens: tuple[int, ...] = ()
    parallel: int = 1
    rounds: int = 5

    @property
    def context(self) -> int:
        decoded = max(self.depths) + 1 + self.decode_tokens + (_REPLY_PROMPT_TOKENS if self.parallel > 1 else 0)
        return max(self.prompt_tokens, decoded, *self.step_tokens) + 1


@dataclass(frozen=True, kw_only=True)
class Speed:
    test: str  # prefill or decode
    tokens: int
    depth: int
    sequences: int = 1
    tokens_per_s: dict[str, Spread]
    ratios: dict[str, Spread]  # Ours over each peer's best settings.
    bandwidth_bytes_per_s: Spread | None = None
    bandwidth_share: Spread | None = None


def measure_speed(engine: Engine, peers: Sequence[Contender], work: Workload, monitor: Monitor) -> list[Speed]:
    contenders = [EngineContender(OURS, engine), *peers]
    ids = _token_ids(engine.info, work)
    for contender in contenders:
        contender.warm_up()

    def prefill(contender: Contender) -> float:
        return work.prompt_tokens / contender.time_prefill(ids[: work.prompt_tokens])

    def decode(contender: Contender, depth: int) -> float:
        return work.decode_tokens / contender.time_decode(ids[: max(depth, 1)], work.decode_tokens)

    prefills = _without_slow_settings(
        {contender.name: partial(prefill, contender) for contender in contenders}, monitor
    )
    samples = in_turns("Timing prefill", prefills, work.rounds, monitor)
    speeds = [compare("prefill", work.prompt_tokens, 0, samples)]
    probe = _bandwidth_probe(engine.info) if isinstance(engine, NativeEngine) else None
    for depth in work.depths:
        rivals: dict[str, Callable[[], float]] = {_MEMORY: probe} if probe else {}
        rivals |= _without_slow_settings({each.name: partial(decode, each, depth) for each in contenders}, monitor)
        samples = in_turns(f"Timing decode at depth {depth:,}", rivals, work.rounds, monitor)
        limit = share = None
        if (bandwidths := samples.pop(_MEMORY, None)) and isinstance(engine, NativeEngine):
            step_bytes = engine.step_bytes(depth + work.decode_tokens // 2)
            limit = Spread.of(bandwidths)
            share = Spread.of_ratios([rate * step_bytes for rate in samples[OURS]], bandwidths)
        speed = compare("decode", work.decode_tokens, depth, samples)
        speeds.append(replace(speed, bandwidth_bytes_per_s=limit, bandwidth_share=share))
    return speeds


def measure_step_costs(engine: Engine, work: Workload, monitor: Monitor) -> dict[int, Spread]:
    """What a step of several tokens costs, in steps of one. Verifying a draft takes such a step."""
    if not work.step_tokens:
        return {}
    ids = _token_ids(engine.info, work)

    def seconds(count: int) -> float:
        began = time.perf_counter()
        for _ in range(STEPS_PER_TURN):
            engine.rewind(0)
            engine.feed(ids[:count], "all")
        return time.perf_counter() - began

    rivals = {str(count): partial(seconds, count) for count in (1, *work.step_tokens)}
    for warm_up in rivals.values():
        warm_up()
    samples = in_turns("Timing steps of several tokens", rivals, work.rounds, monitor)
    return {count: Spread.of_ratios(samples[str(count)], samples["1"]) for count in work.step_tokens}


def profile(engine: Engine, work: Workload) -> dict[str, dict[str, float]]:
    """For prefill and for decode at each depth, the seconds per token in each operation."""
    runtime = getattr(getattr(engine, "ops", None), "runtime", None)
    if runtime is None:
        raise ChatuiError("--profile times the C kernels, which are not running this model. Leave it out.")
    ours, ids = EngineContender(OURS, engine), _token_ids(engine.info, work)

    def per_token(run: Callable[[], float], tokens: int) -> dict[str, float]:
        runtime.start_profile()
        total = run()
        seconds = runtime.stop_profile()
        return {name: value / tokens for name, value in {**seconds, "python": total - sum(seconds.values())}.items()}

    results = {"prefill": per_token(partial(ours.time_prefill, ids[: work.prompt_tokens]), work.prompt_tokens)}
    for depth in work.depths:
        ours.hold(prefix := ids[: max(depth, 1)])
        run = partial(ours.time_decode, prefix, work.decode_tokens)
        results[f"decode at {depth}"] = per_token(run, work.decode_tokens)
    return results


def _without_slow_settings(rivals: dict[str, Callable[[], float]], monitor: Monitor) -> dict[str, Callable[[], float]]:
    """A peer with many settings tries each once, and only its fastest few go on."""
    kept = dict(rivals)
    for _, group in groupby(rivals, key=_peer_of):
        if len(names := list(group)) > SETTINGS_KEPT:
            rates = in_turns("Trying a peer's settings", {name: rivals[name] for name in names}, 1, monitor)
            for name in sorted(names, key=rates.__getitem__)[:-SETTINGS_KEPT]:
                del kept[name]
    return kept


def _peer_of(name: str) -> str:
    """A peer's settings share the first word of their names."""
    return name.split()[0]


def _token_ids(info: EngineInfo, work: Workload) -> list[int]:
    if work.context > info.context:
        raise ChatuiError(
            f"The benchmark needs {work.context:,} tokens of context, not {info.context:,}. Raise --context."
        )
    return random.Random(0).choices(range(info.vocab_size), k=max(work.context, 8))


def compare(test: str, tokens: int, depth: int, samples: dict[str, list[float]]) -> Speed:
    by_speed = sorted((name for name in samples if name != OURS), key=lambda name: statistics.median(samples[name]))
    best = {_peer_of(name): samples[name] for name in by_speed}
    return Speed(
        test=test,
        tokens=tokens,
        depth=depth,
        tokens_per_s={name: Spread.of(rates) for name, rates in samples.items()},
        ratios={peer: Spread.of_ratios(samples[OURS], rates) for peer, rates in best.items()},
    )


def _bandwidth_probe(info: EngineInfo) -> Callable[[], float] | None:
    if info.kernels in instruction_sets():
        from chatui.kernels.cpu.bandwidth import BandwidthProbe

        return BandwidthProbe(info.threads).bytes_per_second
    if not info.device.startswith("cuda") or "+" in info.device:
        return None
    import torch

    memory = torch.ones(1 << 28, device=info.device)

    def read_gpu() -> float:
        began = time.perf_counter()
        torch.stack([memory.sum() for _ in range(16)]).cpu()
        return 16 * memory.nbytes / (time.perf_counter() - began)

    read_gpu()
    return read_gpu
