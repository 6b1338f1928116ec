import inspect

import click
import pytest
from click.testing import CliRunner

import mqcluster
from mqcluster.cli.commands.join import join
from mqcluster.cli.config.option import configurable
from mqcluster.cli.options import setting

FILE = """\
# Brökér one
listen = "127.0.0.1:9401"
peers = [
    "127.0.0.1:9401",
    "127.0.0.1:9402",
]
data_dir = "data"
retention = "48h"  # two days
retention-size = 1_073_741_824
delete-hours = [14, 2]
delay-levels = ["1s", "2d"]
auto-create-topics = false
transaction-check-max = 3
"""


def test_each_kind_of_value_is_read_as_its_flag_reads_it(configure, tmp_path):
    from_file = configure("a.toml", FILE).settings
    flags = ["--listen=127.0.0.1:9401", "--peers=127.0.0.1:9401,127.0.0.1:9402", f"--data-dir={tmp_path}/data"]
    flags += ["--retention=2d", "--retention-size=1GiB", "--delete-hours=2,14", "--delay-levels=1s 2d"]
    flags += ["--no-auto-create-topics", "--transaction-check-max=3"]
    assert from_file == configure("empty.toml", "", *flags).settings
    assert (from_file["retention"], from_file["delay_levels"]) == (48 * 3600, (1, 2 * 86400))


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        f"\ufeff# 订单\n{FILE}".encode("utf-16-be"),
        FILE.encode("utf-32"),
        FILE.encode("cp1252"),
        FILE.replace("retention", "RETENTION").replace("\n", " \n\n\t").encode(),
    ],
    ids=["windows", "cr", "utf-16", "utf-16-be", "utf-32", "cp1252", "case-and-spaces"],
)
def test_a_file_reads_the_same_however_it_was_saved(configure, saved):
    assert configure("A.TOML", saved).settings == configure("a.toml", FILE).settings is not None


def test_flags_beat_variables_which_beat_the_file(configure):
    file = 'retention = "1s"\ndedup-window = "1s"\ntransaction-timeout = "1s"\nauto-create-topics = false'
    variables = {"MQCLUSTER_RETENTION": "2s", "MQCLUSTER_DEDUP_WINDOW": "2s"}
    got = configure("a.toml", file, "--retention=72h", "--auto-create-topics", **variables).settings
    assert (got["retention"], got["dedup_window"], got["transaction_timeout"]) == (72 * 3600, 2, 1)
    assert got["auto_create_topics"] is True


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('retension = "1h"', "retension: unknown key. Did you mean retention?"),
        ('"zzz" = 1', "zzz: unknown key. The keys are listen, "),
        ('config = "b.toml"', "config: unknown key"),
        ("stop-with-stdin = true", "stop-with-stdin: unknown key"),
        ("[broker]\nretention = '1h'", "broker: the file has no tables"),
        ("retention = 72", "retention: '72' is not a duration"),
        ("retention = 72h", "retention: not valid TOML"),
        ("retention = [", "retention: not valid TOML"),
        ("retention = 0", "retention: a retention of zero"),
        ("retention = 2030-01-01", "retention: datetime.date(2030, 1, 1) is the wrong kind"),
        ("broker-group = true", "broker-group: True is the wrong kind"),
        ("data-dir = ''", "data-dir: '' is not a path"),
        ('data-dir = "a\\u0000"', "data-dir: 'a\\x00' is not a path"),
        ("delete-hours = [24]", "delete-hours: '24' is not a list of hours"),
        ("delay-levels = []", "delay-levels: the delay levels must be"),
        ("max-body-size = '1GiB'", "max-body-size: the body limit cannot be"),
        ("election-timeout = '1m'", "election-timeout: the election timeout cannot be 60 s"),
        ("transaction-check-max = 256", "transaction-check-max: a transaction cannot get"),
        ("auto-create-topics = 'perhaps'", "auto-create-topics: 'perhaps' is not a valid boolean"),
        ("log-format = 'xml'", "log-format: 'xml' is not one of"),
        ("min_free = '2g'", "min_free: line 2 sets this too"),
    ],
)
def test_a_mistake_is_an_error_with_its_key_and_line(configure, line, said):
    result = configure("a.toml", f"# retention = '1h'\nmin-free = '1g'\n{line}\n", "--retention=1h")
    assert (result.status, result.settings) == (2, None)
    assert f"a.toml, line 3: {said}" in result.said


@pytest.mark.parametrize(
    ("content", "said"),
    [("#" * 300_000, "over the limit"), ("a = " + "[" * 5000, "nested too deep"), (b"\xff\xfea", "not text")],
    ids=["huge", "deep", "cut"],
)
def test_what_is_no_configuration_is_refused(configure, content, said):
    result = configure("a.toml", content)
    assert result.status == 2 and said in result.said


def test_a_missing_file_is_an_error(tmp_path):
    result = CliRunner().invoke(join, env={"MQCLUSTER_CONFIG": str(tmp_path / "none.toml")})
    assert result.exit_code == 2 and "cannot read" in result.stderr


def test_any_command_gets_a_key_for_each_of_its_settings(tmp_path, root_logger):
    @click.command()
    @setting("--new-flag", is_flag=True)
    @setting("--colour", "colours", multiple=True)
    @configurable()
    def command(new_flag, colours):
        click.echo((new_flag, colours))

    (tmp_path / "any.conf").write_text("new-flag = true\ncolour = ['red', 'blue']")
    result = CliRunner().invoke(command, ["--config", str(tmp_path / "any.conf")])
    assert result.stdout == "(True, ('red', 'blue'))\n"


def test_join_and_embed_have_the_same_defaults(configure):
    settings, parameters = configure("a.toml", "").settings, inspect.signature(mqcluster.embed).parameters
    shared = settings.keys() & parameters.keys() - {"data_dir"}
    assert "retention" in shared
    assert {name: settings[name] for name in shared} == {name: parameters[name].default for name in shared}
