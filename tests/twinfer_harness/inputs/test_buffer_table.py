import pytest

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBlock
from twinfer_harness.inputs.buffer_table import read_table

HEADER = "id,lower,upper,size\n"
PLAIN = HEADER + "a,0,3,1024\né,2,5,64\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "buffers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read


FORMS = {
    "plain": PLAIN,
    **{f"separator {mark!r}": PLAIN.replace(",", mark) for mark in [";", "\t", "|", "  ", " , "]},
    **{f"line end {end!r}": PLAIN.replace("\n", end) for end in ["\r\n", "\r", "\n\n", "\n,,,\n"]},
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "case, order and extra columns": "Size,note,UPPER,Lower,ID\n1024,x,3,0,a\n64,,5,2,é",
    "quotes": '"id";"lower";"upper";"size"\n"a";"0";"3";"1024"\n"é";"2";"5";"64"\n',
    "title": "Buffers, by id, with size\n\n" + PLAIN.replace(",", ";"),
    "comments": "# made by a script\n" + PLAIN + "# b,0,1,8\n#end\n",
    "fence": "```csv\n" + PLAIN + "```\n",
    "repeated header": PLAIN.replace("é", HEADER + "é"),
    "total": PLAIN + "Total,2,8,1088\n",
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_same_inclusive_blocks(read, content):
    table = read(content)
    assert table.ids == ["a", "é"]
    assert table.blocks == [MemBlock(0, 2, 1024, index=0), MemBlock(2, 4, 64, index=1)]


@pytest.mark.parametrize(
    "cell",
    ["+1048576", "1048576.0", "1048576,00", "1,048,576", "1.048.576,0", "1 048 576", "0x100000"],
)
def test_spellings_of_a_whole_number(read, cell):
    assert read(f'{HEADER}a,0,1,"{cell}"').blocks[0].mem_size == 1048576


def test_a_buffer_that_is_never_live_takes_no_bytes(read):
    assert read(HEADER + "a,4,4,100").blocks == [MemBlock(4, 4, 0)]


def test_a_buffer_may_be_called_total(read):
    assert read(PLAIN + "total,0,1,8").ids == ["a", "é", "total"]


def test_a_header_alone_is_an_empty_table(read):
    table = read(HEADER)
    assert (table.blocks, table.with_offsets([])) == ([], "id,lower,upper,size,offset\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n" + PLAIN + "\nb,0,1,-8", "row 6: the size is negative, -8"),
        (PLAIN + "b,5,4,8", "row 4: the interval is reversed: upper, 4, is below lower, 5"),
        (HEADER + "b,0,1.5,8", r"row 2: upper '1\.5' is not an integer"),
        (HEADER + "b,NaN,1,8", "row 2: lower 'NaN' is not an integer"),
        (HEADER + "b,0,1,4 KB", "row 2: size '4 KB' is not an integer"),
        (HEADER + "b,0,1,1.000", r"row 2: size '1\.000' is ambiguous"),
        (HEADER + 'b,0,1,"1,024"', "row 2: size '1,024' is ambiguous"),
        (HEADER + "b,0,1,1,024", "row 2: it has 5 cells but the header has 4"),
        (HEADER + "b,0,1", "row 2: size is empty"),
        ('id,lower,upper,size,note\na,0,1,8,"open\nb,0,1,8,', "row 2: a quote is never closed"),
        ("title\nid;lower;size\na;0;8", "row 2: missing column 'upper'"),
        ("id,lower,upper,size,Size\n", "row 1: there is more than one column 'size'"),
        ("a,0,1,8\n", "no header was found"),
        ("", "no header was found"),
        (bytes(range(256)), "buffers.csv: "),
        (PLAIN.encode("utf-16"), "not UTF-8 text"),
        (PLAIN.encode("cp1252"), "not UTF-8 text"),
        (HEADER.encode("utf-16-be"), "in UTF-8 text"),
    ],
)
def test_bad_tables_are_refused_with_the_row_and_cause(read, content, message):
    with pytest.raises(ArgumentError, match=message):
        read(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"absent\.csv: cannot read the file"):
        read_table(tmp_path / "absent.csv")


def test_offsets_are_added_to_the_users_own_rows(read):
    table = read('Plan\nID;Lower;Upper;Size;Note\n007;0;3;16.0;"x;y"\n\n007;2;5;64\n')
    assert table.with_offsets([64, 0]) == (
        'Plan\nID;Lower;Upper;Size;Note;offset\n007;0;3;16.0;"x;y";64\n\n007;2;5;64;;0\n'
    )


def test_an_offset_column_is_replaced(read):
    table = read("id,Offset,lower,upper,size\na,99,0,3,16\n")
    assert table.with_offsets([5]) == "id,Offset,lower,upper,size\na,5,0,3,16\n"
