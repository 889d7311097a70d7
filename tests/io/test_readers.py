"""Unusual, oversized and malformed files."""

import gzip
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
from records import make_pump_table
from support import load_fleet

from cmapss_jax import InputError
from cmapss_jax.configs.data import ReadOptions
from cmapss_jax.io import parsing, raw_table, readers

PUMPS = make_pump_table(3).round(3)


def test_json_binary_sparse_columns(tmp_path):
    PUMPS.to_json(tmp_path / "a.json", orient="records")
    PUMPS.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    PUMPS.assign(image=b"\xff\xfe\x00").to_parquet(tmp_path / "a.parquet")
    expected_digest = load_fleet(PUMPS).compute_digest()
    for data in (*tmp_path.iterdir(), PUMPS.astype({"failed": "Sparse[int]", "flow": "Sparse[float]"})):
        assert load_fleet(data).compute_digest() == expected_digest


def test_json_object_rejected(tmp_path):
    PUMPS.to_json(tmp_path / "a.json")
    with pytest.raises(InputError, match="list of records"):
        load_fleet(tmp_path / "a.json")


def test_missing_value_tokens(tmp_path):
    rows = ["7,1,1.5,TRUE", "7\xa0,2,#DIV/0!,FALSE", "7,3,inf,FALSE", "7,4,-Infinity,TRUE", "7,5,2.5,TRUE", "7,6,1,off"]
    (tmp_path / "a.csv").write_text("\n".join(["unit,cycle,a,b", *rows]), encoding="utf-8")
    fleet = load_fleet(tmp_path / "a.csv")
    assert fleet.units.tolist() == [7]
    np.testing.assert_equal(fleet.sensors.T, [[1.5, np.nan, np.nan, np.nan, 2.5, 1], [1, 0, 0, 1, 1, 0]])


def test_unclosed_quote_location(tmp_path):
    lines = PUMPS.assign(remark="ok").to_csv(index=False).splitlines()
    lines[40] = lines[40].replace("ok", '"inspect soon')
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="row 41, column 'remark': a quotation mark is not closed"):
        load_fleet(tmp_path / "a.csv")


def test_workbook_merged_stray_cells(tmp_path):
    path = tmp_path / "a.xlsx"
    PUMPS.to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active.merge_cells("C2:C3")
    workbook.save(path)
    np.testing.assert_equal(load_fleet(path).get_sensor("vibration")[:2], [PUMPS["vibration"][0], np.nan])
    workbook.active["GR90000"] = "x"
    workbook.save(path)
    with pytest.raises(InputError, match="column GR and row 90000"):
        load_fleet(path)


def test_oversized_gzip_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_GZIP_UNCHECKED_BYTES", 2**10)
    monkeypatch.setattr(readers, "_GZIP_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(raw_table, "MAX_BYTES", 2**24)
    path = tmp_path / "a.csv.gz"
    PUMPS.to_csv(path)
    assert load_fleet(path).compute_digest() == load_fleet(PUMPS).compute_digest()
    path.write_bytes(gzip.compress(b"1" * 2**25))
    tracemalloc.start()
    with pytest.raises(InputError, match="which is the limit"):
        load_fleet(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**21


@pytest.mark.parametrize("key_names", [["who", "when"], ["name", "h"]])
def test_key_names_select_header(tmp_path, key_names):
    (tmp_path / "a.csv").write_text("who,when,a\nname,h,mm\nx,1,2.5\nx,2,3.5\n")
    assert readers.read_table(tmp_path / "a.csv", raw_table.HeaderHints(key_names)).header[:2] == key_names


def read_columns(path, key_names=(), **options):
    table = readers.read_table(path, raw_table.HeaderHints(key_names), ReadOptions(**options))
    return {name: column.to_pylist() for name, column in zip(table.header, table.columns)}


@pytest.mark.parametrize(
    ("encoding", "unit", "sensor"),
    [
        ("cp1252", "Crème Süd", "µm/s²"),
        ("cp1252", "Größe", "Température (°C)"),
        ("cp1251", "Двигатель", "t"),
        ("cp1253", "Αντλία", "t"),
        ("cp932", "ポンプ", "温度"),
        ("utf-16-le", "Süd", "t"),
        ("utf-32", "Süd", "t"),
    ],
)
def test_encoding_detection(tmp_path, encoding, unit, sensor):
    (tmp_path / "a.csv").write_text(f"unit,{sensor}\n" + f"{unit},1.5\n" * 9, encoding=encoding)
    assert read_columns(tmp_path / "a.csv") == {"unit": [unit] * 9, sensor: ["1.5"] * 9}


def test_specified_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("unit,a\nSüd,1.5\n", encoding="cp850")
    assert read_columns(tmp_path / "a.csv", encoding="cp850")["unit"] == ["Süd"]
    for encoding in ("ascii", "unknown"):
        with pytest.raises(InputError, match=f"not text in {encoding}.*--encoding"):
            read_columns(tmp_path / "a.csv", encoding=encoding)


def test_worksheet_selection(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as writer:
        for value, name in enumerate(["Info", "Channel 1", "Channel 2"]):
            pd.DataFrame({"cycle": [1], "a": [value + 0.5]}).to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(InputError, match="Info, Channel 1, Channel 2.*--sheet"):
        read_columns(path)
    with pytest.raises(InputError, match="no sheet 'Data'.*Info"):
        read_columns(path, sheet="Data")
    assert read_columns(path, sheet="channel 2") == read_columns(path, sheet="3") == read_columns(f"{path}#Channel 2")
    expected = {"cycle": ["1", "1"], "a": ["1.5", "2.5"], "sheet": ["Channel 1", "Channel 2"]}
    assert read_columns(path, ["sheet"], sheet="Channel*") == expected


def test_partition_columns(tmp_path):
    frame = pd.DataFrame({"date": ["2024-01-31"], "a": [1.5], "unit": ["P/1"], "year": [2024]})
    frame.to_parquet(tmp_path, partition_cols=["year", "unit"], index=False)
    (path,) = readers.list_table_files(tmp_path)
    assert read_columns(path) == {"date": ["2024-01-31"], "a": [1.5], "unit": ["P/1"]}


def test_specified_missing_values():
    frame = pd.DataFrame({"a": ["0", "-999.0", "Bad", "None"], "b": [0, -999, 1, 2]})
    table = readers.read_table(frame, raw_table.HeaderHints(), ReadOptions(missing_values=("-999", "BAD", "b=0")))
    readings = [parsing.parse_readings(table, index, slice(None), "") for index in (0, 1)]
    np.testing.assert_equal(readings, [[0, np.nan, np.nan, np.nan], [np.nan, np.nan, 1, 2]])
    assert parsing.parse_numbers(table, 1, slice(None))[0] == 0
    assert parsing.parse_categories(table, 0, slice(2, None)).tolist() == [np.nan, "none"]


def test_tabs_outrank_spaces_in_cells(tmp_path):
    (tmp_path / "a.csv").write_text("unit\tdate\npump 3\t2022-03-01 18:00\n")
    assert read_columns(tmp_path / "a.csv") == {"unit": ["pump 3"], "date": ["2022-03-01 18:00"]}


def test_concatenated_files(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffunit,cycle,a\n1,1,2.5\n\ufeffunit,cycle,a\n1,2,3.5\n", encoding="utf-8")
    assert read_columns(tmp_path / "a.csv") == {"unit": ["1", "1"], "cycle": ["1", "2"], "a": ["2.5", "3.5"]}
