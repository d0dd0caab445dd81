"""The workers of a stage that runs in this process."""

from streamrt.pipeline._device import Replica
from streamrt.pipeline._flow import Flow
from streamrt.pipeline._host import HostWorker
from streamrt.pipeline._station import Station


def add_local_workers(flow: Flow, station: Station) -> None:
    """Give a station a replica on each of its devices, or else its threads."""
    if station.stage.devices:
        for device in station.stage.devices:
            Replica(flow, station, device)
    else:
        for _ in range(station.stage.workers):
            HostWorker(flow, station)
