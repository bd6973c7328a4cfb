"""A model's files from the Hugging Face Hub: the local cache first, and never a long wait."""

import logging
import os
import re
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from vramfit.errors import VramfitError

DEADLINE_SECONDS = 6.0

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not any(part in name for part in ("--", "..")) and name[-1] not in ".-"


class NoSuchFile(VramfitError):
    """The repository is there, and lacks the file."""


def is_cached(hub_id: str, file: str, revision: str | None = None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(hub_id, file, revision=revision), str)


def has_file(hub_id: str, file: str, revision: str | None, *, ask: bool) -> bool | None:
    """None where that is not known. Without `ask`, only the cache is read."""
    from huggingface_hub import try_to_load_from_cache

    if not ask and try_to_load_from_cache(hub_id, file, revision=revision) is None:
        return None
    try:
        return bool(fetch(hub_id, file, revision=revision))
    except NoSuchFile:
        return False
    except VramfitError:
        return None


def quiet() -> None:
    """The library's retry notices and progress bar would bury the one message that matters."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars("huggingface_hub.http_get")


def fetch(hub_id: str, file: str, seconds: float | None = None, *, revision: str | None = None) -> Path:
    """Raises VramfitError with the reason alone; the caller adds what else the user can try."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(hub_id, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:  # the cache remembers that the file is absent
        raise NoSuchFile(f"the Hub has no {file} for it.")
    seconds = seconds or DEADLINE_SECONDS
    outcome: SimpleQueue[str | Exception] = SimpleQueue()

    def download() -> None:
        quiet()
        try:
            outcome.put(hf_hub_download(hub_id, file, revision=revision))
        except Exception as error:  # the HTTP client's errors differ between releases
            outcome.put(error)

    # hf_hub_download lets HF_HUB_ETAG_TIMEOUT override its own timeout, and retries. A daemon can be left behind.
    Thread(target=download, daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except Empty:
        raise VramfitError(f"the Hub did not answer within {seconds:g} seconds.") from None
    if isinstance(result, Exception):
        reason = reason_of(result)
        raise VramfitError(reason) if reason else NoSuchFile(f"the Hub has no {file} for it.")
    return Path(result)


def reason_of(error: Exception, kind: str = "model") -> str | None:
    """None where only the file is missing."""
    causes = (error, error.__cause__)
    kinds = {each.__name__ for cause in causes for each in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds:
        return "on the Hub it is gated. Accept its licence there and set HF_TOKEN."
    if "RepositoryNotFoundError" in kinds:
        return f"the Hub has no such {kind}, or it is private and needs HF_TOKEN."
    if "RevisionNotFoundError" in kinds:
        return "the Hub has no such revision of it."
    if 404 in statuses:
        return None
    if statuses & {401, 403}:
        return "the Hub refused access to it. If it is gated or private, set HF_TOKEN."
    if "OfflineModeIsEnabled" in kinds:
        return "HF_HUB_OFFLINE is set and it is not in the Hub's cache."
    if isinstance(error, PermissionError):
        return f"the Hub's cache cannot be written ({error.filename}). Set HF_HOME."
    return "the Hub cannot be reached."
