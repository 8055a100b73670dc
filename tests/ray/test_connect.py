import os
import subprocess
import sys

import pytest

import kvcluster
from kvcluster._connect import _find_secret


def test_importing_kvcluster_loads_neither_ray_nor_torch():
    code = "import sys, kvcluster; print({'ray', 'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_ray_is_imported_before_any_calls_deadline_starts():
    code = "import sys, kvcluster; kvcluster.connect(); print(hasattr(sys.modules.get('ray'), 'init'))"
    variables = os.environ | {"RAY_ADDRESS": "127.0.0.1:1"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=variables).strip() == "True"


BESIDE_A_LASTING_RAY = """
import sys, kvcluster
from kvcluster._ray.private_ray import control
from kvcluster._ray import discovery
control.ask = lambda *_, **__: [["127.0.0.1:1"], "a secret"]
discovery.rays_of_drivers = lambda: discovery.Rays([], sys.argv[1:])
kvcluster.connect()
print("ray" in sys.modules)
"""


@pytest.mark.parametrize("parents_rays", [[], ["127.0.0.1:1"]])
def test_a_lasting_ray_spares_the_import_unless_a_parents_own_ray_is_asked_first(parents_rays):
    printed = subprocess.check_output([sys.executable, "-c", BESIDE_A_LASTING_RAY, *parents_rays], text=True)
    assert printed.strip() == str(bool(parents_rays))


@pytest.mark.parametrize("address", ["", ",", "localhost", ":1", "localhost:0", "localhost:x", "http://localhost:1"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        kvcluster.connect(address=address, secret="s")


@pytest.mark.parametrize("host", ["head..svc", ".", "a" * 64, "a\0b", "\udc80"])
def test_a_host_that_cannot_be_looked_up_is_refused(host):
    with pytest.raises(ValueError, match="HOST:PORT"):
        kvcluster.connect(address=f"{host}:1", secret="s")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "127.0.0.1:1"}, "KVCLUSTER_SECRET"),
        ({"address": "127.0.0.1:1", "name": "a", "secret": "s"}, "not both"),
        ({"secret": "s"}, "goes with an address"),
        ({"name": "127.0.0.1:1"}, "letters, digits"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        kvcluster.connect(**arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding):
    (tmp_path / "secret").write_bytes("\r\n abc123\u00a0\r\n".encode(encoding))
    monkeypatch.setenv("KVCLUSTER_SECRET_FILE", str(tmp_path / "secret"))
    assert _find_secret(None) == "abc123"


@pytest.mark.parametrize("content", ["", "export KVCLUSTER_SECRET=abc123"])
def test_a_secret_file_with_anything_else_is_refused_unprinted(tmp_path, monkeypatch, content):
    (tmp_path / "secret").write_text(content)
    monkeypatch.setenv("KVCLUSTER_SECRET_FILE", str(tmp_path / "secret"))
    with pytest.raises(ValueError, match="nothing else") as raised:
        kvcluster.connect(address="127.0.0.1:1")
    assert "abc123" not in str(raised.value)
