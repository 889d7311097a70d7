import numpy as np
from support import load_fleet

from cmapss_jax.rul import attribution


def test_screening_keeps_largest_effects(history_run, test_engines, monkeypatch):
    model = history_run.model
    fleet = load_fleet(test_engines.query("unit <= 4 and cycle <= 140"))
    readings = model.scaler.apply(fleet)

    def compute_effects():
        return np.array([*attribution.compute_ablation_effects(model, readings, fleet.last_rows).values()])

    expected = compute_effects()
    monkeypatch.setattr(attribution, "_SPACED_ROW_COUNT", 70)
    monkeypatch.setattr(attribution, "_RECENT_ROW_COUNT", 10)
    monkeypatch.setattr(attribution, "_MAX_STACKED_CELL_COUNT", 1)
    actual = compute_effects()
    assert list(np.count_nonzero(actual, axis=0)) == [6] * 4
    np.testing.assert_allclose(actual[actual != 0], expected[actual != 0], atol=1e-2)
    np.testing.assert_array_equal(np.abs(actual).argmax(axis=0), np.abs(expected).argmax(axis=0))


def test_parse_attributions():
    assert attribution.parse_attributions("drive-end vibration -42; load +2 +7.5") == {
        "drive-end vibration": -42,
        "load +2": 7.5,
    }
    assert attribution.parse_attributions("") == {}
