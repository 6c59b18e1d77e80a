"""Download a model into the Hugging Face cache, which names a file only once all of it has arrived."""

import re
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, try_to_load_from_cache

from .bert import is_bert, read_bert
from .checkpoint import WEIGHTS, WEIGHTS_INDEX, read_architecture, unsupported, weight_files
from .progress import announce
from .sentence import is_sentence_file
from .source import HubModel
from .spec import ModelError, Quantization
from .vocabulary import read_vocabulary

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def download(model: HubModel, quantization: Quantization) -> Path:
    """A GGUF file, or the folder of a checkpoint that can be converted."""
    if model.file:
        return _download_gguf(model, model.file)
    try:
        files = [
            file.rfilename for file in model_info(model.repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings or []
        ]
    except Exception as error:
        if folder := _cached_checkpoint(model.repo):
            return folder
        raise _explain(error, model, model.repo) from None
    if "config.json" in files and (WEIGHTS in files or WEIGHTS_INDEX in files):
        return _download_checkpoint(model, files)
    return _download_gguf(model, _choose_gguf(model.repo, files, quantization))


def _download_checkpoint(model: HubModel, files: list[str]) -> Path:
    announce(f"Downloading {model.name}")
    folder = _fetch(model, "config.json").parent
    revision = folder.name  # all files come from one commit, even if the repository changes meanwhile
    # Refuse what cannot be converted before fetching gigabytes of it.
    architecture = None if is_bert(folder) else read_architecture(folder)
    if "tokenizer.json" not in files:
        raise unsupported("it has no tokenizer.json")
    for name in (*_TOKENIZER_FILES, WEIGHTS_INDEX):
        if name in files:
            _fetch(model, name, revision)
    if architecture:
        read_vocabulary(folder, architecture.vocabulary)
    else:
        for name in filter(is_sentence_file, files):
            _fetch(model, name, revision)
        read_bert(folder)
    for name in [WEIGHTS] if WEIGHTS in files else weight_files(folder):
        _fetch(model, name, revision)
    return folder


def _cached_checkpoint(repo: str) -> Path | None:
    try:
        config = try_to_load_from_cache(repo, "config.json")
    except errors.HFValidationError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_files(folder)]
    return folder if all((folder / name).exists() for name in needed) else None


def _choose_gguf(repo: str, files: list[str], quantization: Quantization) -> str:
    models = sorted(name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower())
    if not models:
        raise ModelError(f"{repo} has neither a safetensors checkpoint nor a GGUF file. Name a repository that has.")
    # Q4_0_4_8 and the like are other formats.
    matches = [name for name in models if re.search(rf"(?<![a-z0-9]){quantization}(?![a-z0-9_])", name.lower())]
    whole = [name for name in matches if not _is_split(name)] or matches[:1]
    if len(whole) != 1:
        choices = whole or models
        raise ModelError(
            f"{repo} has {'several' if whole else 'no'} {quantization} files. "
            f"Name one, as in {repo}/{choices[0]}. It has: {', '.join(choices[:20])}."
        )
    return whole[0]


def _is_split(name: str) -> bool:
    return re.search(r"-\d{5}-of-\d{5}\.gguf$", name) is not None


def _download_gguf(model: HubModel, name: str) -> Path:
    if _is_split(name):
        raise ModelError(f"{name} is one part of a split model. Download all the parts, and give the first one's path.")
    announce(f"Downloading {model.repo}/{name}")
    return _fetch(model, name)


def _fetch(model: HubModel, name: str, revision: str | None = None) -> Path:
    try:
        path = Path(hf_hub_download(model.repo, name, revision=revision))
    except Exception as error:
        raise _explain(error, model, f"{name} from {model.repo}") from None
    if path.is_symlink():
        # The hub client never resumes or removes what a killed download of this file left.
        blob = path.parent / path.readlink()
        for leftover in blob.parent.glob(f"{blob.name}.*.incomplete"):
            leftover.unlink(missing_ok=True)
    return path


def _explain(error: BaseException, model: HubModel, what: str) -> ModelError:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        why = "the model is gated. Accept its licence on the hub, and set HF_TOKEN."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        why = f"the hub has no such repository, and there is no local {model.name}. Check the name; "
        why += "for a private model, set HF_TOKEN."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        why = "the repository has no such file. Check the name."
    elif isinstance(error, errors.HfHubHTTPError):
        why = f"the hub answered {error.response.status_code}. Check the name and HF_TOKEN, or try again later."
    elif constants.HF_HUB_OFFLINE:
        why = "HF_HUB_OFFLINE is set and it is not in the cache. Unset that, or give a local .gguf file."
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        why = f"{error.strerror} in {constants.HF_HUB_CACHE}. Set HF_HOME to a writable folder with enough space."
    else:
        detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        why = f"{detail}. Check the connection to the hub, or give a local .gguf file."
    return ModelError(f"Cannot download {what}: {why}")
