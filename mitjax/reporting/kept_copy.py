"""What `report --keep` writes: the small files of each run, with a digest in place of its logits."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from mitjax.errors import UserError
from mitjax.outputs import Output, Outputs
from mitjax.reporting.digest import Digest
from mitjax.reporting.runs import ReportedRun
from mitjax.run_files import CHECKPOINTS, CONFIG, DIGEST, EPOCH_LOG, EVENTS, LOCK, LOGITS, RESULTS
from mitjax.runs.folder import RunFolder, versioned_json
from mitjax.runs.stored import StoredRun

_PLACES = ("path", "cache_dir", "image_folder")


class KeptCopy:
    """Making one claims its files. Only an earlier copy of the same runs may be in the way."""

    def __init__(self, outputs: Outputs, root: RunFolder, runs: Mapping[str, StoredRun], target: str) -> None:
        kept = RunFolder(target)
        if kept.path.exists() and not kept.path.is_dir():
            raise UserError(f"--keep={kept} is a file. Give a folder.")
        if any(a.path == b.path or a.path in b.path.parents for a, b in ((root, kept), (kept, root))):
            raise UserError(f"--keep={kept} and {root} lie inside one another. Give a folder elsewhere.")
        self._digests: dict[str, Output] = {}
        self._files: dict[str, list[tuple[Output, bytes]]] = {}
        for name, run in runs.items():
            copy, contents = RunFolder(kept.inside(name)), _small_files(run)
            _check_no_other_run(copy, contents[RESULTS])
            self._digests[name] = _claim(outputs, copy, DIGEST, None)
            self._files[name] = [(_claim(outputs, copy, file, text), text) for file, text in contents.items()]

    def write(self, runs: Iterable[ReportedRun]) -> None:
        for run in runs:
            if run.digest:
                self._digests[run.name].write(versioned_json(run.digest.to_json(), indent=None))
            for file, content in self._files[run.name]:
                file.write(content)


def _small_files(run: StoredRun) -> dict[str, bytes]:
    """results.json comes last, since it marks a run as finished."""
    contents = {}
    if run.folder.holds(CONFIG):
        # A copy is for sharing, and where the data lay is no part of a run.
        data = {
            key: None if key in _PLACES else value for key, value in run.description.get("data", {}).items()
        }
        contents[CONFIG] = versioned_json(run.description | {"data": data})
    for name in (EPOCH_LOG, *run.evaluation_names(), RESULTS):
        if (run.folder.path / name).exists():
            contents[name] = (run.folder.path / name).read_bytes()
    return contents


def _check_no_other_run(copy: RunFolder, results: bytes) -> None:
    is_trained = any(map(copy.holds, (LOGITS, CHECKPOINTS, EVENTS, LOCK)))
    if is_trained or (copy.is_finished() and (copy.path / RESULTS).read_bytes() != results):
        raise UserError(f"{copy} holds another run or other work, which would be lost. Give another --keep.")


def _claim(outputs: Outputs, copy: RunFolder, name: str, content: bytes | None) -> Output:
    """The digest has no `content` yet, and its last digits may differ from an earlier one's."""

    def is_ours(path: Path) -> bool:
        found = path.read_bytes()
        return bool(Digest.from_json(json.loads(found))) if content is None else found == content

    path = copy.path / name if copy.is_remote else copy.inside(name)
    return outputs.claim(path, is_ours=is_ours, may_create_folder=True, for_run=copy.path)
