"""Parsing of one table: column roles, formatting variants, dates and invalid input."""

import dataclasses
import gzip
import logging

import numpy as np
import pandas as pd
import pytest
from records import (
    START,
    assert_same_values,
    get_required_columns,
    load_inference_fleet,
    make_daily_table,
    make_noise_table,
    make_pump_table,
)
from support import load_fleet, read_saved_input

from cmapss_jax import Columns, InputError
from cmapss_jax.data import assembly
from cmapss_jax.data.load import Source
from cmapss_jax.data.schema import DataSchema, RequiredColumns
from cmapss_jax.io import raw_table

VALID_CSV = "unit,cycle,a,b\n1,1,5.5,7\n1,2,4.5,9\n1,3,6.5,8\n"
DIALECTS = [(",", "."), (";", "."), (";", ","), ("\t", ","), ("\t", "."), ("|", "."), (",", ",")]
INSERTIONS = ['"', '""', *"',;\t #\n\r\\\x00\x1a\ufeff\xa0éx-"]


def load_content(tmp_path, content, name="fleet.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_fleet(path)


def test_row_column_alignment(tmp_path):
    fleet = load_content(tmp_path, "Cycle,Engine ID,b,a,RUL\n2,e10,5,6,7\n1,e2,1.5,2,1\n1,e10,3,1,8\n2,e2,9,0,0\n")
    assert fleet.units.tolist() == ["e2", "e10"]
    assert fleet.sensor_names == ("a", "b")
    assert fleet.sensors.tolist() == [[2, 1.5], [0, 9], [1, 3], [6, 5]]
    assert fleet.life_left.tolist() == [0, 7]


@pytest.mark.parametrize("seed", range(60))
def test_formatting_invariance(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = make_noise_table(seed, rng.integers(2, 6), rng.integers(1, 7))
    shuffled = table.sample(frac=1, random_state=seed)[rng.permutation(table.columns)]
    shuffled.columns = [rng.choice([name, name.upper(), f" {name.title()} "]) for name in shuffled.columns]
    separator, decimal = DIALECTS[rng.integers(len(DIALECTS))]
    lines = shuffled.to_csv(sep=separator, decimal=decimal, index=bool(rng.integers(2))).splitlines()
    for blank_line in ["", "  ", separator * shuffled.shape[1]][: rng.integers(4)]:
        lines.insert(rng.integers(1, len(lines)), blank_line)
    lines = ["Flotte März 2024", "Exported 3 March", ""][: rng.integers(4)] + lines
    content = rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    assert_same_values(load_content(tmp_path, content), load_fleet(table))


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.txt"])
def test_file_format_invariance(tmp_path, name):
    table, path = make_noise_table(), tmp_path / name
    writers = {
        ".parquet": table.to_parquet,
        ".xlsx": lambda path: table.to_excel(path, startrow=2),
        ".gz": table.to_csv,
        ".txt": lambda path: path.write_text(table.to_string(index=False)),
    }
    writers[path.suffix](path)
    assert len({load_fleet(data).compute_digest() for data in (path, table, table.set_index(["unit", "cycle"]))}) == 1


def test_thousands_separators_with_unit_row(tmp_path):
    content = "unit;cycle;p;q\n;-;bar;K\n1;1;1.234,5;1.200\n1;2;999,25;1.100\n1;3;1.000,0;1.300\n"
    assert load_content(tmp_path, content).sensors.T.tolist() == [[1234.5, 999.25, 1000], [1200, 1100, 1300]]


@pytest.mark.parametrize("separator", ["\t", ", ", ";"])
def test_unicode_cells_with_footer(tmp_path, separator):
    lines = ["unit|cycle|a", "pump 1|1|\u22122.5", "pump\xa01|2|1.5", "pump 1|3|-3.5", "Total|6|-4.5"]
    fleet = load_content(tmp_path, "\n".join(lines).replace("|", separator))
    assert (fleet.units.tolist(), fleet.sensors.ravel().tolist()) == (["pump 1"], [-2.5, 1.5, -3.5])


@pytest.mark.parametrize(
    "ids", [["007", "010", "7"], ["1.0", "2.0", "3.0"], ["NA", "nan", "None"], ["1.1", "1.10", "Süd"]]
)
def test_ids_preserved(tmp_path, ids):
    table = make_noise_table()
    table["unit"] = np.array(ids)[table["unit"] - 1]
    assert sorted(load_content(tmp_path, table.to_csv(index=False)).units) == sorted(ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows of numbers"),
        ("unit,cycle,a\n", "no rows of numbers"),
        (VALID_CSV + "\n1,4,5", "row 6 has 3 cells.*truncated"),
        (VALID_CSV + " \n1,4,broken,3\n", "row 6, column 'a': 'broken'"),
        (VALID_CSV + "1,2,1,1\n", "rows 3 and 5: unit 1 has two different rows for cycle 2"),
        (VALID_CSV + "1,1,1,1\n1,2,2,1\n1,3,1,2\n", "restart.*overhaul"),
        (VALID_CSV + ",4,1,1\n", "row 5, column 'unit': the unit id is missing"),
        (VALID_CSV + "1,,1,1\n", "row 5, column 'cycle'"),
        ("unit,cycle,a,engine\n1,1,5,7\n1,2,4,8\n2,1,6,8\n2,2,3,7\n", "could each be the unit column"),
        ('unit,cycle,a\n1,1,"1,234"\n1,2,"1,100"\n', "decimals or thousands"),
        ("unit,cycle,a,rul\n1,1,1,50\n1,2,3,20\n1,3,2,0\n", "does not decrease as its cycle increases"),
        ("unit,cycle,a,failed\n1,1,1,0\n1,2,3,0\n1,3,2,maybe\n", "row 4, column 'failed'"),
        (bytes(range(256)), "not text"),
    ],
)
def test_invalid_content_raises(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        load_content(tmp_path, content)
    assert "fleet.csv" in str(error.value)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx"])
def test_truncated_binary_file_raises(tmp_path, name):
    with pytest.raises(InputError, match=name):
        load_content(tmp_path, gzip.compress(make_noise_table().to_csv().encode())[:100], name)


@pytest.mark.parametrize(
    ("module", "constant"),
    [(raw_table, "MAX_ROWS"), (raw_table, "MAX_COLUMNS"), (raw_table, "MAX_BYTES"), (assembly, "MAX_UNIT_ROW_COUNT")],
)
def test_size_limits(tmp_path, monkeypatch, module, constant):
    monkeypatch.setattr(module, constant, 4)
    with pytest.raises(InputError, match="limit"):
        load_content(tmp_path, make_noise_table(unit_count=20).to_csv(index=False))


def test_load_log_messages(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    fleet = load_content(tmp_path, VALID_CSV + "1,3,6.5,8\n1,4,,N/A\n")
    assert fleet.lengths.tolist() == [4]
    for message in (
        "time = cycle (header and values, ages); sensors = a, b",
        "2 readings are missing",
        "1 rows repeat",
    ):
        assert message in caplog.text


def test_specified_columns():
    table = make_noise_table().rename(columns={"unit": "who", "cycle": "when"})
    fleet = load_fleet(table, columns=Columns(unit="WHO", cycle="when", sensors=["temp_2"], settings=["temp_0"]))
    assert (fleet.sensor_names, fleet.setting_names) == (("temp_2",), ("temp_0",))
    with pytest.raises(InputError, match="no column 'why'"):
        load_fleet(table, columns=Columns(unit="why"))


def test_unrecognized_key_column_raises():
    pumps = make_pump_table(6)
    with pytest.raises(InputError, match="'Zyklus' increases by a constant step.*--cycle_column"):
        load_fleet(pumps.rename(columns={"cycle": "Zyklus"}))
    with pytest.raises(InputError, match="read as one unit.*--unit_column"):
        load_fleet(pumps.rename(columns={"unit": "Pumpe"}))
    paths = pd.DataFrame({"path": np.repeat([1, 2], 30), "cycles": [*range(100, 130), *range(30)], "size": 1.0})
    with pytest.raises(InputError, match="--unit_column"):
        load_fleet(paths)
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "age": [58, 58, 61, 61], "visit": [0, 9, 0, 7], "heat": [1, 2, 3, 5]})
    with pytest.raises(InputError, match="'age' was read as the cycle.*--cycle_column"):
        load_fleet(visits)


@pytest.mark.parametrize("template", ["V{}", "测量{}"])
def test_cmapss_identified_by_values(template):
    original = read_saved_input()
    required = get_required_columns(original)
    renamed = original.set_axis([template.format(number) for number in range(1, 27)], axis=1)
    expected = load_inference_fleet(required, original).compute_digest()
    assert load_inference_fleet(required, renamed).compute_digest() == expected

    rescaled = renamed.assign(**{template.format(7): renamed[template.format(7)] / 1.8})
    column_numbers = {"unit_column": "1", "cycle_column": "2", "setting_columns": ["3", "4", "5"]}
    with pytest.raises(InputError, match="lacks the sensor T2"):
        load_inference_fleet(required, rescaled, **column_numbers)
    required = dataclasses.replace(required, sensors=["T30", "T50"])
    fleet = load_inference_fleet(required, rescaled, sensor_columns=list(renamed.columns[5:]), **column_numbers)
    assert fleet.get_sensor("T50").tolist() == original["T50"].tolist()


def test_alphanumeric_cells():
    table = make_daily_table(30)
    assert load_fleet(table.assign(crew=["1st", "2B", "500GB"] * 10)).category_levels == (("1st", "2b", "500gb"),)
    with pytest.raises(InputError, match="column 'heat'.* bar' is not a number"):
        load_fleet(table.assign(heat=table["heat"].map("{:.2f} bar".format)))


def test_categorical_setting_encoding():
    table = make_daily_table(9).assign(mode=["Low", "High", "low"] * 3)
    required = get_required_columns(table, setting_columns="mode")
    fleet = load_inference_fleet(required, table.assign(mode=["HIGH", "new", None] * 3))
    assert fleet.setting_names == ("mode=high", "mode=low")
    np.testing.assert_equal(fleet.settings[:3], [[1, 0], [0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize(
    "format_dates",
    [
        lambda dates: dates,
        lambda dates: dates.dt.strftime("%d/%m/%Y"),
        lambda dates: dates.dt.strftime("%m/%d/%y %I:%M %p"),
        lambda dates: dates.dt.strftime("%d.%m.%Y %H:%M:%S"),
        lambda dates: dates.dt.strftime("%d-%b-%Y"),
        lambda dates: dates.dt.strftime("%B %d, %Y"),
        lambda dates: dates.dt.strftime("%Y/%m/%d"),
        lambda dates: dates.dt.strftime("%Y%m%d"),
        lambda dates: dates.dt.strftime("%Y-%m-%dT02:00:00+02:00"),
        lambda dates: (dates - pd.Timestamp(0)).dt.total_seconds(),
        lambda dates: (dates - pd.Timestamp("1899-12-30")).dt.days,
    ],
)
def test_date_formats(tmp_path, format_dates):
    table = make_daily_table(40)
    fleet = load_content(tmp_path, table.assign(date=format_dates(table["date"])).to_csv(index=False))
    assert fleet.cycles.tolist() == list(range(40))
    assert (fleet.origin_dates.tolist(), fleet.has_known_origin.tolist()) == ([START], [False])


def test_separate_clock_column():
    dates, times = ["2024-01-01"] * 3 + ["2024-01-02"] * 3, ["00:00", "06:00", "18:00"] * 2
    assert load_fleet(make_daily_table(6).assign(date=dates, time=times)).cycles.tolist() == [
        0,
        0.25,
        0.75,
        1,
        1.25,
        1.75,
    ]


def test_ambiguous_date_order():
    ambiguous, day_first = (
        make_daily_table(day_count).assign(date=lambda table: table["date"].dt.strftime("%d/%m/%Y"))
        for day_count in (10, 20)
    )
    with pytest.raises(InputError, match="02/01/2024.*--date_order=day_first"):
        load_fleet(ambiguous)
    assert load_fleet(ambiguous, date_order="month_first").cycles[:3].tolist() == [0, 31, 60]
    assert load_inference_fleet(get_required_columns(day_first), ambiguous).cycles[-1] == 9
    assert load_fleet([ambiguous, day_first.assign(machine="B")]).durations.tolist() == [9, 19]


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["13/01/2024", "01/14/2024", "01/15/2024"], "has the day first, and 01/15/2024 the month"),
        (["2024-01-01", "2024-13-01", "2024-01-03"], "row 2, column 'date': '2024-13-01' is not a date"),
        (["2024-01-01", "", "2024-01-03"], "row 2, column 'date'.*missing"),
        (["08:00", "09:00", "10:00"], "is not a date"),
    ],
)
def test_invalid_dates_raise(dates, message):
    with pytest.raises(InputError, match=message):
        load_fleet(make_daily_table(3).assign(date=dates))


def make_fuzz_table(rng):
    unit_count, cycle_count = rng.integers(2, 5), rng.integers(5, 60)
    row_count = unit_count * cycle_count
    columns = {
        "unit": np.repeat([f"P{unit}" for unit in range(unit_count)], cycle_count),
        "cycle": np.tile(np.arange(1, cycle_count + 1), unit_count),
        "a": rng.normal(50, 5, row_count).round(2),
        "b": rng.normal(5, 1, row_count).round(2),
        "remark": rng.choice(["ok", "", "seal, left", 'a 3" pipe', "two\nlines"], row_count),
    }
    table = pd.DataFrame(columns)[rng.permutation(list(columns))]
    return table if rng.random() < 0.6 else table.drop(columns="remark")


def mutate_text(text, rng):
    index = int(rng.integers(text.index("\n") + 1, len(text)))
    if rng.random() < 0.4:  # special characters matter most at the start of a cell
        index = max(text.rfind(delimiter, 0, index) for delimiter in "\n,;\t") + 1
    if rng.random() < 0.25:
        return text[:index] + text[index + 1 :]
    return text[:index] + rng.choice(['"', rng.choice(INSERTIONS)]) + text[index:]


@pytest.mark.parametrize("seed", [0, 1, 140, 141, 161])
def test_fuzzed_csv_preserves_rows(tmp_path, seed):
    required = RequiredColumns(DataSchema("unit", "cycle", ["a", "b"], []), ["a", "b"], [])
    rng = np.random.default_rng(seed)
    path, outcomes = tmp_path / "fleet.csv", set()
    for _ in range(40):
        table = make_fuzz_table(rng)
        text = table.to_csv(index=False, sep=rng.choice([",", ";", "\t"]), lineterminator="\n")
        mutation_count = rng.integers(1, 3)
        for _ in range(mutation_count):
            text = mutate_text(text, rng)
        path.write_text(text, encoding="utf-8", newline="")
        try:
            fleet = Source(path, Columns()).load_inference_data(required)
        except InputError as error:
            assert "fleet.csv" in str(error)
            outcomes.add("rejected")
            continue
        outcomes.add("loaded")
        actual = set(zip(fleet.units[fleet.unit_index], fleet.cycles, *fleet.sensors.T))
        expected = set(table[["unit", "cycle", "a", "b"]].itertuples(index=False, name=None))
        assert len(actual) == len(expected), text
        assert len(expected - actual) <= mutation_count, text
    assert outcomes == {"loaded", "rejected"}


def test_decimal_ids_sorted_by_time():
    table = make_daily_table(30, units=(1.1, 1.2, 2.1)).sort_values("date")
    assert load_fleet(table).units.tolist() == [1.1, 1.2, 2.1]
