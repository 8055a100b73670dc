"""A manager with the plug-in for shared files. This is the one that a cluster runs."""

from kvcluster._core.run import Node, Run, Store
from kvcluster._core.settings.config import Config
from kvcluster._manager import service
from kvcluster._manager.consensus import state_log
from kvcluster._tair.leader.plugin import shared_files
from kvcluster._tair.storage.claims import release_storages, wait_for_preset_storage


def compile_kernels(_: Config) -> None:
    """Compile ahead of a manager's start. Shared files use the same kernels as pools do."""
    service.compile_kernels()


class ManagerWithFiles(service.ManagerService):
    def __init__(self, run: Run, gcs: Store, node: Node, index: int) -> None:
        compile_kernels(run.config)
        # A run that served before it could read the last one's registry would lose that run's blocks.
        if run.config.gateway and state_log.is_empty(gcs):
            wait_for_preset_storage(run.config, run.run_id)
        self._run = run
        super().__init__(run, gcs, node, index, shared_files)

    def stop(self, is_run_over: bool = False) -> None:
        super().stop()
        if is_run_over:
            release_storages(self._run.config, self._run.run_id, self._manager.state.files.storages.values())
