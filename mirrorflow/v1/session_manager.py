"""Opens a session whose model is restored or initialized, here or by another task."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow.v1 import waiting

Path = str | os.PathLike[str]

# Where a graph that loaded a SavedModel keeps the ops that create its tables.
_SAVED_MODEL_INITIALIZERS = "saved_model_initializers"

_log = logging.getLogger("mirrorflow")


class SessionManager:
    """Takes the place of `tf.compat.v1.train.SessionManager`, also in a `Supervisor`.

    Valid outside `run`, for a graph that is built for a session.

    Args:
      local_init_op: runs in every new session, once the model is restored or initialized.
      ready_op: yields the names of what is not ready; empty when the model can be used.
      ready_for_local_init_op: like `ready_op`, for what `local_init_op` needs.
      graph: the default is the current graph.
      recovery_wait_secs: the longest pause between two polls.
      local_init_run_options: the `tf.compat.v1.RunOptions` for `local_init_op`, such as the
        `experimental.collective_graph_key` of its collective ops.
      local_init_feed_dict: the feeds for `local_init_op`.

    >>> with tf.Graph().as_default():
    ...     weight = tf.Variable(3.0)
    ...     manager = mirrorflow.v1.SessionManager()
    ...     with manager.prepare_session("", weight.initializer) as session:
    ...         print(session.run(weight))
    3.0
    """

    def __init__(
        self,
        local_init_op: Any = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        graph: tf.Graph | None = None,
        recovery_wait_secs: float = 30,
        local_init_run_options: Any = None,
        local_init_feed_dict: Any = None,
    ) -> None:
        if ready_for_local_init_op is not None and local_init_op is None:
            raise ValueError(
                "Expected a `local_init_op` to go with `ready_for_local_init_op`, received None. "
                "Pass both, or neither."
            )
        if not isinstance(local_init_run_options, tf.compat.v1.RunOptions | None):
            raise TypeError(
                "Expected a `tf.compat.v1.RunOptions` as `local_init_run_options`, received "
                f"{local_init_run_options!r}. Use the options that `Session.run` takes."
            )
        self._local_init_op = local_init_op
        self._ready_op = ready_op
        self._ready_for_local_init_op = ready_for_local_init_op
        self._graph = tf.compat.v1.get_default_graph() if graph is None else graph
        self._longest_pause_secs = recovery_wait_secs
        self._local_init_run_options = local_init_run_options
        self._local_init_feed_dict = local_init_feed_dict

    def prepare_session(
        self,
        master: str,
        init_op: Any = None,
        saver: Any = None,
        checkpoint_dir: Path | None = None,
        checkpoint_filename_with_path: Path | None = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float | None = 7200,
        config: Any = None,
        init_feed_dict: Any = None,
        init_fn: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Restores as `recover_session` does, or else runs `init_op` and then `init_fn(session)`.

        Raises:
          RuntimeError: the model is still not ready.
        """
        patience = max_wait_secs if wait_for_checkpoint else 0
        with self._opened(master, config) as session:
            restored = self._restore(
                session, saver, checkpoint_dir, checkpoint_filename_with_path, patience
            )
            if not restored:
                if init_op is None and init_fn is None and self._local_init_op is None:
                    raise RuntimeError(
                        "Expected a checkpoint, `init_op`, `init_fn` or `local_init_op` to start "
                        "the model from, received none. Pass "
                        "`init_op=tf.compat.v1.global_variables_initializer()`."
                    )
                with waiting.reported(lambda: "`init_op` and `init_fn` to finish"):
                    if init_op is not None:
                        session.run(init_op, feed_dict=init_feed_dict)
                    if init_fn is not None:
                        init_fn(session)
            lack = self._finish(session)
            if lack:
                step = "restoring the checkpoint" if restored else "initializing"
                raise RuntimeError(
                    f"Expected a ready model after {step}, but {lack}. Cover these in the saver "
                    "and `init_op`, or in `local_init_op`."
                )
            return session

    def recover_session(
        self,
        master: str,
        saver: Any = None,
        checkpoint_dir: Path | None = None,
        checkpoint_filename_with_path: Path | None = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float | None = 7200,
        config: Any = None,
    ) -> tuple[Any, bool]:
        """Restores the named checkpoint or the directory's latest, then runs `local_init_op`.

        With `wait_for_checkpoint`, waits up to `max_wait_secs` for the directory to have one.

        Returns:
          The session, and whether it was restored and is ready.
        """
        patience = max_wait_secs if wait_for_checkpoint else 0
        with self._opened(master, config) as session:
            if not self._restore(
                session, saver, checkpoint_dir, checkpoint_filename_with_path, patience
            ):
                self._initialize_locally(session)
                return session, False
            lack = self._finish(session)
            if lack:
                _log.warning("The checkpoint was restored, but %s.", lack)
            return session, not lack

    def wait_for_session(
        self, master: str, config: Any = None, max_wait_secs: float | None = math.inf
    ) -> Any:
        """Waits until another task has made the model ready, and runs `local_init_op`.

        Each poll opens a new session, so that a restart of the servers does no harm.

        Raises:
          tf.errors.DeadlineExceededError: names what is still not ready.
        """
        lack: str | None = "the session has not answered"
        with waiting.reported(lambda: f"another task to make the model ready: {lack}"):
            for _ in waiting.polls(max_wait_secs, self._longest_pause_secs):
                with self._opened(master, config) as session:
                    lack = self._finish(session)
                if not lack:
                    return session
                _close(session)
        raise tf.errors.DeadlineExceededError(
            None,
            None,
            f"Expected another task to make the model ready within {max_wait_secs} s, but {lack}. "
            "Check that the chief is running, or raise `max_wait_secs`.",
        )

    @contextlib.contextmanager
    def _opened(self, master: str, config: Any) -> Iterator[Any]:
        """A new session, which stays open unless the body fails."""
        session = tf.compat.v1.Session(master, self._graph, config)
        try:
            yield session
        except BaseException:
            _close(session)
            raise

    def _restore(
        self,
        session: Any,
        saver: Any,
        directory: Path | None,
        path: Path | None,
        patience: float | None,
    ) -> bool:
        if directory and path:
            raise ValueError(
                "Expected `checkpoint_dir` or `checkpoint_filename_with_path`, received both: "
                f"{directory!r} and {path!r}. Leave one out."
            )
        if saver is None:
            return False
        state = self._await_checkpoint(os.fspath(directory), patience) if directory else None
        path = path if state is None else state.model_checkpoint_path
        if not path:
            return False
        with waiting.reported(lambda: f"checkpoint {path} to be restored"):
            session.run(self._graph.get_collection(_SAVED_MODEL_INITIALIZERS))
            saver.restore(session, os.fspath(path))
        if state is not None:
            # The saver must know the older checkpoints in order to delete them in turn.
            saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        return True

    def _await_checkpoint(self, directory: str, patience: float | None) -> Any:
        with waiting.reported(lambda: f"a checkpoint in {directory}"):
            for _ in waiting.polls(patience, self._longest_pause_secs):
                state = tf.train.get_checkpoint_state(directory)
                if state is not None and state.model_checkpoint_path:
                    return state
        if patience:
            _log.warning("No checkpoint appeared in %s within %s s.", directory, patience)
        return None

    def _finish(self, session: Any) -> str | None:
        """Runs `local_init_op`. Returns what the model still lacks, if anything."""
        return self._initialize_locally(session) or _lack(session, self._ready_op, "ready_op")

    def _initialize_locally(self, session: Any) -> str | None:
        lack = _lack(session, self._ready_for_local_init_op, "ready_for_local_init_op")
        if not lack and self._local_init_op is not None:
            with waiting.reported(lambda: "`local_init_op`, and the peers of any collective in it"):
                session.run(
                    self._local_init_op, self._local_init_feed_dict, self._local_init_run_options
                )
        return lack


def _lack(session: Any, check: Any, argument: str) -> str | None:
    if check is None:
        return None
    try:
        with waiting.reported(lambda: f"`{argument}` to answer"):
            report = session.run(check)
    except tf.errors.FailedPreconditionError as error:
        if "uninitialized" not in error.message:
            raise
        return f"`{argument}` read an uninitialized variable: {error.message}"
    # `assert_variables_initialized` reports by failing, and yields integers when all is well.
    if report is None or np.asarray(report).dtype == np.int32:
        return None
    names = [tf.compat.as_str_any(name) for name in np.ravel(report)]
    return f"`{argument}` reports as uninitialized: {waiting.listed(names)}" if names else None


def _close(session: Any) -> None:
    # A server that has gone away must not hide the reason for closing.
    with contextlib.suppress(tf.errors.OpError):
        session.close()
