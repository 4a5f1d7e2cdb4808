import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

from leaflift.errors import DataError, OptionError
from leaflift.settings import Settings
from tests.evaluation.reference import compute_cum_positives, generate_scored_frame


def run_gains(ws, frame, **options):
    return ws.gains(frame, score="s", target="y", positive=1, **options).df()


def read_table(ws, name):
    return ws.connection.table(name).df()


def create_tied_frame(*groups):
    rows = [
        (-i, int(k < positives)) for i, (size, positives) in enumerate(groups) for k in range(size)
    ]
    return pd.DataFrame(rows, columns=["s", "y"])


def test_top_bin_matches_the_advertising_example(ws):
    top = run_gains(ws, create_tied_frame((2_000, 419), (8_000, 81)), bins=5).iloc[0]
    assert (top.response_rate, top.cum_gain, top.lift) == pytest.approx((0.2095, 0.838, 4.19))
    assert top.positives / top.lift == pytest.approx(100)


def test_ties_are_prorated_as_in_the_sas_listing(ws):
    result = run_gains(ws, create_tied_frame((22, 21), (3546, 473), (9, 1), (28658, 1330)), bins=20)
    assert list(result.response_rate[:3]) == pytest.approx([0.144597, 0.133390, 0.065332], abs=5e-7)


def test_lift_matches_yardstick(ws):
    frame = pd.DataFrame({"s": [0.9, 0.8, 0.7, 0.68, 0.5], "y": [1, 1, 0, 1, 0]})
    expected = [1.6667, 1.6667, 1.1111, 1.25, 1]
    assert list(run_gains(ws, frame, bins=5).cum_lift) == pytest.approx(expected, abs=5e-5)


def test_auc_matches_yardstick(ws, public_data):
    file = public_data / "two_class_scores.csv"
    ws.gains(file, score="Class1", target="truth", positive="Class1")
    assert ws.last_context.run.summary["auc"] == pytest.approx(0.939313857389967, abs=1e-14)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("kind", ["tied", "distinct", "skewed", "mixed"])
def test_bins_metrics_and_curves_match_reference_implementations(ws, kind, weight):
    frame = generate_scored_frame(12_011, kind)
    result = run_gains(ws, frame, bins=7, weight=weight, depth=0.237, threshold=0.3)
    summary, w = ws.last_context.run.summary, frame.w if weight else np.ones(len(frame))
    sizes = [w.sum() / 7] * 7 if weight else [len(x) for x in np.array_split(frame.s.values, 7)]
    assert list(result.customers) == pytest.approx(sizes)
    *expected, at_depth = compute_cum_positives(
        frame.s, frame.y, w, [*np.cumsum(sizes), 0.237 * w.sum()]
    )
    assert list(result.cum_positives) == pytest.approx(expected, rel=1e-10)
    assert summary["cum_gain"] == pytest.approx(at_depth / expected[-1], rel=1e-10)
    if not weight:
        ranked = np.array_split(np.sort(frame.s)[::-1], 7)
        assert list(result.min_score) == [x.min() for x in ranked]
        assert list(result.max_score) == [x.max() for x in ranked]
        assert list(result.mean_score) == pytest.approx([x.mean() for x in ranked])

    assert summary["auc"] == pytest.approx(
        roc_auc_score(frame.y, frame.s, sample_weight=w), abs=1e-12
    )
    fpr, tpr, thresholds = roc_curve(frame.y, frame.s, sample_weight=w, drop_intermediate=False)
    assert summary["ks"] == pytest.approx(max(tpr - fpr), abs=1e-12)
    points = read_table(ws, "score_curve")
    assert 10 < len(points) <= 402
    indexes = np.searchsorted(-thresholds, -points.min_score.fillna(np.inf))
    assert list(points.cum_gain) == pytest.approx(tpr[indexes])
    assert list(points.false_positive_rate) == pytest.approx(fpr[indexes])
    columns = ["true_negatives", "false_positives", "false_negatives", "true_positives"]
    matrix = confusion_matrix(frame.y, frame.s >= 0.3, sample_weight=w)
    assert list(read_table(ws, "score_confusion").iloc[0][columns]) == pytest.approx(matrix.ravel())


def test_calibration_rates_equal_band_means(ws):
    frame = generate_scored_frame(5_000, "distinct")
    run_gains(ws, frame)
    bands = read_table(ws, "score_calibration")
    assert (len(bands), bands.customers.sum()) == (10, 5_000)
    for band in bands.itertuples():
        subset = frame[frame.s.between(band.min_score, band.max_score)]
        assert (band.predicted_rate, band.observed_rate) == pytest.approx(
            (subset.s.mean(), subset.y.mean())
        )
        assert band.observed_low <= band.observed_rate < band.observed_high


def test_lift_intervals_have_nominal_coverage(ws):
    result = run_gains(
        ws, generate_scored_frame(7_500, "distinct").assign(k=np.arange(7_500) % 15), by="k"
    )
    result = result[result.segment.notna()]
    # The probability is u², so the top share d holds 1 - (1 - d)³ of the positives.
    true_lift = ((1.1 - result.depth) ** 3 - (1 - result.depth) ** 3) / 0.1
    assert 0.9 < true_lift.between(result.lift_low, result.lift_high).mean() < 1


def test_segments_and_compared_scores_match_separate_runs(ws):
    frame = generate_scored_frame(900, "tied").assign(other=lambda f: f.margin)
    frame.loc[:2, "region"] = None
    combined = run_gains(ws, frame, by="region", compare="other")
    metrics = read_table(ws, "score_metrics").set_index(["model", "segment"])
    assert "(missing)" in ws.notes[-1]
    subset = frame[frame.region == "b"]
    assert metrics.auc["other", "b"] == pytest.approx(roc_auc_score(subset.y, subset.other))
    separate = run_gains(ws, frame, where="region = 'b'")
    assert list(combined.query("model == 's' and segment == 'b'").lift) == pytest.approx(
        separate.lift
    )
    assert "score_gains_by" not in ws._workspace.list_tables()


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"s": [0.1, None, 0.3]}, {}, DataError, "empty, NaN or infinite in 1 rows"),
        ({"s": [0.1, np.inf, 0.3]}, {}, DataError, "infinite"),
        ({"s": ["a", "b", "c"]}, {}, DataError, "--score needs numbers"),
        ({"w": [1, -1, 1]}, {"weight": "w"}, DataError, "negative"),
        ({"w": [1, 0, 1]}, {"weight": "w"}, DataError, "only one outcome"),
        ({"w": [0, 0, 0]}, {"weight": "w"}, DataError, "only one outcome"),
        ({"y": [1, 1, 1]}, {}, DataError, "every labelled row"),
        ({"y": [2, 3, 2]}, {}, DataError, "no label '1'"),
        ({}, {"bins": 4}, OptionError, "--bins 3 or fewer"),
        ({}, {"bins": 0}, OptionError, "--bins must be"),
        ({}, {"where": "s > 5"}, DataError, "no rows"),
        ({}, {"compare": ["nobody"]}, OptionError, "no model or column"),
    ],
)
def test_invalid_input_raises(ws, change, options, error, message):
    frame = pd.DataFrame({"s": [0.1, 0.2, 0.3], "y": [1, 0, 1]} | change)
    with pytest.raises(error, match=message):
        run_gains(ws, frame, **{"bins": 2} | options)


def test_rows_with_no_label_are_not_negatives(ws):
    frame = pd.DataFrame({"s": [0.1, None, 0.3], "y": [0, None, 1]})
    assert run_gains(ws, frame, bins=1).response_rate[0] == 0.5
    assert "1 rows that have no outcome" in ws.notes[0]


@pytest.mark.parametrize("weight", [None, "w"])
def test_auc_is_exact_with_range_partitioned_sorts(ws, weight):
    ws.settings = Settings(parallel_sort_dialects=())
    frame = generate_scored_frame(12_000, "mixed").assign(
        s=lambda f: f.s.where(f.index % 5 == 0, f.margin)
    )
    run_gains(ws, frame, weight=weight)
    expected = roc_auc_score(frame.y, frame.s, sample_weight=frame.get(weight))
    assert ws.last_context.run.summary["auc"] == pytest.approx(expected, abs=1e-12)
