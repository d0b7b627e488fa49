"""Downloads from the Hugging Face hub, and waits out its outages and rate limits."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HTTPError
from huggingface_hub.utils import disable_progress_bars, http_stream_backoff, tqdm

from rlray.errors import UnavailableError
from rlray.watchdog import note_progress

logger = logging.getLogger(__name__)
# The hub's client doubles its pause from the first to the longest, or waits as long as a 429 says. These retries last
# for 5 minutes, which is the window of the hub's rate limits.
BACKOFF: dict[str, Any] = {"max_retries": 23, "base_wait_time": 1.0, "max_wait_time": 16.0}
# How many outages one download may meet. It keeps the files that it has.
OUTAGES = 5
REQUEST_SECONDS = 30
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class _Progress(tqdm):
    """A progress bar that is shown to the watchdog."""

    def update(self, n: float | None = 1) -> None:
        if n:
            note_progress()


def download_snapshot(
    repository: str, kind: str, revision: str | None, was_reachable: bool = False, **options: Any
) -> Path:
    """Returns the folder of a `snapshot_download` with those options. Raises UnavailableError if the hub stays down.

    A failed connection is taken for an outage only if the hub `was_reachable`. Otherwise the machine may well be
    offline, which should be said at once.
    """
    outages = 0
    while True:
        try:
            # Without this, the download would answer an outage with whatever files the cache happens to have.
            HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=REQUEST_SECONDS)
            was_reachable = True
            with disable_progress_bars():
                folder = snapshot_download(
                    repository, repo_type=kind, revision=revision, tqdm_class=_Progress, **options
                )
            return Path(folder)
        except (OSError, HTTPError) as error:
            outage = _outage_behind(error, was_reachable)
            if outage is None:
                raise
            outages += 1
            cause = str(outage).strip().partition("\n")[0]
            logger.warning("The download of %s waits for the hub: %s", repository, cause)
            if outages > OUTAGES or not _wait_until_over(outage):
                raise UnavailableError(f"The hub is unavailable, so {repository} was not downloaded: {cause}") from None
            was_reachable = True


def _outage_behind(error: BaseException | None, was_reachable: bool) -> HTTPError | None:
    """Returns the failed request's own error, which the client may have wrapped, if a later try could succeed."""
    while error is not None and not isinstance(error, HTTPError):
        error = error.__cause__
    if isinstance(error, HfHubHTTPError):
        return error if error.response.status_code in _PASSING_STATUSES else None
    return error if was_reachable else None


def _wait_until_over(outage: HTTPError) -> bool:
    """Repeats the failed request with the client's backoff, without reading its body. Returns whether it got through.

    `snapshot_download` has no setting for retries: some of its requests get none, and the others about 20 s of them.
    """
    request: Any = outage.response.request if isinstance(outage, HfHubHTTPError) else outage.request
    try:
        with http_stream_backoff(
            request.method,
            str(request.url),
            headers=request.headers,
            timeout=REQUEST_SECONDS,
            retry_on_status_codes=_PASSING_STATUSES,
            **BACKOFF,
        ):
            return True
    except HTTPError:
        return False
