"""A URL or a command as it may be shown and stored: without the credentials that it can carry."""

import os
import re
import urllib.parse

_IN_URL = re.compile(r"(?<=://)(?P<user>[^/@:]*):(?P<password>.*)@|\?(?P<query>.*)", re.DOTALL)
_IN_ENVIRONMENT = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING")


def shown(url: str) -> str:
    return _IN_URL.sub("", url) if "://" in url else url


def without_secrets(argv: list[str]) -> list[str]:
    secret = re.compile(r"--(hub[-_]|use[-_]auth[-_])?token(=.*)?", re.DOTALL)
    is_value = [bool(secret.fullmatch(before)) and "=" not in before for before in ["", *argv]]
    return [
        shown(w)
        for w, after in zip(argv, is_value, strict=False)
        if not (secret.fullmatch(w) or (after and w[:2] != "--"))
    ]


def without_credentials(text: str, url: str) -> str:
    """For a library's message, which may quote the URL's credentials or the environment's."""
    secrets = [value for name, value in os.environ.items() if _IN_ENVIRONMENT.search(name) and len(value) > 5]
    for match in _IN_URL.finditer(url):
        values = [value for _, value in urllib.parse.parse_qsl(match["query"] or "") if len(value) > 5]
        # A library may have cut the URL at a slash in the password.
        secrets += [match["user"], match["query"], *values, *(match["password"] or "").split("/")]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
