"""Weights from the Hugging Face Hub, through its real client and a server on loopback."""

import hashlib
import http.server
import json
import socket
import threading
import time
import urllib.parse

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load, save

import mitjax
from mitjax.errors import PassingFault, UserError
from mitjax.models.pretrained import read_pretrained
from mitjax.runs.final_config import derive_without_download
from tests.custom.record_transformers_outputs import seeded_folder
from tests.custom.samples import config_of, run_command, torch_tensors

NAME, WEIGHTS, INDEX = "someone/small", "model.safetensors", "model.safetensors.index.json"
CARD, PREPROCESSOR = "config.json", "preprocessor_config.json"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = map(urllib.parse.unquote, rest.partition("/"))
        files, headers, body = self.server.revisions.get(revision, {}), {}, b""
        status, code = 200, None
        self.server.asked += [file] if rest else []
        if fault := self.server.faults.get(file) or self.server.faults.get((self.command, file)):
            status, code = fault
        elif name != NAME:
            status, code = 401, "RepoNotFound"
        elif not files:
            status, code = 404, "RevisionNotFound"
        else:
            headers["X-Repo-Commit"] = hashlib.sha1(b"".join(files.values())).hexdigest()
            status, code, body = (200, None, files[file]) if file in files else (404, "EntryNotFound", b"")
        headers |= {"X-Error-Code": code, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        self.send_response(status)
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a small ViT. `main` holds its files, and `faults` the answers that replace them."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.main = {file.name: file.read_bytes() for file in seeded_folder(tmp_path / "vit", "vit").iterdir()}
    server.main[PREPROCESSOR] = b'{"image_mean": [0.1, 0.2, 0.3], "image_std": 0.4}'
    server.revisions, server.faults, server.asked = {"main": server.main}, {}, []
    point_at(server.server_port, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client's pauses between its own attempts.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def sharded(files):
    tensors = load(files.pop(WEIGHTS))
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        files[shard] = save({name: each for name, each in tensors.items() if places[name] == shard})
    files[INDEX] = json.dumps({"weight_map": places}).encode()


def train(capsys, name=NAME):
    flags = f"--config=configs/custom.py --config.data.path=absent --config.model.pretrained={name}"
    status, _, said = run_command(capsys, "train", *flags.split())
    return status, said


def test_the_cache_serves_a_second_time(hub):
    first = read_pretrained(NAME)
    assert (first.mean, first.std) == ((0.1, 0.2, 0.3), (0.4, 0.4, 0.4))
    hub.asked.clear()
    assert (read_pretrained(f"hf-hub:{NAME}").fingerprint(), hub.asked) == (first.fingerprint(), [])


@pytest.mark.parametrize("code", ["EntryNotFound", None])
def test_a_404_means_that_there_is_no_such_file(code, hub):
    hub.faults[PREPROCESSOR] = 404, code
    assert read_pretrained(NAME).mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("file", [CARD, PREPROCESSOR, WEIGHTS, ("GET", PREPROCESSOR)])
@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_not_a_missing_file(file, status, hub, capsys):
    hub.faults[file] = status, None
    assert train(capsys)[0] == 75
    hub.faults.clear()
    assert read_pretrained(NAME).mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize("cached", [[WEIGHTS], [WEIGHTS, CARD]])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_half_a_model_in_the_cache_is_not_enough_offline(cached, is_chosen, hub, monkeypatch):
    for file in cached:
        hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_chosen)
    with (
        socket.socket() as deaf,
        pytest.raises(PassingFault, match="HF_HUB_OFFLINE" * is_chosen or "answers"),
    ):
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        read_pretrained(NAME)


def test_a_mistyped_folder_is_no_outage(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="no local file or folder"):
        read_pretrained("vit/absent")


@pytest.mark.parametrize("file", [CARD, PREPROCESSOR, WEIGHTS])
@pytest.mark.parametrize("fault", [(401, "GatedRepo"), (403, "GatedRepo"), (401, None), (403, None)])
def test_a_gated_model_names_the_token(file, fault, hub, capsys):
    hub.faults[file] = fault
    status, said = train(capsys)
    assert status == 2 and "HF_TOKEN" in said


@pytest.mark.parametrize(
    ("name", "message"),
    [("someone/absent", "Check the name"), (f"{NAME}@v9", "no revision v9"), (f"{NAME}@", "does not exist")],
)
def test_a_wrong_name(name, message, hub, capsys):
    status, said = train(capsys, name)
    assert status == 2 and message in said


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_revision_gives_all_of_its_own_files(revision, hub):
    hub.revisions[revision] = {WEIGHTS: save(torch_tensors())}
    newest, named = read_pretrained(NAME), read_pretrained(f"{NAME}@{revision}")
    assert (newest.contents.keys["name"], newest.mean[0]) == ("vit", 0.1)
    assert (named.contents.keys["name"], named.mean[0]) == ("resnet18", 0.485)


def test_files_of_two_commits_are_never_mixed(hub):
    for file in (CARD, PREPROCESSOR):
        hf_hub_download(NAME, file)
    hub.main[PREPROCESSOR] = b'{"image_mean": 0.25}'
    assert read_pretrained(NAME).mean == (0.25, 0.25, 0.25)


def test_shards_are_the_same_weights(hub, tmp_path):
    whole = read_pretrained(str(tmp_path / "vit"))
    sharded(hub.main)
    (folder := tmp_path / "shards").mkdir()
    for name, content in hub.main.items():
        (folder / name).write_bytes(content)
    for source in (NAME, folder, folder / INDEX):
        assert read_pretrained(str(source)).fingerprint() == whole.fingerprint()
        np.testing.assert_array_equal(
            mitjax.load_pretrained(source).fc.bias[...], whole.contents.tensors["classifier.bias"]
        )
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match="lacks the shard part-1"):
        mitjax.load_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"part-1.safetensors": None}, "lacks the shard part-1"),
        ({INDEX: None}, "has neither"),
        ({INDEX: b'{"weight_map": {"a": "../other.safetensors"}}'}, "shards beside it"),
        ({INDEX: b'{"weight_map": '}, "Cannot read"),
    ],
)
def test_broken_shards(changes, message, hub, capsys):
    sharded(hub.main)
    hub.revisions["main"] = {name: content for name, content in (hub.main | changes).items() if content}
    status, said = train(capsys)
    assert status == 2 and message in said


@pytest.mark.parametrize(
    ("file", "content"),
    [(CARD, b'{"architecture": "resnetblur18"}'), (PREPROCESSOR, b'{"do_rescale": false}')],
)
def test_what_cannot_be_followed_is_refused_before_the_weights_are_downloaded(file, content, hub, capsys):
    hub.main[file] = content
    assert train(capsys)[0] == 2
    assert file in hub.asked and WEIGHTS not in hub.asked


@pytest.mark.parametrize(
    ("source", "network", "asked"),
    [(NAME, ("vit", 16), {CARD}), ("timm/resnet50.a1_in1k", ("resnet50", 64), set())],
)
def test_planning_fetches_at_most_the_card(source, network, asked, hub):
    derive_without_download(config := config_of("absent", model__pretrained=source))
    assert ((config.model.name, config.model.width), set(hub.asked)) == (network, asked)
