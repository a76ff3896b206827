"""From a model's name to a `Model`, in four steps: resolve, open, plan, build."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import cast

from msgspec.structs import replace

from chatui.engines.backends.native import loader as native
from chatui.engines.backends.native.device_timing import with_timed_gpu
from chatui.engines.backends.remote.loader import is_remote, open_remote
from chatui.engines.backends.vision import LazyVision, find_tower
from chatui.engines.core.contract import Engine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Model
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.core.validation import expect, plain
from chatui.engines.formats.gguf.vocabulary import split_notice
from chatui.engines.generation.saved_states import states_folder
from chatui.engines.model import LocalModel
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints import Checkpoint, family_template, open_checkpoint
from chatui.engines.planning.guard import check_download, plan_load
from chatui.engines.planning.local_profile import cache_profile
from chatui.engines.planning.machine import after_loading, find_machine, refreshed
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import make_plan, runs_natively
from chatui.engines.planning.profile import Profile
from chatui.engines.planning.profile_reader import custom_code_profile, native_profile, transformers_profile
from chatui.engines.sources.model_files import GgufFiles, ModelFiles, PickleFiles
from chatui.engines.sources.resolve import resolve
from chatui.engines.text.template import named_template

_TRANSFORMERS_ASKED_FOR = "The transformers engine was asked for."


@dataclass(frozen=True)
class _Opened:
    """A model whose engine is chosen, and whose weights are not loaded yet."""

    files: ModelFiles
    profile: Profile
    engine_reason: str
    build: Callable[[Plan, LoadOptions, Monitor], Engine]
    more_end_ids: Callable[[int], frozenset[int]] = lambda vocab_size: frozenset()


def load(name: str | os.PathLike[str], options: LoadOptions | None = None, monitor: Monitor | None = None) -> Model:
    """Load a path, a Hub id or URL#MODEL. Raises `ChatuiError`, or `Cancelled` if the monitor is cancelled."""
    options, monitor = options or LoadOptions(), monitor or Monitor()
    name = cast(str, plain(name))
    expect("A model's name", name, str, "text or a path")
    expect("options", options, LoadOptions, "a LoadOptions")
    if is_remote(name, options):
        return open_remote(name, options, monitor)
    return _load_local(name, options, monitor)


def _load_local(name: str, options: LoadOptions, monitor: Monitor) -> LocalModel:
    # A wrong --template or --device is reported before any download.
    if options.template:
        named_template(options.template)
    machine = find_machine(options, monitor)

    # Resolve.
    files = resolve(name, options, monitor, check=partial(check_download, machine, options, monitor))
    machine = refreshed(machine)

    # Open. The small files come before the weights, so that damage in one is found at once.
    opened = _open(files, options, monitor)
    files = opened.files
    monitor.report(Progress("Reading the tokenizer"))
    tokenizer = files.tokenizer
    template = files.chat_template(monitor, family_template(files))
    defaults, end_ids = files.generation_defaults(monitor), files.end_ids()

    # Plan.
    profile = replace(opened.profile, preset_context=files.preset.context or 0)
    tower = None
    if runs_natively(profile, options):
        if tower := find_tower(files, monitor):
            profile = replace(profile, whole_picture_tokens=tower.whole_picture_tokens)
        machine = with_timed_gpu(machine, options, monitor)
    with ExitStack() as on_failure:
        draft_engine = None
        if options.draft not in (None, "none"):
            from chatui.engines.backends.native import draft_loader  # Most loads do without it.

            draft_engine = draft_loader.load_draft_model(
                make_plan(profile, machine, options), tokenizer, options, monitor
            )
        if draft_engine:
            on_failure.callback(draft_engine.close)
            machine = after_loading(machine, draft_engine.info)
        plan = plan_load(files.name, profile, machine, options, monitor)

        # Build.
        engine = opened.build(plan, options, monitor)
        if draft_engine:
            draft_loader.share_threads(draft_engine, engine)
        on_failure.pop_all()
    return LocalModel(
        name=files.name,
        engine=engine,
        engine_reason=opened.engine_reason,
        tokenizer=tokenizer,
        template=template,
        end_ids=end_ids | opened.more_end_ids(engine.info.vocab_size),
        defaults=defaults,
        states_folder=states_folder(options.cache_dir),
        draft_engine=draft_engine,
        vision=LazyVision(tower, engine.info) if tower else None,
        longest_context=profile.context,
    )


def _open(files: ModelFiles, options: LoadOptions, monitor: Monitor) -> _Opened:
    if files.code:
        return _open_with_code(files, options, monitor)
    if isinstance(files, GgufFiles):
        return _open_gguf(files, options, monitor)
    if isinstance(files, PickleFiles):
        return _opened_for_transformers(files, "The config beside the checkpoint is transformers'.")
    if options.engine == "transformers":
        return _open_when_transformers_is_asked_for(files)
    try:
        return _opened_for_native(files, open_checkpoint(files))
    except Unsupported as error:
        reason = str(error)
        if options.engine == "native":
            raise ChatuiError(f"{reason} Use --engine transformers.") from error
    monitor.notice(f"{reason} Using the transformers engine.")
    return _opened_for_transformers(files, reason)


def _open_gguf(files: GgufFiles, options: LoadOptions, monitor: Monitor) -> _Opened:
    if options.engine == "transformers":
        raise ChatuiError("GGUF files run only on the native engine. Use --engine native, or the model's safetensors.")
    try:
        checkpoint = open_checkpoint(files)
    except Unsupported as error:
        raise ChatuiError(
            f"The native engine cannot run {files.name}: {'; '.join(error.unsupported)}. "
            "Use the model's safetensors, which the transformers engine runs, or serve this file with llama-server."
        ) from error
    if notice := split_notice(files.header):
        monitor.notice(notice)
    return _opened_for_native(files, checkpoint)


def _open_when_transformers_is_asked_for(files: ModelFiles) -> _Opened:
    """The picker knows a supported model by its native profile, so the load plans with that too."""
    try:
        checkpoint = open_checkpoint(files)
    except ChatuiError:  # transformers may still read it, and explains damage itself.
        return _opened_for_transformers(files, _TRANSFORMERS_ASKED_FOR)
    profile = native_profile(checkpoint.arch, checkpoint.tensor_info)
    return _Opened(files, profile, _TRANSFORMERS_ASKED_FOR, partial(_build_on_transformers, files))


def _open_with_code(files: ModelFiles, options: LoadOptions, monitor: Monitor) -> _Opened:
    from chatui.engines.backends.custom_code import loader as custom_code  # It imports torch.

    checkpoint = custom_code.open_with_code(files, options, monitor)
    return _Opened(
        checkpoint.files,
        custom_code_profile(checkpoint.parameters),
        "The checkpoint runs its own code.",
        partial(custom_code.load_engine, checkpoint),
        partial(custom_code.end_ids, checkpoint),
    )


def _opened_for_native(files: ModelFiles, checkpoint: Checkpoint) -> _Opened:
    profile = native_profile(checkpoint.arch, checkpoint.tensor_info)
    if not files.adapter:
        cache_profile(files.path, files.options.cache_dir, lambda: replace(profile, has_template=files.has_template))
    build = partial(native.load_engine, files, checkpoint)
    return _Opened(files, profile, "The native engine supports this model.", build)


def _opened_for_transformers(files: ModelFiles, reason: str) -> _Opened:
    profile = transformers_profile(files, [], files.parameters)
    return _Opened(files, profile, reason, partial(_build_on_transformers, files))


def _build_on_transformers(files: ModelFiles, plan: Plan, options: LoadOptions, monitor: Monitor) -> Engine:
    monitor.report(Progress("Starting transformers"))
    from chatui.engines.backends.transformers.loader import load_engine  # It takes seconds.

    return load_engine(files, plan, options, monitor)
