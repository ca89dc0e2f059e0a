"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Sequence

# The out-of-memory messages of torch, ONNX Runtime and C++, which do not raise `MemoryError`.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough memory|(can't|cannot|failed to) allocate memory|bad[ _]alloc",
    re.IGNORECASE,
)


class HandfulError(Exception):
    """The base class of all expected errors."""

    exit_status = 1


class InputError(HandfulError, ValueError):
    """An input file, directory or array is invalid."""


class SettingError(HandfulError, ValueError):
    """A name, option or recipe key is invalid."""

    exit_status = 2


class UnreadableImage(InputError):
    """One image cannot be decoded. The message is `name: cause`.

    Example:
        >>> from handful import UnreadableImage, load_image
        >>> try:
        ...     load_image(b"no image")
        ... except UnreadableImage as error:
        ...     print(error)
        an image in memory: damaged, or not an image in a known format
    """


class TextTooLong(InputError):
    """The text at `index` has more than `max_tokens` tokens."""

    def __init__(self, index: int, token_count: int, max_tokens: int) -> None:
        super().__init__(f"Text {index} has {token_count} tokens; the maximum is {max_tokens}.")
        self.index = index
        self.token_count = token_count
        self.max_tokens = max_tokens

    @property
    def excess_fraction(self) -> float:
        """The fraction of the tokens that exceed the limit."""
        return 1 - self.max_tokens / self.token_count


class TrainingDiverged(HandfulError):
    """The loss or the weights diverged during training."""


class TrainingCollapsed(HandfulError):
    """A run finished and was saved, but its accuracy is at chance level."""


def to_handful_error(error: Exception) -> HandfulError | None:
    """Convert `error` to a user-facing error. Return None for a bug, which needs a traceback."""
    if isinstance(error, HandfulError):
        return error
    if isinstance(error, OSError) and error.errno != errno.ENOMEM:
        prefix = f"{error.filename}: " if error.filename else ""
        return HandfulError(f"{prefix}{error.strerror or error}.")
    if isinstance(error, MemoryError | OSError) or _OUT_OF_MEMORY.search(str(error)):
        if re.search("CUDA|MPS", str(error)):
            return HandfulError("The GPU ran out of memory. Use smaller sizes, or `device=cpu`.")
        return HandfulError(
            "Ran out of memory. Close other programs, pass fewer images at a time, or choose a "
            "smaller encoder."
        )
    return None


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate most similar to `name`, or None if none is similar."""
    matches = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0.5)
    return matches[0] if matches else None


def create_unknown_name_error(kind: str, name: str, candidates: Iterable[str]) -> SettingError:
    """Return the error for an unknown `name` of `kind`, suggesting the closest candidate."""
    names = sorted(candidates)
    closest = find_closest_name(name.lower(), names)
    hint = f" Did you mean '{closest}'?" if closest else ""
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 30 else ""
    return SettingError(f"Unknown {kind} '{name}'.{hint}{choices}")


def require(condition: bool, message: str) -> None:
    """Raise a `SettingError` with `message` unless `condition` is true."""
    if not condition:
        raise SettingError(message)


def format_indented_list(items: Iterable[object]) -> str:
    """Format `items` as indented lines, each preceded by a newline."""
    return "".join(f"\n  {item}" for item in items)


def format_truncated_list(items: Sequence[object], count: int = 5) -> str:
    """Join the first `count` items with commas, and append the number of omitted items."""
    text = ", ".join(str(item) for item in items[:count])
    return text if len(items) <= count else f"{text} and {len(items) - count:,} more"
