import weakref

from chatui.engines import ChatuiError, LoadOptions
from chatui.engines.worker import Worker


class Weights:
    pass


def test_a_failed_load_hands_over_its_error_but_not_its_weights():
    references = []

    def allocate():
        weights = Weights()
        references.append(weakref.ref(weights))
        raise MemoryError

    def load(*_):
        try:
            allocate()
        except MemoryError as error:
            raise ChatuiError("It does not fit.") from error

    worker = Worker(load)
    job = worker.load("large", LoadOptions())
    assert worker.close(60)
    (failed,) = job.drain()
    assert (str(failed.error), type(failed.error.__cause__)) == ("It does not fit.", MemoryError)
    assert references[0]() is None
