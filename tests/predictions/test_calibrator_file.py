import pytest

import mitjax
from tests.calibration.helpers import simulate


def test_a_calibrator_is_saved_under_any_name_but_never_over_another_kind_of_file(tmp_path):
    calibrator = mitjax.fit_calibrator(*simulate(500, 3), "temperature")
    for _ in range(2):
        calibrator.save(tmp_path / "calibrator")
    assert mitjax.load_calibrator(tmp_path / "calibrator").method == "temperature"
    (tmp_path / "images.npz").write_bytes(b"pixels")
    with pytest.raises(ValueError, match="would be overwritten"):
        calibrator.save(tmp_path / "images.npz")
    assert (tmp_path / "images.npz").read_bytes() == b"pixels"
