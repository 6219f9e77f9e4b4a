"""Nothing in a folder or an archive is passed over, or taken in, silently."""

import struct
import tarfile
import zipfile
import zlib

import pytest
from PIL import ExifTags

from mitjax.data import archives
from mitjax.data.datasets import History, load_dataset
from mitjax.errors import UserError
from mitjax.evaluation.new_images import ImageFiles
from mitjax.images.decoding import NEWEST, SECOND
from tests.custom.samples import class_folders, config_of, load, noise, save

HEIF = b"\0\0\0\x18ftypheix" + bytes(40)


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", classes=["$5", "recycle"])


def test_a_systems_folder_is_no_class_and_adds_to_none(photos, capsys):
    clean = load(photos).fingerprint
    for name in ("#recycle", "$Recycle.Bin", "System Volume Information", "@Recently-Snapshot", "FOUND.000"):
        save(photos / name / "1.png", noise(1))
        save(photos / "$5" / name / "1.png", noise(2))
    (photos / "@tmp").mkdir()
    dataset = load(photos)
    assert (dataset.class_names, dataset.fingerprint) == (["$5", "recycle"], clean)
    assert "system's own folder: '#recycle'" in capsys.readouterr().err


def test_photos_that_cannot_be_read_are_all_named(photos):
    contents = {"a.HIF": HEIF, "b": HEIF, "c.RAF": b"raw", "d.dat": b"\x89PNG\r\n", "e.jpg": b""}
    for name, content in contents.items():
        (photos / "$5" / name).write_bytes(content)
    save(photos / "$5/f.dng", noise(0), format="TIFF", tiffinfo={ExifTags.Base.DNGVersion: b"\1\4\0\0"})
    for read in (load, lambda folder: ImageFiles([str(folder)])):
        with pytest.raises(UserError, match="6 images cannot be read") as refusal:
            read(photos)
        assert "f.dng: it is a camera's raw file" in str(refusal.value)


def test_other_files_are_named_at_every_start_and_notes_are_not(photos, capsys):
    for name in ("clip.MOV", "more.zip", "empty", ".far.jpg.icloud", "Thumbs.db", "0.xmp", "._0.png"):
        (photos / "$5" / name).touch()
    with tarfile.open(archive := photos.with_suffix(".tar"), "w") as tar:
        tar.add(photos, "photos")
    (photos / "gone").symlink_to("nowhere")
    for _ in range(2):
        load(archive)
        assert "'photos/$5/clip.MOV', 'photos/$5/empty', 'photos/$5/more.zip'." in capsys.readouterr().err
    others, hidden = ImageFiles([str(photos)]).file_warnings(NEWEST)
    assert others.endswith(": 'gone', '$5/clip.MOV', '$5/empty', '$5/more.zip'.")
    assert hidden.endswith(": '$5/.far.jpg.icloud'.")


def test_a_run_of_the_second_decoding_keeps_its_listing(photos):
    class_folders(photos, classes=["#recycle"])
    (photos / "$5/a.HIF").write_bytes(HEIF)
    dataset = load_dataset(config_of(photos).data, history=History(SECOND))
    assert (dataset.class_names, dataset.decoding) == (["#recycle", "$5", "recycle"], SECOND)


def zip_without_flag(path, raw, extra=b""):
    member = zipfile.ZipInfo("x" * len(raw))
    member.extra = extra
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.writestr(member, b"")
    path.write_bytes(path.read_bytes().replace(b"x" * len(raw), raw))
    return path


@pytest.mark.parametrize(("name", "encoding"), [("玫瑰", "gbk"), ("表", "shift_jis"), ("Bär", "cp850")])
def test_names_in_a_code_page_are_never_guessed(name, encoding, tmp_path):
    raw = f"{name}/1.png".encode(encoding)
    with pytest.raises(ValueError, match=r"unknown encoding.*unpack the archive first"):
        archives.unpack(archive := zip_without_flag(tmp_path / "a.zip", raw), tmp_path / "new")
    archives.unpack(archive, tmp_path / "old", sifts=False)
    assert (tmp_path / "old" / raw.decode("cp437").replace("\\", "/")).exists()

    field = struct.pack("<BL", 1, zlib.crc32(raw)) + f"{name}/1.png".encode()
    archives.unpack(zip_without_flag(archive, raw, struct.pack("<HH", 0x7075, len(field)) + field), tmp_path)
    assert (tmp_path / name / "1.png").exists()
