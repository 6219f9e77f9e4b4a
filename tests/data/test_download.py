import contextlib
import dataclasses
import hashlib
import http.server
import itertools
import shutil
import socket
import struct
import threading
from importlib import resources

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mitjax import retrying
from mitjax.data import download
from mitjax.data.catalogue import SOURCES
from mitjax.data.download import Download
from mitjax.errors import PassingFault, UserError
from tests.data import samples

CUT = 1 << 15
CONTENT = np.random.default_rng(0).bytes(5 * CUT + 7)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.site`. Each request takes the next of `server.faults`; see the cases."""

    def do_GET(self):
        server, file = self.server, self.server.site / self.path[1:]
        fault = next(server.faults, None) if file.exists() else 404
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(asked)
        if fault == "hang up":
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        content, start = file.read_bytes(), asked if server.knows_ranges else 0
        self.send_response(416 if start >= len(content) else 206 if start else 200)
        if start:
            span = "*" if start >= len(content) else f"{start}-{len(content) - 1}"
            self.send_header("Content-Range", f"bytes {span}/{len(content)}")
        if server.knows_ranges is None:
            self.send_header("Accept-Ranges", "none")
        self.send_header("Content-Length", len(content[start:]))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # To resume, the client drops its first request.
            self.wfile.write(content[start : start + CUT if fault else None])
            if fault == "fall silent":
                self.rfile.read()  # Until the client gives up.
            if fault == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()

    def do_HEAD(self):
        self.send_error(next(self.server.faults))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retrying, "_LONGEST_PAUSE_SECONDS", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.site, server.starts, server.faults, server.knows_ranges = tmp_path / "site", [], iter(()), True
        server.site.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    (server.site / "data.bin").write_bytes(CONTENT)
    url = f"http://127.0.0.1:{server.server_port}/data.bin"
    wanted = Download(url, "sha256", hashlib.sha256(CONTENT).hexdigest())
    return lambda: download.fetch(wanted, tmp_path / "downloads").read_bytes()


def publish(name, server, tmp_path):
    """Serves a sample under the official file names. Returns its content, and a function that prepares it."""
    site, source = tmp_path / "site", SOURCES[name]
    expected = samples.WRITERS[name](site if name == "svhn" else tmp_path / "source")
    downloads = []
    for each in source.downloads:
        if name != "svhn":
            kind = "zip" if each.filename.endswith(".zip") else "gztar"
            shutil.move(shutil.make_archive(site / "packed", kind, tmp_path / "source"), site / each.filename)
        checksum = hashlib.new(each.algorithm, (site / each.filename).read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{each.filename}"
        downloads.append(each._replace(url=url, checksum=checksum))
    local = dataclasses.replace(source, downloads=downloads)
    return expected, lambda: samples.prepare(local, None, tmp_path / "cache")


@pytest.mark.parametrize("name", samples.WRITERS)
def test_each_file_is_downloaded_once(name, server, tmp_path):
    expected, prepare = publish(name, server, tmp_path)
    for _ in range(2):
        np.testing.assert_array_equal(prepare().images["train"], expected["train"][0])
    assert len(server.starts) == len(SOURCES[name].downloads)


@pytest.mark.parametrize("fault", ["404", "checksum"])
def test_a_failed_download_is_explained_and_not_kept(fault, server, tmp_path):
    _, prepare = publish("cifar10", server, tmp_path)
    (file,) = (tmp_path / "site").iterdir()
    content = file.read_bytes()
    if fault == "404":
        file.unlink()
    else:
        file.write_bytes(b"<html>Please sign in</html>")
    with pytest.raises(UserError, match=rf"(?s)http://127\.0\.0\.1.*{fault}.*data\.path"):
        prepare()
    assert len(server.starts) == 1
    assert not list((tmp_path / "cache").rglob("*tar.gz*"))
    file.write_bytes(content)
    assert len(prepare().labels["train"]) == 50


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["cut", "hang up", 429, 500, 503]), max_size=8),
    st.sampled_from([True, False, None]),  # With None, the server also says that it knows no ranges.
)
def test_passing_faults_change_nothing(server, fetch, tmp_path, faults, knows_ranges):
    server.faults, server.knows_ranges = iter(faults), knows_ranges
    assert fetch() == CONTENT
    (tmp_path / "downloads/data.bin").unlink()
    assert not list((tmp_path / "downloads").iterdir())


def test_a_download_goes_on_for_as_long_as_it_advances(server, fetch, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    server.faults = itertools.repeat("cut")
    assert fetch() == CONTENT
    assert list(filter(None, server.starts)) == list(range(CUT, len(CONTENT), CUT))


@pytest.mark.parametrize("fault", ["reset", "fall silent"])
def test_a_connection_that_never_ends_properly_is_replaced(fault, server, fetch, monkeypatch):
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.5)
    server.faults = iter(["cut", None, fault])
    assert fetch() == CONTENT
    assert len(server.starts) >= 5 and server.starts[-1] >= CUT


@pytest.mark.parametrize("knows_ranges", [False, None])
def test_the_same_bytes_again_are_no_advance(knows_ranges, server, fetch, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    server.faults, server.knows_ranges = itertools.repeat("cut"), knows_ranges
    with pytest.raises(PassingFault):
        fetch()


def test_a_download_that_stalls_is_a_passing_fault_and_resumes_later(server, fetch, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    server.faults = iter(["cut", 503])
    with pytest.raises(PassingFault, match=r"(?s)503.*data\.path"):
        fetch()
    assert fetch() == CONTENT
    assert server.starts == [0, 0, 0, CUT]


@pytest.mark.parametrize("left", [CONTENT, CONTENT + b"more", b"wrong", b""], ids=len)
def test_whatever_an_earlier_process_left_ends_well(left, fetch, tmp_path):
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/data.bin.part").write_bytes(left)
    assert fetch() == CONTENT


def test_a_server_that_hangs_up_is_waited_for_but_not_one_out_of_reach(server, fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_CONTACT_SECONDS", 0)
    server.faults = iter(["hang up"] * 3)
    assert fetch() == CONTENT
    with socket.socket() as deaf, pytest.raises(UserError, match=r"data\.path"):
        deaf.bind(("127.0.0.1", 0))
        download.fetch(Download(f"http://127.0.0.1:{deaf.getsockname()[1]}/x", "md5", ""), tmp_path)


def test_the_patience_must_be_a_number(fetch, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "long")
    with pytest.raises(UserError, match="MITJAX_RETRY_SECONDS"):
        fetch()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_addresses_and_checksums_are_those_that_tfds_records(name):
    file = "datasets/svhn_cropped/checksums.tsv" if name == "svhn" else f"url_checksums/{name}.txt"
    rows = map(str.split, (resources.files("tensorflow_datasets") / file).read_text().splitlines())
    assert {(each.url, each.checksum) for each in SOURCES[name].downloads} <= {
        (row[0], row[2]) for row in rows
    }
