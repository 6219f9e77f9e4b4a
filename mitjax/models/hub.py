"""The files of pretrained weights: in a local folder, or in a repository on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from mitjax import console, retrying
from mitjax.errors import PassingFault, UserError, is_disk_full
from mitjax.files import user_path

CARD, PREPROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FILE_SUFFIXES = (".safetensors", ".json", ".pt", ".pth", ".bin", ".ckpt", ".npz")
_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?")


class Updated(PassingFault):
    """The branch has moved on, so the files that were read so far belong to other weights."""


class Files:
    """`source` is what the user named. `named` is the name of the weights' file, if it was one."""

    source: str
    named: str | None = None

    def find(self, name: str) -> Path | None:
        """None only if it is certain that there is no such file."""
        raise NotImplementedError

    def usual_names(self) -> list[str]:
        """Where to look for the weights, in order."""
        raise NotImplementedError

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
            if not isinstance(content, dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {path}, which describes the weights of {self.source}: {error}.\n"
                "Restore that file. If it belongs to something else, give the weights a folder of their own."
            ) from error
        return content

    def weights(self, exported: str | None) -> list[Path]:
        """One file, or all the shards. `exported` is the file's name, if the card gives one."""
        for name in [self.named] if self.named else filter(None, [exported, *self.usual_names()]):
            if path := self.find(name):
                return self._shards(name) if name.endswith(".index.json") else [path]
        raise UserError(
            f"{self.source} has neither {WEIGHTS} nor {INDEX}. Check the name, or give the path of a "
            ".safetensors file. PyTorch's own files are pickles, which are never opened."
        )

    def _shards(self, index: str) -> list[Path]:
        places = self.read_json(index).get("weight_map")
        if not (isinstance(places, dict) and places and all(map(is_file_name, places.values()))):
            raise UserError(f"The {index} of {self.source} must list shards beside it. Restore that file.")
        shards = []
        for name in sorted(set(places.values())):
            if not (shard := self.find(name)):
                raise UserError(f"{self.source} lacks the shard {name}, which {index} lists. Restore it.")
            shards.append(shard)
        return shards


class Folder(Files):
    def __init__(self, source: str) -> None:
        self.source, self._path = source, user_path(source)
        if not self._path.is_dir():
            self._path, self.named = self._path.parent, self._path.name

    def find(self, name: str) -> Path | None:
        # A broken link stands for a file that was lost.
        return self._path / name if os.path.lexists(self._path / name) else None

    def usual_names(self) -> list[str]:
        present = [file.name for file in self._path.glob("[!.]*.safetensors")]
        return [WEIGHTS, INDEX, *(present if len(present) == 1 else [])]


class Repository(Files):
    """`OWNER/NAME` or `OWNER/NAME@REVISION`.

    The Hub's cache comes first: it needs no network, and gives every run of a sweep the same weights.
    """

    def __init__(self, source: str) -> None:
        parts = _HUB_NAME.fullmatch(source)
        if not parts or Path(source).suffix.lower() in _FILE_SUFFIXES:
            raise UserError(
                f"model.pretrained {source!r} does not exist. Give a .safetensors file, a finished run's "
                "folder, or a Hugging Face name such as timm/resnet18.a1_in1k, with or without @REVISION."
            )
        self.source, self.name, self._revision = source, parts[1], parts[2]
        self._answers: dict[str, object] = {}

    def find(self, name: str) -> Path | None:
        if (answer := self._cached(name)) is None:
            answer = self._download(name)
        if any(self._cached(each) != earlier for each, earlier in self._answers.items()):
            raise Updated(f"{self.source} is changing on Hugging Face. Run the same command again.")
        self._answers[name] = self._cached(name)
        return Path(answer) if isinstance(answer, str) else None

    def usual_names(self) -> list[str]:
        return [INDEX] if isinstance(self._cached(INDEX), str) else [WEIGHTS, INDEX]

    def _cached(self, name: str) -> object:
        """A path, a mark that the Hub has no such file, or None if the cache does not know."""
        import huggingface_hub

        return huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision)

    def _download(self, name: str) -> str | None:
        import huggingface_hub

        if name.endswith(".safetensors"):
            console.note(f"Downloading {name} of {self.source} from Hugging Face")
        try:
            return huggingface_hub.hf_hub_download(self.name, name, revision=self._revision)
        except Exception as error:  # The client raises its own types, and those of its HTTP library.
            if is_disk_full(error):
                raise
            if failure := self._failure(name, error):
                raise failure from error
            return None

    def _failure(self, name: str, error: Exception) -> Exception | None:
        """None for a 404 about the file itself. The client's `EntryNotFoundError` also stands for outages."""
        from huggingface_hub import constants, errors

        cause = (error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None) or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
        failed = (
            f"model.pretrained {self.source!r} is no local file or folder, and its {name} could not be "
            f"downloaded from Hugging Face ({reason}).\n"
        )
        token = "set HF_TOKEN to a token of an account that may read it"
        if isinstance(cause, errors.GatedRepoError):
            return UserError(f"{failed}It is gated. Accept its terms on its page, and {token}.")
        if isinstance(cause, errors.RevisionNotFoundError):
            return UserError(f"{failed}It has no revision {self._revision}. Give a branch, tag or commit.")
        if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            return UserError(f"{failed}Check the name. If the model is private or gated, {token}.")
        if status == 404:
            return None
        # Such as runs/phots for runs/photos, or a cache that cannot be written.
        is_local_fault = Path(self.name).parent.is_dir() or isinstance(cause, PermissionError | ValueError)
        if retrying.says_try_later(cause) or (status is None and not is_local_fault):
            when = "without HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "once the Hub answers"
            return PassingFault(f"{failed}Run the same command again {when}, or give a local copy.")
        return UserError(f"{failed}Check the name, or fetch the files another way and give their path.")


def is_local(source: str) -> bool:
    return user_path(source).exists()


def files_of(source: str) -> Files:
    return Folder(source) if is_local(source) else Repository(source)


def is_file_name(name: object) -> bool:
    """A downloaded description may only point to files beside it."""
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name
