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
    Shared,
    TokenRules,
)
from .requests import (
    Admitted,
    Cancel,
    Compiling,
    Event,
    Output,
    Outputs,
    Ping,
    Precedence,
    Preempted,
    PromptTokens,
    Scheduled,
    Stats,
    Submit,
)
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
from .steps import MAX_PLANS_IN_FLIGHT, Advance, Chunk, Encode, NewRow, Plan, StepResult

ToCore = Start | Submit | Cancel | Ping
FromCore = Ready | Progress | Scheduled | Outputs
ToWorker = Join | Load | Allocate | Plan
FromWorker = Device | Loaded | Progress | StepResult

__all__ = [
    "BLOCK_SIZE",
    "MAX_PLANS_IN_FLIGHT",
    "Admitted",
    "Advance",
    "Allocate",
    "Cancel",
    "Chunk",
    "Compiling",
    "Device",
    "Encode",
    "EncoderItem",
    "Event",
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
    "Precedence",
    "Preempted",
    "Progress",
    "PromptTokens",
    "Ready",
    "Sample",
    "Sampling",
    "Scheduled",
    "Shared",
    "Start",
    "Stats",
    "StepResult",
    "Submit",
    "ToCore",
    "ToWorker",
    "TokenRules",
    "Vocabulary",
]
