"""Text embeddings in the space of SigLIP 2's image features."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from handful.encoders.feature_cache import FeatureCache
from handful.encoders.features import Features
from handful.encoders.text_tokens import SIGLIP2_VOCABULARY, Vocabulary
from handful.encoders.text_tower import DEPTH, WIDTH, run_text_tower
from handful.encoders.towers import find_tower
from handful.utils.errors import TextTooLong
from handful.utils.hardware import limit_thread_pools
from handful.utils.progress import track_progress

_BATCH_SIZE = 32


@dataclass(frozen=True)
class TextEncoder:
    """A text tower and its vocabulary. Neither is loaded if all texts are cached."""

    vocabulary: Vocabulary
    width: int
    depth: int

    @property
    def fingerprint(self) -> str:
        return self.vocabulary.tower.sha256

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def encode(self, texts: Sequence[str], *, use_cache: bool = True) -> Features:
        """Return L2-normalized embeddings [texts, width].

        Raises:
            TextTooLong: A text exceeds `MAX_TOKENS`. This is checked before the tower's download.
        """
        # A name from a directory that is not UTF-8 has surrogates, which the tokenizer rejects.
        texts = [text.encode(errors="replace").decode() for text in texts]
        digests = {text: hashlib.sha256(text.encode()).digest() for text in texts}
        with ExitStack() as stack:
            cache = stack.enter_context(closing(FeatureCache(self))) if use_cache else None
            cached = {text: cache.get(digest) for text, digest in digests.items()} if cache else {}
            vectors = {text: vector for text, vector in cached.items() if vector is not None}
            if missing := [text for text in digests if text not in vectors]:
                try:
                    vectors |= zip(missing, self._compute_embeddings(missing), strict=True)
                except TextTooLong as error:
                    raise TextTooLong(
                        texts.index(missing[error.index]), error.token_count, error.max_tokens
                    ) from None
            if cache:
                for text in missing:
                    cache.put(digests[text], vectors[text])
        return np.stack([vectors[text] for text in texts])

    @limit_thread_pools()
    def _compute_embeddings(self, texts: Sequence[str]) -> Features:
        tokens = self.vocabulary.tokenize_texts(texts)
        weights_path = find_tower(self.vocabulary.tower)
        embeddings = []
        with track_progress("Encoding class names", len(texts)) as meter:
            for start in range(0, len(texts), _BATCH_SIZE):
                batch = tokens[start : start + _BATCH_SIZE]
                embeddings.append(run_text_tower(weights_path, batch, self.depth))
                meter.advance(len(batch))
        return np.concatenate(embeddings)


SIGLIP2_TEXT = TextEncoder(SIGLIP2_VOCABULARY, WIDTH, DEPTH)
