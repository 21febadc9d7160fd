"""Immutable records, and their JSON."""

from nbgpu.model.finding import FINDING_MIME_TYPE, Action, ActionType, Confidence, Evidence, Finding, Kind
from nbgpu.model.held import Category, Held
from nbgpu.model.oom import OomEvidence
from nbgpu.model.record import Record
from nbgpu.model.snapshot import Device, Host, Kernel, Process, ProcessId, Restart, Snapshot
from nbgpu.model.usage import DEFAULT_SOURCE, CardShare, Cell, CellUse, InForce, Pool, Settings

__all__ = [
    "DEFAULT_SOURCE",
    "FINDING_MIME_TYPE",
    "Action",
    "ActionType",
    "CardShare",
    "Category",
    "Cell",
    "CellUse",
    "Confidence",
    "Device",
    "Evidence",
    "Finding",
    "Held",
    "Host",
    "InForce",
    "Kernel",
    "Kind",
    "OomEvidence",
    "Pool",
    "Process",
    "ProcessId",
    "Record",
    "Restart",
    "Settings",
    "Snapshot",
]
