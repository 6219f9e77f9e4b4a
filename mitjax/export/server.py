"""Serves an exported model. `script.py` copies this, and all of mitjax that it uses, into one file."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime

from mitjax.errors import UserError
from mitjax.evaluation.new_images import Answer, ImageFiles, answers_for
from mitjax.images.decoding import Decoding
from mitjax.predictions.fitted_calibrator import Decisions
from mitjax.text import one_line

INPUT = "images"

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Server:
    """All that it knows of the classes and of reading images comes from the model's own file."""

    def __init__(self, *places: Path) -> None:
        """The model is in the first of these `places` that is a file."""
        if not (model := next(filter(Path.is_file, places), None)):
            raise UserError(f"The model {places[0]} is missing. Put it there, or beside this script.")
        self._session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
        metadata = self._session.get_modelmeta().custom_metadata_map
        try:
            self.class_names, self.image_size, self.warnings, decoding = (
                json.loads(metadata[key]) for key in ("class_names", "image_size", "warnings", "decoding")
            )
            self.decoding = Decoding(**decoding)
        except (KeyError, TypeError) as error:
            raise UserError(f"{model} does not fit this script. Export both with one command.") from error

    def decide(self, pixels: np.ndarray) -> Decisions:
        names = [output.name for output in self._session.get_outputs()]
        return Decisions(**dict(zip(names, self._session.run(None, {INPUT: pixels}), strict=True)))

    def classify(self, paths: Paths) -> tuple[list[Answer], list[str]]:
        """The answers, and the warnings about the files."""
        names = [paths] if isinstance(paths, str | os.PathLike) else paths
        images, answers = ImageFiles([os.fspath(name) for name in names]), list[Answer]()
        for files, pixels in images.batches(self.image_size, self.decoding):
            answers += answers_for(files, self.decide(pixels), self.class_names)
        return answers, images.file_warnings(self.decoding)


def print_answers(arguments: list[str], *places: Path) -> int:
    """The script's command. Returns its exit status."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(
            f"usage: python {sys.argv[0]} IMAGE_OR_FOLDER ...", file=sys.stdout if arguments else sys.stderr
        )
        return 0 if arguments else 2
    try:
        server = Server(*places)
        answers, problems = server.classify(arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for problem in (*server.warnings, *problems):
        print(f"warning: {one_line(problem)}", file=sys.stderr)
    print(json.dumps(answers, indent=2))
    return 0
