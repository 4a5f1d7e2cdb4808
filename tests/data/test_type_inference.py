import math
from datetime import date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leaflift.data.small_tables import Row
from leaflift.errors import DataError, OptionError


def build_csv(cells, delimiter=",", **constant_columns):
    """Return CSV text with an id column, `cells` as the column `x`, and `constant_columns`."""
    lines = [["id", "x", *constant_columns]]
    lines += [[f"c{i}", cell, *constant_columns.values()] for i, cell in enumerate(cells)]
    return "".join(delimiter.join(f'"{cell}"' for cell in line) + "\n" for line in lines)


NUMBERS = [
    (["1,234.50", "12", "1,234,567.25"], [1234.5, 12, 1234567.25]),
    (["1.234,50", "12", "0,5"], [1234.5, 12, 0.5]),
    (["1\u00a0234,5", "1 000 000"], [1234.5, 1e6]),
    (["1'234.5", "7"], [1234.5, 7]),
    (["12,34,567.5", "1,000"], [1234567.5, 1000]),
    (["$1,200.50", "-$3", "$-4", "($5.25)", "6"], [1200.5, -3, -4, -5.25, 6]),
    (["1.200,50 €", "-3 €"], [1200.5, -3]),
    (["USD 5", "USD 6.5"], [5, 6.5]),
    (["12.3%", "-5 %", "100%"], [0.123, -0.05, 1]),
    (["12,50-", "−4"], [-12.5, -4]),
    (["1e3", "2.5E-2", ".5", "+3", "-inf"], [1000, 0.025, 0.5, 3, -math.inf]),
    (["1,5E+3", "2"], [1500, 2]),
    (["1.5", "", "NA", "n/a", "NULL", "NaN", "-"], [1.5, *[None] * 6]),
    (["$1", "N/A", "-"], [1, None, None]),
]


@pytest.mark.parametrize(("cells", "values"), NUMBERS)
@pytest.mark.parametrize("delimiter", ",;")
def test_formatted_numbers_are_parsed(load_file, save_file, cells, values, delimiter):
    assert (
        load_file(save_file(build_csv(cells, delimiter).encode("utf-8-sig"))).get_column("x")
        == values
    )


@pytest.mark.parametrize(("cells", "values"), NUMBERS)
def test_small_tables_parse_the_same_numbers(cells, values):
    assert [Row("here", {"x": cell}).get_number("x") for cell in cells] == values


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["1234567890123456789", "1234567890123456788"],
        ["100000000000000001.0", "200000000000000003.0"],
        ["+4915112345678", "+4915112345679"],
        ["Yes", "No"],
        ["F", "F"],
        ["NA", "None", "EU"],
        ["NA", "None"],
        ["1_000", "0x1F"],
        ["$5", "€5"],
        ["EUR5", "EUR6"],
        ["1.5", "1,5"],
        ["1.2.10", "1.3.11"],
        ["2023-02-29", "2023-03-01"],
        ["0-5", "6-10"],
    ],
)
def test_text_is_not_converted(load_file, save_file, cells):
    assert load_file(save_file(build_csv(cells))).get_column("x") == cells


def test_integers_and_booleans_are_inferred(load_file, save_file):
    loaded = load_file(
        save_file(build_csv(["999999999999999999", "-1"], ok="TRUE", big="1,234,567"))
    )
    assert loaded.rows[0] == ("c0", 999999999999999999, True, 1234567)
    assert list(loaded.types.values()) == ["TEXT", "BIGINT", "BOOLEAN", "BIGINT"]


def test_text_columns_are_not_typed(load_file, save_file):
    loaded = load_file(save_file(build_csv(["1", "NA", "2.0"])), text_columns=["X ", "absent"])
    assert loaded.get_column("x") == ["1", "NA", "2.0"]


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["7", "12E3"], ["7", "12E3"]),
        (["701 222 333", "702 222 333"], ["701 222 333", "702 222 333"]),
        (["1.000", "1.001"], ["1.000", "1.001"]),
        (["7", "1,200"], ["7", "1,200"]),
        (["7", "12"], [7, 12]),
        (["7.0", "12.0"], [7, 12]),
    ],
)
def test_an_id_is_converted_only_if_lossless(load_file, save_file, cells, ids):
    assert load_file(save_file(build_csv(cells)), key="X").get_column("x") == ids


@pytest.mark.parametrize("name", ["ID", "customer_id", "CustomerId", "Account No.", "Telephone"])
@pytest.mark.parametrize("cell", ["701 222 333", "20.111.222", "1,204", "1'204"])
def test_an_id_like_column_name_preserves_separators(load_file, save_file, name, cell):
    assert load_file(save_file(f"plan;{name}\n" + "a;7\n" * 150 + f"b;{cell}\n")).rows[-1] == (
        "b",
        cell,
    )


def test_separators_are_kept_in_a_first_column_and_parsed_in_amounts(load_file, save_file):
    loaded = load_file(
        save_file("dni;paid;call_number\n20.111.222;1.200.000;1,5\n7.333.444;2.500.000;2\n")
    )
    assert loaded.rows == [("20.111.222", 1_200_000, 1.5), ("7.333.444", 2_500_000, 2)]
    assert load_file(save_file("income;age\n1 200 000;30\n52 000;41\n")).get_column("income") == [
        1_200_000,
        52_000,
    ]


@pytest.mark.parametrize(
    ("first_cell", "last_cell", "values"),
    [
        ("12", "12.7", [12, 12.7]),
        ("12", "007", ["12", "007"]),
        ("12", "A7", ["12", "A7"]),
        ("12", "NA", [12, None]),
        ("12", " ", [12, None]),
        ("12", "9999999999999999999", ["12", "9999999999999999999"]),
        ("1.50", "x", ["1.50", "x"]),
        ("", "5", [None, 5]),
        ("a", " a ", ["a", "a"]),
        ("2024-01-31", "2024-01-31 10:30", [datetime(2024, 1, 31), datetime(2024, 1, 31, 10, 30)]),
        ("01/02/2024", "13/02/2024", [date(2024, 2, 1), date(2024, 2, 13)]),
        ("1.234", "1.234,5", [1234, 1234.5]),
    ],
)
@pytest.mark.parametrize("first", ["c", "c "], ids=["clean", "padded"])
def test_the_last_row_affects_the_inferred_type(
    load_file, save_file, first_cell, last_cell, values, first
):
    text = f"id;x\n{first};{first_cell}\n" + f"c;{first_cell}\n" * 500 + f"c;{last_cell}\n"
    cells = load_file(save_file(text)).get_column("x")
    assert [cells[0], cells[-1]] == values


def test_a_type_widens_after_many_rows(load_file, save_file):
    loaded = load_file(save_file("code,fee\n" + "10,12\n" * 120_000 + "007,12.7\n"))
    assert (loaded.rows[0], loaded.rows[-1]) == (("10", 12.0), ("007", 12.7))


def test_a_non_numeric_cell_emits_a_note(load_file, save_file):
    (note,) = load_file(save_file(build_csv(["1.5", "2.5", "3.5", "about 4"]))).notes
    assert "'x' is read as text" in note
    assert "'about 4'" in note


@pytest.mark.parametrize(("remark", "line"), [("x", 204), ('"two\nlines"', 205)])
def test_a_non_numeric_cell_is_reported_with_its_line(load_file, save_file, remark, line):
    rows = "".join(f"ten,{i}.5\n" for i in range(200))
    path = save_file(f"Report\nremark,fee\n{remark},1\n{rows}x,ten\nx,2\n")
    assert f"file.csv, line {line}: the column 'fee'" in load_file(path).notes[-1]
    with pytest.raises(DataError, match=f"line {line}: fee is 'ten'"):
        load_file(path, numbers=["FEE"])


def test_a_non_numeric_cell_is_reported_with_its_sheet_row(load_file, save_workbook):
    rows = [["remark", "fee"], ["two\nlines", 1], [], ["x", 2], ["x", "ten"], ["x", 3]]
    assert "row 5: the column 'fee'" in load_file(save_workbook({"Data": rows})).notes[-1]


def test_other_columns_or_the_option_resolve_the_decimal_separator(load_file, save_file):
    cells = ["1.234", "12"]
    with pytest.raises(DataError, match=r"'x': '1\.234'.*--decimal"):
        load_file(save_file(build_csv(cells, ";")))
    assert load_file(save_file(build_csv(cells, ";")), decimal=",").get_column("x") == [1234, 12]
    assert load_file(save_file(build_csv(cells, ";")), decimal=".").get_column("x") == [1.234, 12]
    assert load_file(save_file(build_csv(cells, ";", rate="0,5"))).get_column("x") == [1234, 12]
    assert load_file(save_file(build_csv(cells, ";", rate="0.5"))).get_column("x") == [1.234, 12]
    assert load_file(save_file(build_csv(cells, ","))).get_column("x") == [1.234, 12]
    assert load_file(save_file(build_csv(["1,234", "12"], ","))).get_column("x") == [1234, 12]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *((cell, date(2024, 1, 31)) for cell in (
            "31/01/2024", "1/31/2024", "31.01.2024", "31-01-2024", "2024/01/31", "31 Jan 2024",
            "31-JAN-24", "31JAN2024", "January 31, 2024", "31.01.24",
        )),
        ("31/01/55", date(1955, 1, 31)),
        ("1/31/2024 3:04 PM", datetime(2024, 1, 31, 15, 4)),
        ("31.01.2024 15:04:05", datetime(2024, 1, 31, 15, 4, 5)),
        ("2024-01-31T15:04:05.25", datetime(2024, 1, 31, 15, 4, 5, 250_000)),
        ("2024-01-31T15:04:05+02:00", datetime(2024, 1, 31, 13, 4, 5)),
        *((cell, datetime(2024, 3, 9, 7, 45)) for cell in (
            "2024-03-09 07:45:00 UTC", "2024-03-09T07:45Z", "2024-03-09 7:45 GMT",
            "2024-03-09T09:45+02:00", "2024-03-08 23:45:00.000 -0800", "2024-03-09 08:45+01",
            "2024-03-09 13:15:00.0000000 +05:30",
        )),
    ],
)  # fmt: skip
def test_date_formats_are_parsed(load_file, save_file, cell, value):
    assert load_file(save_file(build_csv([cell, "", "NULL"]))).get_column("x") == [
        value,
        None,
        None,
    ]


def test_other_columns_or_the_option_resolve_the_date_format(load_file, save_file):
    path = save_file(build_csv(["01/02/2024"]))
    with pytest.raises(DataError, match="--date-format %d/%m/%Y or --date-format %m/%d/%Y"):
        load_file(path)
    assert load_file(path, date_format="%m/%d/%Y").get_column("x") == [date(2024, 1, 2)]
    with pytest.raises(OptionError, match="--date-format"):
        load_file(path, date_format="dd/mm/yyyy")
    assert load_file(save_file(build_csv(["01/02/2024"], left="25/12/2024"))).get_column("x") == [
        date(2024, 2, 1)
    ]
    assert load_file(save_file(build_csv(["20240131"])), date_format="%Y%m%d").get_column("x") == [
        date(2024, 1, 31)
    ]


@settings(max_examples=60)
@given(st.integers(1890, 2110), st.integers(0, 13), st.sampled_from([0, 1, 19, 28, 29, 30, 31, 32]))
def test_only_existing_days_load_as_dates(load_file, save_file, year, month, day):
    text = f"{day}/{month}/{year}"
    try:
        exists = bool(date(year, month, day))
    except ValueError:
        exists = False
    loaded = load_file(save_file(build_csv([text, "25/12/2024"])))
    assert (loaded.types["x"] == "DATE") == exists


@pytest.mark.parametrize(
    ("valid", "nonexistent"),
    [
        ("2024-02-29", "2100-02-29"),
        ("25/12/24", "31/02/24"),
        ("25/12/2024", "2023-04-31"),
        ("25 Dec 2024 10:30", "31 Apr 2024 10:30"),
        ("2024-01-31T10:30Z", "2024-02-30T10:30Z"),
    ],
)
@pytest.mark.parametrize("key", ["c", "c "], ids=["clean", "padded"])
def test_a_nonexistent_date_after_the_sample_makes_the_column_text(
    load_file, save_file, valid, nonexistent, key
):
    rows = f"{key},{valid},2024-01-31\n" * 150 + f"c,{nonexistent},\n"
    loaded = load_file(save_file("id,x,joined\n" + rows))
    assert loaded.get_column("x") == [valid] * 150 + [nonexistent]
    assert loaded.get_column("joined") == [date(2024, 1, 31)] * 150 + [None]
