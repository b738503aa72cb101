"""Start-up for programs that build a `tf.Graph` and run it in a `tf.compat.v1.Session`."""

from mirrorflow.v1.broadcast import BroadcastGlobalVariablesHook, broadcast_global_variables
from mirrorflow.v1.initialization import wait_for_variable_initialization
from mirrorflow.v1.session_manager import SessionManager

__all__ = [
    "BroadcastGlobalVariablesHook",
    "SessionManager",
    "broadcast_global_variables",
    "wait_for_variable_initialization",
]
