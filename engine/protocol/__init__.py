"""Every message between the frontend, the core and the workers."""

from ...kernels.formats import BLOCK_SIZE
from .common import (
    EncoderItem,
    Fault,
    FinishReason,
    MediaSpan,
    Message,
    Sample,
    Sampling,
)
from .requests import Admitted, Cancel, Output, Outputs, Ping, Preempted, Scheduled, Stats, Submit
from .startup import (
    Allocate,
    Device,
    Join,
    Limits,
    Load,
    Loaded,
    Progress,
    Ready,
    Start,
    Vocabulary,
)
from .steps import MAX_PLANS_IN_FLIGHT, Chunk, Encode, NewRow, Plan, StepResult

ToCore = Start | Submit | Cancel | Ping
FromCore = Ready | Progress | Scheduled | Outputs
ToWorker = Join | Load | Allocate | Plan
FromWorker = Device | Loaded | Progress | StepResult

__all__ = [
    "BLOCK_SIZE",
    "MAX_PLANS_IN_FLIGHT",
    "Admitted",
    "Allocate",
    "Cancel",
    "Chunk",
    "Device",
    "Encode",
    "EncoderItem",
    "Fault",
    "FinishReason",
    "FromCore",
    "FromWorker",
    "Join",
    "Limits",
    "Load",
    "Loaded",
    "MediaSpan",
    "Message",
    "NewRow",
    "Output",
    "Outputs",
    "Ping",
    "Plan",
    "Preempted",
    "Progress",
    "Ready",
    "Sample",
    "Sampling",
    "Scheduled",
    "Start",
    "Stats",
    "StepResult",
    "Submit",
    "ToCore",
    "ToWorker",
    "Vocabulary",
]
