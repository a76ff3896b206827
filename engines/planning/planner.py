"""The planner: a pure function from a model's profile, the machine and the options to a `Plan`.

For each precision of the weights in turn, it gives up the float KV cache and then the context beyond `USUAL_CONTEXT`.
At the lowest precision it shortens the context further, and last it gives up having all of the model on one GPU.
A mixture of experts leaves experts on the CPU before it shortens the context.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from chatui.engines.core.options import DEFAULT_PARALLEL, LONGEST_CONTEXT, SMALLEST_CONTEXT, USUAL_CONTEXT, LoadOptions
from chatui.engines.core.units import size
from chatui.engines.hardware.cpu import uses_bf16
from chatui.engines.hardware.device import Device
from chatui.engines.planning.engine_choice import OUTSIDE_ENGINES, outside_engine
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import Profile

QUANTS = ("none", "int8", "int4")
_CONTEXT_STEP = 1024
_LLAMA_CPP_CONTEXT = 32768  # The most unless asked, since it takes the whole KV cache at the load.


def make_plan(profile: Profile, machine: Machine, options: LoadOptions) -> Plan:
    """If nothing fits, the smallest plan that the options allow, whose `fits` is false."""
    return _Planner(profile, machine, options).plan()


def plan_at(profile: Profile, machine: Machine, options: LoadOptions, quant: str, context: int) -> Plan:
    """The plan of a load for which the user sets this quantization and this context."""
    return _Planner(profile, machine, options, quant, context).plan()


def runs_natively(profile: Profile, options: LoadOptions) -> bool:
    return profile.engine == "native" and options.engine not in ("transformers", *OUTSIDE_ENGINES)


def wanted_context(profile: Profile, options: LoadOptions) -> int:
    """The context that is worth a lower precision: the user's, or else a usual one. A plan may have a longer one.

    Only the native engine runs past the length that a model was trained on.
    """
    asked = _asked_context(profile, options)
    if asked and runs_natively(profile, options):
        return asked
    wanted = asked or USUAL_CONTEXT
    return min(wanted, profile.context or wanted)


def halvings(context: int, shortest: int = SMALLEST_CONTEXT) -> list[int]:
    """The context, then half of it, and so on down to `shortest`."""
    contexts = [context]
    while contexts[-1] > shortest:
        contexts.append(max(contexts[-1] // 2, shortest))
    return contexts


def context_limit_notice(asked: int, trained: int) -> str:
    return f"This model's context holds at most {trained:,} tokens, so {asked:,} was lowered to that."


def _asked_context(profile: Profile, options: LoadOptions) -> int:
    return options.context or profile.preset_context


def _engine_for(profile: Profile, machine: Machine, options: LoadOptions) -> str:
    if outside := outside_engine(profile.is_gguf, profile.mlx_type, machine, options):
        return outside
    return "transformers" if profile.engine == "native" and options.engine == "transformers" else profile.engine


class _Planner:
    def __init__(
        self, profile: Profile, machine: Machine, options: LoadOptions, quant: str | None = None, context: int = 0
    ) -> None:
        self._engine = _engine_for(profile, machine, options)
        if self._engine in OUTSIDE_ENGINES:
            options = replace(options, engine=self._engine)
        if self._engine == "llama.cpp":
            machine, options = replace(machine, gpu=machine.llama_cpp_gpu), replace(options, bf16=True)
        self._profile, self._machine, self._options = profile, machine, options
        self._is_native = self._engine == "native"
        self._notices: list[str] = []
        self._asked_quant = quant or options.quant
        self._fixed_quant = self._settle_quant()
        self._wanted_context = context or wanted_context(profile, options)
        is_context_fixed = bool(context or _asked_context(profile, options))
        if is_context_fixed or not profile.caches:  # Without the cache's size, no other context can be judged.
            self._longest_context, self._contexts = self._wanted_context, [self._wanted_context]
        else:
            most = _LLAMA_CPP_CONTEXT if self._engine == "llama.cpp" else LONGEST_CONTEXT
            self._longest_context = min(profile.context or USUAL_CONTEXT, most)
            self._contexts = halvings(self._wanted_context)
        self._kv_caches = self._settle_kv_caches()
        self._parallel = self._settle_parallel()

    def plan(self) -> Plan:
        gpu = self._usable_gpu()
        if gpu is None:
            plan = self._on_cpu()
        else:
            notices = list(self._notices)
            can_split = self._is_native or self._engine == "llama.cpp"
            plan = self._whole_or_split(gpu) if can_split else self._torch_on_gpu(gpu)
            if reason := self._reason_for_the_cpu(plan):
                self._notices = [*notices, f"The CPU runs this model, because {reason}."]
                plan = self._on_cpu()
        self._note_trained_context()
        return replace(plan, notices=tuple(self._notices))

    def _reason_for_the_cpu(self, plan: Plan) -> str:
        """Under `--device auto`, what shows only once the GPU's plan is known."""
        if not plan.gpu or self._options.device != "auto" or not self._machine.runs_c_kernels:
            return ""
        is_packed_by_us = plan.quant in ("int8", "int4") or (self._is_native and plan.quant != "none")
        is_ours = self._engine not in OUTSIDE_ENGINES
        if is_ours and is_packed_by_us and (plan.gpu.backend.name, plan.gpu.kernels) == ("cuda", "torch"):
            return "its kernels are faster on quantized weights than a GPU without Triton"
        if self._is_native and not plan.fits_on_gpu and not plan.gpu.backend.has_own_memory:
            return f"it does not fit in {self._free_memory(plan)}"
        return ""

    def _settle_quant(self) -> str | None:
        """The quantization that the user or the file sets. None leaves it to the free memory."""
        asked, stored = self._asked_quant, self._profile.stored_quant
        if self._engine == "llama.cpp" or (stored and self._engine == "mlx"):
            if asked not in ("auto", stored or "none"):
                self._notices.append(
                    f"The {self._engine} engine runs these weights as they are, without --quant {asked}."
                )
            return stored or "none"
        if asked in ("auto", stored):
            return stored
        if stored == "ternary" and self._is_native:
            self._notices.append(f"A BitNet model runs only as ternary, so --quant {asked} does not apply.")
        if asked not in self._profile.sizes:
            return stored
        if stored and self._is_native:
            change = "rounds it a second time"
            if asked == "none":
                change = "expands it to floats, which is slower and no more exact"
            self._notices.append(f"This model is already quantized ({stored}); --quant {asked} {change}.")
        return asked

    def _settle_kv_caches(self) -> tuple[str, ...]:
        """The forms that the KV cache may take, the most precise first."""
        asked = self._options.kv_cache
        if self._is_native:
            return ("float", "int8") if asked == "auto" else (asked,)
        if asked == "int8":
            self._notices.append("Only the native engine has an int8 KV cache, so this one stays in floats.")
        return ("float",)

    def _settle_parallel(self) -> int:
        asked = self._options.parallel
        if self._is_native:
            return asked or DEFAULT_PARALLEL
        if asked and asked > 1:
            self._notices.append("Only the native engine runs several replies at once, so these take turns.")
        return 1

    def _usable_gpu(self) -> Device | None:
        options, gpu = self._options, self._machine.gpu
        if options.device == "cpu":
            return None
        if options.device == "auto" and options.gpu_layers == 0:
            return None
        if gpu and options.device == "auto" and self._is_native and not self._is_worth_using(gpu):
            gpu = None
        can_split = gpu is not None and gpu.backend.has_own_memory
        if options.gpu_layers and self._is_native and not can_split:
            device = gpu.name if gpu else "cpu"
            self._notices.append(f"--gpu-layers applies only to a CUDA GPU, so the whole model runs on {device}.")
        return gpu

    def _is_worth_using(self, gpu: Device) -> bool:
        """Only the C kernels can beat a GPU, so this is asked for the native engine alone."""
        if gpu.beats_cpu is not None and not gpu.beats_cpu.get(self._profile.timing_kind):
            return False
        stored = self._profile.stored_quant
        if stored and self._fixed_quant == stored and not gpu.backend.has_kernel_for(stored):
            self._notices.append(f"The CPU runs this model, because {gpu.name} has no packed kernel for {stored}.")
            return False
        return True

    def _on_cpu(self) -> Plan:
        bf16 = uses_bf16(self._machine.cpu_kernels, self._options) if self._is_native else bool(self._options.bf16)
        start = self._start(bf16)
        # The C kernels are faster in int8 than in floats, at next to no loss.
        ladder = self._ladder(start, packed_only=self._is_native and self._machine.runs_c_kernels)
        # Most CPUs compute float32 faster, so bfloat16 is the torch engines' first way to save memory.
        if not self._is_native and self._options.bf16 is None and ladder[0].quant == "none":
            ladder.insert(1, replace(ladder[0], bf16=True))
        plan = self._descend(ladder)
        if plan.bf16 and not bf16:
            self._notices.append("The weights do not fit in memory as float32, so they are kept as bfloat16.")
        self._note_savings(plan, ladder)
        return plan

    def _whole_or_split(self, gpu: Device) -> Plan:
        start = replace(self._start(self._options.bf16 is not False), place="gpu")
        asked_layers = self._options.gpu_layers if gpu.backend.has_own_memory else None
        if asked_layers == 0:
            return self._on_cpu()
        if asked_layers is not None and asked_layers < self._profile.layers:
            start = replace(start, place="split", gpu_layers=asked_layers)
        has_experts = self._is_native and gpu.backend.has_own_memory and self._has_experts
        asked_experts = self._options.cpu_experts if has_experts else None
        if self._options.cpu_experts and not has_experts:
            self._notices.append("--cpu-experts applies only to a mixture of experts on a CUDA GPU, so it is not used.")
        if asked_experts:
            layers = self._profile.layers
            start = replace(start, place="split", gpu_layers=start.gpu_layers or layers)
            start = replace(start, cpu_experts=min(asked_experts, layers))
        ladder = self._ladder(start, packed_only=start.place == "split")
        plan = self._descend(ladder)
        may_split = gpu.backend.has_own_memory and asked_layers is None and not asked_experts
        is_cramped = not plan.fits_on_gpu or plan.context < self._wanted_context
        if may_split and has_experts and asked_experts is None and is_cramped and (split := self._expert_split(plan)):
            self._note_savings(split, ladder)
            self._notices.append(
                f"The model does not fit in {self._free_memory(split)}, so the experts of {split.cpu_experts} of its "
                f"{self._profile.layers} layers run on the CPU, which is slower. --cpu-experts changes the share."
            )
            return split
        if plan.fits_on_gpu or not may_split:
            self._note_savings(plan, ladder)
            return plan
        split = self._split(plan)
        if split is None:
            self._notices.append(f"Not one layer fits in {self._free_memory(plan)}, so the CPU runs the model.")
            return self._on_cpu()
        self._note_savings(split, ladder)
        self._notices.append(
            f"The model does not fit in {self._free_memory(split)}, so {split.gpu_layers} of its "
            f"{self._profile.layers} layers run there and the rest on the CPU, which is slower. "
            "--gpu-layers changes the share."
        )
        return split

    @property
    def _has_experts(self) -> bool:
        return any(sizes.float16.experts for sizes in self._profile.sizes.values())

    def _expert_split(self, whole: Plan) -> Plan | None:
        """A token reads all of attention but few experts, so those are the cheapest bytes to leave on the CPU."""
        layers = self._profile.layers
        splits = (
            replace(whole, place="split", gpu_layers=layers, cpu_experts=count, context=context, kv_cache=kv_cache)
            for context in self._contexts
            for kv_cache in self._kv_caches
            for count in range(1, layers + 1)
        )
        return next((split for split in splits if split.fits_on_gpu and split.fits), None)

    def _split(self, whole: Plan) -> Plan | None:
        """As many layers on the GPU as fit, with the longest context that RAM then allows."""
        best = None
        for context in self._contexts:
            splits = (
                replace(whole, place="split", context=context, gpu_layers=count)
                for count in range(self._profile.layers, 0, -1)
            )
            best = next((split for split in splits if split.fits_on_gpu), None)
            if best is None or best.fits:
                break
        return best

    def _torch_on_gpu(self, gpu: Device) -> Plan:
        start = replace(self._start(self._options.bf16 is not False), place="gpu")
        ladder = self._ladder(start, packed_only=False)
        spread = replace(ladder[0], place="spread")
        can_spread = self._can_spread(gpu, ladder[0].quant)
        if can_spread:  # One GPU is faster than several, which take turns.
            ladder.insert(1, spread)
        plan = self._descend(ladder)
        if can_spread and not plan.fits_on_gpu:
            plan = self._offloaded(spread)
        self._note_savings(plan, ladder)
        return plan

    def _can_spread(self, gpu: Device, quant: str) -> bool:
        """accelerate can move neither our packed layers nor the modules of a user's own code."""
        is_one_gpu_named = ":" in self._options.device
        is_transformers = self._engine not in ("checkpoint", *OUTSIDE_ENGINES)
        is_packed_by_us = quant in ("int8", "int4")
        return gpu.backend.has_own_memory and is_transformers and not is_one_gpu_named and not is_packed_by_us

    def _offloaded(self, spread: Plan) -> Plan:
        """The layers that the GPUs cannot hold wait in RAM."""
        plans = [replace(spread, context=context) for context in self._contexts]
        return next((plan for plan in plans if plan.fits), plans[-1])

    def _start(self, bf16: bool) -> Plan:
        return Plan(
            profile=self._profile,
            machine=self._machine,
            engine=self._engine,
            place="cpu",
            quant="none",
            context=self._wanted_context,
            bf16=bf16,
            kv_cache=self._kv_caches[0],
            parallel=self._parallel,
        )

    def _ladder(self, start: Plan, *, packed_only: bool) -> list[Plan]:
        """A plan for each quantization that the options allow, the most precise first."""
        if self._fixed_quant:
            return [replace(start, quant=self._fixed_quant)]
        quants = QUANTS[1:] if packed_only else QUANTS
        return [replace(start, quant=quant) for quant in quants if quant in self._profile.sizes]

    def _descend(self, ladder: Sequence[Plan]) -> Plan:
        """The first step that fits, or else the last."""
        for step in self._steps(ladder):
            if step.fits and step.fits_on_gpu:
                break
        return step

    def _steps(self, ladder: Sequence[Plan]) -> Iterator[Plan]:
        for rung in ladder:
            plans = [replace(rung, kv_cache=kv_cache) for kv_cache in self._kv_caches]
            if self._longest_context > self._wanted_context:
                yield self._lengthened(plans)
            else:
                yield from plans
        for context in self._contexts[1:]:
            yield replace(ladder[-1], kv_cache=self._kv_caches[-1], context=context)

    def _lengthened(self, plans: Sequence[Plan]) -> Plan:
        """The first that leaves headroom with the model's whole context, or else the last with as much as does."""
        for plan in plans:
            if (whole := replace(plan, context=self._longest_context)).leaves_headroom:
                return whole
        last = plans[-1]
        longer = range(last.context + _CONTEXT_STEP, self._longest_context, _CONTEXT_STEP)
        count = bisect_left(longer, True, key=lambda context: not replace(last, context=context).leaves_headroom)
        return replace(last, context=last.context + count * _CONTEXT_STEP)

    def _note_savings(self, plan: Plan, ladder: Sequence[Plan]) -> None:
        savings = []
        if plan.quant != ladder[0].quant:
            savings.append(f"{plan.quant} weights")
        if plan.kv_cache != self._kv_caches[0]:
            savings.append("an int8 KV cache")
        if plan.context < self._longest_context:
            savings.append(f"a context of {plan.context:,} tokens instead of {self._longest_context:,}")
        if savings:
            listed = " and ".join(filter(None, (", ".join(savings[:-1]), savings[-1])))
            self._notices.append(f"Using {listed}, to fit in {self._free_memory(plan)}.")

    def _note_trained_context(self) -> None:
        trained = self._profile.context
        asked = _asked_context(self._profile, self._options)
        if not trained or asked <= trained:
            return
        if self._is_native:
            self._notices.append(f"The model was trained on {trained:,} tokens, and may ramble beyond them.")
        else:
            self._notices.append(context_limit_notice(asked, trained))

    def _free_memory(self, plan: Plan) -> str:
        if plan.gpu:
            return f"{size(plan.gpu.free_bytes)} of free memory on {plan.gpu.name}"
        return f"{size(self._machine.free_bytes)} of free memory"
