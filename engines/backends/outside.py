"""Opening a model for MLX or llama.cpp, which are imported only to build it."""

from dataclasses import fields

from chatui.engines.core.contract import Engine
from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import llama_cpp_gpu
from chatui.engines.hardware.out_of_memory import clear_tracebacks
from chatui.engines.planning.engine_choice import ignored_by_mlx, mlx_model_types
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.model_files import ModelFiles


class OutsideEngineFailed(ChatuiError):
    """If `auto` chose it, one of chatui's own engines may still run the model."""


def check_outside(engine: str, files: ModelFiles, profile: Profile, machine: Machine, options: LoadOptions) -> None:
    """Raises `ChatuiError` if it cannot run this model as the options ask."""
    if engine == "llama.cpp":
        if not profile.is_gguf:
            raise ChatuiError("The llama.cpp engine runs only GGUF files. Name one, or leave out --engine.")
        if not llama_cpp_gpu.is_installed():
            raise ChatuiError(f"llama.cpp is not installed. Run `{llama_cpp_gpu.INSTALL_COMMAND}`.")
        if options.device not in ("auto", "cpu") and not machine.llama_cpp_gpu:
            raise ChatuiError("This llama.cpp was built for no GPU that is here. Use --device cpu, or build it again.")
    elif not mlx_model_types():
        raise ChatuiError("MLX is not installed. Run `pip install mlx-lm`, and on Linux also `pip install 'mlx[cpu]'`.")
    elif options.device.startswith("cuda"):
        raise ChatuiError("The mlx engine runs on an Apple GPU or on the CPU. Leave out --device or --engine.")
    elif not profile.is_gguf and (setting := ignored_by_mlx(files.config)):
        raise ChatuiError(f"mlx-lm ignores this model's {setting}, so its replies would be wrong. Leave out --engine.")
    elif not profile.mlx_type:
        raise ChatuiError(f"The mlx engine reads MLX's folders and original safetensors, which {files.name} is not.")
    elif profile.mlx_type not in mlx_model_types():
        raise ChatuiError(
            f"mlx-lm has no model of the type {profile.mlx_type!r:.60}. Upgrade it, or leave out --engine."
        )


def files_for(engine: str, files: ModelFiles) -> ModelFiles:
    if engine != "llama.cpp":
        return files
    from chatui.engines.backends.llama_cpp.tokenizer import LlamaCppFiles

    return LlamaCppFiles(**{field.name: getattr(files, field.name) for field in fields(files)})


def build_outside(files: ModelFiles, plan: Plan, options: LoadOptions, monitor: Monitor) -> Engine:
    monitor.report(Progress(f"Starting {plan.engine}"))
    try:
        if plan.engine == "mlx":
            from chatui.engines.backends.mlx.loader import load_engine

            return load_engine(files, plan, monitor)
        from chatui.engines.backends.llama_cpp.engine import LlamaCppEngine

        return LlamaCppEngine(files, plan, options, monitor)
    except Cancelled:
        raise
    except Exception as error:  # mlx-lm's models refuse a config with any kind of error.
        clear_tracebacks(error)
        cause = f"The {plan.engine} engine cannot load {files.name} ({summary(error):.300}). Try --engine native."
        raise OutsideEngineFailed(str(error) if isinstance(error, ChatuiError) else cause) from error
