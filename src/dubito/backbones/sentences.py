"""A sentence encoder, which tells a fit what the terms of a table's texts mean.

It reads each word and each pair once, so its time does not grow with the rows. Its vectors are then
a function of the terms, as the student is, which therefore loses little of them.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from dubito.arrays import Floats
from dubito.errors import InputError, gist
from dubito.progress import Progress

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
"""What `backbone="auto"` is on a table. It is under the Apache License 2.0."""

_BATCH = 256  # texts
_MOST_TOKENS = 16  # of a word or a pair


@dataclass(frozen=True)
class SentenceEncoder:
    """An `Encoder`: the mean of a transformer's last layer. It is loaded at its first use."""

    source: object  # whatever the user gave as a backbone
    progress: Progress

    @property
    def words(self) -> list[str]:
        """Tokenizers number the commonest first. Single letters and pairs of them are left out."""
        tokenizer, _ = self._loaded
        tokens = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
        return [word for word in (x.strip().lower() for x in tokens) if len(word) > 2]

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Floats:
        """[text, feature] of length 1."""
        (tokenizer, model), found = self._loaded, dict[str, Floats]()
        cut = {"truncation": True, "max_length": _MOST_TOKENS}
        sizes = [*map(len, tokenizer(distinct := sorted(set(texts)), **cut)["input_ids"])]
        order = np.argsort(sizes, kind="stable")  # a batch then needs little padding
        for start in range(0, len(order), _BATCH):
            batch = [distinct[i] for i in order[start : start + _BATCH]]
            tokens = tokenizer(batch, padding=True, return_tensors="pt", **cut)
            sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            found |= zip(batch, torch.nn.functional.normalize(sums).numpy(), strict=True)
            self.progress.update("backbone", len(found) / len(distinct))
        return np.array([found[text] for text in texts])

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        if not isinstance(self.source, str | os.PathLike) or not str(self.source).strip():
            raise InputError(
                "On a table, backbone must be the name of a sentence encoder on Hugging Face, a "
                f"folder of one, or 'auto', not {self.source!r:.60}."
            )
        if find_spec("transformers") is None:
            raise InputError("A backbone needs transformers. Run: pip install 'dubito[backbone]'")
        import transformers

        from dubito.backbones import hub

        source = DEFAULT if self.source == "auto" else os.fspath(self.source)
        _, folder, revision = hub.fetched(source)
        if revision is not None and "@" not in source:
            self.progress.note(f"To pin this backbone, name it {source}@{revision}.")
        try:
            if not (folder / "tokenizer.json").is_file():
                raise ValueError("it has no tokenizer.json")
            with hub.quietly():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False, local_files_only=True
                )
                model = hub.loaded(source, folder).eval()
            model(**tokenizer(["a", "a b"], padding=True, return_tensors="pt")).last_hidden_state[0]
        except InputError:
            raise
        except Exception as error:  # a foreign folder can make transformers raise anything
            raise InputError(
                f"The backbone {source} cannot read a table's text: {gist(error)}. Choose a "
                f"sentence encoder, such as {DEFAULT}."
            ) from error
        return tokenizer, model
