import pytest

from handful.data.tabular.attributes import read_attributes
from handful.utils.errors import InputError

VALID_TABLE = "class,size,striped\nzèbre,1.5,1\nhorse,2.25,0\n7,-3,0\n"


def parse_table(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    return read_attributes(tmp_path / "table.csv")


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace(",", ";"),
        VALID_TABLE.replace(",", ";").replace(".", ","),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace("\n", ",,\n\n"),
        VALID_TABLE.replace("class", ""),
        VALID_TABLE.replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n"),
        VALID_TABLE.partition("\n")[2],
        VALID_TABLE.partition("\n")[2].replace(",", ";").replace(".", ","),
        "My animals,,\n,,\n" + VALID_TABLE,
    ],
)
def test_read_attributes_accepts_spreadsheet_dialects(tmp_path, text):
    table = parse_table(tmp_path, text)
    assert table.classes == ("zèbre", "horse", "7")
    assert table.values.tolist() == [[1.5, 1], [2.25, 0], [-3, 0]]
    assert table.get_row_indices(["horse", "ze\u0300bre"]) == [1, 0]


def test_numbered_first_row_is_parsed_as_header(tmp_path):
    assert parse_table(tmp_path, "class,1,2,3\na,0,1,0\nb,1,0,0\n").classes == ("a", "b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VALID_TABLE.replace("2.25", "large"), "line 3, column 2: cannot read 'large'"),
        (VALID_TABLE.replace("2.25", "nan"), "cannot read 'nan'"),
        (VALID_TABLE.replace(",0\n7", "\n7"), "line 3, column 3: cannot read ''"),
        (VALID_TABLE.replace(",", ";").replace("2.25", "2,250"), "cannot read '2,250'"),
        (VALID_TABLE + "horse,1,1\n", "more than one row for: horse"),
        (VALID_TABLE + "Total,0.75,1\n", "line 5: 'Total' would be a class"),
        ("class,size\n", "a row per class"),
        ("", "a row per class"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        parse_table(tmp_path, text)


def test_missing_class_error_suggests_closest_name(tmp_path):
    with pytest.raises(InputError, match=r"no row for: Horse.*'horse'"):
        parse_table(tmp_path, VALID_TABLE).get_row_indices(["Horse"])


@pytest.mark.parametrize(
    "text",
    [
        "size,class,striped\n1.5,zèbre,1\n2.25,horse,0\n-3,7,0\n",
        "size;striped;animal\n1,5;1;zèbre\n2,25;0;horse\n-3;0;7\n",
        "1.5,1,zèbre\n2.25,0,horse\n-3,0,7\n",
        ",animal,size,striped\n0,zèbre,1.5,1\n1,horse,2.25,0\n2,7,-3,0\n",
        "ID,name,size,striped\n31,zèbre,1.5,1\n12,horse,2.25,0\n5,7,-3,0\n",
        "class,size,striped,notes\nzèbre,1.5,1,rare\nhorse,2.25,0,\n7,-3,0,2019\n",
        "class,size,striped,Notes\nzèbre,1.5,1,\nhorse,2.25,0,\n7,-3,0,\n",
        "comment,animal,size,striped\nrare,zèbre,1.5,1\ntame,horse,2.25,0\nodd,7,-3,0\n",
        "Tier,Größe,Bemerkung,gestreift\nzèbre,1.5,nur im Zoo,WAHR\nhorse,2.25,,FALSCH\n7,-3,,0\n",
    ],
)
def test_name_column_is_detected_and_notes_are_ignored(tmp_path, text):
    table = parse_table(tmp_path, text)
    assert table.classes == ("zèbre", "horse", "7")
    assert table.values.tolist() == [[1.5, 1], [2.25, 0], [-3, 0]]


def test_numeric_class_names_are_kept_next_to_notes_column(tmp_path):
    table = parse_table(tmp_path, "digit,loops,notes\n0,1,round\n8,2,twice\n")
    assert (table.classes, table.columns) == (("0", "8"), ("loops",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("class;weight\nrobin;14,5\nmallard;1.250\n", "line 3.*'1.250', which is ambiguous"),
        ("class\tweight\nrobin\t14,5\nmallard\t1.250\n", "ambiguous. Write 1250 .* 1.2500"),
        ("class;weight\nrobin;14\nmallard;1.250\n", "ambiguous"),
        ("length,swims\n14.5,no\n58,yes\n", "no column of class names"),
        ("14,5;0\n58;1\n", "no column of class names"),
        ("swims,length\nno,14\nno,10\nyes,58\n", "no column of class names"),
        ("length,swims\n14,no\n58,yes\n", "no column of class names"),
        ("class,length,swims\nrobin,14 cm,no\nmallard,58 cm,yes\n", "cannot read '14 cm'"),
        ("class,length,colour\nrobin,14,red\nmallard,58,green\n", "cannot read 'red'"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        parse_table(tmp_path, text).get_row_indices(["robin"])


@pytest.mark.parametrize("text", ["a,1.250\nb,2\n", "a\t1.250\nb\t2\n", "a;1.250\nb;0.5\n"])
def test_three_decimals_are_parsed_when_point_is_decimal_separator(tmp_path, text):
    assert parse_table(tmp_path, text).values[0, 0] == 1.25


def test_space_separated_thousands_and_full_width_digits_are_parsed(tmp_path):
    text = "a;1\u00a0250,5\nb;\uff11\uff14\uff0e\uff15\n"
    assert parse_table(tmp_path, text).values.tolist() == [[1250.5], [14.5]]
