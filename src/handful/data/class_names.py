"""Read classes from a text file with one `name` or `name: description` per line."""

import itertools
import logging
import re
from pathlib import Path
from typing import NamedTuple

from handful.data.discovery import IMAGE_SUFFIXES
from handful.data.labels import unify_labels
from handful.data.tabular.label_table import LABEL_TABLE_HEADER
from handful.data.tabular.parsing import DELIMITERS, MAX_TITLE_ROWS
from handful.data.text import normalize_name, read_text_file
from handful.utils.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

MAX_LINES = 20_000
MAX_LINE_LENGTH = 2000

_SAVE_AS_UTF8 = "Open it in Notepad or another editor, and save it with the encoding UTF-8."
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_IMAGE_PATH = re.compile(
    rf"\w({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![^\s{DELIMITERS}:\"'])", re.IGNORECASE
)
# A colon, but not that of 16:9; or the tab between two cells from a spreadsheet.
_SEPARATOR = re.compile(r"\t|(?<!\d)[:\uff1a]|[:\uff1a](?!\d)")
_BULLET = re.compile(r"[-*+\u2022]\s+")
_NUMBERING = re.compile(r"\d+[.)]\s+")
# "#1 grade" and "C#" are names.
_COMMENT = re.compile(r"^(#(?!\d)|//).*|\s+(#|//)\s.*")
_UNDERLINE = re.compile(r"[-=~]{3,}")
_DECORATION = re.compile(r"[-=~*_]{3,}|(\w+\s*=\s*)?[\[{(]|[\]})]|```\w*")
_SECTION = re.compile(r"\[[^\],\"']+\]|[-=*]{2,}.+[-=*]{2,}:?")
_TITLE = re.compile(
    r"((my|our|the|list of) )*((class|category|label)[ _]?names?|class(es)?|categor(y|ies)|labels?"
    r"|names?)( list)?(:|\s*(?P<delimiter>[,;:\t|])\s*(description|prompt)s?)?",
    re.IGNORECASE,
)
_QUOTE_PAIRS = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019", "\u201e\u201c", "\u00ab\u00bb")
_QUOTED_NAME = re.compile(r"""(["'])((?:(?!\1).)+)\1\s*(?:[:,;\t]|$)(.*)""")
_TRAILING_DELIMITERS = ",;\uff0c\u3001 \t"


class _Line(NamedTuple):
    """A non-blank line. `text` has no comment, indentation, bullet or trailing delimiter.

    `depth` is the width of its indentation and bullet.
    """

    number: int
    text: str
    depth: int


def is_names_file(path: Path) -> bool:
    """Return whether `path` is a `.txt` file that is not a table of image paths and labels."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    text = read_text_file(path, _SAVE_AS_UTF8, errors="surrogateescape")
    lines = [line for line in text.split("\n") if _COMMENT.sub("", line.strip())]
    lines = lines[: 2 * MAX_TITLE_ROWS]
    if lines and LABEL_TABLE_HEADER.matches_header(re.split(f"[{DELIMITERS}]", lines[0])):
        return False
    # A description may mention an image file.
    return not any(_IMAGE_PATH.search(re.split(r":\s", line)[0]) for line in lines)


def read_class_names(path: Path) -> dict[str, str]:
    """Return each class's description, which is empty if it has none, in the order of the file."""
    lines = _read_lines(path)
    title = _TITLE.fullmatch(lines[0].text) if len(lines) > 1 else None
    delimiter = title["delimiter"] if title else None
    headings = [lines[0]] if title else []
    headings += _find_headings(lines[len(headings) :])
    if headings:
        logger.info(
            "Read as headings in %s, not as classes: %s. Put a class's name in quotes to keep it.",
            *(path, format_truncated_list([f"'{line.text}'" for line in headings])),
        )
    heading_numbers = {line.number for line in headings}
    lines = [line for line in lines if line.number not in heading_numbers]
    lines = _split_inline_list(lines[0]) if len(lines) == 1 and not delimiter else lines
    if not lines:
        raise InputError(f"{path} names no class. Write one on each line.")
    entries = [_parse_entry(line.text, delimiter, f"{path}, line {line.number}") for line in lines]
    names = unify_labels([name for name, _ in entries])

    descriptions: dict[str, str] = {}
    duplicates = []
    for (number, _, _), name, (_, description) in zip(lines, names, entries, strict=True):
        previous_description = descriptions.get(name)
        if (
            previous_description
            and description
            and previous_description.lower() != description.lower()
        ):
            raise InputError(
                f"{path}, line {number}: '{name}' already has another description. Keep one, or "
                "join them on one line."
            )
        if previous_description is not None:
            duplicates.append(name)
        descriptions[name] = previous_description or description
    if duplicates:
        logger.info(
            "Merged duplicate class names in %s: %s.", path, format_truncated_list(duplicates)
        )
    return descriptions


def _read_lines(path: Path) -> list[_Line]:
    """Return the lines that hold a class or a heading."""
    content = read_text_file(path, _SAVE_AS_UTF8).rstrip("\x1a")
    if _CONTROL.search(content):  # UTF-16 without a byte-order mark decodes, with NULs.
        raise InputError(f"{path} has control characters, so is not plain text. {_SAVE_AS_UTF8}")
    lines: list[_Line] = []
    # Concatenated files contain several byte-order marks.
    for number, raw_line in enumerate(
        normalize_name(content.replace("\ufeff", "")).splitlines(), 1
    ):
        text = raw_line.strip()
        if len(text) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}, line {number} is too long. Write one class on each line, in 40 words at "
                "most."
            )
        text = _COMMENT.sub("", text).rstrip(_TRAILING_DELIMITERS)
        if _UNDERLINE.fullmatch(text) and lines and lines[-1].number == number - 1:
            if len(lines) == 1 or lines[-2].number < number - 2:  # Otherwise it is a separator.
                lines[-1] = lines[-1]._replace(text=f"[{lines[-1].text}]")
        elif text and not _DECORATION.fullmatch(text):
            bullet = _BULLET.match(text) or _NUMBERING.match(text)
            bullet_width = bullet.end() if bullet else 0
            depth = len(raw_line) - len(raw_line.lstrip()) + bullet_width
            lines.append(_Line(number, text[bullet_width:], depth))
    if len(lines) > MAX_LINES:
        raise InputError(f"{path} exceeds the limit of {MAX_LINES:,} lines.")
    return lines


def _find_headings(lines: list[_Line]) -> list[_Line]:
    """Return `[Section]` lines, and lines such as `Animals:` that introduce a list of names."""
    has_descriptions = any(_SEPARATOR.search(line.text.rstrip(":\uff1a")) for line in lines)
    headings = []
    for index, (line, following) in enumerate(itertools.pairwise(lines)):
        starts_block = index == 0 or lines[index - 1].number < line.number - 1
        precedes_bare_name = not _SEPARATOR.search(following.text)
        introduces_list = following.depth > line.depth or (
            precedes_bare_name and (starts_block or not has_descriptions)
        )
        is_section = _SECTION.fullmatch(line.text) and not _SECTION.fullmatch(following.text)
        if is_section or (line.text.endswith((":", "\uff1a")) and introduces_list):
            headings.append(line)
    return headings


def _split_inline_list(line: _Line) -> list[_Line]:
    """Split a file's only line, such as `hat, shoes` or `["hat", "shoes"]`, into its names."""
    if _SEPARATOR.search(line.text):
        return [line]
    text = line.text[1:-1] if line.text[0] + line.text[-1] == "[]" else line.text
    names = re.findall(r""""[^"]*"|[^,;\s][^,;]*""", text)
    return [line._replace(text=name.strip()) for name in names]


def _parse_entry(text: str, delimiter: str | None, location: str) -> tuple[str, str]:
    """Return a line's name and description. `delimiter` is the one in the header row, if any."""
    quoted = _QUOTED_NAME.fullmatch(text)
    if quoted and quoted[3].strip():
        name, description = quoted[2], quoted[3]
    else:
        text = _strip_quotes(text)  # A spreadsheet quotes a whole line that contains a comma.
        fields = text.split(delimiter, 1) if delimiter else _SEPARATOR.split(text, maxsplit=1)
        name, description = fields[0], "".join(fields[1:])
    name = _strip_quotes(name)
    if not name:
        raise InputError(f"{location} has no name before its colon.")
    if name.startswith('"') and name.count('"') == 1:
        raise InputError(f"{location}: a quote is not closed.")
    return " ".join(name.split()), " ".join(_strip_quotes(description).split())


def _strip_quotes(text: str) -> str:
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] + text[-1] in _QUOTE_PAIRS
    return text[1:-1].replace('""', '"').strip() if is_quoted else text
