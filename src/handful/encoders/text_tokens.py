"""Tokenization for SigLIP 2's text tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from handful.encoders.hub import download_hub_file, explain_download_errors
from handful.encoders.text_tower import SIGLIP2_TEXT_TOWER, TokenIds
from handful.encoders.towers import Tower
from handful.encoders.weights import build_public_url, find_cached_file, get_manual_weights_path
from handful.utils.errors import InputError, TextTooLong
from handful.utils.storage import compute_file_digest

MAX_TOKENS = 64
_TOKENIZER_FILE = "tokenizer.json"
_PADDING_ID = 0


@dataclass(frozen=True)
class Vocabulary:
    """The `tokenizer.json` in a tower's repository, with its size in bytes and its SHA-256."""

    tower: Tower
    size: int
    sha256: str

    def tokenize_texts(self, texts: Sequence[str]) -> TokenIds:
        """Return token IDs [texts, MAX_TOKENS], lowercased and padded as in training."""
        from tokenizers import Tokenizer  # Imported late, for start-up time.

        tokenizer: Any = Tokenizer.from_file(str(self._find_tokenizer_file()))
        # Supports tokenizers before and after 1.0, because other libraries pin older versions.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        tokens = np.full((len(texts), MAX_TOKENS), _PADDING_ID, np.int64)
        for index, text in enumerate(texts):
            # The space keeps <eos> or <pad> in the text from being parsed as a special token.
            ids = tokenizer.encode(" ".join(text.lower().replace("<", "< ").split())).ids
            if len(ids) > MAX_TOKENS:
                raise TextTooLong(index, len(ids), MAX_TOKENS)
            tokens[index, : len(ids)] = ids
        return tokens

    def _find_tokenizer_file(self) -> Path:
        """Return the path of the verified tokenizer file, downloading it if it is not on disk."""
        tower = self.tower
        repository = tower.repository
        revision = tower.revision
        manual_path = get_manual_weights_path(tower.model_name).with_suffix(f".{_TOKENIZER_FILE}")
        path = (
            manual_path
            if manual_path.is_file()
            else find_cached_file(repository, _TOKENIZER_FILE, revision)
        )
        if path is None:
            url = build_public_url(repository, revision, _TOKENIZER_FILE)
            with explain_download_errors(tower.title, url, manual_path):
                path = download_hub_file(
                    repository, _TOKENIZER_FILE, revision, "the vocabulary", self.sha256
                )
        if compute_file_digest(path) != self.sha256:
            raise InputError(
                f"{path.resolve()} is damaged or is not the vocabulary of {tower.title}: its "
                "checksum differs. Replace it, or delete it if it was downloaded."
            )
        return path


SIGLIP2_VOCABULARY = Vocabulary(
    SIGLIP2_TEXT_TOWER,
    size=34_363_039,
    sha256="cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322",
)
