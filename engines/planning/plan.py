"""A plan for one load, and what it costs. Every estimate of memory and speed comes from the formulas here."""

from dataclasses import dataclass
from typing import Literal

from chatui.engines.hardware.cpu import CPU
from chatui.engines.hardware.device import Device
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.profile import Profile, WeightBytes

# In RAM, beside the weights and the KV cache: the interpreter and a step's buffers, the tokenizer, and torch.
BASE_BYTES = 65_000_000
BYTES_PER_VOCABULARY_ENTRY = 600
TORCH_BYTES = 500_000_000
# On a GPU: the kernels' workspaces, and a chunk's activations for each token and hidden channel.
GPU_WORKSPACE_BYTES = 200_000_000
ACTIVATION_BYTES = 40
# For the KV cache of a model whose config is not understood, as a share of its weights.
UNKNOWN_CACHE_SHARE = 0.25
MAX_STATE_SNAPSHOTS = 8

# The share of the memory bandwidth that decoding reaches, and the seconds that a token costs whatever the model's size.
# The C kernels' figures fit the table in docs/performance.md. The others are guesses.
_C_PACE = (0.85, 0.0006)
_GPU_PACE = (0.65, 0.001)
_TORCH_PACE = (0.5, 0.005)

# "split" is the native engine's last layers on the GPU and the rest on the CPU. "spread" is accelerate's layout over
# all the GPUs, and over RAM once they are full.
Place = Literal["cpu", "gpu", "split", "spread"]


def kv_cache_bytes(values: int, bf16: bool) -> int:
    return values * (2 if bf16 else 4)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes follow from the fields, with the context full. So `replace` gives the cost of another choice."""

    profile: Profile
    machine: Machine
    is_native: bool
    place: Place
    quant: str
    context: int
    bf16: bool
    kv_cache: str = "float"
    parallel: int = 1
    """The most sequences that run at once."""
    gpu_layers: int | None = None
    """Set only in a split."""
    notices: tuple[str, ...] = ()
    """What to tell the user who loads it."""

    @property
    def gpu(self) -> Device | None:
        return None if self.place == "cpu" else self.machine.gpu

    @property
    def chunk_tokens(self) -> int:
        if self.gpu is None or self.place == "split":
            return CPU.chunk_tokens(self.machine.cpu_kernels, self.profile.parameters)
        return min(self.context, self.gpu.backend.chunk_tokens(self.gpu.kernels, self.profile.parameters))

    @property
    def weights(self) -> int:
        return self._weight_bytes.total

    @property
    def cache(self) -> int:
        """The KV cache, and the recurrent state with its snapshots."""
        if not self.profile.layers:
            return int(UNKNOWN_CACHE_SHARE * self.weights)
        states = 4 * self.profile.state_values * (1 + MAX_STATE_SNAPSHOTS)
        return kv_cache_bytes(self.profile.cache_values * self.context, self.bf16) + states

    @property
    def cache_budget(self) -> int:
        """What the pages and state slots of all sequences together may grow to. Never less than `cache`."""
        return self.cache + max(self.free_bytes - self.total, 0) // 2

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
        other_gpus = self.gpu.other_free_bytes if self.place == "spread" else 0
        return self.machine.free_bytes + self.gpu.free_bytes + other_gpus

    @property
    def fits(self) -> bool:
        return self.total <= self.free_bytes

    @property
    def gpu_bytes(self) -> int:
        if self.gpu is None:
            return 0
        cache = self.cache
        if self.gpu_layers is not None:
            cache = cache * self.gpu_layers // self.profile.layers
        return self._gpu_weights + cache + self._gpu_overhead

    @property
    def fits_on_gpu(self) -> bool:
        """Whether the part that is meant for the GPUs fits there."""
        if self.gpu is None:
            return True
        other_gpus = self.gpu.other_free_bytes if self.place == "spread" else 0
        return self.gpu_bytes <= self.gpu.free_bytes + other_gpus

    @property
    def tokens_per_s(self) -> float | None:
        """The decode speed early in a chat. None if a bandwidth is unknown."""
        gpu_share = self._gpu_share
        parts = []
        if self.gpu and gpu_share > 0:
            parts.append((gpu_share, self.gpu.bandwidth, _GPU_PACE if self.is_native else _TORCH_PACE))
        if gpu_share < 1:
            parts.append((1 - gpu_share, self.machine.bandwidth, _C_PACE if self._runs_c_kernels else _TORCH_PACE))
        seconds = 0.0
        for share, bandwidth, (efficiency, fixed_seconds) in parts:
            if not bandwidth:
                return None
            seconds += share * (self._weight_bytes.per_token / (bandwidth * efficiency) + fixed_seconds)
        return 1 / seconds

    @property
    def _weight_bytes(self) -> WeightBytes:
        return self.profile.sizes[self.quant].at(self.bf16)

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
        return weights.head + sum(weights.layers[self.profile.layers - self.gpu_layers :])

    @property
    def _gpu_share(self) -> float:
        if self.gpu is None:
            return 0
        if self.place == "spread":
            return min((self.gpu.free_bytes + self.gpu.other_free_bytes) / self.gpu_bytes, 1)
        return self._gpu_weights / self.weights if self.weights else 1

    @property
    def _gpu_overhead(self) -> int:
        if self.gpu is None:
            return 0
        return GPU_WORKSPACE_BYTES + self.chunk_tokens * self.profile.hidden * ACTIVATION_BYTES

    @property
    def _ram_overhead(self) -> int:
        overhead = BASE_BYTES + BYTES_PER_VOCABULARY_ENTRY * self.profile.vocabulary
        if self.gpu or not self._runs_c_kernels:
            overhead += TORCH_BYTES
        return overhead
