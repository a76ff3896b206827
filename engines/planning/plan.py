"""A plan for one load, and what it costs. Every estimate of memory and speed comes from the formulas here."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from chatui.engines.hardware.cpu import CPU
from chatui.engines.hardware.device import Device
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.profile import Profile, WeightBytes
from chatui.kernels.cache_spec import PAGE_TOKENS

# In RAM, beside the weights and the KV cache: the interpreter and a step's buffers, the tokenizer, and torch.
BASE_BYTES = 65_000_000
BYTES_PER_VOCABULARY_ENTRY = 600
TORCH_BYTES = 500_000_000
# On a GPU: the kernels' workspaces, and a chunk's activations for each token and hidden channel.
GPU_WORKSPACE_BYTES = 200_000_000
ACTIVATION_BYTES = 40
# A split fills the GPU to the brim, so it also leaves room for cuBLAS, the graphs and the allocator's rounding.
SPLIT_MARGIN_BYTES = 300_000_000
# For the KV cache of a model whose config is not understood, as a share of its weights.
UNKNOWN_CACHE_SHARE = 0.25
MAX_STATE_SNAPSHOTS = 8
SPARSE_BELOW = 0.4  # The share of its weights that a token reads, in a mixture of experts.
# What the caches leave to other programs, unless the user's context needs it: this share of the memory beside the
# weights. Where that is little, up to half of it, to reach so many bytes.
HEADROOM_SHARE = 0.25
LEAST_HEADROOM_BYTES = 500_000_000

# The share of the memory bandwidth that decoding reaches, and the seconds that a token costs whatever the model's size.
# The C kernels' figures fit the table in docs/performance.md. The others are guesses.
_C_PACE = (0.85, 0.0006)
_GPU_PACE = (0.65, 0.001)
_TORCH_PACE = (0.5, 0.005)

# "split" is the native engine's last layers on the GPU and the rest on the CPU. "spread" is accelerate's layout over
# all the GPUs, and over RAM once they are full.
Place = Literal["cpu", "gpu", "split", "spread"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes follow from the fields, with the context full. So `replace` gives the cost of another choice."""

    profile: Profile
    machine: Machine
    engine: str
    place: Place
    quant: str
    context: int
    bf16: bool
    kv_cache: str = "float"
    """Or "int8"."""
    parallel: int = 1
    """The most sequences that run at once."""
    gpu_layers: int | None = None
    """Set only in a split."""
    cpu_experts: int = 0
    """In a split: how many of the first layers leave their routed experts on the CPU."""
    notices: tuple[str, ...] = ()
    """What to tell the user who loads it."""

    @property
    def is_native(self) -> bool:
        return self.engine == "native"

    @property
    def gpu(self) -> Device | None:
        return None if self.place == "cpu" else self.machine.gpu

    @property
    def chunk_tokens(self) -> int:
        if self.gpu is None or self.place == "split":
            share_read = min(1.0, self.step_bytes / max(self.weights, 1))
            tokens = CPU.chunk_tokens(self.machine.cpu_kernels, int(self.profile.parameters * share_read))
            # An expert is read once for all its tokens in a chunk, and sees only a few of them.
            return 2 * tokens if share_read < SPARSE_BELOW else tokens
        return min(self.context, self.gpu.backend.chunk_tokens(self.gpu.kernels, self.profile.parameters))

    @property
    def step_tokens(self) -> int:
        """The most that one step takes."""
        return max(self.chunk_tokens, self.profile.whole_picture_tokens)

    @property
    def weights(self) -> int:
        return self._weight_bytes.total

    @property
    def step_bytes(self) -> int:
        """What one decode step reads, early in a chat."""
        return self._weight_bytes.per_token

    @cached_property
    def cache(self) -> int:
        """What one sequence needs at the full context: its KV cache, and its recurrent state with the snapshots."""
        if not self.profile.layers:
            return int(UNKNOWN_CACHE_SHARE * self.weights)
        return self._cache_of_last(self.profile.layers)

    @property
    def cache_budget(self) -> int:
        """What the pages and state slots of all sequences together may grow to. Never less than `cache`."""
        # How they will divide between the sides of a split is not known, so either side must be able to take all.
        return max(self.cache, min(room for _, room in self._cache_rooms))

    @property
    def leaves_headroom(self) -> bool:
        return all(cache <= room for cache, room in self._cache_rooms)

    @property
    def total(self) -> int:
        """What must fit in `free_bytes`."""
        if self._is_all_in_gpu_memory:
            return self.gpu_bytes
        return self.weights + self.cache + self._gpu_overhead + self._ram_overhead

    @property
    def free_bytes(self) -> int:
        """Of all the memory that this placement draws on."""
        if self.gpu is None or not self.gpu.backend.has_own_memory:
            return self.machine.free_bytes
        if self.place == "gpu":
            return self.gpu.free_bytes
        return self.machine.free_bytes + self._gpu_free_bytes

    @property
    def fits(self) -> bool:
        if self.place == "split" and self.ram_bytes > self.machine.free_bytes:
            return False
        return self.total <= self.free_bytes

    @property
    def ram_bytes(self) -> int:
        """The part of `total` that is not meant for a GPU."""
        return self.total - self.gpu_bytes

    @property
    def gpu_bytes(self) -> int:
        if self.gpu is None:
            return 0
        return self._gpu_weights + self.gpu_cache + self._gpu_overhead

    @cached_property
    def gpu_cache(self) -> int:
        """The part of `cache` that lies on the GPU."""
        if self.gpu is None:
            return 0
        return self.cache if self.gpu_layers is None else self._cache_of_last(self.gpu_layers)

    @property
    def fits_on_gpu(self) -> bool:
        """Whether the part that is meant for the GPUs fits there."""
        return self.gpu_bytes <= self._gpu_free_bytes

    @property
    def tokens_per_s(self) -> float | None:
        """The decode speed early in a chat. None if a bandwidth is unknown."""
        gpu_share = self._gpu_share
        if self.cpu_experts:
            weights = self._weight_bytes
            read_on_cpu = weights.experts_per_token * sum(weights.experts[: self.cpu_experts]) / sum(weights.experts)
            gpu_share = 1 - read_on_cpu / self.step_bytes
        parts = []
        if self.gpu and gpu_share > 0:
            parts.append((gpu_share, self.gpu.bandwidth, _TORCH_PACE if self.engine == "transformers" else _GPU_PACE))
        if gpu_share < 1:
            parts.append(
                (
                    1 - gpu_share,
                    self.machine.bandwidth,
                    _C_PACE if self._runs_c_kernels or self.engine == "llama.cpp" else _TORCH_PACE,
                )
            )
        seconds = 0.0
        for share, bandwidth, (efficiency, fixed_seconds) in parts:
            if not bandwidth:
                return None
            seconds += share * (self.step_bytes / (bandwidth * efficiency) + fixed_seconds)
        return 1 / seconds

    def _cache_of_last(self, layers: int) -> int:
        profile = self.profile
        total = 4 * profile.state_values * (1 + MAX_STATE_SNAPSHOTS) * layers // profile.layers
        first = profile.layers - layers
        for spec, count in Counter(spec for layer, spec in profile.caches.items() if layer >= first).items():
            # The transformers engine keeps every token, also behind a window.
            kept = spec._replace(int8=self.kv_cache == "int8", window=spec.window if self.is_native else 0)
            total += count * kept.pages(self.context, self.step_tokens) * PAGE_TOKENS * kept.token_bytes(self.bf16)
        return total

    @property
    def _cache_rooms(self) -> list[tuple[int, int]]:
        """For each memory that holds a part of the cache: that part, and the most that it takes with headroom."""
        parts = [(self.gpu_cache, self._gpu_free_bytes - self.gpu_bytes)] if self.gpu else []
        if self.gpu is None or not self.gpu.backend.has_own_memory:
            parts.append((self.cache, self.machine.free_bytes - self.total))
        elif self.place == "split":
            parts.append((self.cache - self.gpu_cache, self.machine.free_bytes - self.ram_bytes))
        return [(cache, _without_headroom(cache + unused)) for cache, unused in parts]

    @property
    def _gpu_free_bytes(self) -> int:
        if self.gpu is None:
            return 0
        return self.gpu.free_bytes + (self.gpu.other_free_bytes if self.place == "spread" else 0)

    @cached_property
    def _weight_bytes(self) -> WeightBytes:
        profile, weights = self.profile, self.profile.sizes[self.quant].at(self.bf16)
        if not (self.is_native and self.gpu and (bits := self.gpu.backend.bits_held(self.quant))):
            return weights
        head = min(profile.vocabulary * profile.hidden, profile.parameters)
        total = max(int((profile.parameters - head) * bits[0] + head * bits[1]) // 8, weights.total)
        return WeightBytes(total, weights.per_token * total // max(weights.total, 1))

    @property
    def _runs_c_kernels(self) -> bool:
        return self.is_native and self.machine.runs_c_kernels

    @property
    def _is_all_in_gpu_memory(self) -> bool:
        return self.place == "gpu" and self.gpu is not None and self.gpu.backend.has_own_memory

    @property
    def _gpu_weights(self) -> int:
        weights = self._weight_bytes
        if self.gpu_layers is None:
            return weights.total
        if not weights.layers:
            return weights.total * self.gpu_layers // self.profile.layers
        first = self.profile.layers - self.gpu_layers
        return weights.head + sum(weights.layers[first:]) - sum(weights.experts[first : self.cpu_experts])

    @property
    def _gpu_share(self) -> float:
        if self.gpu is None:
            return 0
        if self.place == "spread":
            return min(self._gpu_free_bytes / self.gpu_bytes, 1)
        return self._gpu_weights / self.weights if self.weights else 1

    @property
    def _gpu_overhead(self) -> int:
        if self.gpu is None:
            return 0
        margin = SPLIT_MARGIN_BYTES if self.place == "split" else 0
        return GPU_WORKSPACE_BYTES + margin + self.chunk_tokens * self.profile.hidden * ACTIVATION_BYTES

    @property
    def _ram_overhead(self) -> int:
        overhead = BASE_BYTES + BYTES_PER_VOCABULARY_ENTRY * self.profile.vocabulary
        if self.engine != "llama.cpp" and (self.gpu or not self._runs_c_kernels):
            overhead += TORCH_BYTES
        return overhead


def _without_headroom(spare_bytes: int) -> int:
    headroom = max(HEADROOM_SHARE * spare_bytes, min(LEAST_HEADROOM_BYTES, spare_bytes / 2))
    return int(spare_bytes - headroom)
