"""Objects behind s3:// URLs, reached with the usual AWS variables and files."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from lowtail.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.fs import S3FileSystem

SCHEME = "s3://"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CONNECT_SECONDS, _SILENT_SECONDS = 10, 60


def _store(url: str) -> S3FileSystem:
    # Left unset, the AWS SDK asks the cloud's metadata address for credentials and a region.
    instance_role = os.environ.setdefault(_NO_METADATA, "true").lower() == "false"
    if not instance_role:
        os.environ[_NO_METADATA] = "true"  # the only spelling that the SDK heeds
    files = (Path(os.environ.get(name) or usual).expanduser() for name, usual in _FILES.items())
    if not (
        instance_role or any(map(os.environ.get, _CREDENTIALS)) or any(map(Path.exists, files))
    ):
        raise InputError(
            f"{url}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or write ~/.aws/credentials. To use the role of an EC2 "
            f"instance, set {_NO_METADATA}=false."
        )
    return _connect(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(maxsize=1)
def _connect(variables: frozenset[tuple[str, str]]) -> S3FileSystem:
    from pyarrow.fs import S3FileSystem

    get = dict(variables).get
    return S3FileSystem(
        region=get("AWS_REGION") or get("AWS_DEFAULT_REGION") or None,
        endpoint_override=get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or None,
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_SILENT_SECONDS,
    )


def open_object(url: str) -> pa.NativeFile:
    return _store(url).open_input_file(url.removeprefix(SCHEME))


def find(url: str) -> dict[str, list[str] | None]:
    """The URLs that `url` matches: an object with None, or a prefix with the keys below it."""
    from pyarrow.fs import FileSelector

    pattern = url.removeprefix(SCHEME).rstrip("/").split("/")
    fixed = list(takewhile(lambda name: not glob.has_magic(name), pattern))
    if not fixed or "" in pattern:
        raise InputError(
            f"{url} is no S3 URL. Write it as s3://bucket/key, with no * in the bucket."
        )
    store = _store(url)
    try:
        if store.get_file_info("/".join(pattern)).is_file:
            return {url: None}
        below = FileSelector("/".join(fixed), recursive=True, allow_not_found=True)
        keys = [info.path.split("/") for info in store.get_file_info(below) if info.is_file]
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot list {url}: {str(error).rstrip('.')}. Check the credentials and their rights, "
            "AWS_REGION and, for a store other than Amazon's, AWS_ENDPOINT_URL."
        ) from error
    found: dict[str, list[str] | None] = {}
    for key in keys:
        depth = next((n for n in range(1, len(key) + 1) if _matches(key[:n], pattern)), None)
        if depth == len(key):
            found[SCHEME + "/".join(key)] = None
        elif depth and (inside := found.setdefault(SCHEME + "/".join(key[:depth]), [])) is not None:
            inside.append("/".join(key[depth:]))
    return found


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """As in a shell: * stops at a slash, ** does not, and neither matches a leading dot."""
    if not pattern or not names:
        return not names and set(pattern) <= {"**"}
    visible = not names[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or (visible and _matches(names[1:], pattern))
    same = names[0] == pattern[0] or (visible and fnmatchcase(names[0], pattern[0]))
    return same and _matches(names[1:], pattern[1:])
