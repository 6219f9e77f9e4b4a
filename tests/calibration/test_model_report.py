from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import confusion_matrix

from mitjax.commands import dispatch
from tests.calibration.helpers import simulate, splits


class Page(HTMLParser):
    """The tags, the pictures' descriptions, and the table under each heading."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.tables, self.text = set(), [], {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.inner = ""
        if tag == "img":
            assert dict(attrs)["src"].startswith("data:image/png")
            self.pictures.append(dict(attrs)["alt"])
        elif tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.inner, self.text = data, self.text + data

    def handle_endtag(self, tag):
        if tag == "h2":
            self.rows = self.tables[self.inner] = []
        elif tag in ("th", "td"):
            self.rows[-1].append(self.inner)


def report(tmp_path, *arguments):
    assert dispatch.main(["calibrate", *map(str, arguments), f"--out={tmp_path / 'report.html'}"]) == 0
    return Page(tmp_path / "report.html")


def test_the_report_holds_the_right_figures_and_users_text_stays_text(tmp_path):
    names, data = np.array(["<script>alert(1)</script>", "a & $b^$"]), splits(600, 2, sharpness=2)
    for split in ("test", "val"):
        frame = pd.DataFrame(data[f"{split}_logits"], columns=[f"logit_{name}" for name in names])
        frame.assign(label=names[data[f"{split}_labels"]], id=[f'"><b>{row}' for row in frame.index]).to_csv(
            tmp_path / f"{split}.csv", index=False
        )
    page = report(
        tmp_path, tmp_path / "test.csv", "--val", tmp_path / "val.csv", "--coverage=0.9", "--max-error=0.1"
    )

    logits, labels = data["test_logits"], data["test_labels"]
    head, *grid = page.tables["Confusion matrix"]
    assert head[1:] == names.tolist() == [row[0] for row in page.tables["By class"][1:]]
    assert [list(map(int, row[1:])) for row in grid] == confusion_matrix(
        labels, logits.argmax(axis=1)
    ).tolist()
    worst = softmax(logits, axis=1)[np.arange(600), labels].argsort()[:24]
    assert [row[:2] for row in page.tables["The most confident mistakes"][1:]] == [
        [f'"><b>{row}', names[labels[row]]] for row in worst
    ]
    assert len(page.tables["Calibrators"]) == 6
    assert len(page.pictures) == 5
    assert not page.tags & {"script", "b"}


def test_many_classes_get_a_plot_and_the_frequent_confusions(tmp_path):
    logits, labels = simulate(400, 30, signal=6)
    logits[labels == 7, 3] += 100
    np.savez(tmp_path / "many.npz", logits=logits, labels=labels)
    page = report(tmp_path, tmp_path / "many.npz")
    assert "The confusion matrix" in page.pictures
    assert page.tables["Confusion matrix"][1] == ["7", "3", str(np.sum(labels == 7))]


@pytest.mark.parametrize("rows", [1, 50])
def test_top_labels_alone_get_a_report_too(tmp_path, rows):
    frame = pd.DataFrame(
        {"label": "cat", "prediction": np.resize(["dog", "cat", "owl"], rows), "confidence": 0.7}
    )
    frame.to_csv(tmp_path / "top.csv", index=False)
    page = report(tmp_path, tmp_path / "top.csv", "--prediction-column=prediction")
    assert page.tables["The most confident mistakes"][1] == ["0", "cat", "70.00%"]
