import json

import numpy as np
import pytest

from everyflop.apps.federated.config import load_config
from everyflop.apps.federated.data import describe, read_dataset, read_train_and_test
from everyflop.core.errors import InputError
from tests.apps.federated.helpers import write_blobs, write_idx

CLEAN = "income,rate,city,label\n1200.5,0.25,Zürich,1\n-30,0.5,Oslo,0\n2000000,,Oslo,1\n"
ROWS = [[1200.5, 0.25, "zürich"], [-30.0, 0.5, "oslo"], [2e6, None, "oslo"]]


def read(tmp_path, content, name="table.csv", **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(str(tmp_path / name), load_config(**settings))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("cp1252"),
        "sep=;\nincome;rate;city;label\n1.200,5;0,25;Zürich;1\n-30;0,5;Oslo;0\n2.000.000;;Oslo;1\n",
        'Income ,RATE,City,Label\n"$1,200.50",25%, Zürich ,1.0\n(30),50%,OSLO,0\n"2,000,000",#N/A,Oslo,1\n',
        "Survey,,,\n,,,\n" + CLEAN + ",,,\nTotal,2001170.5,,\nSource: the registry,,,\n",
        ",income,rate,city,label,\n0,1200.5,0.25,Zürich,1,\n1,-30,0.5,Oslo,0,\n2,2E+06,,Oslo,1,\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(tmp_path, content):
    dataset = read(tmp_path, content)
    assert dataset.columns == ("income", "rate", "city")
    assert dataset.rows.tolist() == ROWS and dataset.labels.tolist() == ["1", "0", "1"]


def test_sites_encode_alike_whatever_their_order_of_columns(tmp_path):
    schema = describe(read(tmp_path, "x,city,label\n1,Oslo,a\n3,Rome,b\n"))
    site = read(tmp_path, "label,city,x\nb,Rome,4\na,Lima,\n")
    assert schema.inputs(site).tolist() == [[0, 1, 2], [0, 0, 0]]
    assert schema.targets(site).tolist() == [1, 0]
    with pytest.raises(InputError, match="label 'c'"):
        schema.targets(read(tmp_path, "x,city,label\n1,Oslo,c\n"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a table"),
        ("a,b,label\n", "no rows"),
        ("1,2,0\n3,4,1\n", "must name the columns"),
        ("a,b,label\n1,2,0\n1,2,0,9\n1,2,0\n", "line 3: 4 cells"),
        ("a,b,label\n1,2,0\n1,2,\n1,2,1\n", "line 3: the column 'label' is empty"),
        ("a,a,label\n1,2,0\n", "two columns named 'a'"),
        ("a,label\n" + "1,0\n" * 20 + "1o,1\n", "line 22: '1o'"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_mnist_is_read_with_its_own_test_set(data_dir):
    train, test = read_train_and_test(load_config(data=data_dir / "mnist"))
    assert train.rows.shape == (5000, 1, 28, 28) and train.rows.max() == 1
    assert len(test) == 10_000 and test.labels[:5].tolist() == list("72104")


def test_bad_idx_files_name_their_fault(tmp_path):
    config = load_config(data=write_blobs(tmp_path))
    labels = tmp_path / "train-labels-idx1-ubyte"
    for spoil, cause in [
        (lambda: labels.write_bytes(labels.read_bytes()[:-1]), "shorter than the 150 bytes"),
        (lambda: write_idx(labels, np.zeros(3, np.uint8)), "holds 3 labels"),
        (lambda: labels.write_bytes(b"\0\0\x08\x01\xff\xff\xff\xff"), "declares 4,294,967,295"),
        (labels.unlink, "has no labels"),
    ]:
        spoil()
        with pytest.raises(InputError, match=cause):
            read_train_and_test(config)


def test_jsonl_takes_texts_pairs_and_chats(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    records = [{"text": "a\u2028b"}, {"prompt": "1+1=", "completion": "2"}, {"messages": chat}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for content in (lines.encode("utf-8-sig"), json.dumps(records, indent=2)):
        assert read(tmp_path, content, "texts.jsonl").rows.tolist() == ["a\u2028b", "1+1=2", chat]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a"}\n{"text": }', "line 2: not valid JSON"),
        ('{"text": "a"}\n\n{"body": "b"}', "line 3: .* It has body"),
        ('{"text": 1}', "must be a string"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["syntax", "field", "type", "depth"],
)
def test_bad_jsonl_names_its_line(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, "texts.jsonl")
