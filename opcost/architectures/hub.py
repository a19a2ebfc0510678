"""A checkpoint's small JSON files from the Hugging Face Hub, with the Hub's own cache, login and settings."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from opcost.files.text import MAX_DOCUMENT_BYTES, read_mapping

_TIMEOUT_S = 15
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


class HubError(OSError):
    """The file is not cached and could not be downloaded. The message says why."""


def cached_file(model_id: str, file: str) -> dict[str, Any] | None:
    with suppress(ValueError, OSError):  # an id that the Hub would not accept, or a damaged copy
        path = huggingface_hub.try_to_load_from_cache(model_id, file)
        if isinstance(path, str):
            return read_mapping(Path(path))
    return None


def _download(model_id: str, file: str) -> dict[str, Any]:
    """One plain request first: `hf_hub_download` retries for long when offline, and refuses simple mirrors."""
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    url = huggingface_hub.hf_hub_url(model_id, file, endpoint=endpoint)
    content = bytearray()
    with get_session().stream(
        "GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_S, follow_redirects=True
    ) as reply:
        if not reply.is_success:
            raise HubError(f"HTTP {reply.status_code}")
        for chunk in reply.iter_bytes():
            content += chunk
            if len(content) > MAX_DOCUMENT_BYTES:
                raise HubError("it is too large for a config")
    values = json.loads(content)
    if not isinstance(values, dict):
        raise HubError("it is not a JSON object")
    if "x-repo-commit" in reply.headers:
        with suppress(Exception):  # storing a copy is a courtesy; a read-only cache must not cost the answer
            huggingface_hub.hf_hub_download(model_id, file, endpoint=endpoint)
    return values


def fetch_file(model_id: str, file: str) -> dict[str, Any]:
    """The cached copy, which is the one that an engine on this machine has; otherwise a download."""
    if cached := cached_file(model_id, file):
        return cached
    for variable in _OFFLINE_VARIABLES:
        if os.environ.get(variable, "").lower() in ("1", "true", "yes", "on"):
            raise HubError(f"{variable} is set")
    try:
        return _download(model_id, file)
    except HubError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, differ between its versions
        raise HubError(str(error).partition("\n")[0] or type(error).__name__) from error
