from datetime import timedelta

import pytest

from kvcluster._core.settings.config import Config, load_config
from kvcluster._core.settings.durations import parse_duration
from kvcluster._core.settings.sizes import format_size, parse_size

TOML = 'name = "prod"\nmemory_bytes = "8GiB"\nshm_path = "/mnt/données"\n\n[groups.chat]\nquota_bytes = "1.5GB"\n'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4096", 4096),
        ("1e9", 10**9),
        ("1_000", 1000),
        ("8GiB", 8 << 30),
        ("8gi", 8 << 30),
        (" 1.5\u00a0GB ", 1_500_000_000),
    ],
)
def test_sizes(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize("text", ["", "GiB", "-1", "1,5GiB", "1,024", "1.5", "8 GiBs", "1.000", "nan"])
def test_what_is_not_clearly_a_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        parse_size(text)


@pytest.mark.parametrize("num_bytes", [0, 1023, 1024, 3 << 19, 1 << 40])
def test_a_printed_size_reads_back(num_bytes):
    assert parse_size(format_size(num_bytes)) == num_bytes


@pytest.mark.parametrize(
    ("text", "expected_s"),
    [("90", 90), ("0.250", 0.25), ("250ms", 0.25), ("1H", 3600), ("1h30m", 5400), (" 2 days", 172800), ("1.500s", 1.5)],
)
def test_durations(text, expected_s):
    assert parse_duration(text) == expected_s


@pytest.mark.parametrize("text", ["", "h", "-1h", "1,5h", "3.600", "1M", "1h30", "1:30", "1y", "1e999", "nan"])
def test_what_is_not_clearly_a_duration_is_refused(text):
    with pytest.raises(ValueError, match="write"):
        parse_duration(text)


@pytest.fixture(params=["file", "variable", "flag"])
def typed(request, tmp_path, monkeypatch):
    """Load one setting that is given as TOML's `value`, from each source of text in turn."""

    def typed(name, value):
        if request.param == "flag":
            return load_config(**{name: value.strip('"')})
        if request.param == "variable":
            monkeypatch.setenv(f"KVCLUSTER_{name.upper()}", value.strip('"'))
            return load_config()
        (tmp_path / "c.toml").write_text(f"{name} = {value}")
        return load_config(tmp_path / "c.toml")

    return typed


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("policy", '"LRU"', "lru"),
        ("forget_pool_after_s", '"1h"', 3600),
        ("cold_start_wait_s", "0.5", 0.5),
        ("max_blocks", "100_000", 100_000),
        ("max_blocks", "1e6", 10**6),
        ("num_managers", "3.0", 3),
        ("memory_bytes", "8.5e9", 8_500_000_000),
        ("memory_bytes", "1048576", 1 << 20),
        ("memory_bytes", '"8KiB"', 8192),
        ("events_bytes", "262144", 1 << 18),
        ("max_blocks", "10e6", 10**7),
        ("max_blocks", "2_500e3", 2_500_000),
    ],
)
def test_a_typed_value_means_the_same_in_every_source(typed, name, value, expected):
    assert getattr(typed(name, value), name) == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("disk_bytes", "250", "add a unit"),
        ("memory_bytes", '"2KiB"', "4096"),
        ("events_bytes", "0", "65536"),
        ("memory_bytes", "8192", "add a unit"),
        ("events_bytes", "500", "65536"),
        ("memory_bytes", "8.000", "not a whole number"),
        ("max_blocks", "100.000", "not clearly a whole number"),
        ("pool_port", "7.000", "not clearly a whole number"),
        ("forget_instance_after_s", "86.400", "may be 86400 or 86.4 seconds"),
        ("events_path", '"$HOME/events"', "not a local path"),
        ("events_path", '"s3://bucket"', "not a local path"),
    ],
)
def test_a_typed_value_that_cannot_be_meant_is_refused(typed, name, value, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        typed(name, value)


def test_the_numbers_in_tables_are_read_as_typed(monkeypatch):
    monkeypatch.setenv("KVCLUSTER_EVENT_SINKS", '{"a:B": {"max_blocks": 1.000}}')
    monkeypatch.setenv("KVCLUSTER_GROUPS", '{"chat": {"quota_bytes": 2e9, "key_hash": "SHA256"}}')
    config = load_config()
    assert config.groups["chat"].quota_bytes == 2 * 10**9
    assert [(type(value), value) for value in config.event_sinks["a:B"].values()] == [(float, 1.0)]
    monkeypatch.setenv("KVCLUSTER_GROUPS", '{"chat": {"quota_bytes": 2000}}')
    with pytest.raises(ValueError, match=r"groups\.chat\.quota_bytes: .*add a unit"):
        load_config()


@pytest.mark.parametrize(
    "settings",
    [
        {"disk_path": "/d", "disk_bytes": 250},
        {"disk_path": "/d", "disk_bytes": 2000},
        {"groups": {"chat": {"quota_bytes": 20}}},
        {"max_blocks": 100.000},
    ],
)
def test_a_programs_value_that_cannot_be_meant_is_refused(settings):
    with pytest.raises(ValueError, match=r"add a unit|not clearly"):
        Config(**settings)


def test_a_program_may_compute_its_values():
    config = Config(memory_bytes=2 * 4096, max_blocks=1e6, cold_start_wait_s=timedelta(minutes=1))
    assert (config.memory_bytes, config.max_blocks, config.cold_start_wait_s) == (8192, 10**6, 60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "c.toml"
    path.write_bytes(TOML.replace("\n", newline).encode(encoding))
    groups = {"chat": {"quota_bytes": 1_500_000_000}}
    assert load_config(path) == Config(name="prod", memory_bytes=8 << 30, shm_path="/mnt/données", groups=groups)


def test_keywords_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    path = tmp_path / "c.toml"
    path.write_text(TOML, encoding="utf-8")
    monkeypatch.setenv("KVCLUSTER_NAME", "from-env")
    monkeypatch.setenv("KVCLUSTER_MEMORY_BYTES", "1MiB")
    monkeypatch.setenv("KVCLUSTER_NODE_SELECTOR", '{"tier": "gpu"}')
    monkeypatch.setenv("KVCLUSTER_VERSION", "0.1.0")
    monkeypatch.setenv("KVCLUSTER_METRICS_PORT", "tcp://10.96.0.7:9479")  # From a Service in Kubernetes.
    config = load_config(path, name="from-keyword")
    assert (config.name, config.memory_bytes, config.node_selector) == ("from-keyword", 1 << 20, {"tier": "gpu"})
    assert config.model_fields_set == {"name", "memory_bytes", "node_selector", "shm_path", "groups"}
    assert load_config(Config(num_managers=3)).model_dump(exclude_unset=True) == {"num_managers": 3}


def test_a_variable_takes_what_its_flag_takes(monkeypatch):
    monkeypatch.setenv("KVCLUSTER_NODE_SELECTOR", "tier=gpu, zone=a")
    assert load_config().node_selector == {"tier": "gpu", "zone": "a"}
    monkeypatch.setenv("KVCLUSTER_NODE_SELECTOR", "gpu")
    with pytest.raises(ValueError, match="KVCLUSTER_NODE_SELECTOR takes KEY=VALUE"):
        load_config()


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost"])
def test_a_gateway_on_loopback_needs_no_shared_folder(host):
    assert Config(gateway=True, gateway_host=host).shared_files_path is None


def test_ports_that_may_be_equal():
    assert Config(gateway=True, rpc_port=7000, admin_rpc_port=7000, http_port=0, admin_http_port=0).gateway
    assert Config(pool_port=6381).pool_port == Config().rpc_port


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"memory_byte = 1", "did you mean 'memory_bytes'"),
        (b"memory_bytes = true", "not a size"),
        (b"memory_bytes = 8GiB", "line 1.*8GiB"),
        (b'name = "unclosed', "unclosed"),
        ('\nname =\u00a0"a"'.encode(), r"line 2.*\\xa0"),
        (b'name = "../up"', "letters, digits"),
        (b'disk_path = "/d"', "set both or neither"),
        (b"pool_port = 9479", "pool_port and metrics_port are both 9479"),
        (b"manager_port = 9478", r"metrics_port and manager_port \+ 1 are both 9479"),
        (b"manager_port = 65535", "65536, which is no port"),
        (b"gateway = true\nhttp_port = 6381", "rpc_port and http_port are both 6381"),
        (b'shared_files_path = "/a#b"', "goes into URIs"),
        (b'shared_files_path = "/home/me@corp"', "goes into URIs"),
        (b'gateway = true\ngateway_host = "0.0.0.0"', "on 0.0.0.0 needs shared_files_path"),
        (b'gateway = true\ngateway_host = "head"', "on head needs shared_files_path"),
        (b"metrics_port = true", "metrics_port: True is not a number"),
        (b"forget_pool_after_s = true", "not a number"),
        (b"groups.chat.secret_version = true", "not a number"),
        (b"version = 2", "version"),
        (b"cold_start_wait_s = nan", "cold_start_wait_s"),
        ('shm_path = "é"'.encode("latin-1"), "save it as UTF-8"),
        ('name = "a"'.encode("utf-16-le"), "save it as UTF-8"),
        ('name = "a"'.encode("utf-32"), "save it as UTF-8"),
        pytest.param(b"#" * (2 << 20), "larger than", id="huge"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    path = tmp_path / "c.toml"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause) as raised:
        load_config(path)
    assert "\n" not in str(raised.value)
