"""Loads the small model that `--draft` asks for."""

from dataclasses import replace
from functools import partial

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.backends.native.loader import open_engine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.generation.drafters.draft_model import DRAFT_CONTEXT
from chatui.engines.planning.draft_choice import draft_on_disk, same_tokens
from chatui.engines.planning.guard import check_download
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile_reader import from_files
from chatui.engines.sources.resolve import resolve
from chatui.engines.text.tokenizer import Tokenizer
from chatui.kernels.cpu import instruction_sets


def load_draft_model(plan: Plan, tokenizer: Tokenizer, options: LoadOptions, monitor: Monitor) -> NativeEngine | None:
    """`plan` and `tokenizer` are the larger model's. A model that was named must load; `auto` may do without."""
    assert options.draft
    if not plan.is_native:
        monitor.notice("Only the native engine checks drafts, so --draft is not used.")
        return None
    if options.draft != "auto":
        try:
            return _load(options.draft, plan, tokenizer, options, monitor)
        except ChatuiError as error:
            raise ChatuiError(f"Cannot draft with {options.draft}. {error} Or use --draft none.") from error
    if plan.profile.has_mtp:
        return None
    found = draft_on_disk(plan, tokenizer, options.cache_dir)
    if found is None:
        monitor.notice("No much smaller model with the same tokenizer is on disk, so there is no draft model.")
        return None
    try:
        engine = _load(found.name, plan, tokenizer, options, monitor)
    except ChatuiError as error:
        monitor.notice(f"There is no draft model, because {found.label} did not load. {error}")
        return None
    monitor.notice(f"Drafting with {found.label}.")
    return engine


def share_threads(draft: NativeEngine, engine: object) -> None:
    if not isinstance(engine, NativeEngine) or engine.info.kernels not in instruction_sets():
        return
    from chatui.kernels.cpu.ops import CpuOps  # It needs the C extension.

    if isinstance(engine.ops, CpuOps) and isinstance(draft.ops, CpuOps):
        draft.ops.share_threads(engine.ops)


def _load(name: str, plan: Plan, tokenizer: Tokenizer, options: LoadOptions, monitor: Monitor) -> NativeEngine:
    own = LoadOptions(
        device=plan.gpu.name if plan.gpu and plan.place == "gpu" else "cpu",
        threads=options.threads,
        ignore_memory=options.ignore_memory,
        cache_dir=options.cache_dir,
        engine="native",
        context=DRAFT_CONTEXT,
        draft="none",
    )
    files = resolve(name, own, monitor, check=partial(check_download, plan.machine, own, monitor))
    if not same_tokens(tokenizer, files.tokenizer):
        raise ChatuiError("It has another tokenizer. Name a small model of the same family.")
    if own.device == "cpu" and not from_files(files).stored_quant:
        own = replace(
            own, quant="int4"
        )  # As many of its drafts are accepted as at int8, and they take a fifth less time.
    return open_engine(files, own, monitor)
