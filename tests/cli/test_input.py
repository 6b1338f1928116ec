"""Lines and their JSON, without a broker."""

import gzip
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mqcluster.cli.io.lines import BadInput, LineReader
from mqcluster.cli.io.templates import Template
from mqcluster.protocol.errors import InvalidRequest

BOM = b"\xef\xbb\xbf"


class Dribble(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self.step = step

    def read1(self, size):
        return super().read1(self.step)


def read(file, limit_bytes=100):
    return [pair for lines in iter(LineReader(file, limit_bytes).read, None) for pair in zip(*lines, strict=True)]


@given(
    lines=st.lists(st.sampled_from([b"", b" \t", b"a", b" b ", b"c\rd", b"\xff\x00", b"e" + BOM]), max_size=8),
    ending=st.sampled_from([b"\n", b"\r\n"]),
    bom=st.sampled_from([b"", BOM]),
    ended=st.booleans(),
    step=st.integers(1, 40),
)
def test_lines_are_the_same_however_they_are_saved_and_arrive(lines, ending, bom, ended, step):
    data = bom + ending.join(lines) + ending * ended
    assume(data.removeprefix(bom) != b"c\rd")  # which is refused
    assert read(Dribble(data, step)) == [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


@pytest.mark.parametrize("step", [1, 7, 99])
def test_the_limit_does_not_count_the_line_end_or_the_mark(step):
    assert read(Dribble(BOM + b"x" * 100 + b"\r\n", step)) == [(1, b"x" * 100)]
    with pytest.raises(BadInput, match=r"line 3: .* over the limit"):
        read(Dribble(b"a\n\n" + b"x" * 101 + b"\n", step))


@pytest.mark.parametrize("data", [b"plain\n", gzip.compress(b"a\nb\n", mtime=0)[:-10]])
def test_a_bad_gzip_file_is_refused(data):
    with pytest.raises(BadInput, match="not gzip, or is damaged"):
        read(gzip.open(io.BytesIO(data)))  # noqa: SIM115


@pytest.mark.parametrize("step", [1, 99])
@pytest.mark.parametrize("text", ["one\r\ntwo\r\n", "订单\n", "上", "1", ""])
@pytest.mark.parametrize("encoding", ["UTF-16-LE", "UTF-16-BE", "UTF-32-LE", "UTF-32-BE"])
def test_a_wide_encoding_is_refused_by_its_mark_alone(encoding, text, step):
    with pytest.raises(BadInput, match=f"iconv -f {encoding[:6]} "):
        read(Dribble(f"\ufeff{text}".encode(encoding), step))


@pytest.mark.parametrize("step", [1, 99])
@pytest.mark.parametrize(
    ("data", "remedy"), [(gzip.compress(b"a\nb\n", mtime=0), "gunzip"), (b"c\rd", "tr "), (b"a\rb\r", "tr ")]
)
def test_input_whose_lines_newlines_do_not_end_is_refused(data, remedy, step):
    with pytest.raises(BadInput, match=remedy):
        read(Dribble(data, step))


@pytest.mark.parametrize(
    "number", ["1.10", "1e3", "1E+400", "-0", "0.1234567890123456789", "NaN", pytest.param("9" * 5000, id="huge")]
)
def test_a_number_in_a_field_stays_as_it_was_written(number):
    template = Template({}, {"tag": "n", "keys": "list", "shard_key": "n"}, None, jsonl=False)
    _, arguments = template.fill(f'{{"n": {number}, "list": [{number}]}}'.encode())
    assert arguments == {"tag": number, "keys": [number], "shard_key": number}


def test_fields_become_text_and_null_means_none():
    template = Template({}, {"tag": "t", "keys": "k", "shard_key": "s"}, None, jsonl=False)
    line = b'{"t": true, "k": ["a", 2], "s": 0}'
    assert template.fill(line) == (line, {"tag": "true", "keys": ["a", "2"], "shard_key": "0"})
    assert template.fill(b'{"t": null}')[1] == {}
    with pytest.raises(InvalidRequest, match="'s' holds a list or an object"):
        template.fill(b'{"s": {}}')


def test_a_line_adds_to_the_options():
    template = Template({"tag": "x", "keys": ("a",), "properties": {"p": "1"}}, {}, None, jsonl=True)
    _, arguments = template.fill(b'{"body": "", "tag": "y", "keys": ["b"], "properties": {"q": "2"}}')
    assert arguments == {"tag": "y", "keys": ["a", "b"], "properties": {"p": "1", "q": "2"}}
    assert template.fill(b'{"body": "", "tag": null}')[1] == {"tag": "x", "keys": ("a",), "properties": {"p": "1"}}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"body": "a"', "not JSON"),
        (b'{"body": "a"} {"body": "b"}', "not JSON"),
        (b"[1]", "not a JSON object"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b'{"body": "\xe9"}', "not UTF-8"),
        (b'{"order": 1}', "--format lines"),
        (b'{"body": {"order": 1}}', "must be a JSON string"),
        (b'{"body": "a", "body_base64": "YQ=="}', "both"),
        (b'{"body_base64": "a b"}', "not base64"),
        (b'{"body": "a", "keys": "k"}', '"keys" must be a list'),
        (b'{"body": "a", "keys": [1]}', '"keys" must be a list of strings'),
        (b'{"body": "a", "properties": {"p": 1.5}}', '"properties" must be an object of strings'),
        (b'{"body": "a", "tag": 1}', '"tag" must be a string'),
        (b'{"body": 1}', "must be a JSON string"),
    ],
)
def test_a_malformed_object_is_refused_with_its_cause(line, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        Template({}, {}, None, jsonl=True).fill(line)
