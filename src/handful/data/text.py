"""Text file reading and Unicode normalisation."""

import re
import unicodedata
from pathlib import Path

from handful.utils.errors import InputError

MAX_TABLE_BYTES = 200 * 10**6
# A line number and the cells on that line.
Row = tuple[int, list[str]]
_WIDTH_VARIANTS = re.compile("[\uff01-\uffee]+")
_SURROGATE = re.compile("[\udc80-\udcff]")


def normalize_name(name: str) -> str:
    """Return `name` in NFC with ordinary spaces, so that identical-looking names compare equal."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def normalize_width(text: str) -> str:
    """Replace full- and half-width forms. NFKC on all of `text` would also turn x² into x2."""
    return _WIDTH_VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def has_surrogates(text: str) -> bool:
    """Return whether `text` holds bytes that were not valid UTF-8."""
    return _SURROGATE.search(text) is not None


def escape_surrogates(text: str) -> str:
    """Return `text` with its non-UTF-8 bytes as backslash escapes, for strict UTF-8 formats."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_table_size(path: Path) -> None:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_TABLE_BYTES // 10**6} MB.")


def read_text_file(path: Path, encoding_hint: str, errors: str = "strict") -> str:
    """Return the content of a UTF-8 file, without a byte-order mark.

    Args:
        encoding_hint: Appended to the error message if the file is not UTF-8.
        errors: The codec's error handler.
    """
    try:
        check_table_size(path)
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. {encoding_hint}") from error


def read_token_rows(path: Path) -> list[Row]:
    """Return the line number and whitespace-separated tokens of each non-blank line."""
    lines = read_text_file(path, "Replace it.").splitlines()
    return [
        (line_number, line.split()) for line_number, line in enumerate(lines, 1) if line.strip()
    ]
