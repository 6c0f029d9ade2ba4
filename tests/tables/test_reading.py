"""Reading tables as people save them, by one schema for training, estimates and service."""

import csv
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offers import OFFERS, decisions, learned, log_of

import bellmax as bx
from bellmax.cli import main
from bellmax.tables.cells import number_in
from bellmax.tables.data import LogData, LogRows
from bellmax.tables.inference import without_outliers
from bellmax.tables.log import decisions_of


def with_empty_rows(text):
    return text.replace("\n", "\n\n,,,,\n", 3) + ",,,,\n\n"


SAVED = {
    "clean": lambda rows: rows.to_csv(index=False),
    "semicolons": lambda rows: rows.to_csv(index=False, sep=";"),
    "decimal commas": lambda rows: rows.to_csv(index=False, sep=";", decimal=","),
    "tabs": lambda rows: rows.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "byte order mark": lambda rows: "\ufeff" + rows.to_csv(index=False),
    "title": lambda rows: '"Offers, by\nweek";;\n\nspent\n' + rows.to_csv(index=False, sep=";"),
    "empty rows": lambda rows: with_empty_rows(rows.to_csv(index=False)),
    "empty columns": lambda rows: rows.to_csv(index=False).replace("\n", ",,\n"),
    "letter case": lambda rows: rows.rename(columns={"offer": " OFFER"}).replace("north", "North ").to_csv(index=False),
    "words for gaps": lambda rows: rows.to_csv(index=False, na_rep="#N/A"),
    "old line ends": lambda rows: "Offers\r\r" + rows.to_csv(index=False, lineterminator="\r"),
    "named separator": lambda rows: "sep=;\n" + rows.to_csv(index=False, sep=";"),
    "quotes and spaces": lambda rows: rows.to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "percent": lambda rows: rows.assign(chance=rows["chance"].map("{:.0%}".format)).to_csv(index=False),
}


def content(log):
    """Everything but the decimal marks, which a schema remembers from its file."""
    read, table = decisions_of(log), log.spec.table
    columns = [vars(each) | {"decimal": None} for each in bx.Table.from_json(table.to_json()).columns]
    return columns, table.actions, LogData(read, log.spec, bx.LinUCB()).digest, read.propensities.tolist()


def saved(cells, separator=";", **options):
    """A log whose file has these cells in the column x."""
    lines = [f"{cell};{'ab'[row % 2]};1\n" for row, cell in enumerate(cells)]
    Path("log.csv").write_text("".join(["x;offer;spent\n", *lines]).replace(";", separator), encoding="utf-8")
    return log_of("log.csv", propensity=None, **options)


def inputs(log, spec=None):
    return LogRows(decisions_of(log), spec or log.spec).observation


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_its_data_frame(save):
    rows = decisions(80)
    Path("log.csv").write_text(save(rows), newline="")
    assert content(log_of("log.csv")) == content(log_of(rows))


@pytest.mark.parametrize(
    "cells",
    [
        ["-$1,234.50", "$1,000,000", "$7.25"],
        ["-1.234,50 €", "1.000.000 €", "7,25 €"],
        ["-1\N{NO-BREAK SPACE}234,5", "1 000 000", "7,25"],
        ["-1'234.5", "1e6", "725%"],
        ["($1,234.50)", "10,00,000", "7.25"],
        ["\N{MINUS SIGN}1234.5", "1000000", "+7.25"],
    ],
)
def test_numbers_may_be_formatted_for_show(cells):
    Path("log.csv").write_text(
        "x;offer;spent\n" + "".join(f"{cell};{row};{cell}\n" for row, cell in enumerate(cells)), encoding="utf-8"
    )
    log = log_of("log.csv", propensity=None)
    assert decisions_of(log).rewards.tolist() == inputs(log)["x"].ravel().tolist() == [-1234.5, 1e6, 7.25]


def test_truth_values_are_numbers_in_a_file_too():
    rows = decisions(80).assign(member=lambda rows: rows["age"] > 40, spent=lambda rows: rows["spent"] > 1)
    Path("log.csv").write_text(rows.to_csv(index=False).replace("True", "TRUE"))
    assert content(log_of("log.csv")) == content(log_of(rows))
    assert log_of(rows).spec.table.reader()({"age": 1, "region": "", "member": "TRUE"}, is_batch=False)["member"] == 1


def test_a_gap_is_not_the_label_none():
    table = log_of(decisions(80).assign(region=["none", "ten"] * 40)).spec.table
    assert [table.reader()({"age": 1, "region": each}, is_batch=False)["region"] for each in (None, "None")] == [0, 1]


def test_parquet_arrow_and_rows_read_alike():
    import pyarrow

    rows = decisions(80)
    rows.to_parquet("log.parquet")
    for table in ("log.parquet", pyarrow.table(rows), rows.to_dict("records"), rows.convert_dtypes()):
        assert content(log_of(table)) == content(log_of(rows))
    rows.assign(age=np.arange(80) // 2).to_csv("log.csv", index=False)
    assert content(log_of(list(csv.DictReader(Path("log.csv").read_text().splitlines())))) == content(log_of("log.csv"))


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (["10", "2"], (2, 10)),
        (["9.5", "10"], (9.5, 10.0)),
        (["07", "7"], ("07", "7")),
        (["1.1", "1.10"], ("1.1", "1.10")),
    ],
)
def test_an_action_is_a_number_only_if_nothing_is_lost(texts, labels):
    Path("log.csv").write_text("offer,spent\n" + "".join(f"{text},1\n" for text in texts))
    assert repr(log_of("log.csv", propensity=None).spec.table.actions) == repr(labels)


HEAD = "A title\nage,offer,spent,chance\n" + "".join(f"{age},a,1,0.5\n" for age in range(40)) + "\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + "1,b,1,0", "row 44: 'chance' must be a probability above 0 and at most 1, but is '0'"),
        (HEAD + "1,b,1,20", "row 44: 'chance' must be a probability"),
        (
            HEAD + "1,b,,0.5\n1,b,inf,1",
            "row 44: 'spent' must be a finite number, but is empty. 2 rows have this problem",
        ),
        (HEAD + "1,b,3 kg,0.5", "row 44: 'spent' must be a finite number, but is '3 kg'"),
        (HEAD + "Total,,40,", "row 44: 'offer' must be a label, but is empty"),
        (HEAD + "12 years,b,1,0.5", "row 44: 'age' must be a number like the rest of its column"),
        (HEAD + '1,b,"1,250",0.5', "row 44: 'spent' must be a plain number, but is '1,250'. That may be thousands"),
        ("offer;spent;chance\na;1.250;0,5", "row 2: 'spent' must be a plain number"),
        (HEAD + "1,b,1,0,5", "Expected 4 fields in line 44, saw 5"),
        (HEAD + "1,\xe9,1,0.5", "is not text in UTF-8"),
        (HEAD.replace("spent", "spend"), "has no column 'spent'. Did you mean 'spend'?"),
        (HEAD.replace("age", "Offer"), "two columns named 'offer'"),
        (HEAD + '"big,b,1,0.5\n2,b,1,0.5\n27",b,1,0.5', "row 44: 'age' opens a quotation mark that takes in the next"),
        ("offer,spent,chance\n", "has no rows"),
        ("", "has no header with 'offer' or 'spent'"),
    ],
    ids=range(15),
)
def test_a_fault_is_named_with_its_row(text, words):
    Path("log.csv").write_text(text, encoding="latin-1")
    with pytest.raises(bx.BellmaxError, match=re.escape(words)):
        log_of("log.csv").spec  # noqa: B018 (the context is typed on demand)


def test_what_is_merged_or_left_out_is_said():
    rows = decisions(100)
    with pytest.warns(bx.BellmaxWarning, match="'id' has 100 different labels"):
        assert log_of(rows.assign(id=[f"u{row}" for row in range(100)])).spec == log_of(rows).spec
    rows.loc[0, "offer"] = "COUPON"
    with pytest.warns(bx.BellmaxWarning, match="'Coupon' and 'COUPON' count as one"):
        assert log_of(rows).spec.table.actions == tuple(OFFERS)


@given(
    st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(["{}", "{} €", "${}"])
)
@settings(derandomize=True, max_examples=200)
def test_a_formatted_amount_reads_back(cents, marks, form):
    text = form.format(f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks)))
    assert number_in(text, marks[1]) == cents / 100 and number_in(text, ".,"[marks[1] == "."]) is None


@pytest.mark.parametrize("name", ["log.xlsx", "log.csv.gz", "log.csv.bz2", "log.csv.xz", "log.zip"])
def test_workbooks_and_compressed_files_read_alike(name):
    rows = decisions(80)
    rows.to_excel(name, index=False, startrow=2) if name.endswith("xlsx") else rows.to_csv(name, index=False, sep=";")
    assert content(log_of(name)) == content(log_of(rows))
    Path(name).write_bytes(Path(name).read_bytes()[:200])
    with pytest.raises(bx.BellmaxError, match=f"{name} is no whole table"):
        log_of(name)


def test_a_named_index_is_a_column_and_a_decimal_action_a_number():
    rows = decisions(80).assign(offer=[Decimal("5.00"), Decimal("7.50")] * 40)
    rows.set_index("region").to_parquet("log.parquet")
    table = log_of("log.parquet").spec.table
    assert [each.name for each in table.columns] == ["region", "age"] and repr(table.actions) == "(5.0, 7.5)"
    assert bx.Table.from_json(json.loads(json.dumps(table.to_json()))) == table


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category"])
@pytest.mark.parametrize("name", ["offer", "spent"])
def test_a_gap_of_any_dtype_is_named_with_its_row(dtype, name):
    rows = decisions(4).assign(**{name: pd.Series([1, 2, None, 1]).astype("Int64").astype(dtype)})
    with pytest.raises(bx.BellmaxError, match=f"row 2: '{name}' must be .* but is empty"):
        log_of(rows)


@pytest.mark.parametrize(
    ("first", "later", "rows"),
    [
        (["TRUE", "FALSE", "unknown", "maybe"], ["TRUE", "FALSE"], [True, "false"]),
        (["01067", "80331", "10115"], ["1067", "80331"], [1067, 80331.0]),
        (["5.00", "7.50", "no", "yes"], ["5", "7,5"], [5, Decimal("7.5")]),
        (["76%", "$1,250", "1,250.50"], ["0.76", "1,250"], ["76%", "$1,250"]),
        (["45.000", "1.250.000", "7"], ["45.000", "1250000"], ["45.000", 1.25e6]),
        (["Z\N{LATIN SMALL LETTER U WITH DIAERESIS}rich", "Bern"], ["Zu\N{COMBINING DIAERESIS}rich", "BERN"], None),
        (
            ["03/02/2024", "04/02/2024", "13/02/2024"],
            ["03/02/2024", "04/02/2024"],
            ["3 Feb 2024", pd.Timestamp("2024-02-04")],
        ),
        (["NA", "EU"], ["na", "eu"], [float("nan"), "EU"]),
    ],
    ids=range(8),
)
def test_later_files_and_single_rows_are_read_by_the_first_files_schema(first, later, rows):
    log = saved(first * 2)
    spec = log.spec
    expected = {key: values[:2].tolist() for key, values in inputs(log).items()}
    assert any(one != other for one, other in expected.values())
    assert {key: values.tolist() for key, values in inputs(saved(later), spec).items()} == expected
    for place, cell in enumerate(rows or later):
        for key, value in spec.table.reader()({"x": cell}, is_batch=False).items():
            np.testing.assert_allclose(value, expected[key][place], rtol=1e-6)


def test_a_later_files_actions_are_found_among_the_policys():
    Path("log.csv").write_text("offer,spent\nnone,1\n5.00,1\n7.50,1\n")
    spec = log_of("log.csv", propensity=None).spec
    Path("log.csv").write_text("offer,spent\n7.50,1\n5.00,1\n")
    for table in ("log.csv", pd.read_csv("log.csv")):
        arms = LogRows(decisions_of(log_of(table, propensity=None)), spec).arms
        assert [spec.table.actions[arm] for arm in arms] == ["7.50", "5.00"]


def test_a_column_has_one_decimal_mark():
    assert inputs(saved(["45.000", "1.250.000"], "\t"))["x"].ravel().tolist() == [45_000, 1_250_000]
    Path("log.csv").write_text("x;offer;spent\n950;a;0,5\n2.474;b;1\n1.200;a;1\n3.000;b;1\n")
    assert inputs(log_of("log.csv", propensity=None))["x"].ravel().tolist() == [950, 2_474, 1_200, 3_000]
    with pytest.raises(bx.BellmaxError, match="row 3: 'x' must be a number like the rest of its column, but is '2,5'"):
        inputs(saved(["1.5", "2,5"]))


def test_words_among_numbers_are_gaps_or_are_named():
    ratings = list("12345") * 8
    assert inputs(saved([*ratings, "#DIV/0!"]))["x"][[0, -1]].tolist() == [[1, 0], [3, 1]]
    with pytest.warns(bx.BellmaxWarning, match="is read as numbers, and 'not given' as a missing one"):
        assert inputs(saved(ratings + ["Not given"] * 13))["x"][[0, -1]].tolist() == [[1, 0], [3, 1]]
    with pytest.raises(bx.BellmaxError, match=r"row 42: 'x' must be a number .* 'l2'.*types=\{'x': 'label'\}"):
        inputs(saved([*ratings, "l2"]))
    assert saved([*ratings, "l2"], types={"X": "label"}).spec.table.columns[0].labels == (*"12345", "l2")
    with pytest.warns(bx.BellmaxWarning, match="row 42: 'x' holds mostly numbers.*read as labels"):
        assert saved(ratings + ["6+"] * 8).spec.table.columns[0].type == "label"


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%b %d, %Y %H:%M"])
def test_a_date_gives_its_weekday_hour_and_month(form):
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="13h"))
    log = saved(times.dt.strftime(form))
    found, parts = (
        inputs(log),
        {"weekday": times.dt.day_of_week + 1, "hour": times.dt.hour + 1, "month": times.dt.month},
    )
    assert {part: found[f"x.{part}"].tolist() for part in parts} == {part: list(each) for part, each in parts.items()}
    later = log.spec.table.reader()({"x": ["2024-06-03", "2024-12-01", None]}, is_batch=True)
    assert later["x.month"].tolist() == [4, 1, 0] and later["x.weekday"].tolist() == [1, 7, 0]


def test_a_date_that_reads_both_ways_is_named():
    with pytest.raises(bx.BellmaxError, match="row 2: 'x' must show its day and month, but is '01/02/2024'"):
        inputs(saved(["01/02/2024", "03/02/2024"]))


def test_a_running_id_is_left_out_and_a_sorted_quantity_is_not():
    rng = np.random.default_rng(0)
    rows = decisions(500).assign(income=np.sort(rng.choice(10**6, 500, replace=False)))
    for ids in (rng.permutation(500), 10**9 + rng.integers(1, 999, 500).cumsum()):
        with pytest.warns(bx.BellmaxWarning, match="'id' has another whole number in each row"):
            assert [each.name for each in log_of(rows.assign(id=ids)).spec.table.columns] == ["age", "region", "income"]


def test_only_values_beyond_a_wide_gap_are_outliers():
    rng = np.random.default_rng(0)
    ages, incomes = rng.integers(18, 71, 4_000).astype(float), rng.lognormal(10, 1, 4_000)
    assert without_outliers(np.r_[ages, 99_999, [-999] * 50]).tolist() == [*ages, 70, *[18] * 50]
    for numbers in (incomes, np.r_[ages, 100 * incomes[:400]], 1.0 * (ages > 69)):
        assert (without_outliers(numbers) == numbers).all()


def test_labels_that_are_mostly_unknown_are_named_once(policy):
    fresh = bx.Learner(bx.LinUCB(), policy.spec, start_from=policy).policy
    fresh.act_batch(decisions(3_000).to_dict("records"))
    with pytest.warns(bx.BellmaxWarning, match="30 of the last 30 values of 'region' are unknown.*'N'") as caught:
        for _ in range(70):
            fresh.act({"age": 40, "region": "N"})
    assert len(caught) == 1
    with pytest.warns(bx.BellmaxWarning, match="40 of the last 40 values of 'x' are unknown"):
        saved(["1.5", "2.5"]).spec.table.reader()({"x": [None] * 40}, is_batch=True)


def test_many_set_points_and_too_many_columns_are_refused():
    rows = decisions(2_000).assign(offer=np.arange(2_000) % 500 / 10)
    with pytest.raises(bx.BellmaxError, match=r"'offer' has 500 different numbers.*round them"):
        learned(rows)
    assert len(log_of(rows, types={"offer": "label"}).spec.table.actions) == 500
    with pytest.raises(bx.BellmaxError, match="5,002 columns of context, and the limit is 2,048"):
        learned(decisions(30).join(pd.DataFrame(np.zeros((30, 5_000)))))


def test_check_shows_how_each_column_is_read(capsys):
    rows = decisions(100).assign(share="76%", day=["2024-02-03", "2024-02-05"] * 50, bad=[*"1" * 99, "l2"])
    rows.assign(invoice=rows["spent"] * 1.19).to_csv("log.csv.gz", index=False)
    assert main(["check", "log.csv.gz"]) == 1
    shown = capsys.readouterr().out
    assert re.search(r"share +numbers: '76%' is 0.76", shown) and "'2024-02-03' is Saturday" in shown
    assert re.search(r"region +3 labels: '", shown) and re.search(r"cannot be read\s+log.csv.gz, row 101", shown)
    assert main(["check", "log.csv.gz", "--action=offer", "--reward=spent", "--types", "bad=label"]) == 0
    assert re.search(
        r"the action, one of 3.*invoice +is left out\s+'invoice' gives away", capsys.readouterr().out, re.S
    )


def test_the_same_instant_reads_alike_in_any_time_zone():
    times = pd.Series(pd.date_range("2024-01-01", periods=80, freq="7h", tz="America/New_York"))
    read = log_of(decisions(80).assign(x=times), context=["x"]).spec.table.reader()
    for same in (
        times.dt.tz_convert("UTC"),
        times.dt.tz_convert("Asia/Kolkata").astype(str),
        times.dt.tz_localize(None),
    ):
        found = read({"x": same}, is_batch=True)
        assert (found["x.hour"] == times.dt.hour + 1).all() and (found["x.weekday"] == times.dt.day_of_week + 1).all()


def test_times_of_day_durations_and_years_are_read():
    minutes = np.arange(80) * 17
    rows = decisions(80).assign(
        time=[f"{each // 60}:{each % 60:02}" for each in minutes],
        wait=pd.to_timedelta(minutes + 0.01, "min"),
        born=[f"{1940 + row}-05-01" for row in range(80)],
    )
    found = inputs(log_of(rows))
    assert (found["time.hour"] == minutes // 60 + 1).all() and (found["born.year"] == np.arange(41, 121)).all()
    assert found["wait"].ravel() == pytest.approx(60 * minutes + 0.6)


def test_labels_that_may_be_something_else_are_named():
    with pytest.warns(bx.BellmaxWarning, match="has both '01067' and '1067'"):
        inputs(saved(["01067", "1067"]))
    with pytest.warns(bx.BellmaxWarning, match="such as '0 kg'. If they are numbers, remove their unit"):
        inputs(saved([f"{row // 2} kg" for row in range(600)], ","))


def test_propensities_that_the_log_contradicts_are_named():
    with pytest.warns(bx.BellmaxWarning, match="'control' was taken in 80% of the rows, which is more than 'chance'"):
        log_of(decisions(500).assign(offer=["test", *["control"] * 4] * 100, chance=0.2))
