"""The time column: how it is found and parsed, and how it orders a split."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from torchreg import InputError, fit
from torchreg.config.options import Options
from torchreg.data import storage
from torchreg.io import label_store
from torchreg.io.dataset import read_dataset
from torchreg.io.inputs import split_inputs
from torchreg.runtime.process_group import SINGLE_PROCESS

RNG = np.random.default_rng(0)
# The target `day` identifies each row's time.
DAYS = pd.DataFrame({"x": RNG.normal(size=50), "day": np.arange(50.0)})
DATED = DAYS.assign(date=pd.date_range("2019-12-10", periods=50))
SHUFFLED = DATED.sample(frac=1, random_state=0)


def read_ordered(data, **keywords):
    inputs, options = split_inputs(data, "day", {"split": "ordered", "quiet": True, **keywords})
    return read_dataset(inputs, Options.parse(options), SINGLE_PROCESS)


def get_days(rows):
    return sorted(rows.get_local_block().y.tolist())


def test_file_with_the_newest_date_first_trains_on_the_past():
    frame = DATED.assign(y=DATED.x * DATED.day)
    frame[::-1].to_csv("newest_first.csv", index=False)
    result = fit("newest_first.csv", formula="y ~ x", split="ordered", refit=False, solver="exact")
    assert result.table()["estimate"] == approx(np.polyfit(frame.x[:40], frame.y[:40], 1)[::-1].tolist())
    assert "Ordered the rows by 'date'" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (SHUFFLED, {}),
        (SHUFFLED, {"exclude": "date"}),
        (SHUFFLED, {"formula": "~ x | date"}),
        (SHUFFLED.set_index("date"), {}),
        (SHUFFLED.assign(date=SHUFFLED.date.dt.strftime("%d/%m/%y")), {"features": "x"}),
        (SHUFFLED.assign(date=SHUFFLED.date.dt.strftime("%Y%m%d").astype(int), label="a"), {"features": "x"}),
        (SHUFFLED.assign(date_of_birth=DATED.date.to_numpy()), {}),
        (SHUFFLED.assign(shipped=DATED.date.to_numpy()), {"time": "date"}),
        (SHUFFLED.assign(date=SHUFFLED.day + 1970), {"time": "date"}),
        (SHUFFLED.assign(date=SHUFFLED.day.astype(str)), {"time": "date", "exclude": "date"}),
        (SHUFFLED[["x", "day"]], {"time": SHUFFLED.date}),
        (SHUFFLED[["x", "day"]], {"time": SHUFFLED.date.dt.tz_localize("Asia/Tokyo")}),
        (SHUFFLED[["x", "day"]], {"time": SHUFFLED.date.dt.to_period("D")}),
        (SHUFFLED[["x", "day"]], {"time": SHUFFLED.date.astype(str).tolist()}),
        (SHUFFLED[["x", "day"]], {"time": SHUFFLED.day.to_numpy(), "cluster": np.arange(50) % 7}),
        (SHUFFLED.assign(visit=SHUFFLED.day // 5), {"group": "visit"}),
    ],
)
def test_last_days_are_held_out_in_any_row_order(data, keywords):
    assert get_days(read_ordered(data, **keywords).validation) == list(range(40, 50))


def test_naming_the_time_leaves_the_inputs_unchanged():
    assert read_ordered(SHUFFLED, time="date").schema == read_ordered(SHUFFLED).schema


def test_ordered_category_is_a_time():
    months = pd.Categorical.from_codes(SHUFFLED.day.astype(int) // 10, ["Jan", "Feb", "Mar", "Apr", "May"], True)
    assert get_days(read_ordered(SHUFFLED.assign(month=months), time="month").validation) == list(range(40, 50))


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (SHUFFLED, {"time": "none"}),
        (SHUFFLED.rename(columns={"date": "born"}), {}),
        (SHUFFLED.assign(shipped=SHUFFLED.date), {}),
        (SHUFFLED.assign(date=DATED.date[0]), {}),
        (SHUFFLED.assign(date=SHUFFLED.date.where(SHUFFLED.day < 9)), {"features": "x"}),
    ],
)
def test_row_order_applies_without_one_usable_date_column(data, keywords):
    assert get_days(read_ordered(data, **keywords).validation) == sorted(data.day[40:])


@pytest.mark.parametrize(
    ("dates", "keywords", "message"),
    [
        ([f"0{1 + index % 9}/02/2020" for index in range(50)], {}, "day-first or month-first"),
        (["2020-01-02", "2020-01-01"] * 25, {"l2": "auto"}, "too few dates"),
        (SHUFFLED.date, {"group": np.arange(50) // 5}, "groups overlap"),
    ],
)
def test_detected_dates_that_cannot_order_the_split_keep_the_row_order(dates, keywords, message):
    frame = SHUFFLED.assign(date=dates)
    dataset = read_ordered(frame, features="x", **keywords)
    assert get_days(dataset.validation) == sorted(frame.day[40:])
    (warning,) = dataset.warnings
    assert warning.startswith("Kept the row order")
    assert message in warning
    assert not read_ordered(frame, features="x", split="random", **keywords).warnings
    with pytest.raises(InputError):
        read_ordered(frame, features="x", time="date", **keywords)


def test_unused_date_column_may_be_absent_from_a_file():
    DATED[:25].to_csv("part_1.csv", index=False)
    DAYS[25:].to_csv("part_2.csv", index=False)
    assert get_days(read_ordered("part_*.csv", features="x").validation) == list(range(40, 50))


def test_many_timestamps_with_mixed_suffixes_and_two_digit_years_are_ordered():
    times = pd.date_range("1965-01-20", periods=5000, freq="25h")
    text = np.where(np.arange(5000) % 500, times.strftime("%m/%d/%y %I:%M %p"), times.strftime("%m/%d/%y"))
    frame = pd.DataFrame({"x": 1.0, "day": np.arange(5000.0), "date": text})[::-1]
    assert read_ordered(frame, features="x").train.store.timeline.periods[:, 0].tolist() == frame.day.tolist()


def test_resume_refuses_a_changed_time_column():
    options = {"features": "x", "split": "ordered", "solver": "sgd", "epochs": 1, "report": False, "quiet": True}
    fit(DATED, "day", log_dir="logs", **options)
    run_directory = "logs/data/version_0"
    fit(DATED, "day", resume=run_directory, epochs=2)
    with pytest.raises(InputError, match="The data has changed"):
        fit(DATED.assign(date=SHUFFLED.date.to_numpy()), "day", resume=run_directory, epochs=3)


def test_periods_and_groups_stay_in_one_part_and_parts_ascend():
    frame = SHUFFLED.assign(week=SHUFFLED.day // 3, visit=SHUFFLED.day // 2)
    for keywords, step in (({}, 3), ({"group": "visit"}, 6)):
        train = read_ordered(frame, time="week", l2="auto", folds=3, **keywords).train
        parts = [get_days(train.select_parts([part])) for part in range(5)]
        assert [day for part in parts for day in part] == list(range(50))
        assert all(part[0] % step == 0 for part in parts)


def test_rows_without_a_time_are_never_held_out():
    dataset = read_ordered(SHUFFLED.assign(date=SHUFFLED.date.where(SHUFFLED.day != 45)), features="x")
    assert get_days(dataset.validation) == [day for day in range(39, 50) if day != 45]
    assert "Ordered 1 row with no time in 'date' before the rest." in dataset.warnings


def test_times_on_disk_are_binned_independently_of_the_row_order(monkeypatch):
    monkeypatch.setattr(storage, "SPOOL_MEMORY", 0)
    monkeypatch.setattr(label_store, "MAX_PERIODS", 16)
    held_out = []
    for frame in (DATED, SHUFFLED):
        frame.to_csv("days.csv", index=False)
        validation = read_ordered("days.csv", features="x").validation
        assert isinstance(validation.store.timeline.periods, storage.DiskArray)
        assert len(validation.store.timeline.row_counts) == 16
        held_out.append(get_days(validation))
    assert held_out[0] == held_out[1] == list(range(50 - len(held_out[0]), 50))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"time": "dat"}, "no column 'dat'"),
        ({"time": "label"}, "at least two different dates or numbers, but 'label' has 0"),
        ({"time": np.ones(50)}, "at least two different dates or numbers, but 'time' has 1"),
        ({"time": np.arange(49)}, "The time has 49 values"),
        ({"time": np.ones((50, 2))}, "The time has the shape"),
        ({"time": np.arange(50) // 25, "l2": "auto"}, "has 2 periods, too few to split"),
        ({"group": "label", "time": "date"}, "the groups overlap in time"),
    ],
)
def test_unusable_time_raises_input_error(keywords, message):
    with pytest.raises(InputError, match=message):
        read_ordered(DATED.assign(label=list("ab") * 25), **keywords)
