import csv
import math
import zipfile

import pandas as pd
import pytest
import xlsxwriter

from leaflift.data.small_tables import read_matrices, read_rows
from leaflift.errors import DataError

HEADER = "attribute,from_value,to_value,cost\n"
CLEAN = HEADER + "Service,Low,High,1200.5\nPayment,NA,Card,inf\n"
MOVES = [("Service", "Low", "High", 1200.5), ("Payment", "NA", "Card", math.inf)]


@pytest.fixture
def read_costs(engine):
    return lambda source, **options: read_rows(
        engine,
        source,
        options,
        description="cost table",
        required=["attribute", "from_value", "to_value", "cost"],
        optional=["cost_per_unit"],
        aliases={"from": "from_value", "to": "to_value"},
    )


def extract_moves(rows):
    return [
        (
            row.get_text("attribute"),
            row.get_text("from_value"),
            row.get_text("to_value"),
            row.get_number("cost"),
        )
        for row in rows
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("1200.5", "1.200,50 €").encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("1200.5", '"$1,200.50"').encode("utf-8-sig"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(HEADER, "Attribute ,From,toValue,Cost (EUR),Remark\n"),
        CLEAN.replace(HEADER, HEADER.replace("\n", ",cost_per_unit\n")),
        "Costs, 2024,,\n\n" + CLEAN.replace("\nPay", "\n,,,\n# cards\nPay") + "Total,,,1200.5\n",
    ],
)
def test_file_variants_load_as_the_same_rows(read_costs, save_file, content):
    rows = read_costs(save_file(content))
    assert extract_moves(rows) == MOVES
    assert rows[0].get_number("cost_per_unit") is None


def test_a_sheet_a_frame_and_a_parquet_file_give_the_same_rows(
    read_costs, engine, save_workbook, tmp_path
):
    frame = pd.DataFrame(MOVES, columns=["attribute", "from", "to", "cost"])
    table = engine.register_frame(frame, "costs")
    engine.create_relation(f"from {table.name}").write_parquet(str(tmp_path / "costs.parquet"))
    sheet = [["Costs"], list(frame), MOVES[0], [*MOVES[1][:3], "inf"]]
    book = save_workbook({"Cover": [["a", "b"], [1, 2]], "Moves": sheet})
    for source in (table, str(tmp_path / "costs.parquet"), book):
        assert extract_moves(read_costs(source)) == MOVES
    assert read_costs(book)[0].location.endswith("book.xlsx, sheet 'Moves', row 3")
    assert read_matrices(book) is None


def test_an_invalid_number_error_has_the_physical_line_number(read_costs, save_file):
    rows = read_costs(save_file(f'Costs\n\n{HEADER}"two\nlines",a,b,1\n\nFee,a,b,cheap\n'))
    with pytest.raises(DataError, match=r"file\.csv, line 7: cost is 'cheap'"):
        rows[1].get_number("cost")


def test_a_formula_error_is_null_in_data_and_raises_in_a_small_table(
    read_costs, load_file, tmp_path
):
    path = str(tmp_path / "book.xlsx")
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for i, row in enumerate([HEADER.strip().split(","), MOVES[0], MOVES[1][:3]]):
            sheet.write_row(i, 0, row)
        sheet.write_formula(2, 3, "=1/0", None, "#DIV/0!")
    assert load_file(path).get_column("cost") == [1200.5, None]
    with pytest.raises(DataError, match="row 3: cost is '#DIV/0!'"):
        read_costs(path)[1].get_number("cost")


def test_range_bounds_are_parsed_in_the_locale_of_the_file(read_costs, save_file):
    (row,) = read_costs(save_file(HEADER.replace(",", ";") + "Rate;4,5..6;3;1.200\n"))
    assert [row.parse_number(piece) for piece in ("4,5", "6", "down", "nan")] == [
        4.5,
        6,
        None,
        None,
    ]
    assert row.get_number("cost") == 1200


def test_an_ambiguous_number_requires_the_decimal_option(read_costs, save_file):
    path = save_file(HEADER.replace(",", ";") + "Rate;4;3;1.200\n")
    with pytest.raises(DataError, match=r"line 2: '1\.200'.*--decimal"):
        read_costs(path)[0].get_number("cost")
    assert read_costs(path, decimal=".")[0].get_number("cost") == 1.2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("atribute,from,to,cost\n", "'atribute'. Did you mean 'attribute'"),
        ("attribute,from,to,cost,cost_per_unt\n", "Did you mean 'cost_per_unit'"),
        ("attribute,from,to,cost,unit cost\n", "Did you mean 'cost_per_unit'"),
        ("attribute,from,to,price\n", "no column 'cost'"),
        ("attribute,from,to,to_value,cost\n", "two columns for to_value"),
        (HEADER + "Fee,a,b,1,200\n", "line 2 has 5 fields"),
        (HEADER + 'Fee,"a,b,1\nFee,a,c,2\n', "line 2 has a quote"),
        ("\n\n", "is empty"),
    ],
)
def test_invalid_tables_are_rejected(read_costs, save_file, content, message):
    with pytest.raises(DataError, match=message):
        read_costs(save_file(content))


def test_matrix_sheets_load_as_cost_rows(save_file, save_workbook):
    sheets = {
        "Read me": [["Costs in euros"]],
        "Service": [["from \\ to", "Low", "High"], ["Low", 0, 200], ["High", "inf", 0]],
        "Plan": [["Per customer"], [], [None, 1, 2], [1, None, "1.200,5"], [2, "-", None]],
    }
    rows = read_matrices(save_workbook(sheets, origin=(1, 1)))
    assert extract_moves(rows) == [
        ("Service", "Low", "High", 200),
        ("Service", "High", "Low", math.inf),
        ("Plan", "1", "2", 1200.5),
    ]
    assert rows[0].location.endswith("sheet 'Service', row 3, column 'High'")
    assert read_matrices(save_file(CLEAN)) is None
    with pytest.raises(DataError, match="'Fee' is not a matrix"):
        read_matrices(save_workbook(sheets | {"Fee": [["a", "b", "c"], ["d", 1, 2]]}))


def test_unused_columns_are_reported_where_they_hold_a_value(read_costs, save_file):
    header = "Attribute,From,to,cost,Only If,remark,\n"
    rows = read_costs(save_file(header + "Plan,a,b,1,age > 30,,x\nPlan,a,c,2,,,\nPlan,b,c,3\n"))
    assert [row.unused_cells for row in rows] == [{"Only If": "age > 30", "column_7": "x"}, {}, {}]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(cell, True) for cell in ("15%", "-15%", "+2.5 %", "(15%)")],
        *[(cell, False) for cell in ("0.15", "", "15% off", "fee % 2")],
    ],
)
def test_a_percentage_is_recognized(read_costs, save_file, cell, expected):
    (row,) = read_costs(save_file(f"{HEADER}Plan,a,b,{cell}\n"))
    assert row.is_percentage("cost") is expected
    assert not row.is_percentage("cost_per_unit")


def test_a_number_sign_in_a_name_starts_no_comment(engine, save_file):
    content = (
        "offer,attribute,to_value,cost\n# 2 are left\n# 2 bundle,plan,gold,9\n# 2 bundle,fee,5\n"
        "# 15% off,fee,fee * 0.85,3\n# Retired,plan,basic,1\n#3,plan,silver,4\n"
    )
    columns = ["offer", "attribute", "to_value", "cost"]
    rows = read_rows(engine, save_file(content), {}, description="offers table", required=columns)
    assert [row.get_text("offer") for row in rows] == ["# 2 bundle", "# 2 bundle", "#3"]


def replace_in_workbook(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


@pytest.mark.parametrize("result", [b"<v>0</v>", b"<v></v>", b"<v />", b""])
def test_an_uncalculated_formula_error_has_the_cell_reference(
    read_costs, load_file, save_workbook, result
):
    rows = [HEADER.strip().split(","), MOVES[0], ["Plan", "a", "b", "=3*8"]]
    path = save_workbook({"Cover": [["Costs"]], "Moves": rows}, origin=(1, 26))
    replace_in_workbook(path, b"</f><v>0</v>", b"</f>" + result)
    for read_workbook in (read_costs, load_file):
        with pytest.raises(DataError, match="sheet 'Moves': cell AD4 holds a formula"):
            read_workbook(path)


def test_an_uncalculated_matrix_formula_error_has_the_cell_reference(save_workbook):
    path = save_workbook({"Plan": [[None, "a", "b"], ["a", None, "=3*8"], ["b", 5]]})
    with pytest.raises(DataError, match="cell C2 holds a formula"):
        read_matrices(path)


def test_a_calculated_zero_is_read(read_costs, load_file, save_workbook):
    path = save_workbook({"Moves": [HEADER.strip().split(","), ["Plan", "a", "b", "=8-8"]]})
    replace_in_workbook(path, b' fullCalcOnLoad="1"', b"")
    assert read_costs(path)[0].get_number("cost") == 0
    assert load_file(path).get_column("cost") == [0]


def test_titles_and_totals_may_hold_uncalculated_formulas(read_costs, load_file, save_workbook):
    rows = [["=TODAY()"], HEADER.strip().split(","), MOVES[0], ["Total", None, None, "=SUM(D3)"]]
    path = save_workbook({"Moves": rows})
    assert extract_moves(read_costs(path)) == load_file(path).rows == MOVES[:1]


@pytest.mark.parametrize(
    ("number_format", "expected"), [(9, True), ("0.0%", True), ('0.00"%"', False), ("0.00", False)]
)
def test_a_percent_format_is_a_percentage(read_costs, tmp_path, number_format, expected):
    path = str(tmp_path / "book.xlsx")
    with xlsxwriter.Workbook(path) as book:
        sheet, style = book.add_worksheet(), book.add_format({"num_format": number_format})
        sheet.write_row("C2", [*HEADER.strip().split(","), "remark"])
        sheet.write_row("C3", ["Plan", "a", "b", 0.07, None], style)
    (row,) = read_costs(path)
    assert (row.is_percentage("cost"), row.get_number("cost")) == (expected, 0.07)


def test_a_matrix_follows_the_decimal_option(save_workbook):
    path = save_workbook({"Plan": [[None, "a", "b"], ["a", None, "2.400"], ["b", 1.125]]})
    rows = read_matrices(path, {"decimal": ","})
    assert [row.get_number("cost") for row in rows] == [2400, 1.125]


def test_utf_8_with_only_a_minus_sign_is_not_windows_1252(read_costs, save_file):
    assert read_costs(save_file(f"{HEADER}Plan,a,b,−5\n"))[0].get_number("cost") == -5


@pytest.mark.parametrize(
    ("encoding", "options", "note_count"),
    [("cp1252", {}, 1), ("cp1252", {"encoding": "cp1252"}, 0), ("utf-8", {}, 0)],
)
def test_detecting_windows_1252_emits_a_note(engine, save_file, encoding, options, note_count):
    path, notes = save_file("name,cost\nMüller,5\n".encode(encoding)), []
    (row,) = read_rows(
        engine, path, options, description="table", required=["name"], warn=notes.append
    )
    assert row.get_text("name") == "Müller"
    assert notes == [f"{path} is read as Windows-1252. --encoding overrides that."] * note_count


def test_a_long_field_loads_and_the_csv_field_size_limit_is_restored(
    read_costs, load_file, save_file
):
    limit, label = csv.field_size_limit(), "x" * 200_000
    path = save_file(f"{HEADER}Plan,a,{label},5\n")
    assert (
        read_costs(path)[0].get_text("to_value")
        == load_file(path).get_column("to_value")[0]
        == label
    )
    assert csv.field_size_limit() == limit < len(label)
