"""Reading rows from files: formats, encodings, folders and globs."""

import datetime
import decimal
import json
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlray import UserError
from rlray.config import DatasetConfig
from rlray.tasks.dataset import DatasetTasks
from rlray.tasks.readers import read_rows, source_files

ROWS = [{"prompt": 'Café, "noir"\nà deux', "answer": "007"}, {"prompt": "a\u2028b; c", "answer": "1,200"}]
BODY = '"Café, ""noir""\nà deux",007\na\u2028b; c,"1,200"\n'
CSV = "prompt,answer\n" + BODY
SEMICOLONS = 'prompt;answer\n"Café, ""noir""\nà deux";007\n"a\u2028b; c";1,200\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def values(source):
    return [row.values for row in read_rows(str(source), "prompt")]


@pytest.fixture
def save(tmp_path):
    def save(name, content=JSONL):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r").rstrip()),
        ("a.csv", SEMICOLONS),
        ("a.csv", CSV.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.csv", "sep=;\n" + SEMICOLONS + ";\n;\n"),
        ("a.tsv", 'prompt\tanswer\n"Café, ""noir""\nà deux"\t007\na\u2028b; c\t1,200\n'),
        ("a.csv", '\n"My" sums\n,\n' + CSV + "\n  \n"),
        ("a.csv", "Prompt,\n" + CSV),
        ("a.csv", " Prompt ,ANSWER\xa0\n" + BODY),
        ("a.csv", 'prompt, answer,\n"Café, ""noir""\nà deux", 007 ,\na\u2028b; c, "1,200"\n'),
        ("a.csv", ',prompt,answer\n0,"Café, ""noir""\nà deux",007\n1,a\u2028b; c,"1,200"\n'),
        ("a.csv", CSV.replace("007\n", "007\nprompt,answer\n")),
        ("a.jsonl", JSONL),
        ("a.ndjson", "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", JSONL),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(save, name, content):
    assert values(save(name, content)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt\ncafé".encode("cp1252"), "Windows-1252. Save it as UTF-8"),
        ("a.csv", "prompt,answer\na,1\nb,1,200\n", "row 3 should have 2 cells like the header, but has 3"),
        ("a.csv", "prompt,answer,note\nb,1,200,\n", "row 2 should have 3 cells"),
        ("a.csv", "prompt,answer\na\n", "row 2 should have 2 cells"),
        ("a.csv", "prompt\nOne, two\n", "row 2 .* needs double quotes"),
        ("a.csv", "prompt,answer,\nb,1,200\n", "row 2 has a value in a column that has no name"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "row 3 has a stray double quote"),
        ("a.tsv", 'prompt\tanswer\n"Hi" she said\t1\n', "row 2 has a stray double quote"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "row 1: the column 'answer' is repeated"),
        ("a.csv", "Sums\nquestion;answer\na;1\n", r"no column 'prompt'. Its header seems to be \['question', 'ans"),
        ("a.csv", "text,kind\na,prompt\nb,reply\n", "row 1 looks like the header"),
        ("a.csv", "prompt,answer,level\na,1,1\nTotal,,1\n", "row 3 looks like a row of totals"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "row 3 is not JSON"),
        ("a.jsonl", "```json\n" + JSONL, "row 1 is not JSON.*```json"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "row 1 is not JSON.*escape"),
        ("a.json", '[{"prompt": "a"},\n"b"]', "row 2 is not a JSON object"),
        ("a.json", '[{"prompt": "a"},\n]', "trailing comma at line 2"),
        ("a.parquet", JSONL, "not readable as Parquet"),
        ("a.xlsx", "PK", "should be a JSONL, JSON, CSV, TSV or Parquet file"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(save, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        values(save(name, content))


def test_the_header_is_the_first_line_with_text_if_no_column_is_needed(save):
    assert [row.values for row in read_rows(str(save("a.csv", "\n\n" + SEMICOLONS)), None)] == ROWS


def test_rows_of_a_table_are_numbered_as_a_spreadsheet_shows_them(save):
    assert [row.number for row in read_rows(str(save("a.csv", "Sums\n\n" + CSV)), "prompt")] == [4, 5]


def test_a_cell_may_be_long_and_keeps_its_spaces_if_it_has_several_lines(save):
    code = "  x = 1\n" * 20_000 + " "
    assert values(save("a.csv", f'prompt\n"{code}"\n')) == [{"prompt": code}]


def test_parquet_values_become_json_values(tmp_path):
    day, price = datetime.date(2025, 1, 31), decimal.Decimal("1.50")
    table = {
        "prompt": pa.array(["p"]).dictionary_encode(),
        "day": [day],
        "time": pa.array([1], pa.timestamp("ns")),
        "nested": [{"prices": [price], "days": [{"day": day}], "raw": [b"007", b"\xff"]}],
        "map": pa.array([[("a", price)]], pa.map_(pa.string(), pa.decimal128(3, 2))),
        "id": pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
        "pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        "wait": pa.array([90], pa.duration("s")),
        "nothing": [None],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == [
        {
            "prompt": "p",
            "day": "2025-01-31",
            "time": "1970-01-01 00:00:00.000000001",
            "nested": {"prices": ["1.50"], "days": [{"day": "2025-01-31"}], "raw": ["007", {"base64": "/w=="}]},
            "map": {"a": "1.50"},
            "id": str(uuid.UUID(int=1)),
            "pair": [1, 2],
            "wait": "90",
            "nothing": None,
        }
    ]


@pytest.mark.parametrize(("own", "answer"), [({}, "072"), ({"answer": "own"}, "own")])
def test_the_layout_of_verl_loads_as_it_is_and_has_an_answer(tmp_path, own, answer):
    prompt = [{"role": "user", "content": "How many?"}]
    others = {"data_source": "gsm8k", "reward_model": {"style": "rule", "ground_truth": "072"}, "extra_info": {"i": 0}}
    pq.write_table(pa.Table.from_pylist([{"prompt": prompt} | others | own]), tmp_path / "a.parquet")
    task = DatasetTasks(DatasetConfig(path=tmp_path / "a.parquet", reward="a:b"), 0).task_at(0)
    assert (task.prompt, task.payload) == (prompt, others | {"answer": answer})


def test_a_folder_gives_its_data_files_in_the_order_of_their_names(save, tmp_path):
    files = [save(f"set [1]/{name}", json.dumps(ROWS[0], indent=1)) for name in ("a/1.json", "b.json", "c.JSON")]
    for name in ("README.md", ".cache/x.json", "_manifest.json"):
        save(f"set [1]/{name}")
    assert source_files(str(tmp_path / "set [1]")) == files
    assert values(tmp_path / "set [1]") == [ROWS[0]] * 3


def test_a_glob_gives_what_it_matches_unless_a_file_has_that_very_name(save, tmp_path):
    files = [save("a/train-1.csv", CSV), save("train-2.jsonl"), save("test[1].jsonl"), save("test1.jsonl")]
    assert source_files(f"{tmp_path}/**/train-*") == files[:2]
    assert values(f"{tmp_path}/**/train-*") == ROWS * 2
    assert source_files(str(files[2])) == [files[2]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["set/train.jsonl", "set/test.jsonl"], "holds train and test files"),
        (["set/a.jsonl", "set/a.csv"], "holds .csv and .jsonl files"),
        (["set/notes.txt"], "holds no JSONL"),
        ([], "there is no file"),
    ],
)
def test_a_folder_that_is_not_one_dataset_is_refused(save, tmp_path, names, message):
    for name in names:
        save(name)
    with pytest.raises(UserError, match=message):
        source_files(str(tmp_path / "set"))
