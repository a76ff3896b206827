"""Loading a model with transformers."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from chatui.engines.contract import Engine, EngineInfo, ModelSource
from chatui.engines.errors import Cancelled, ChatuiError, summary
from chatui.engines.files import damaged, read_json_object
from chatui.engines.hosted.engine import HostedEngine
from chatui.engines.monitor import Monitor, Progress
from chatui.engines.options import LoadOptions
from chatui.engines.resources import available_memory, compute_threads
from chatui.engines.sources.folder import weight_files

DEFAULT_CONTEXT = 8192
_STAGE = "Loading weights"
_NAMES_SHOWN = 8


def open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> Engine:
    monitor.report(Progress(_STAGE))
    device = choose_device(options.device)
    _check_model_type(source, options)
    bf16 = _choose_bf16(options, device, _count_parameters(source), monitor)
    if options.quant not in ("auto", "none"):
        monitor.notice(f"The transformers engine does not quantize, so this model does not run as {options.quant}.")
    threads = compute_threads(options.threads)
    torch.set_num_threads(threads)
    module = _load_module(source, options, device, bf16, monitor)
    config = module.config.get_text_config()
    info = EngineInfo(
        engine="transformers",
        device=device if device != "cuda" else str(module.device),
        kernels="torch",
        quant="none",
        bf16=bf16,
        weight_bytes=sum(weight.nbytes for weight in module.parameters()),
        context=_choose_context(options.context, getattr(config, "max_position_embeddings", None), monitor),
        vocab_size=config.vocab_size,
        threads=threads,
    )
    monitor.check()
    return HostedEngine(module, info)


def choose_device(requested: str) -> str:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if requested == "auto":
        return "cuda" if gpus else "mps" if has_mps else "cpu"
    present = ["cpu", *["mps"] * has_mps, *(f"cuda:{index}" for index in range(gpus))]
    if requested not in present and not (requested == "cuda" and gpus):
        raise ChatuiError(f"There is no device {requested} here. Use --device with one of: {', '.join(present)}.")
    return requested


def _check_model_type(source: ModelSource, options: LoadOptions) -> None:
    config = read_json_object(source.path / "config.json")
    kind = str(config.get("model_type"))
    if kind in transformers.CONFIG_MAPPING or ("auto_map" in config and options.trust_remote_code):
        return
    if "auto_map" in config:
        raise ChatuiError(f"{source.name} needs its own Python code to run. If you trust it, use --trust-remote-code.")
    raise ChatuiError(
        f"transformers {transformers.__version__} does not know the model type {kind!r} of {source.name}. "
        "Check its config.json, or upgrade transformers."
    )


def _count_parameters(source: ModelSource) -> int:
    """Reading the headers also finds a damaged file, whose name transformers would not tell."""
    count = 0
    for path in weight_files(source.path):
        if path.suffix != ".safetensors":
            continue
        try:
            with safe_open(path, "pt") as file:
                count += sum(torch.Size(file.get_slice(name).get_shape()).numel() for name in file.keys())  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise damaged(path, summary(error)) from error
    return count


def _choose_bf16(options: LoadOptions, device: str, parameters: int, monitor: Monitor) -> bool:
    if options.bf16 is not None:
        return options.bf16
    if device != "cpu":
        return device == "mps" or torch.cuda.is_bf16_supported()
    if parameters * torch.float32.itemsize < 0.8 * available_memory():
        return False  # Most CPUs compute float32 faster.
    monitor.notice("The weights do not fit in memory as float32, so they are kept as bfloat16.")
    return True


def _choose_context(requested: int | None, trained: int | None, monitor: Monitor) -> int:
    context = requested or DEFAULT_CONTEXT
    if not trained or not 0 < trained < context:
        return context
    if requested:
        monitor.notice(f"This model's context holds at most {trained:,} tokens, so {requested:,} was lowered to that.")
    return trained


def _load_module(source: ModelSource, options: LoadOptions, device: str, bf16: bool, monitor: Monitor) -> Any:
    try:
        with _progress_to(monitor):
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                source.path,
                dtype=torch.bfloat16 if bf16 else torch.float32,
                device_map="auto" if device == "cuda" else device,  # "auto" spreads a model over several GPUs.
                local_files_only=True,
                trust_remote_code=options.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
            )
    except (Cancelled, MemoryError):
        raise
    except Exception as error:
        raise ChatuiError(
            f"transformers cannot load {source.name}: {summary(error)}. "
            "Check that it is a text-generation model and that its files are whole."
        ) from error
    # transformers fills these with random numbers, and the model would talk nonsense.
    if faulty := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        more = f" and {len(faulty) - _NAMES_SHOWN} more" if len(faulty) > _NAMES_SHOWN else ""
        raise ChatuiError(
            f"These weights of {source.name} are missing or have the wrong shape: {', '.join(faulty[:_NAMES_SHOWN])}"
            f"{more}. Check that config.json belongs to them, or download the model again."
        )
    return module.eval()


@contextmanager
def _progress_to(monitor: Monitor) -> Iterator[None]:
    """Turn transformers' progress bars into reports, which are also the points at which a load can be cancelled."""

    def reporting(items: Iterable[object], total: int | None) -> Iterator[object]:
        for done, item in enumerate(items):
            monitor.report(Progress(_STAGE, done, total))
            yield item

    def make_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            args = (reporting(args[0], len(args[0]) if hasattr(args[0], "__len__") else None), *args[1:])
        return factory(*args, **{**kwargs, "disable": True})

    tqdm.set_lock(threading.RLock())  # The default lock starts a process, which fails under redirected streams.
    previous = transformers.logging.set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
