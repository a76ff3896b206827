"""Loads a model into the native engine: plans it, reads or packs its weights, and recovers from a failed build."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from chatui.engines.backends.native.builder import EngineConfig, build_engine
from chatui.engines.backends.native.device_timing import with_timed_gpu
from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.backends.native.fallbacks import build_with_fallbacks
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import cpu_device
from chatui.engines.hardware.cpu_topology import on_compute_cores
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.checkpoints import Checkpoint, open_checkpoint
from chatui.engines.models.weights import Expanded, Overlay, Weights
from chatui.engines.planning.guard import plan_load
from chatui.engines.planning.machine import find_machine
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import Profile
from chatui.engines.planning.profile_reader import native_profile
from chatui.engines.quantization.packed_cache import PackedCache, source_key
from chatui.engines.quantization.packing import packed_matrices
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Matrix

# Returns the weights and a key that identifies them. A build consumes its weights, so a retry calls it again.
ReadWeights = Callable[[Plan], tuple[Weights, str]]


def load_engine(
    files: ModelFiles, checkpoint: Checkpoint, plan: Plan, options: LoadOptions, monitor: Monitor
) -> NativeEngine:
    if plan.quant == checkpoint.tensor_info.stored_quant:
        for notice in checkpoint.notices:
            monitor.notice(notice)

    def read_weights(plan: Plan) -> tuple[Weights, str]:
        # A device without a kernel for five bits would widen those matrices, and outgrow the plan.
        can_mix = plan.quant != "int4" or plan.gpu is None or plan.gpu.backend.has_kernel_for("int5")
        key = source_key(checkpoint.files, checkpoint.arch, plan.quant, can_mix)
        packed: dict[str, Matrix] = {}
        if plan.quant != "none":
            packed = PackedCache(options.cache_dir).fetch(
                key,
                {"model": files.name, "quant": plan.quant},
                plan.weights,
                lambda: packed_matrices(files, checkpoint, plan.quant, options, monitor, can_mix, plan.gpu),
                monitor,
            )
        return Overlay(Expanded(checkpoint), packed, plan.bf16), key

    arch = checkpoint.arch
    if options.draft not in (None, "auto"):
        arch = structs.replace(arch, mtp_layer=None)
    elif checkpoint.mtp_fault:
        monitor.notice(f"The model's MTP head is not used, because {checkpoint.mtp_fault}. The replies are the same.")
    return start_engine(files.name, arch, read_weights, plan, options, monitor)


def start_engine(
    name: str, arch: Architecture, read_weights: ReadWeights, plan: Plan, options: LoadOptions, monitor: Monitor
) -> NativeEngine:
    def build(plan: Plan) -> NativeEngine:
        config = _engine_config(plan, options, monitor)
        with on_compute_cores(config.device.threads):
            return build_engine(arch, *read_weights(plan), config, monitor)

    return build_with_fallbacks(name, plan, options, monitor, build)


def open_engine(files: ModelFiles, options: LoadOptions, monitor: Monitor) -> NativeEngine:
    """Open, plan and build in one call, for a caller that wants an engine without a tokenizer or a template."""
    checkpoint = open_checkpoint(files)
    plan = plan_here(files.name, native_profile(checkpoint.arch, checkpoint.tensor_info), options, monitor)
    return load_engine(files, checkpoint, plan, options, monitor)


def plan_here(name: str, profile: Profile, options: LoadOptions, monitor: Monitor) -> Plan:
    """The native engine's plan on this machine."""
    machine = with_timed_gpu(find_machine(options, monitor), profile, options, monitor)
    return plan_load(name, profile, machine, replace(options, engine="native"), monitor)


def _engine_config(plan: Plan, options: LoadOptions, monitor: Monitor) -> EngineConfig:
    device = plan.gpu or cpu_device(options, monitor)
    uses_ram = plan.place == "split" or not device.backend.has_own_memory
    return EngineConfig(
        device=replace(device, bf16=plan.bf16),
        quant=plan.quant,
        context=plan.context,
        chunk_tokens=plan.chunk_tokens,
        whole_picture_tokens=plan.profile.whole_picture_tokens,
        kv_cache=plan.kv_cache,
        parallel=plan.parallel,
        cache_budget=plan.cache_budget,
        checks_free_ram=uses_ram and not options.ignore_memory,
        host=cpu_device(options, monitor) if plan.place == "split" else None,
        gpu_layers=plan.gpu_layers,
        cpu_experts=plan.cpu_experts,
    )
