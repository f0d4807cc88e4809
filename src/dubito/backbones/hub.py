"""Models in Hugging Face's format. Only JSON and safetensors are read, so no code comes along."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors, snapshot_download

from dubito.backbones.pretrained import AUTO_FOR_TEXT, Pretrained
from dubito.data.tensors import ImageProcessor
from dubito.errors import InputError, gist

_EXAMPLE = "facebook/dinov2-small"
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_FILES = [_CONFIG, "*processor_config.json", _WEIGHTS, _INDEX, "model-*.safetensors"]
_FILES += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_AS_MODULE = "If you trust it, load it yourself and pass the torch.nn.Module as backbone."


def from_hub(source: str) -> Pretrained:
    """The model in the folder `source`, or else the hub's of that `name` or `name@revision`."""
    name, folder, revision = _fetched(source)
    if not any(folder.glob("*processor_config.json")):
        raise InputError(
            f"The backbone {source} has no preprocessor_config.json to say how it takes images. "
            f"Save its image processor beside it, or choose a vision model such as {_EXAMPLE}."
        )
    with _refusing(
        f"Cannot load the backbone {source}",
        f"Choose a vision model that transformers {transformers.__version__} loads by itself, "
        f"such as {_EXAMPLE}.",
    ):
        model = _loaded(source, folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **_NO_REMOTE_CODE)
        ours = ImageProcessor.of(processor)  # so that prediction can do without transformers
    if ours is None:
        raise InputError(
            f"The backbone {name} prepares images in a way that dubito cannot reproduce "
            f"({type(processor).__name__}). Choose another, or pass a torch.nn.Module that does "
            "its own preparation."
        )
    return Pretrained(name, model, ours.framing, ours.mean, ours.std, revision)


def text_model(source: str) -> tuple[Any, torch.nn.Module, str | None]:
    """The tokenizer, the model and any commit of a sentence encoder, named as for `from_hub`."""
    _, folder, revision = _fetched(source)
    with _refusing(
        f"The backbone {source} cannot read a table's text",
        f"Choose a sentence encoder, such as {AUTO_FOR_TEXT}.",
    ):
        if not (folder / "tokenizer.json").is_file():
            raise ValueError("it has no tokenizer.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_NO_REMOTE_CODE)
        model = _loaded(source, folder).eval()
        model(**tokenizer(["a", "a b"], padding=True, return_tensors="pt")).last_hidden_state[0]
    return tokenizer, model, revision


def _fetched(source: str) -> tuple[str, Path, str | None]:
    """The name, the checked folder and any commit of a model, as `from_hub` takes it."""
    folder, revision = Path(source).expanduser(), None
    if folder.is_dir():
        name = folder.resolve().name  # a model file is shared, so the path stays out
    else:
        if source.startswith("timm/"):  # before its download
            raise _from_timm(source)
        with _quietly():
            name, folder = source, _download(source)
        revision = folder.name  # the hub's cache keeps each commit in a folder of its name
    _check_files(source, folder)
    return name, folder, revision


def _download(name: str) -> Path:
    """Not through transformers, which may ask the hub to convert a pickled model."""
    if name.startswith((".", "/", "~")) or Path(name).exists():
        raise InputError(
            f"The backbone {name} is not a folder. Give the folder that holds {_CONFIG}, or a "
            f"name such as {_EXAMPLE}."
        )
    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=_FILES))
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"The backbone {repository} has no revision {revision!r}. After the @, give a branch, "
            "a tag or a commit from its Hugging Face page."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"The backbone {name} is gated. Accept its terms on its Hugging Face page, and run "
            "`hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"The backbone {name!r} is neither a folder nor a model on Hugging Face. Check the "
            f"spelling, as in {_EXAMPLE}. For a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's HTTP client differs between its versions
        pinned = f"{repository} --revision {revision}" if revision else repository
        raise InputError(
            f"Cannot download the backbone {name}: {gist(error)}. Check the name and the "
            f"connection. Or run `hf download {pinned} --local-dir DIR` on a machine that is "
            "online, and give that folder."
        ) from error


def _check_files(source: str, folder: Path) -> None:
    if not (folder / _CONFIG).is_file():
        raise InputError(
            f"The backbone {source} has no {_CONFIG}. Give a model that `save_pretrained` wrote."
        )
    config, index = _json(folder / _CONFIG), _json(folder / _INDEX)
    if "pretrained_cfg" in config:
        raise _from_timm(source)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"The backbone {source} comes with code of its own, which dubito never runs. "
            + _AS_MODULE
        )
    weights = set(index.get("weight_map", {}).values()) or {_WEIGHTS}
    weights.add(config.get("transformers_weights") or min(weights))
    if not all(file.endswith(".safetensors") and (folder / file).is_file() for file in weights):
        raise InputError(
            f"The backbone {source} lacks its weights as safetensors, and dubito does not open "
            f"pickled weights, which can run code. {_AS_MODULE}"
        )


def _from_timm(source: str) -> InputError:
    return InputError(
        f"The backbone {source} is a timm model, which dubito does not load. Choose a transformers "
        f"model, such as microsoft/resnet-50 or {_EXAMPLE}. Or, in Python, pass "
        "timm.create_model(name, pretrained=True, num_classes=0) as backbone, inside a module that "
        "first normalises pixels of 0 to 1 as it expects."
    )


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {gist(error)}. Fetch the model again.") from error


def _loaded(source: str, folder: Path) -> torch.nn.Module:
    """The model in a checked folder, or its part for images."""
    with torch.random.fork_rng(devices=[]):  # weights that the file lacks are drawn at random
        model, loading = transformers.AutoModel.from_pretrained(
            folder,
            **_NO_REMOTE_CODE,
            use_safetensors=True,
            attn_implementation="eager",  # the leanest graph, and no kernel fetched from the hub
            dtype=torch.float32,
            output_loading_info=True,
        )
    missing = sorted(loading["missing_keys"])
    if untrained := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(
            f"The backbone {source} has no weights for {untrained[0]}, so its features would be "
            "partly random. Choose another."
        )
    if missing:  # a ViT that was trained to classify has no pooler, and reads its first token
        model.pooler = _FirstToken()
    vision: torch.nn.Module = getattr(model, "vision_model", model)  # CLIP also reads text
    return vision


class _FirstToken(torch.nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """[row, token, feature] -> [row, feature]"""
        return tokens[:, 0]


@contextmanager
def _refusing(fault: str, remedy: str) -> Iterator[None]:
    """Loads quietly, and turns any error of transformers into an InputError."""
    try:
        with _quietly():
            yield
    except InputError:
        raise
    except Exception as error:  # a foreign folder can make transformers raise anything
        raise InputError(f"{fault}: {gist(error)}. {remedy}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Without progress bars, or a report on the classifier that is left out."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
