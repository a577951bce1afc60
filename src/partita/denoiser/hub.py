"""Models on the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from partita.data.raw import PathLike
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.storage import CONFIG_FILE, WEIGHTS_FILE, save_denoiser
from partita.errors import PartitaError
from partita.runtime.files import expand_path


def resolve_directory(source: PathLike, revision: str | None = None, **options: Any) -> Path:
    """Return the directory of a model, downloading it if `source` is a hub id.

    `owner/name` is a hub id, unless a directory `owner` exists. `revision` and `options` are
    passed to `snapshot_download`.
    """
    path = expand_path(source)
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_hub_id or path.parent.exists():
        if revision is not None:
            raise PartitaError(
                f"revision={revision!r} requires a hub id; {source} is a local path."
            )
        return path
    from huggingface_hub import snapshot_download

    files = [CONFIG_FILE, WEIGHTS_FILE]
    with _convert_hub_errors(f"{source} is not a local directory, and its download failed"):
        return Path(
            snapshot_download(str(source), revision=revision, allow_patterns=files, **options)
        )


def push_denoiser(
    denoiser: Denoiser,
    hub_id: str,
    public: bool,
    overwrite: bool,
    token: str | bool | None = None,
    commit_message: str | None = None,
    allow_disclosure: bool = False,
) -> str:
    """Upload the model's two files in one commit, and return the repository's URL.

    An existing repository must already have the requested visibility: making it public would
    also publish its other files and its earlier commits.
    """
    if denoiser.config.predates_privacy_policy and not allow_disclosure:
        raise PartitaError(
            "An earlier release trained this table model, or the one that it was fine-tuned from, "
            "so it may contain names, IDs and other values of individual rows. Train it again or, "
            "if the training data may be shared, pass --allow-disclosure "
            "(`allow_disclosure=True` in Python)."
        )
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    with _convert_hub_errors(f"The upload to {hub_id} failed"):
        url = api.create_repo(hub_id, private=not public, exist_ok=True)
        is_private = api.model_info(url.repo_id).private
        if public and is_private:
            raise PartitaError(
                f"{hub_id} is private, and --public would also publish its history. Make it "
                f"public at {url}/settings, choose another id, or omit --public."
            )
        if not public and not is_private:
            raise PartitaError(f"{hub_id} is public already. Choose another id, or pass --public.")
        if not overwrite and any(
            api.file_exists(url.repo_id, name) for name in (CONFIG_FILE, WEIGHTS_FILE)
        ):
            raise PartitaError(
                f"{hub_id} already contains a model. Pass --overwrite to replace it."
            )
        with tempfile.TemporaryDirectory() as directory:
            save_denoiser(denoiser, Path(directory), overwrite=False)
            api.upload_folder(
                repo_id=url.repo_id,
                folder_path=directory,
                commit_message=commit_message or "Save the model",
            )
    return str(url)


@contextmanager
def _convert_hub_errors(summary: str) -> Iterator[None]:
    """Raise PartitaError for a failure of the hub client."""
    from huggingface_hub.errors import XetDownloadError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except PartitaError:
        raise
    # httpx's transport errors are not OSErrors, and a failed transfer raises RuntimeError.
    except (httpx.HTTPError, OSError, RuntimeError, ValueError, XetDownloadError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise PartitaError(
            f"{summary} ({type(error).__name__}: {reason}). Check the id, the connection and "
            f"`hf auth login`."
        ) from error
