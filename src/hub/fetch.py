"""Fetches files of one model with huggingface_hub, and prints what happens as lines of JSON.

Its arguments are the repository, the revision and the files. Without files it lists the repository's.
"""

import json
import sys
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from tqdm import tqdm


def say(kind: str, **fields: Any) -> None:
    print(json.dumps({"kind": kind, **fields}), flush=True)


class Progress(tqdm):
    def display(self, *_: Any, **__: Any) -> None:
        say("progress", done=int(self.n), total=int(self.total or 0))


def say_failed(error: BaseException, *, is_known_absent: bool) -> None:
    """The client wraps the hub's answer in errors of its own."""
    is_uncached = isinstance(error, LocalEntryNotFoundError) and huggingface_hub.is_offline_mode()
    while getattr(error, "response", None) is None and error.__cause__:
        error = error.__cause__
    response = getattr(error, "response", None)
    say(
        "failed",
        status=getattr(response, "status_code", 404 if is_known_absent else None),
        code=getattr(response, "headers", {}).get("X-Error-Code"),
        is_uncached=is_uncached,
        text=f"{type(error).__name__}: {error}",
    )


def main(repository: str, revision: str, *files: str) -> None:
    if not files:
        siblings = huggingface_hub.model_info(repository, revision=revision).siblings or []
        say("listed", files=[sibling.rfilename for sibling in siblings])
    for file in files:
        try:
            path = huggingface_hub.hf_hub_download(repository, file, revision=revision, tqdm_class=Progress)
            say("fetched", path=path)
        except Exception as error:  # Each kind is reported, and judged by the caller.
            cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
            say_failed(error, is_known_absent=cached is huggingface_hub._CACHED_NO_EXIST)


if __name__ == "__main__":
    main(*sys.argv[1:])
