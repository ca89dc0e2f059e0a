"""Detects class names that negate another class of the same model, such as `not shoes`.

The text tower largely ignores negation: "not shoes" matches shoes as well as "shoes" does. A text
is treated as a negation only if the class that it negates is listed, so `no entry` without `entry`
is an ordinary name.
"""

import re
from typing import NamedTuple

type Keywords = tuple[str, ...]

_PREFIX_NEGATION = re.compile(
    r"(?P<subject>.*?)"
    r"(?:\b(?:no|not|non|neither|without|other than|(?:anything|everything) (?:but|except))\b"
    r"|\bnon(?=\w{3}))(?P<term>.+)"
)
_SUFFIX_NEGATION = re.compile(r"(?P<subject>)(?P<term>.+)[ -]free")
_CONJUNCTION = re.compile(r"\b(?:or|nor|and)\b|,")
_TRAILING_PREPOSITION = re.compile(r"\b(?:with|that is|that has)$")
_STOP_WORD = re.compile(
    r"an?|the|any|anything|something|this|that|there|it|is|are|has|have|does|of|with|wearing"
    r"|contain(?:s|ing)?|(?:photo|picture|image)s?|visible|present"
)
_INFLECTION = re.compile(r"(?<=\w\w)(?:ies|ie|es|e|y|(?<!s)s)$")


class Negation(NamedTuple):
    """A text that is split at its negation word.

    Attributes:
        subject: `a leaf` in `a leaf without spots`; empty in `no spots`.
        term: The negated phrase, `spots` in both.
    """

    subject: str
    term: str

    def negates_term(self, text: str) -> bool:
        """Whether `text` is `term`, or one of the alternatives in `neither cat nor dog`."""
        keywords = extract_keywords(text)
        alternatives = [self.term, *_CONJUNCTION.split(self.term)]
        if keywords and keywords in map(extract_keywords, alternatives):
            return True
        # `no helmet` also negates `a worker with a helmet`.
        suffix = re.search(r"\b(?:with|wearing)\b(.+)", text.casefold())
        return bool(
            suffix
            and not self.subject
            and extract_keywords(suffix[1]) == extract_keywords(self.term)
        )

    def negates_phrase(self, text: str) -> bool:
        """Whether `text` shares a word with `subject` and ends with `term`."""
        keywords, term = extract_keywords(text), extract_keywords(self.term)
        has_subject = not set(extract_keywords(self.subject)).isdisjoint(keywords[: -len(term)])
        return has_subject and keywords[-len(term) :] == term


def parse_negation(text: str) -> Negation | None:
    """Return None if `text` has no English negation word with a phrase to negate."""
    text = " ".join(text.casefold().split())
    match = _PREFIX_NEGATION.fullmatch(text) or _SUFFIX_NEGATION.fullmatch(text)
    if not match or not extract_keywords(match["term"]):
        return None
    subject = _TRAILING_PREPOSITION.sub("", match["subject"].strip(" ,(-")).strip()
    return Negation(subject if extract_keywords(subject) else "", match["term"].strip(" .)-"))


def extract_keywords(text: str) -> Keywords:
    """Return the word stems of `text` without stop words, so that `a shoe` equals `Shoes`."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return tuple(_INFLECTION.sub("", word) for word in words if not _STOP_WORD.fullmatch(word))
