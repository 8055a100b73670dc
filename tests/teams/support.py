"""Two teams on a cluster in this process."""

import contextlib
import secrets

import numpy as np

from kvcluster import GroupConfig, Stub
from kvcluster._client.admin.admin import Admin
from kvcluster._core.records import ROW
from kvcluster._protocol import messages as m
from tests.harness import blocks_for
from tests.net.support import ask, dial

BLOCK_BYTES = 4096


class Team:
    """A new group, and a `Cache` that has only that group's secret."""

    def __init__(self, cluster, instance_id="llama", **options):
        self.cluster, self.group = cluster, f"team-{secrets.token_hex(4)}"
        cluster.admin.set_group(self.group, GroupConfig())
        self.use(cluster.admin.group_secret(self.group), instance_id, **options)

    def use(self, secret, instance_id="llama", **options):
        self.secret, self.listed_id = secret, f"{self.group}/{instance_id}"
        self.stub = Stub(self.cluster.addresses, secret, timeout_s=20)
        self.admin = Admin(self.stub.shared_session)
        self.cache = self.cluster.cache(instance_id, **{"stub": self.stub, "shared_memory": False} | options)

    @property
    def uid(self):
        return self.cache._link.registration.uid

    def blocks(self, keys, num_bytes=BLOCK_BYTES):
        """They differ between teams."""
        return blocks_for(np.asarray(keys) + int(self.group[5:], 16), num_bytes)

    def put(self, keys):
        assert self.cache.put(keys, self.blocks(keys)).num_failed == 0

    def num_readable(self, keys):
        out = np.zeros((len(keys), BLOCK_BYTES), np.uint8)
        num_hits = self.cache.get(keys, out)
        assert (out[:num_hits] == self.blocks(keys)[:num_hits]).all()
        return num_hits

    def ask_leader(self, request):
        with dial(self.cluster.status().leader.address, self.secret) as connection:
            return ask(connection, request)

    def rows_of(self, keys):
        query = m.Query(uid=self.uid, keys=m.blob(np.array(keys)), query_type=2, specs=[0])
        return np.frombuffer(self.ask_leader(query).rows, ROW)

    def start_write(self, keys, write_id=None):
        request = m.StartWrite(
            uid=self.uid, keys=m.blob(np.array(keys)), write_id=write_id or secrets.token_hex(), timeout_s=600
        )
        return np.frombuffer(self.ask_leader(request).rows, ROW)

    def dial_pool(self) -> contextlib.closing:
        return dial(self.cluster.pools[0].address, self.secret)
