import logging

import pytest

from handful.data.class_names import is_names_file, read_class_names
from handful.utils.errors import InputError

VALID_TEXT = "hat\nshoes: a pair of shoes: any kind\nmütze: 帽子\n"
CLASSES = {"hat": "", "shoes": "a pair of shoes: any kind", "mütze": "帽子"}


@pytest.fixture
def names_parser(tmp_path):
    def parse_names(content):
        path = tmp_path / "names.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_class_names(path)

    return parse_names


@pytest.mark.parametrize(
    "text",
    [
        VALID_TEXT,
        VALID_TEXT.rstrip(),
        "\ufeff" + VALID_TEXT,
        VALID_TEXT.replace("\n", "\r\n"),
        VALID_TEXT.replace("\n", "\r"),
        "\n" + VALID_TEXT.replace("\n", " \n \t\n  "),
        VALID_TEXT.replace("hat", "hat:").replace("\nshoes: ", "\nshoes\N{NO-BREAK SPACE}:"),
        VALID_TEXT.replace("mütze: ", "mu\u0308tze\uff1a"),
        VALID_TEXT.replace("\nshoes: ", "\nshoes\t"),
        "".join(f"- {line}\n" for line in VALID_TEXT.splitlines()),
        f"\ufeff{VALID_TEXT}\ufeff{VALID_TEXT}",
        f"{VALID_TEXT}Hat\nshoes\nhat\n",
        VALID_TEXT + "\x1a",
    ],
)
def test_read_class_names_ignores_editor_formatting(names_parser, text):
    assert names_parser(text) == CLASSES


def test_duplicate_name_is_merged_and_logged(names_parser, caplog):
    with caplog.at_level(logging.INFO, "handful"):
        assert names_parser("hat\ndress\nhat: a cap") == {"hat": "a cap", "dress": ""}
    assert "Merged duplicate class names" in caplog.text
    assert caplog.messages[-1].endswith(": hat.")


def test_colon_between_digits_is_not_separator(names_parser):
    assert names_parser("16:9\n4:3: an old screen") == {"16:9": "", "4:3": "an old screen"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n\n", "names no class"),
        ("hat\n: a dress", "line 2 has no name"),
        ("hat: a cap\n\nHat: a bonnet", "line 3: 'hat' already has another description"),
        ("hat\ndress: " + "very " * 500, "line 2 is too long"),
        ("hat\n" * 20_001, "limit of 20,000 lines"),
        (VALID_TEXT.encode("utf-16"), "save it with the encoding UTF-8"),
        ("hat\ndress".encode("utf-16-le"), "save it with the encoding UTF-8"),
        ("mütze\nhut".encode("cp1252"), "save it with the encoding UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_cause(names_parser, content, message):
    with pytest.raises(InputError, match=message):
        names_parser(content)


def test_is_names_file_excludes_tables_and_directories(tmp_path):
    files = {"a.TXT": VALID_TEXT, "b.txt": "File Name\tLabel\nx.jpg\that\n", "c.csv": VALID_TEXT}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "directory.txt").mkdir()
    assert [path.name for path in tmp_path.iterdir() if is_names_file(path)] == ["a.TXT"]


@pytest.mark.parametrize(
    "text",
    [
        "# Clothes\nhat  # any kind\n#boots\n// old\nshoes\n\n## Others\ndress",
        "Classes:\nhat\nshoes\ndress",
        "class\nhat\nshoes\ndress",
        "Accessories:\nhat\nshoes\nGarments:\ndress",
        "Accessories:\n  - hat\n  - shoes\n\nGarments:\n  - dress",
        "My wardrobe\n===========\nhat\nshoes\n---\ndress",
        "[accessories]\nhat\nshoes\n== Garments ==\ndress",
        "hat,\nshoes;\ndress,,",
        "\"hat\"\n'shoes',\n\u201cdress\u201d",
        '[\n  "hat",\n  "shoes",\n  "dress"\n]',
        '["hat", "shoes", "dress"]',
        "hat, shoes, dress",
        "1. hat\n2. shoes\n3. dress",
    ],
)
def test_headings_comments_and_list_syntax_are_ignored(names_parser, text):
    assert names_parser(text) == {"hat": "", "shoes": "", "dress": ""}


@pytest.mark.parametrize(
    "text",
    [
        '"hat": "a cap, or a beret",\n"shoes": "",',
        '"hat: a cap, or a beret"\nshoes',
        'name,description\nhat,"a cap, or a beret"\nshoes,',
    ],
)
def test_quotes_are_stripped_from_description(names_parser, text):
    assert names_parser(text) == {"hat": "a cap, or a beret", "shoes": ""}


def test_punctuation_inside_name_is_preserved(names_parser):
    names = ["C#", "#1 grade", '12" record', "men's shoes", "tench, Tinca tinca", "1.5 litre"]
    assert list(names_parser("\n".join(names))) == names


def test_quoted_name_is_not_parsed_as_heading(names_parser):
    assert list(names_parser('"label"\ncap')) == ["label", "cap"]
