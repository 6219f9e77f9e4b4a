"""A table that lists images, as competitions, labelling tools and spreadsheets write it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mitjax.data.evaluation_set import open_set
from mitjax.data.sources import table
from mitjax.data.sources.table import TableKeys
from mitjax.errors import UserError
from mitjax.images.decoding import NEWEST
from tests.custom.samples import class_folders, load, noise, save

IDS, LABELS = ["001", "002", "010", "é 4"], ["NA", "sky blue", "NA", "sky blue"]
EXPECTED = {"train": [("001.png", "NA"), ("010.png", "NA"), ("002.png", "sky blue"), ("é 4.png", "sky blue")]}


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(IDS):
        save(tmp_path / "train" / f"{name}.png", noise(number))
    return tmp_path


def written(root, text, name="train.csv", encoding="utf-8"):
    (root / name).write_bytes(text.encode(encoding))
    return root / name


def rows_of(file, **keys):
    contents = table.find(file, TableKeys(**keys)).read()
    return {
        split: [(each.original(row).name, contents.class_names[y]) for row, y in enumerate(each.labels)]
        for split, each in contents.splits.items()
    }


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "train/{id}.png,{label}"),
        ("id,region", "{id},{label}"),
        ("Exported by,Ann\nfile, label", '"{id}", "{label}"'),
        ("Image ID;Class", "{number};{label}"),
        ("Photos of May;;\r\n\r\nPath;Label;\r", "train\\{id}.PNG;{label};\r"),
        (",patient_id,filename,target", "{row},7,{root}/train/{id}.png,{label}"),
        ("label\tfile", '"{label}"\tC:\\Users\\me\\train\\{id}.png'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_spelling_gives_the_same_images(header, row, encoding, root):
    rows = [
        row.format(id=id, number=id.lstrip("0"), label=label, root=root, row=index)
        for index, (id, label) in enumerate(zip(IDS, LABELS, strict=True))
    ]
    assert rows_of(written(root, "\n".join([header, *rows[::-1], ""]), encoding=encoding)) == EXPECTED


def test_numbers_in_parquet_with_an_unlabelled_test_split(root):
    columns = {
        "id": [1, 2, 10, 99],
        "y": [10.0, 2.0, 2.0, np.nan],
        "Split": ["TRAIN", "training", "Valid", "test"],
    }
    pa.parquet.write_table(pa.table(columns), file := root / "all.parquet")
    found = table.find(file, TableKeys(image_folder=str(root / "train")))
    assert found.read().class_names == ["2", "10"]
    assert rows_of(file) == {"train": [("002.png", "2"), ("001.png", "10")], "val": [("010.png", "2")]}
    assert "test split, which has no labels" in found.warnings[0] and "é 4.png" in found.warnings[1]


def test_faulty_rows_are_named_by_line(root):
    text = "id,label,who,split\n001,1,a,train\n\n1.0,2,a,train\n5,1,a,val\n002,NA,a,val\n010,1,,later\n"
    with pytest.raises(UserError) as refusal:
        rows_of(written(root, text), group_column="who", image_folder="train")
    assert str(refusal.value).splitlines()[1:-1] == [
        "  line 4: '1' is repeated, after line 2",
        "  line 5: '5' is missing",
        "  line 6: '002' has an empty label",
        "  line 7: '010' has an empty group and has the split 'later', which is not train, val or test",
    ]


@pytest.mark.parametrize(("label", "encoding"), [("狗", "gbk"), ("роза", "cp1251"), ("ばら", "shift_jis")])
def test_labels_in_a_code_page_are_never_guessed(label, encoding, root):
    text = f"id,label\n001,{label}\n002,b\n"
    assert ("001.png", label) in rows_of(written(root, text))["train"]
    with pytest.raises(UserError, match=r"UTF-8|neither text"):
        rows_of(written(root, text, encoding=encoding))


def test_a_namesake_is_never_taken_for_a_file(root):
    with pytest.raises(UserError, match="'001' is missing"):
        rows_of(written(root, "id,label\n001,a\n002,b\n", "test.csv"))
    save(root / "train/001.jpg", noise(9))
    with pytest.raises(UserError, match=r"may be any of '001\.jpg', '001\.png'"):
        rows_of(written(root, "id,label\n001,a\n002,b\n"))


@pytest.mark.parametrize(
    ("header", "keys", "message"),
    [
        ("id,label,class", {}, "each may hold the labels"),
        ("id,colour,shape", {}, "data.label_column=NAME"),
        ("id,label,shape", {"group_column": "patient"}, "has no column 'patient'"),
        ("id,label,shape", {"image_folder": "nowhere"}, "is no folder"),
    ],
)
def test_doubt_about_the_keys_is_refused(header, keys, message, root):
    with pytest.raises(UserError, match=message):
        rows_of(written(root, f"{header}\n001,a,c\n002,b,d\n"), **keys)


def test_a_run_follows_the_content_of_the_table(tmp_path):
    photos = class_folders(tmp_path / "photos")
    rows = [f"{file.relative_to(photos)},{file.parent.name},one" for file in sorted(photos.glob("*/*"))]
    rows[0] = rows[0].replace(",one", ",two")
    file = written(photos, "\n".join(["file,label,other", *rows]))
    assert load(file).fingerprint == load(photos).fingerprint
    assert load(file, label_column="other", val_size=0).class_names == ["one", "two"]
    written(photos, "\n".join(["file,label,other", rows[0].replace(",red", ",vért"), *rows[1:]]))
    assert load(file).fingerprint != load(photos).fingerprint
    with pytest.raises(UserError, match="applies only to a table"):
        load(photos, group_column="other")


def test_evaluating_takes_the_test_split_and_the_columns_of_the_run(root):
    file = written(root, "scan,a,b,split\n001,x,1,train\n002,x,1.0,test\n010,x,2,test\n", "all.csv")
    data = {"file_column": "scan", "group_column": "a", "image_folder": str(root / "train")}
    file.write_text(file.read_text().replace("\n0", "\ntrain/0"))
    found = open_set(file, ["01", "02"], NEWEST, root / "scratch", is_labelled=True, data=data)
    assert (found.split, found.ids, found.classes) == (
        "test",
        ["train/002.png", "train/010.png"],
        ["01", "02"],
    )
    unknown = open_set(written(root, "file\n001\n002\n"), [], NEWEST, root / "scratch", is_labelled=False)
    np.testing.assert_array_equal(unknown.at(8, NEWEST).images(np.arange(2)), [noise(0), noise(1)])
