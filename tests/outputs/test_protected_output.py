"""An edited result file is backed up before it is replaced; an unedited one is only replaced."""

import shutil
from pathlib import Path

import pytest

from handful.outputs.protected_output import open_protected_output
from handful.utils.errors import InputError
from handful.utils.storage import check_writable


def write_output(path, content):
    with open_protected_output(path) as stream:
        stream.write(content)


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_unedited_file_is_replaced_without_backup(tmp_path, caplog):
    write_output(tmp_path / "labels.csv", b"first")
    write_output(tmp_path / "labels.csv", b"second")
    assert read_visible_files(tmp_path) == {"labels.csv": b"second"}
    assert not caplog.text


def test_each_edit_gets_unique_backup_name(tmp_path, caplog):
    path = tmp_path / "labels.csv"
    for edit in (b"edit 1", b"edit 2"):
        write_output(path, b"result")
        path.write_bytes(edit)
    write_output(path, b"result")
    assert read_visible_files(tmp_path) == {
        "labels.csv": b"result",
        "labels.edited.csv": b"edit 1",
        "labels.edited-2.csv": b"edit 2",
    }
    assert "labels.edited-2.csv" in caplog.text


def test_edit_saved_during_write_is_backed_up(tmp_path):
    path = tmp_path / "labels.csv"
    write_output(path, b"first")
    with open_protected_output(path) as stream:
        stream.write(b"second")
        path.write_bytes(b"edit")
    assert (tmp_path / "labels.edited.csv").read_bytes() == b"edit"


def test_file_without_checksum_is_backed_up(tmp_path):
    (tmp_path / "labels.csv").write_bytes(b"foreign")
    write_output(tmp_path / "labels.csv", b"result")
    assert (tmp_path / "labels.edited.csv").read_bytes() == b"foreign"


@pytest.mark.parametrize("content", [b"", b"result"])
def test_empty_or_identical_file_is_not_backed_up(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    write_output(tmp_path / "labels.csv", b"result")
    assert read_visible_files(tmp_path) == {"labels.csv": b"result"}


def test_checksum_stays_valid_in_copied_directory(tmp_path):
    write_output(tmp_path / "old/labels.csv", b"first")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    write_output(tmp_path / "new/labels.csv", b"second")
    assert read_visible_files(tmp_path / "new") == {"labels.csv": b"second"}


def test_failed_write_leaves_edited_file_unchanged(tmp_path):
    (tmp_path / "labels.csv").write_bytes(b"edit")
    with pytest.raises(KeyboardInterrupt), open_protected_output(tmp_path / "labels.csv"):
        raise KeyboardInterrupt
    assert read_visible_files(tmp_path) == {"labels.csv": b"edit"}


def test_maximum_length_file_name_is_backed_up(tmp_path):
    path = tmp_path / f"{'é' * 125}.csv"
    path.write_bytes(b"edit")
    write_output(path, b"result")
    assert set(read_visible_files(tmp_path).values()) == {b"edit", b"result"}


def emulate_sharing_violation(monkeypatch, method_name, locked_path):
    method = getattr(Path, method_name)

    def call_unless_locked(*args, **kwargs):
        if locked_path in args:
            raise PermissionError(13, "Permission denied")
        return method(*args, **kwargs)

    monkeypatch.setattr(Path, method_name, call_unless_locked)


def test_check_writable_rejects_locked_file(tmp_path, monkeypatch):
    path = tmp_path / "labels.csv"
    path.write_bytes(b"edit")
    emulate_sharing_violation(monkeypatch, "open", path)
    with pytest.raises(InputError, match="open in another program"):
        check_writable(path)


def test_file_locked_during_write_redirects_results_to_new_path(tmp_path, monkeypatch):
    path = tmp_path / "labels.csv"
    path.write_bytes(b"edit")
    emulate_sharing_violation(monkeypatch, "replace", path)
    with pytest.raises(InputError, match=r"results are in .*labels\.new\.csv"):
        write_output(path, b"result")
    assert read_visible_files(tmp_path) == {"labels.csv": b"edit", "labels.new.csv": b"result"}
