"""From a model's name to a `Model`, in four steps: resolve, open, plan, build."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import cast

from msgspec.structs import replace

from chatui.engines.backends.native import loader as native
from chatui.engines.backends.native.device_timing import with_timed_gpu
from chatui.engines.backends.native.fallbacks import build_with_fallbacks
from chatui.engines.backends.outside import OutsideEngineFailed, build_outside, check_outside, files_for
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
from chatui.engines.hardware import llama_cpp_gpu
from chatui.engines.model import LocalModel
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints import Checkpoint, family_template, open_checkpoint
from chatui.engines.planning.engine_choice import outside_engine
from chatui.engines.planning.guard import check_download, plan_load
from chatui.engines.planning.local_profile import cache_profile
from chatui.engines.planning.machine import Machine, after_loading, find_machine, refreshed
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import make_plan, runs_natively
from chatui.engines.planning.profile import Profile
from chatui.engines.planning.profile_reader import (
    custom_code_profile,
    from_files,
    mlx_type,
    native_profile,
    transformers_profile,
    with_file_facts,
)
from chatui.engines.sources.model_files import GgufFiles, ModelFiles, PickleFiles
from chatui.engines.sources.resolve import resolve
from chatui.engines.text.template import named_template

_TRANSFORMERS_ASKED_FOR = "The transformers engine was asked for."
_ON_AN_APPLE_GPU = "MLX runs this model, since it is made for this Mac's GPU."
_ON_ANOTHER_GPU = "llama.cpp runs this file, since it was built for this machine's GPU."
_WHAT_NATIVE_ADDS = "Pictures, drafts and several replies at once need --engine native."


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
    if outside := _open_outside(files, machine, options, monitor):
        opened, engine = outside
        try:
            return _plan_and_build(opened, machine, dataclasses.replace(options, engine=engine), monitor)
        except OutsideEngineFailed as error:
            if options.engine != "auto" or opened.profile.engine not in ("native", "transformers"):
                raise
            monitor.notice(f"{error} Using the {opened.profile.engine} engine.")
    return _plan_and_build(_open(files, options, monitor), machine, options, monitor)


def _plan_and_build(opened: _Opened, machine: Machine, options: LoadOptions, monitor: Monitor) -> LocalModel:
    # Open. The small files come before the weights, so that damage in one is found at once.
    files = opened.files
    monitor.report(Progress("Reading the tokenizer"))
    tokenizer = files.tokenizer
    template = files.chat_template(monitor, family_template(files))
    defaults, end_ids = files.generation_defaults(monitor), files.end_ids()

    # Plan.
    profile = replace(opened.profile, preset_context=files.preset.context or 0)
    if profile.engine == "llama.cpp":
        options = dataclasses.replace(options, engine=profile.engine)
    tower = None
    if runs_natively(profile, options):
        if tower := find_tower(files, monitor):
            profile = replace(profile, whole_picture_tokens=tower.whole_picture_tokens)
        machine = with_timed_gpu(machine, profile, options, monitor)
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


def _open_outside(
    files: ModelFiles, machine: Machine, options: LoadOptions, monitor: Monitor
) -> tuple[_Opened, str] | None:
    """With the name of MLX or llama.cpp, if one of those was asked for or has the better GPU."""
    is_gguf = isinstance(files, GgufFiles)
    is_left_to_us = options.engine == "auto" and options.device == "auto"
    if is_gguf and is_left_to_us and not machine.gpu and (cause := llama_cpp_gpu.why_unusable()):
        monitor.notice(f"{cause}. Until then, the CPU runs GGUF files.")
    if files.code or not outside_engine(is_gguf, "" if is_gguf else mlx_type(files), machine, options):
        return None
    profile = from_files(files)
    if not (engine := outside_engine(profile.is_gguf, profile.mlx_type, machine, options)):
        return None
    check_outside(engine, files, profile, machine, options)
    reason = f"The {engine} engine was asked for."
    if options.engine == "auto":
        reason = _ON_AN_APPLE_GPU if engine == "mlx" else _ON_ANOTHER_GPU
        monitor.notice(f"{reason} {_WHAT_NATIVE_ADDS}" if profile.engine == "native" else reason)
    return _Opened(files_for(engine, files), profile, reason, partial(build_outside, files)), engine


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
        raise ChatuiError(
            "transformers does not run GGUF files here. Use --engine native or llama.cpp, or the model's safetensors."
        )
    try:
        checkpoint = open_checkpoint(files)
    except Unsupported as error:
        reason = f"The native engine cannot run {files.name}: {'; '.join(error.unsupported)}."
        if any(key.endswith(".attention.causal") and not value for key, value in files.header.metadata.items()):
            raise ChatuiError(f"{reason} Such a model cannot chat. Choose another.") from error
        if options.engine == "native":
            raise ChatuiError(f"{reason} Use --engine llama.cpp.") from error
        if not llama_cpp_gpu.is_installed():
            raise ChatuiError(f"{reason} llama.cpp may: run `{llama_cpp_gpu.INSTALL_COMMAND}`.") from error
        monitor.notice(f"{reason} Using the llama.cpp engine.")
        return _Opened(files_for("llama.cpp", files), from_files(files), reason, partial(build_outside, files))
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

    def build(plan: Plan, options: LoadOptions, monitor: Monitor) -> Engine:
        load_engine = partial(custom_code.load_engine, checkpoint, options=options, monitor=monitor)
        return build_with_fallbacks(files.name, plan, options, monitor, load_engine)

    return _Opened(
        checkpoint.files,
        custom_code_profile(checkpoint.parameters),
        "The checkpoint runs its own code.",
        build,
        partial(custom_code.end_ids, checkpoint),
    )


def _opened_for_native(files: ModelFiles, checkpoint: Checkpoint) -> _Opened:
    profile = native_profile(checkpoint.arch, checkpoint.tensor_info)
    if not files.adapter:
        cache_profile(
            files.path,
            files.options.cache_dir,
            lambda: with_file_facts(replace(profile, has_template=files.has_template), files),
        )
    build = partial(native.load_engine, files, checkpoint)
    return _Opened(files, profile, "The native engine supports this model.", build)


def _opened_for_transformers(files: ModelFiles, reason: str) -> _Opened:
    profile = transformers_profile(files, [], files.parameters)
    return _Opened(files, profile, reason, partial(_build_on_transformers, files))


def _build_on_transformers(files: ModelFiles, plan: Plan, options: LoadOptions, monitor: Monitor) -> Engine:
    monitor.report(Progress("Starting transformers"))
    from chatui.engines.backends.transformers.loader import load_engine  # It takes seconds.

    return build_with_fallbacks(
        files.name, plan, options, monitor, lambda plan: load_engine(files, plan, options, monitor)
    )
