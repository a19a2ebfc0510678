"""The only files that a request can name.

The server works in a folder that holds nothing else, so a name without a leading slash or dots finds no other file.
"""

from __future__ import annotations

import hashlib
import re
import shutil
from pathlib import Path

from opcost.errors import InputError
from opcost.files.text import read_mapping
from opcost.files.writing import replace_bytes

MAX_UPLOAD_BYTES = 64 * 2**20
MAX_UPLOADS = 32
UPLOADED_ONLY = ("trace", "lengths", "daily_load")
_NAME = re.compile(r"\w[\w .+()-]{0,127}(/\w[\w.+-]{0,127})?", re.ASCII)
_DIGEST_LENGTH = 16
_ID = re.compile(rf"([0-9a-f]{{{_DIGEST_LENGTH}}})/(.+)")
_UNFIT_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|,]')
_MOST_NAME_CHARACTERS = 60


def without_folders(text: str, flags_text: str) -> str:
    """Users know the uploads among these flags by their own names, and a command finds them in its folder."""
    for digest in re.findall(rf"([0-9a-f]{{{_DIGEST_LENGTH}}})/", flags_text):
        text = text.replace(f"{digest}/", "").replace(digest, ".")
    return text


class Uploads:
    """An id is made of the content's hash and the name, so the same file gets the same id on any server."""

    def __init__(self) -> None:
        # The last to be used comes last.
        self._ids: dict[str, None] = {}

    def _use(self, upload_id: str) -> None:
        self._ids.pop(upload_id, None)
        self._ids[upload_id] = None

    def add(self, name: str, content: bytes) -> str:
        name = _UNFIT_IN_A_NAME.sub("_", name)[-_MOST_NAME_CHARACTERS:]
        # It is later shown without its folder, and must then start no formula, option or YAML.
        name = re.sub(r"^\W+", "", name).rstrip(" .") or "upload"
        digest = hashlib.sha256(name.encode() + b"/" + content).hexdigest()[:_DIGEST_LENGTH]
        replace_bytes(Path(digest, name), content)
        self._use(f"{digest}/{name}")
        if len(self._ids) > MAX_UPLOADS:
            del self._ids[oldest := next(iter(self._ids))]
            shutil.rmtree(Path(oldest).parent)
        return f"{digest}/{name}"

    def check(self, flag: str, value: str) -> None:
        """Refuse what is neither a plain name nor an upload."""
        if value in self._ids:
            self._use(value)
            if flag == "model" and (base := read_mapping(Path(value)).get("base_model_name_or_path")):
                _check_name("the adapter's base model", str(base))
        elif earlier := _ID.fullmatch(value):
            raise InputError(f"{earlier[2]} is no longer on the server. Upload it again.")
        elif flag in UPLOADED_ONLY:
            raise InputError(f"{flag} must be an upload: the server opens no path. Upload the file.")
        else:
            _check_name(flag, value)


def _check_name(what: str, value: str) -> None:
    if not _NAME.fullmatch(value.strip()):
        raise InputError(f"{what} is '{value[:60]}', which is no name. The server opens no path; upload the file.")
