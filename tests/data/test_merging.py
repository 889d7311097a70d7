"""Several tables, directories, composite ids and row order."""

import numpy as np
import pandas as pd
import pytest
from records import (
    assert_same_values,
    get_lifetimes,
    get_required_columns,
    load_inference_fleet,
    make_daily_table,
    make_dates,
    make_pump_table,
)
from support import load_fleet

from cmapss_jax import InputError

PUMPS = make_pump_table(6)
OTHER_PUMPS = make_pump_table(6, seed=1)
DATED = PUMPS.assign(date=make_dates(*PUMPS["cycle"])).drop(columns="cycle")
CYCLE, ROW_INDEX = PUMPS["cycle"], np.arange(len(PUMPS))
EXPORTS = {
    "consecutive": lambda table: [table[CYCLE >= 50], table[CYCLE < 50]],
    "overlapping": lambda table: [table[CYCLE <= 51], table[CYCLE.between(50, 91)], table[CYCLE >= 90]],
    "idle_period": lambda table: [table[CYCLE < 50], table[:0], table[CYCLE >= 50]],
    "cumulative": lambda table: [table[CYCLE <= 40], table[CYCLE <= 90], table],
    "late_row": lambda table: [table[(CYCLE < 50) & (ROW_INDEX != 3)], table[(CYCLE >= 50) | (ROW_INDEX == 3)]],
    "round_robin": lambda table: [table[shard == ROW_INDEX % 3] for shard in range(3)],
    "by_column": lambda table: [table.drop(columns="flow"), table.drop(columns=["vibration", "failed"])],
    "float32_copy": lambda table: [table, table.astype({"flow": "float32"})],
    "flag_added_later": lambda table: [table.assign(failed=0), table],
    "backfilled_cells": lambda table: [table.assign(flow=table["flow"].where(CYCLE > 9)), table[CYCLE <= 9]],
    "respelled_ids": lambda table: [
        table[CYCLE < 50],
        table[CYCLE >= 49].assign(unit="00" + table["unit"].astype(str)),
    ],
}


def write_units(table, directory, make_path):
    """Writes each unit's first 50 rows and its other rows to the files `make_path(unit, is_late)`."""
    for (unit, is_late), rows in table.groupby(["unit", CYCLE > 50]):
        path = directory / make_path(unit, int(is_late))
        path.parent.mkdir(exist_ok=True)
        rows.drop(columns="unit").to_parquet(path, index=False)


def test_recurring_ids_prefixed(tmp_path):
    PUMPS.to_csv(tmp_path / "north.csv", index=False)
    other = make_pump_table(2, seed=1)
    renamed = other.rename(columns={"unit": "Pump ID", "flow": "FLOW"})
    renamed.to_csv(tmp_path / "south.csv", index=False, sep=";", decimal=",")
    fleet = load_fleet([tmp_path / "north.csv", tmp_path / "south.csv"])
    assert fleet.units[[0, -1]].tolist() == ["north/1", "south/2"]
    assert fleet.durations.tolist() == get_lifetimes(PUMPS) + get_lifetimes(other)
    assert not np.isnan(fleet.sensors).any()
    with pytest.raises(InputError, match="given twice"):
        load_fleet([tmp_path, tmp_path / "north.csv"])


@pytest.mark.parametrize("table", [PUMPS, DATED], ids=["ages", "dates"])
@pytest.mark.parametrize("name", EXPORTS)
def test_exports_are_one_dataset(name, table):
    assert_same_values(load_fleet(EXPORTS[name](table)), load_fleet(table))


def test_concatenated_exports_count_once():
    table = pd.concat([PUMPS.assign(export="full"), PUMPS[CYCLE < 60].assign(export="early")])
    assert_same_values(load_fleet(table), load_fleet(PUMPS))


def test_column_partitions_at_inference():
    required, parts = get_required_columns(PUMPS), EXPORTS["by_column"](PUMPS)
    assert_same_values(load_inference_fleet(required, parts), load_inference_fleet(required, PUMPS))
    with pytest.raises(InputError, match="lacks flow, which the run requires"):
        load_inference_fleet(required, [PUMPS.query("unit < 3"), parts[0].query("unit >= 3")])


@pytest.mark.parametrize("offset", [0, 0.5])
def test_different_fleets_split_with_warning(offset, caplog):
    fleet = load_fleet([PUMPS, OTHER_PUMPS.assign(cycle=OTHER_PUMPS["cycle"] + offset)])
    assert (len(fleet.units), fleet.event_observed.sum()) == (12, 12)
    assert "each table has its own units" in caplog.text


@pytest.mark.parametrize(
    "tables",
    [
        [PUMPS, PUMPS.assign(flow=PUMPS["flow"].mask(CYCLE == 7, -999))],
        [PUMPS, PUMPS.round(2)],
        [PUMPS[CYCLE <= 50], OTHER_PUMPS.query("cycle >= 50")],
        [fleet[(fleet["cycle"] < 50) == is_early] for fleet in (PUMPS, OTHER_PUMPS) for is_early in (True, False)],
    ],
    ids=["revised_cell", "rounded_copy", "revised_overlap", "two_sites_by_period"],
)
def test_conflict_names_both_files(tmp_path, tables):
    for index, table in enumerate(tables):
        table.to_csv(tmp_path / f"{index}.csv", index=False)
    with pytest.raises(InputError, match=r"0\.csv, row \d+ and .*[12]\.csv, row \d+: unit 1 .*--pool_ids=per_file"):
        load_fleet(tmp_path)
    assert len(load_fleet(tmp_path, pool_ids="per_file").units) == 6 * len(tables)


def test_shared_ids_continue_row_numbers():
    tables = [table.drop(columns="cycle") for table in (PUMPS[CYCLE < 50], PUMPS[CYCLE >= 50])]
    assert_same_values(load_fleet(tables, pool_ids="shared"), load_fleet(PUMPS))


def test_snapshots_without_time_raise():
    tables = [PUMPS[CYCLE.eq(cycle)].drop(columns="cycle") for cycle in (1, 2, 3)]
    with pytest.raises(InputError, match="no cycle column.*--pool_ids=shared"):
        load_fleet(tables)


def test_overlapping_logs_count_once():
    log = pd.DataFrame({"unit": 1, "cycle": [1, 2, 2, 2, 3], "code": ["a", "a", "a", "b", "a"]})
    assert load_fleet([log[:4], log[1:]]).sensors.tolist() == [[1, 0], [2, 1], [1, 0]]


def test_overlapping_exports_aggregated():
    table = pd.concat([PUMPS, PUMPS.assign(flow=PUMPS["flow"] + 1)]).sort_index(kind="stable")
    fleets = [load_fleet(data, summarise_cycles=True) for data in ([table.query("cycle < 70"), table], table)]
    assert_same_values(*fleets)


def test_ids_in_two_letter_cases(caplog):
    table = PUMPS.assign(unit=np.where(ROW_INDEX % 5, "P-", "p ") + PUMPS["unit"].astype(str))
    assert_same_values(load_fleet(table), load_fleet(PUMPS))
    assert "differ only in letter case or padding" in caplog.text
    assert len(load_fleet(PUMPS.assign(unit=np.array(list("aAbBcC"))[PUMPS["unit"] - 1])).units) == 6


@pytest.mark.parametrize(
    ("table", "template", "options"),
    [
        (PUMPS, "P{0}/week{1}.parquet", {}),
        (PUMPS, "P{0}/P{0}_week{1}.parquet", {}),
        (DATED, "P{0}/week{1}.parquet", {}),
        (DATED, "year{1}/P{0}.parquet", {}),
        (PUMPS.drop(columns="cycle"), "P{0}/week{1}.parquet", {"unit_from": "directory"}),
    ],
)
def test_unit_from_path(tmp_path, table, template, options):
    write_units(table, tmp_path, template.format)
    fleet = load_fleet(tmp_path, **options)
    assert fleet.units.tolist() == [f"P{unit}" for unit in range(1, 7)]
    assert_same_values(fleet, load_fleet(table))


def test_ambiguous_directories_raise(tmp_path):
    write_units(DATED, tmp_path, "P{0}/P{0}_week{1}.parquet".format)
    with pytest.raises(InputError, match="--unit_from=directory.*--unit_from=file"):
        load_fleet(tmp_path)
    assert [len(load_fleet(tmp_path, unit_from=source).units) for source in ("directory", "file")] == [6, 12]


def test_one_file_per_unit(tmp_path, caplog):
    for unit, rows in PUMPS.groupby("unit"):
        rows.drop(columns=["unit", "cycle"]).to_csv(tmp_path / f"pump {2 * unit}.csv.gz", index=False)
    (tmp_path / "README.txt").write_text("Six pumps.")
    fleet = load_fleet(tmp_path)
    assert fleet.units[[0, -1]].tolist() == ["pump 2", "pump 12"]
    assert_same_values(fleet, load_fleet(PUMPS))
    assert "rows are numbered as cycles" in caplog.text and "README.txt is not read" in caplog.text


def test_composite_unit_id():
    table = PUMPS.assign(site=np.where(PUMPS["unit"] > 3, "south", "north"), unit=(PUMPS["unit"] - 1) % 3)
    with pytest.raises(InputError, match="--unit_column=site,unit"):
        load_fleet(table)
    fleet = load_inference_fleet(get_required_columns(table, unit_column=["site", "unit"]), table)
    assert fleet.units[[0, -1]].tolist() == ["north/0", "south/2"]
    assert_same_values(fleet, load_fleet(table, unit_column="site,unit"))
    assert (fleet.durations.tolist(), fleet.category_levels) == (get_lifetimes(PUMPS), (("north", "south"),))


def test_subset_keeps_own_outcomes(cmapss_directory):
    in_service = pd.read_csv(cmapss_directory / "test_FD001.txt", sep=r"\s+", header=None, nrows=80)
    fleet = load_fleet(["FD001", in_service])
    assert (len(fleet.units), fleet.event_observed.sum(), fleet.units[0]) == (102, 100, "FD001/1")


def test_counter_restart_raises():
    first, second = PUMPS.query("unit == 1 and cycle > 60"), PUMPS.query("unit == 2 and cycle <= 20").assign(unit=1)
    with pytest.raises(InputError, match=f"row {len(first) + 1}: unit 1's cycle counter appears to restart at 1"):
        load_inference_fleet(get_required_columns(PUMPS), pd.concat([first, second]))


@pytest.mark.parametrize("key", [lambda cycle: cycle.astype(str), lambda cycle: -cycle, lambda cycle: cycle < 50])
def test_row_order_invariance(key):
    table = make_pump_table()
    reordered = table.sort_values("cycle", key=key, kind="stable")
    assert load_fleet(reordered).compute_digest() == load_fleet(table).compute_digest()


def test_row_numbers_do_not_conflict():
    table = make_daily_table(30, units=("A", "B"))
    parts = [table[table["date"] <= "2024-01-20"], table[table["date"] >= "2024-01-18"]]
    fleet = load_fleet([part.assign(Nr=np.arange(len(part))) for part in parts])
    assert (fleet.lengths.tolist(), fleet.sensor_names) == ([30, 30], ("heat",))
    parts = [part[part["machine"] == "A"] for part in parts]
    assert load_fleet([part.assign(Nr=np.arange(len(part))) for part in parts]).lengths.tolist() == [30]


@pytest.mark.parametrize("pattern", ["%y/%m/%d", "%d/%m/%y", "%m/%d/%y"])
@pytest.mark.parametrize("frequency", ["W", "M"])
def test_tables_decide_date_order_together(pattern, frequency):
    table = make_daily_table(92, units=("A", "B"))  # the last table has one day
    groups = table.assign(date=table["date"].dt.strftime(pattern)).groupby(table["date"].dt.to_period(frequency))
    assert_same_values(load_fleet([part for _, part in groups]), load_fleet(table))
