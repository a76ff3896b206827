"""A folder of checkpoints from one training run: which there are, and which is the latest."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.sources.adapters import adapter_files, is_adapter
from chatui.engines.sources.folder import missing_files, weight_files

SUFFIXES = (".pt", ".pth", ".ckpt")
_NOT_WEIGHTS = re.compile(r"\..*|(optim|optimizer|scheduler|scaler|rng_state|training_args)(?![a-z]).*", re.IGNORECASE)
_STEP_KEYS = ("step", "global_step", "iter_num", "iteration", "steps")
_LOSS_KEYS = ("val_loss", "eval_loss", "loss", "train_loss", "best_val_loss", "best_loss")
_STEP = re.compile(r"(?:step|iter(?:ation)?)s?[\W_]?(\d{1,18})(k?)", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep|e)[\W_]?(\d{1,18})", re.IGNORECASE)
# A whole number that is neither part of a loss (0.25) nor a model's size (125m).
_BARE_NUMBER = re.compile(r"(?<![\d.])(\d{1,18})(k?)(?![\d.]|[mb](?![a-z]))", re.IGNORECASE)


class SavedCheckpoint(Struct, frozen=True):
    path: Path
    step: int | None = None
    loss: float | None = None
    size: int = 0
    fault: str | None = None
    step_is_stored: bool = False

    @property
    def summary(self) -> str:
        facts = []
        if self.step is not None:
            facts.append(f"step {self.step:,}")
        if self.loss is not None:
            facts.append(f"loss {self.loss:.4g}")
        if self.fault:
            facts.append("unreadable")
        return ", ".join(facts)

    @property
    def label(self) -> str:
        return f"{self.path.name} ({self.summary})" if self.summary else self.path.name


def is_checkpoint_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not _NOT_WEIGHTS.fullmatch(path.name)


def is_training_run(folder: Path) -> bool:
    """Whether a folder holds checkpoints, and is not a model itself."""
    with suppress(OSError, ChatuiError):
        return bool(_members(folder)) and not is_adapter(folder) and bool(missing_files(folder))
    return False


def list_checkpoints(folder: Path) -> list[SavedCheckpoint]:
    """The latest first, and those that cannot be read last."""
    return _latest_first([_describe(path) for path in _members(folder)])


def latest_name(names: Iterable[str]) -> str | None:
    """The latest checkpoint among files of which only the names are known."""
    named = [SavedCheckpoint(path, _step_in_name(path)) for path in map(Path, names) if is_checkpoint_file(path)]
    return _latest_first(named)[0].path.as_posix() if named else None


def _members(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if (re.fullmatch(r"checkpoint-\d+", path.name) if path.is_dir() else is_checkpoint_file(path))
    ]


def _latest_first(checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    # Steps in names may count from the start of each epoch.
    by_epoch = all(_EPOCH.search(saved.path.name) and not saved.step_is_stored for saved in checkpoints)

    def order(saved: SavedCheckpoint) -> tuple[object, ...]:
        epoch_in_name = _EPOCH.search(saved.path.name)
        epoch = int(epoch_in_name[1]) if epoch_in_name else -1
        step = -1 if saved.step is None else saved.step
        progress = (epoch, step) if by_epoch else (step, epoch)
        is_readable = not saved.fault
        is_final = saved.path.stem.lower().endswith("end")
        is_final_by_name_alone = is_final and not saved.step_is_stored
        written = saved.path.stat().st_mtime if saved.size else 0
        return is_readable, is_final_by_name_alone, *progress, is_final, written, saved.path.name

    return sorted(checkpoints, key=order, reverse=True)


def _step_in_name(path: Path) -> int | None:
    numbers = _STEP.findall(path.stem) or _BARE_NUMBER.findall(_EPOCH.sub("", path.stem))
    if not numbers:
        return None
    digits, thousands = numbers[-1]
    return 1000 * int(digits) if thousands else int(digits)


def _describe(path: Path) -> SavedCheckpoint:
    saved = SavedCheckpoint(path, _step_in_name(path))
    try:
        facts, files = _trainer_state(path) if path.is_dir() else _pickled_state(path)
        saved = replace(saved, size=sum(file.stat().st_size for file in files))
    except (ChatuiError, OSError) as error:
        return replace(saved, fault=str(error))
    step, loss = _number(facts, _STEP_KEYS), _number(facts, _LOSS_KEYS)
    if step is None or not math.isfinite(step):
        return replace(saved, loss=loss)
    return replace(saved, step=int(step), loss=loss, step_is_stored=True)


def _pickled_state(path: Path) -> tuple[Mapping[str, Any], list[Path]]:
    from chatui.engines.formats.pickle import read_pickle, weights_in

    content = read_pickle(path)
    weights_in(content, path)
    return content, [path]


def _trainer_state(folder: Path) -> tuple[Mapping[str, Any], list[Path]]:
    files = adapter_files(folder) if is_adapter(folder) else weight_files(folder)
    facts: dict[str, Any] = {}
    with suppress(ChatuiError, TypeError, ValueError):  # The weights are of use without their history.
        state = read_json_object(folder / "trainer_state.json")
        for entry in state.get("log_history") or ():
            facts |= {key: entry[key] for key in ("loss", "eval_loss") if key in entry}
        facts["step"] = state.get("global_step")
    return facts, files


def _number(facts: Mapping[str, Any], keys: Sequence[str]) -> float | None:
    for key in keys:
        with suppress(KeyError, TypeError, ValueError, RuntimeError, OverflowError):
            return float(facts[key])
    return None
