"""One benchmark of a model or a shape: loads it and its peers, and runs the parts that were asked for."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from chatui.app.cli.bench_report import Report
from chatui.app.cli.bench_startup import measure_startup, peak_memory
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.bench import kv_cache, quality
from chatui.engines.bench.contenders import Contender, EngineContender, Feedable
from chatui.engines.bench.llama_bench import llama_bench_contenders
from chatui.engines.bench.llama_cpp_peer import (
    LlamaCppEngine,
    LlamaCppModel,
    import_llama_cpp,
    llama_cpp_contenders,
    llama_cpp_parallel_contenders,
)
from chatui.engines.bench.many_cores import model_threads
from chatui.engines.bench.parallel import ModelContender, measure_parallel
from chatui.engines.bench.peer_file import imatrix_file, peer_file
from chatui.engines.bench.shapes import random_model, shape_config
from chatui.engines.bench.speculation import measure_speculation
from chatui.engines.bench.speed import OURS, Workload, measure_speed, measure_step_costs, profile
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder, user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.loader import load
from chatui.engines.model import LocalModel, require_local
from chatui.engines.planning.planner import QUANTS
from chatui.engines.sources.locate import locate

NAMED_PEERS = ("llama.cpp", "transformers")
Load = Callable[[LoadOptions], LocalModel]


@dataclass(frozen=True, kw_only=True)
class BenchJob:
    work: Workload
    against: tuple[str, ...]
    gguf: Path | None
    quality: bool
    speculation: bool
    profile: bool
    model_threads: tuple[int, ...]
    compares_caches: bool
    options: LoadOptions
    monitor: Monitor

    @property
    def timed_options(self) -> LoadOptions:
        """The caches are compared at a depth that may lie beyond the model's own context."""
        if not self.compares_caches or self.options.context:
            return self.options
        return replace(self.options, context=max(self.work.context, kv_cache.KL_DEPTH + kv_cache.KL_TOKENS))


def bench_shape(shape: str, layout: str | None, job: BenchJob) -> Report:
    def load_shape(options: LoadOptions) -> LocalModel:
        return random_model(shape, options, layout, job.monitor)

    with load_shape(job.timed_options) as model, ExitStack() as stack:
        report = Report(model.name, model.info, job.work.rounds)
        model.engine.feed([0], "last")
        report.peak_memory_bytes = peak_memory(psutil.Process())
        twin = stack.enter_context(_with_float_cache(load_shape, model.info, job)) if job.compares_caches else None
        _time(model, twin, _transformers(shape_config(shape), model.info, job), report, job)
        _time_parallel(model, None, report, job)
    return report


def bench_model(name: str, job: BenchJob) -> Report:
    def load_quietly(options: LoadOptions) -> LocalModel:
        return require_local(load(name, options))

    if "llama.cpp" in job.against:
        import_llama_cpp()  # Fails now rather than after a long load.
    with require_local(load(name, job.options, job.monitor)) as model:
        info = model.info
    if info.engine != "native" and (job.work.parallel > 1 or job.compares_caches):
        raise ChatuiError(
            f"--parallel and --kv-cache int8 measure the native engine, and the {info.engine} engine runs this model. "
            "Leave them out."
        )
    # The first load has filled the cache. It is closed, so that a large model is never in memory twice.
    startup = measure_startup(name, job.options, job.work.rounds, job.monitor)
    path = locate(name, job.monitor, or_part=True).path
    programs = [user_path(peer) for peer in dict.fromkeys(job.against) if peer not in NAMED_PEERS]
    gguf = _llama_cpp_file(path, info, job) if programs or "llama.cpp" in job.against else None

    with load_quietly(job.timed_options) as model, ExitStack() as stack:
        report = Report(model.name, model.info, job.work.rounds, startup=startup)
        report.peak_memory_bytes = startup.peak_memory_bytes
        if job.speculation:
            report.speculation = measure_speculation(model, job.work.rounds, job.monitor)
        twin = stack.enter_context(_with_float_cache(load_quietly, model.info, job)) if job.compares_caches else None
        peers = _transformers(path, model.info, job)
        for number, program in enumerate(programs, 1):
            assert gguf
            peers += llama_bench_contenders(
                program, f"llama-bench{f'#{number}' if len(programs) > 1 else ''}", gguf[0], model.info
            )
        llama_cpp = LlamaCppModel(*gguf, model.info) if gguf and "llama.cpp" in job.against else None
        if llama_cpp:
            peers += llama_cpp_contenders(llama_cpp, job.work.context)
            report.peer_weight_bytes[llama_cpp.name] = llama_cpp.weight_bytes
        _time(model, twin, peers, report, job)
        peers.clear()
        _time_parallel(model, llama_cpp, report, job)
        if job.quality:
            files = [llama_cpp] if llama_cpp else []
            if llama_cpp and info.quant == "int4" and not (job.gguf or path.is_file()):
                files.append(
                    LlamaCppModel(*imatrix_file(path, _bench_cache(job), job.options, job.monitor), model.info)
                )
            report.peer_weight_bytes |= {file.name: file.weight_bytes for file in files}
            report.quality = _quality(load_quietly, model, files, job)
        if twin:
            report.cache_quality = _cache_quality(load_quietly, model, twin, job)
    return report


def _time(model: LocalModel, twin: LocalModel | None, peers: list[Contender], report: Report, job: BenchJob) -> None:
    engine = model.engine
    if job.profile:
        profile(engine, Workload(prompt_tokens=1, decode_tokens=1))  # Refuses early if it must.
    if twin:
        peers = [EngineContender(kv_cache.FLOAT_CACHE, twin.engine), *peers]
    report.speeds = measure_speed(engine, peers, job.work, job.monitor)
    if twin and isinstance(engine, NativeEngine) and isinstance(twin.engine, NativeEngine):
        report.cache_bytes = kv_cache.held_bytes(engine, twin.engine)
    report.step_costs = measure_step_costs(engine, job.work, job.monitor)
    if job.profile:
        report.profile = profile(engine, job.work)
    report.modelled_threads = model_threads(engine, job.model_threads)
    engine.rewind(0)


def _time_parallel(model: LocalModel, llama_cpp: LlamaCppModel | None, report: Report, job: BenchJob) -> None:
    work = job.work
    if work.parallel > 1:
        peers = llama_cpp_parallel_contenders(llama_cpp, work.context, work.parallel) if llama_cpp else []
        report.parallel = measure_parallel(ModelContender(model), peers, model.info.vocab_size, work, job.monitor)
        model.prefix_cache.clear()


def _with_float_cache(load_again: Load, ours: EngineInfo, job: BenchJob) -> LocalModel:
    """The precision is pinned, because the planner might lower it for a second model."""
    quant = ours.quant if ours.quant in QUANTS else job.options.quant
    return load_again(replace(job.timed_options, kv_cache="float", quant=quant, bf16=ours.bf16))


def _transformers(model: Path | dict[str, Any], ours: EngineInfo, job: BenchJob) -> list[Contender]:
    if "transformers" not in job.against:
        return []
    from chatui.engines.bench.transformers_peer import transformers_contenders

    return list(transformers_contenders(model, ours))


def _llama_cpp_file(path: Path, ours: EngineInfo, job: BenchJob) -> tuple[Path, str]:
    if job.gguf or path.is_file():
        return job.gguf or path, "GGUF"
    return peer_file(path, ours.quant, _bench_cache(job), job.monitor)


def _bench_cache(job: BenchJob) -> Path:
    return cache_folder(job.options.cache_dir) / "bench"


def _quality(
    load_again: Load, model: LocalModel, files: list[LlamaCppModel], job: BenchJob
) -> dict[str, quality.Quality]:
    ids = quality.evaluation_tokens(model.tokenizer, model.info.context)
    with load_again(_in_float32(job.options, len(ids))) as exact:
        truth = list(quality.log_probabilities(exact.engine, ids, job.monitor))
    engines: dict[str, Feedable] = {OURS: model.engine}
    engines |= {file.name: LlamaCppEngine(file, len(ids)) for file in files}
    return {name: quality.compare(truth, engine, ids, job.monitor) for name, engine in engines.items()}


def _cache_quality(
    load_again: Load, model: LocalModel, twin: LocalModel, job: BenchJob
) -> kv_cache.CacheQuality | None:
    ids = kv_cache.deep_text(model.tokenizer, model.info.context)
    try:
        exact = load_again(_in_float32(job.options, len(ids)))
    except ChatuiError as error:  # A large model does not fit as float32, and its speeds are still worth having.
        job.monitor.notice(f"The added KL is left out, because it needs the model in float32. {error}")
        return None
    with exact:
        return kv_cache.measure_quality(exact.engine, model.engine, twin.engine, ids, job.monitor)


def _in_float32(options: LoadOptions, context: int) -> LoadOptions:
    return replace(options, quant="none", bf16=False, kv_cache="float", context=context)
