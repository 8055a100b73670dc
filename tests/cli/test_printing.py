import re

from kvcluster._cli.printing import print_status
from tests.harness import LocalCluster


def test_a_pools_memory_is_not_its_capacity_with_the_disk(tmp_path, capsys):
    with LocalCluster(memory_bytes="1MiB", disk_path=str(tmp_path), disk_bytes="4MiB") as cluster:
        print_status(cluster.status())
    header, row = (re.split(" {2,}", line) for line in capsys.readouterr().out.split("\n\n")[2].splitlines())
    pool = dict(zip(header, row, strict=True))
    assert (pool["MEMORY"], pool["DISK USED"]) == ("1 MiB", "0 B / 4 MiB")
