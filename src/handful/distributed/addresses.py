"""Parsing of storage addresses such as s3://key:secret@bucket/photos?region=eu-west-1.

Users type paths and secrets literally, so `urlsplit` misreads `batch#2`, or a secret with a slash.
"""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote

# Buckets have no port, so after these schemes a colon always starts a secret.
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
_CREDENTIALS = re.compile(r"(?P<user>[^/:?\[]*):(?P<password>.*?)@(?=[^/@]*(?:[/?]|$))", re.DOTALL)
_HOST_AND_PORT = re.compile(r"[^/:]*:\d+(?:[/?]|$)")
_QUERY = re.compile(r"\?([\w.-]+=.*)", re.DOTALL)
_SECRET_OPTION = re.compile(r"token|secret|sig|key|password|credential", re.IGNORECASE)
_MIN_SECRET_FRAGMENT_LENGTH = 4


@dataclass(frozen=True)
class StorageAddress:
    """The components of a storage URL, without percent-decoding.

    Attributes:
        host: In Azure's addresses, this includes the container before the `@`.
        query: The text after a `?`, if it has the form `name=value`. Any other `?` is in `path`.
    """

    scheme: str
    host: str
    path: str
    user: str = field(default="", repr=False)
    password: str | None = field(default=None, repr=False)
    query: str = field(default="", repr=False)

    @classmethod
    def from_string(cls, text: str) -> Self:
        scheme, _, remainder = text.partition("://")
        scheme = scheme.lower()
        user = ""
        password = None
        query = ""
        has_port = scheme not in _BUCKET_SCHEMES and _HOST_AND_PORT.match(remainder)
        if not has_port and (credentials := _CREDENTIALS.match(remainder)):
            user = credentials["user"]
            password = credentials["password"]
            remainder = remainder[credentials.end() :]
        if scheme != "file" and (options := _QUERY.search(remainder)):
            query = options[1]
            remainder = remainder[: options.start()]
        host, separator, path = remainder.partition("/")
        return cls(scheme, host, separator + path, user, password, query)

    @property
    def public_name(self) -> str:
        """The address without credentials or options, for results and messages."""
        return f"{self.scheme}://{self.host}{self.path.rstrip('/')}"

    def list_path_candidates(self) -> list[str]:
        """Return the literal path and then, if it differs, its percent-decoded form."""
        return list(dict.fromkeys([self.path, unquote(self.path, errors="surrogateescape")]))

    def build_uri(self, path: str) -> str:
        """Return the RFC 3986 URI of the literal `path`, with the credentials and options."""
        credentials = ""
        if self.password is not None:
            credentials = f"{_percent_encode(self.user)}:{_percent_encode(self.password)}@"
        query = f"?{self.query}" if self.query else ""
        encoded_path = quote(path, errors="surrogateescape")
        return f"{self.scheme}://{credentials}{self.host}{encoded_path}{query}"

    def redact_secrets(self, message: str) -> str:
        """Mask the password and secret options in `message`, which comes from another library."""
        options = (option.partition("=") for option in self.query.split("&"))
        secrets = {value for name, _, value in options if _SECRET_OPTION.search(name)}
        if self.password:
            # A URL parser that splits the password at a delimiter may quote one fragment.
            fragments = re.split(r"[/?#@:]", self.password)
            secrets |= {text for text in fragments if len(text) >= _MIN_SECRET_FRAGMENT_LENGTH}
            secrets.add(self.password)
        forms = {form for text in secrets for form in (text, unquote(text), _percent_encode(text))}
        for form in sorted(filter(None, forms), key=len, reverse=True):
            message = message.replace(form, "***")
        return message


def _percent_encode(text: str) -> str:
    """Percent-encode `text`, which may already be encoded."""
    return quote(unquote(text), safe="")
