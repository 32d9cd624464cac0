"""A subprocess for checks that patch torch globally. This module must not import torch."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager

_TIMEOUT_SECONDS = 600


@contextmanager
def start_subprocess(**environment):
    """Yields `call(function, *args)`, which runs a module-level function in one process that sees no GPU."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_environment, (environment,)) as executor:
        process_id = executor.submit(os.getpid).result()

        def call(function, *args):
            future = executor.submit(_call_with_picklable_errors, function, *args)
            if not wait([future], _TIMEOUT_SECONDS).done:
                os.kill(process_id, signal.SIGTERM)
                raise TimeoutError(f"{function.__name__}{args} did not return within {_TIMEOUT_SECONDS} s.")
            return future.result()

        yield call


def _set_environment(environment):
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")


def _call_with_picklable_errors(function, *args):
    """Some torch exceptions cannot be pickled, and the pickling error would replace their traceback."""
    try:
        return function(*args)
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise
